"""Compiles CUDA C++ and runs the PTX over NumPy arrays, with no driver in between."""

import functools
import os

import numpy as np
import pytest

from cudaly._driver.nvrtc import header_folders
from cudaly.sim import _ptx as ptx

HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"
GLOBAL_INDEX = "int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;"


@functools.cache
def compiled(source, *options):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    if not any(option.startswith(("-arch", "--gpu-architecture")) for option in options):
        options = (*options, "-arch=compute_75")  # NVRTC 13's default. That of 12 lacks __grid_constant__
    options = [option.encode() for option in (*options, *(f"-I{folder}" for folder in header_folders()))]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"test.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == 0, os.fsdecode(bytes(log))
    text = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, text)
    nvrtc.nvrtcDestroyProgram(program)
    return text.decode().rstrip("\0")


class BareHost:
    may_wait = False

    def __init__(self, step_limit=ptx.DEFAULT_STEP_LIMIT):
        self.step_limit = step_limit
        self.allocations = {}
        self.variables = {}
        self.ranges = {}
        self.printed = ""
        self.heap = ptx.Heap(8 << 20)

    def add(self, array):
        base = (len(self.allocations) + 1) << 36
        self.allocations[base] = array.reshape(-1).view(np.uint8)
        return base

    def resolve(self, address, write):
        base = address >> 36 << 36
        data = self.allocations.get(base, ())
        return (base, data) if address - base < len(data) else None

    def touched(self, base, write, starts, ends):
        self.ranges[(base >> 36) - 1, write] = list(zip(starts.tolist(), ends.tolist(), strict=True))

    def address_of(self, name):
        return self.variables[name]

    def print(self, text):
        self.printed += text

    def check(self):
        pass

    def run(self, text, grid, block, *arguments, shared=0, name="k", cooperative=False):
        """Arrays are passed by address and NumPy scalars by value."""
        module = ptx.parse(text)
        kernel = module.kernels[name]
        packed = bytearray(kernel.parameter_size)
        for parameter, argument in zip(kernel.parameters, arguments, strict=False):
            value = np.uint64(self.add(argument)) if isinstance(argument, np.ndarray) else argument
            packed[parameter.offset : parameter.offset + value.nbytes] = value.tobytes()
        for variable in module.variables.values():
            self.variables[variable.name] = self.add(np.zeros(variable.size, np.uint8))
        for variable in module.variables.values():
            image = variable.image(self.address_of)
            self.allocations[self.variables[variable.name]][: len(image)] = list(image)
        grid, block = ((*np.atleast_1d(shape).tolist(), 1, 1)[:3] for shape in (grid, block))
        execution = ptx.Execution(kernel, grid, block, shared, bytes(packed), self, cooperative=cooperative)
        while not execution.advance():
            pass
        return self


def build(parameters, body, before="", options="-arch=compute_90 -lineinfo"):
    source = f'{before}\nextern "C" __global__ void k({parameters}) {{ {GLOBAL_INDEX}\n{body} }}'
    return compiled(source, *options.split())


def handwritten(body):
    """A kernel in which %t is the thread's index, and whose %v ends up in out[%t]."""
    return f"""{HEADER}.entry k(.param .u64 out) {{
        .reg .b32 %t, %v, %r<4>; .reg .b64 %a, %b; .reg .pred %p, %q;
        mov.u32 %t, %tid.x; mov.u32 %v, 0; ld.param.u64 %a, [out]; mul.wide.u32 %b, %t, 4; add.u64 %a, %a, %b;
        {body}
        done: st.global.u32 [%a], %v; ret; }}"""


def run_handwritten(body, threads=32):
    out = np.zeros(threads, np.uint32)
    BareHost().run(handwritten(body), 1, threads, out)
    return out.tolist()
