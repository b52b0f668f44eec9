"""Managed memory."""

import ctypes

import pytest
from cuda.bindings import driver as cu
from sim import kernel_support as kernels
from sim.memory_support import MIB, address, describe, filled, managed, pinned, pointer_attribute
from sim.support import LEGACY, eventually, new_stream, ok, own_context, stalled, status

pytestmark = pytest.mark.usefixtures("context")

GLOBAL, HOST, SINGLE = 1, 2, 4
CPU, NO_DEVICE = -1, -2
COUNTER = '__managed__ unsigned count = 7; extern "C" __global__ void k() { count++; }'


def at(ordinal):
    """A device, or the CPU, as this version of the bindings names it."""
    if cu.CUDA_VERSION < 13000:
        return ordinal
    return describe(cu.CUmemLocation, type=cu.CUmemLocationType(2 if ordinal == CPU else 1), id=max(ordinal, 0))


def prefetch(pointer, size, ordinal, stream):
    flags = () if cu.CUDA_VERSION < 13000 else (0,)
    return cu.cuMemPrefetchAsync(pointer, size, at(ordinal), *flags, stream)


def advise(pointer, size, advice, ordinal=0):
    return cu.cuMemAdvise(pointer, size, getattr(cu.CUmem_advise, f"CU_MEM_ADVISE_{advice}"), at(ordinal))


def ask(name, pointer, size, room=4):
    query = getattr(cu.CUmem_range_attribute, f"CU_MEM_RANGE_ATTRIBUTE_{name}")
    return ok(cu.cuMemRangeGetAttribute(room, query, pointer, size))


def test_managed_memory_needs_a_size_and_one_way_to_attach():
    for size, flags in ((0, GLOBAL), (8, 0), (8, SINGLE), (8, GLOBAL | HOST)):
        assert status(cu.cuMemAllocManaged(size, flags)) == "INVALID_VALUE"
    pointer = ok(cu.cuMemAllocManaged(8, HOST))
    assert status(cu.cuMemFree(pointer)) == "SUCCESS"


def test_the_cpu_and_every_device_share_managed_memory(last_device):
    data = managed(16)
    data[:] = 9
    with own_context(last_device.index), kernels.loaded() as library:
        assert kernels.launch(kernels.kernel_of(library, "store"), 5, address(data), block=3) == "SUCCESS"
    assert data.view("u4").tolist() == [5, 6, 7, 0x09090909]


def test_a_managed_pointer_is_valid_on_both_sides():
    pointer = address(managed(16)) + 4
    assert ok(pointer_attribute("IS_MANAGED", pointer))
    assert [int(ok(pointer_attribute(name, pointer))) for name in ("HOST_POINTER", "DEVICE_POINTER")] == [pointer] * 2
    assert ok(pointer_attribute("DEVICE_ORDINAL", pointer)) == 0


@pytest.mark.assumed
def test_managed_memory_counts_as_device_memory():
    assert ok(pointer_attribute("MEMORY_TYPE", address(managed(16)))) == cu.CUmemorytype.CU_MEMORYTYPE_DEVICE


@pytest.mark.assumed
def test_synchronous_copies_and_memsets_are_done_with_managed_memory():
    data, ones = managed(8), filled(8, 1)
    ok(cu.cuMemsetD8(address(data), 3, 8))
    assert data.tolist() == [3] * 8
    ok(cu.cuMemcpyDtoD(address(data), ones, 4))
    assert data.tolist() == [1] * 4 + [3] * 4
    ok(cu.cuMemcpyHtoD(address(data), b"\7\7", 2))
    assert data.tolist() == [7, 7, 1, 1] + [3] * 4
    ok(cu.cuMemcpyHtoD(ones, address(data), 8))
    data[:] = 0
    ok(cu.cuMemcpyDtoH(address(data), ones, 8))
    assert data.tolist() == [7, 7, 1, 1] + [3] * 4


@pytest.mark.assumed
def test_the_cpu_can_watch_managed_memory_while_a_kernel_runs():
    data, stream = managed(4), new_stream()
    data[:] = 0
    with kernels.loaded() as library:
        kernels.launch(kernels.kernel_of(library, "store"), 5, address(data), stream=stream)
        assert eventually(lambda: data[0] == 5)


def test_only_a_whole_allocation_is_attached_and_never_singly_to_the_legacy_stream():
    pointer, stream = address(managed(64)), new_stream()
    for size, flags in ((0, SINGLE), (64, HOST), (0, GLOBAL)):
        ok(cu.cuStreamAttachMemAsync(stream, pointer, size, flags))
    assert status(cu.cuStreamAttachMemAsync(stream, pointer, 32, GLOBAL)) == "INVALID_VALUE"
    assert status(cu.cuStreamAttachMemAsync(LEGACY, pointer, 0, SINGLE)) != "SUCCESS"


def test_a_prefetch_is_remembered_at_once_and_keeps_the_bytes():
    data, stream = managed(2 * MIB), new_stream()
    data[:], pointer = 4, address(data)
    with stalled(stream):
        ok(prefetch(pointer, 2 * MIB, 0, stream))
        ok(prefetch(pointer + MIB, MIB, CPU, stream))
        ranges = (pointer, MIB), (pointer + MIB, MIB), (pointer, 2 * MIB)
        assert [ask("LAST_PREFETCH_LOCATION", *each) for each in ranges] == [0, CPU, NO_DEVICE]
    ok(cu.cuStreamSynchronize(stream))
    assert (data == 4).all()
    assert status(prefetch(filled(8, 0), 8, 0, stream)) == "INVALID_VALUE"


def test_advice_covers_whole_pages_and_can_be_taken_back():
    pointer = address(managed(2 * MIB))
    ok(advise(pointer + 1, MIB - 2, "SET_READ_MOSTLY"))
    ok(advise(pointer, MIB, "SET_PREFERRED_LOCATION", CPU))
    ok(advise(pointer, MIB, "SET_ACCESSED_BY", 0))

    def advice(size):
        return [ask("READ_MOSTLY", pointer, size), ask("PREFERRED_LOCATION", pointer, size)]

    assert advice(MIB) == [1, CPU]
    assert advice(2 * MIB) == [0, NO_DEVICE]
    assert ask("ACCESSED_BY", pointer, MIB, room=8) == [0, NO_DEVICE]
    for subject in ("READ_MOSTLY", "PREFERRED_LOCATION", "ACCESSED_BY"):
        ok(advise(pointer, 1, f"UNSET_{subject}"))
    assert advice(MIB) == [0, NO_DEVICE]
    assert ask("ACCESSED_BY", pointer, MIB, room=8) == [NO_DEVICE] * 2
    assert ask("READ_MOSTLY", pointer + MIB // 2, MIB // 2) == 1
    query = cu.CUmem_range_attribute.CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY
    assert status(cu.cuMemRangeGetAttribute(4, query, address(pinned(8)), 8)) == "INVALID_VALUE"


def test_a_library_has_one_copy_of_a_managed_variable(last_device):
    with kernels.built(COUNTER) as (kernel, library):
        kernels.launch(kernel)
        ok(cu.cuCtxSynchronize())
        pointer, size = ok(cu.cuLibraryGetManaged(library, b"count"))
        count = ctypes.c_uint.from_address(int(pointer))
        assert (count.value, size) == (8, 4)
        count.value = 20
        with own_context(last_device.index):
            kernels.launch(kernel)
            ok(cu.cuCtxSynchronize())
        kernels.launch(kernel)
        ok(cu.cuCtxSynchronize())
        assert count.value == 22
        assert status(cu.cuLibraryGetManaged(library, b"other")) == "NOT_FOUND"
