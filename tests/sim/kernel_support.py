"""Small kernels in PTX, and raw launches of them."""

import ctypes
import struct
from contextlib import contextmanager

import numpy as np
from cuda.bindings import driver as cu
from sim.memory_support import describe
from sim.ptx.bare_host import compiled
from sim.support import ok, status

PTX = b"""
.version 7.0
.target sm_50
.address_size 64
.visible .global .align 4 .u32 counter = 40;

// target[i] = first + i
.visible .entry store(.param .u32 first, .param .u64 target) {
    .reg .b32 %r<6>;
    .reg .b64 %rd<3>;
    ld.param.u32 %r0, [first];
    ld.param.u64 %rd0, [target];
    mov.u32 %r1, %ctaid.x;
    mov.u32 %r2, %ntid.x;
    mov.u32 %r3, %tid.x;
    mad.lo.s32 %r4, %r1, %r2, %r3;
    add.u32 %r5, %r0, %r4;
    mul.wide.u32 %rd1, %r4, 4;
    add.s64 %rd2, %rd0, %rd1;
    st.global.u32 [%rd2], %r5;
    ret;
}

// **table = value
.visible .entry follow(.param .u32 value, .param .u64 table) {
    .reg .b32 %r<1>;
    .reg .b64 %rd<2>;
    ld.param.u32 %r0, [value];
    ld.param.u64 %rd0, [table];
    ld.global.u64 %rd1, [%rd0];
    st.global.u32 [%rd1], %r0;
    ret;
}

.visible .entry count() {
    .reg .b32 %r<1>;
    atom.global.add.u32 %r0, [counter], 1;
    ret;
}

.visible .entry bounded() .maxntid 64, 1, 1 { ret; }

.visible .entry _ZN5outer5faultIfEEvv() { trap; }

.visible .entry spin() {
again:
    bra.uni again;
}
\0"""

WAITING_PTX = b"""
.version 7.0
.target sm_70
.address_size 64

// Ends once *flag is set.
.visible .entry wait(.param .u64 flag) {
    .reg .pred %p;
    .reg .b32 %r;
    .reg .b64 %rd;
    ld.param.u64 %rd, [flag];
again:
    ld.volatile.global.u32 %r, [%rd];
    setp.eq.u32 %p, %r, 0;
    @%p bra again;
    ret;
}

// Sleeps for about 20 ms.
.visible .entry sleep() {
    .reg .pred %p;
    .reg .b32 %r;
    mov.u32 %r, 20;
again:
    nanosleep.u32 1000000;
    sub.u32 %r, %r, 1;
    setp.ne.u32 %p, %r, 0;
    @%p bra again;
    ret;
}
\0"""


# Each round moves every element one place down and adds 1. Threads from `quitters` on leave at once, and
# `lag` makes later blocks slower.
ROTATE = """
#include <cooperative_groups.h>
extern "C" __global__ void k(unsigned* data, int rounds, unsigned quitters, int lag) {
    auto grid = cooperative_groups::this_grid();
    unsigned i = grid.thread_rank(), n = grid.size();
    if (quitters && i >= quitters) return;
    for (int round = 0; round < rounds; round++) {
        unsigned next = data[(i + 1) % n];
        grid.sync();
        for (int wait = 0; wait < blockIdx.x * lag; wait++) __syncthreads();
        data[i] = next + 1;
        grid.sync();
    }
}"""


def rotated(count, rounds):
    return (np.roll(np.arange(count), -rounds) + rounds).tolist()


def fatbin(*entries):
    """Each entry is its kind (1 for PTX, 2 for a cubin), architecture, payload, flags and expanded size."""
    body = b"".join(
        struct.pack("<HHIQI8xI8xQ8xQ", kind, 0x101, 64, len(data), len(data), architecture, flags, size) + data
        for kind, architecture, data, flags, size in entries
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


@contextmanager
def loaded(image=PTX):
    library = ok(cu.cuLibraryLoadData(image, [], [], 0, [], [], 0))
    try:
        yield library
    finally:
        cu.cuCtxSynchronize()
        ok(cu.cuLibraryUnload(library))


@contextmanager
def built(source, *options):
    """The kernel `k` of a CUDA C++ source, and its library."""
    with loaded(compiled(source, *options).encode() + b"\0") as library:
        yield kernel_of(library, "k"), library


def kernel_of(library, name):
    return int(ok(cu.cuLibraryGetKernel(library, name.encode())))


def launch(kernel, *values, grid=1, block=1, shared=0, stream=0):
    """Returns the status. Each value has eight bytes, of which the driver takes as many as its parameter has."""
    grid, block = (size if isinstance(size, tuple) else (size, 1, 1) for size in (grid, block))
    arguments = (tuple(map(int, values)), (ctypes.c_uint64,) * len(values)) if values else 0
    return status(cu.cuLaunchKernel(int(kernel), *grid, *block, shared, stream, arguments, 0))


def launch_cooperatively(kernel, *values, grid=1, block=1, shared=0, stream=0):
    """Like `launch`, with the attribute of `cuLaunchKernelEx`."""
    attribute = cu.CUlaunchAttribute()
    attribute.id, attribute.value.cooperative = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
    config = describe(cu.CUlaunchConfig, attrs=[attribute], numAttrs=1, sharedMemBytes=shared, hStream=stream)
    config.gridDimX, config.gridDimY, config.gridDimZ = grid if isinstance(grid, tuple) else (grid, 1, 1)
    config.blockDimX, config.blockDimY, config.blockDimZ = block if isinstance(block, tuple) else (block, 1, 1)
    return status(cu.cuLaunchKernelEx(config, kernel, (tuple(map(int, values)), (ctypes.c_uint64,) * len(values)), 0))


def resident_blocks(kernel, threads, shared=0):
    processors = ok(cu.cuDeviceGetAttribute(cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0))
    function = ok(cu.cuKernelGetFunction(kernel))
    return processors * ok(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared))


def words(pointer, count):
    ok(cu.cuCtxSynchronize())
    result = np.zeros(count, np.uint32)
    ok(cu.cuMemcpyDtoH(result, pointer, result.nbytes))
    return result.tolist()
