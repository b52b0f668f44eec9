"""What reaches a kernel other than through a plain pointer: structs by value, and a module's variables."""

import ctypes
import struct

import numpy as np
import pytest
from cuda.bindings import driver as cu
from sim.graph_support import begin, executable_of
from sim.kernel_support import PTX, built, launch, loaded, words
from sim.memory_support import address, filled, pinned, pointer_attribute
from sim.ptx.bare_host import BareHost, compiled
from sim.support import new_stream, ok, status
from support import private_context

VIEW = """
struct alignas(64) View { int tag; unsigned* data; long long shape[2], strides[2]; };
extern "C" __global__ void k(const __grid_constant__ View view) {
    long long rest = threadIdx.x, offset = 0;
    for (int axis = view.tag; axis--; rest /= view.shape[axis]) offset += rest % view.shape[axis] * view.strides[axis];
    view.data[offset] = threadIdx.x;
}"""
VARIABLES = """
__constant__ unsigned table[2];
__device__ unsigned total = 1;
__managed__ unsigned step = 10;
extern "C" __global__ void k() { static unsigned calls; total += table[1] + step + ++calls; }"""


@pytest.fixture
def machine(cudaly_machine, context, monkeypatch):
    """Its reports start empty, and do not outlive the test."""
    monkeypatch.setattr(cudaly_machine._driver.reports, "problems", [])
    cudaly_machine._forget_repeats()
    return cudaly_machine


def kinds(machine):
    return [problem.kind for problem in machine.problems()]


def number(kernel, pointer, stream):
    """Numbers a 2 by 3 view in column order, with its rows reversed."""
    view = ctypes.create_string_buffer(struct.pack("iQ4q", 2, pointer + 4, 2, 3, -1, 2), 64)
    pointers = ctypes.c_void_p(ctypes.addressof(view))
    ok(cu.cuLaunchKernel(kernel, 1, 1, 1, 6, 1, 1, 0, stream, ctypes.addressof(pointers), 0))


def test_a_pointer_in_a_struct_reaches_pinned_memory_and_races(machine):
    host, first, second = pinned(24), new_stream(), new_stream()
    with built(VIEW) as (kernel, _):
        number(kernel, address(host), first)
        ok(cu.cuStreamSynchronize(first))
        assert (host.view(np.uint32).tolist(), kinds(machine)) == ([3, 0, 4, 1, 5, 2], [])
        number(kernel, address(host), first)
        number(kernel, address(host), second)
    assert kinds(machine) == ["race"]


def test_a_pointer_in_a_struct_can_be_used_after_its_free(machine):
    data, stream = filled(24, 0), new_stream()
    with built(VIEW) as (kernel, _):
        begin(stream)
        number(kernel, data, stream)
        with executable_of(stream) as executable:
            ok(cu.cuMemFree(data))
            ok(cu.cuGraphLaunch(executable, stream))
    assert kinds(machine) == ["use-after-free"]


def test_a_callee_s_locals_keep_their_alignment():
    source = """
    struct alignas(64) Line { int words[16]; };
    __device__ __noinline__ int pick(int i) {
        volatile Line line;
        for (int j = 0; j < 16; j++) line.words[j] = j;
        unsigned long long place;
        asm("mov.u64 %0, %1;" : "=l"(place) : "l"(&line));
        return line.words[i] + place % 64;
    }
    extern "C" __global__ void k(int* out) { out[threadIdx.x] = pick(threadIdx.x); }"""
    out = np.zeros(16, np.int32)
    BareHost().run(compiled(source), 1, 16, out)
    assert out.tolist() == list(range(16))


def test_variables_are_ordinary_device_memory(machine):
    stream, other = new_stream(), new_stream()
    with built(VARIABLES) as (kernel, library):
        table, total, step = (
            int(ok(cu.cuLibraryGetGlobal(library, name))[0]) for name in (b"table", b"total", b"step")
        )
        assert ok(pointer_attribute("RANGE_SIZE", table + 4)) == 8
        ok(cu.cuMemsetD32Async(table, 100, 2, stream))
        launch(kernel, stream=stream)
        ok(cu.cuMemcpyAsync(step, table, 4, stream))
        launch(kernel, stream=stream)
        assert (words(total, 1), kinds(machine)) == ([1 + 111 + 202], [])
        launch(kernel, stream=stream)
        ok(cu.cuMemsetD32Async(table, 0, 2, other))
    assert kinds(machine) == ["race"]


def test_small_variables_take_no_memory(machine):
    constants = b"".join(b".global .b8 constant%d[1];" % index for index in range(500))
    before, live = ok(cu.cuMemGetInfo())[0], machine.live()
    with loaded(PTX[:-1] + constants + b".global .b8 large[4096];\0") as library:
        ok(cu.cuLibraryGetGlobal(library, b"large"))
        assert before - ok(cu.cuMemGetInfo())[0] == 4096
        assert machine.live().allocations == live.allocations
    ok(cu.cuCtxSynchronize())
    assert ok(cu.cuMemGetInfo())[0] == before


def test_the_heap_outlives_a_kernel_and_ends_with_its_context(machine):
    source = """__device__ unsigned *kept, found;
        extern "C" __global__ void k(unsigned size) {
            found = kept ? *kept : 0;
            if ((kept = (unsigned*)malloc(size))) *kept = size;
        }"""
    limit = cu.CUlimit.CU_LIMIT_MALLOC_HEAP_SIZE
    for _ in range(2):
        with private_context(0), built(source) as (kernel, library):
            ok(cu.cuCtxSetLimit(limit, 1000))
            found = []
            for size in (600, 600, 300, 4):
                launch(kernel, size)
                found += words(ok(cu.cuLibraryGetGlobal(library, b"found"))[0], 1)
            assert found == [0, 600, 0, 300]
            assert status(cu.cuCtxSetLimit(limit, 2000)) == "INVALID_VALUE"
    assert not machine._driver.code.heaps
