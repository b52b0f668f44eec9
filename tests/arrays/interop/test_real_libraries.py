"""Exchange with NumPy and cuda.core. tests/interop has torch, CuPy and JAX."""

import ctypes
import types

import numpy as np
import pytest
from arrays.interop.support import (
    MANAGED,
    VIEWS,
    Described,
    Producer,
    needs_versioned,
    optional,
    raw_memory,
    read,
    sample,
)
from arrays.support import assert_same
from support import DTYPES, call, finish_all_work

import cudaly


@needs_versioned
@pytest.mark.parametrize("dtype", DTYPES)
def test_numpy_takes_a_finished_host_copy(dtype, ours):
    array = cudaly.to_device(sample(dtype), stream=ours)
    for pick in (*VIEWS.values(), lambda a: a[::-1].conj() if a.dtype.kind == "c" else a[::-1]):
        assert_same(np.from_dlpack(pick(array), device="cpu"), pick(sample(dtype)))
    with pytest.raises(BufferError, match="copy=False"):
        np.from_dlpack(array, device="cpu", copy=False)


@pytest.mark.parametrize("pick", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("reader", ["from_dlpack", "from_cuda_array_interface"])
def test_cuda_core_views_our_arrays(reader, pick, ours, theirs):
    read_with = getattr(optional("cuda.core.utils").StridedMemoryView, reader)
    array, expected = pick(cudaly.to_device(sample(), stream=ours)), pick(sample())
    if reader != "from_dlpack" and not array.size:
        array, expected = array.reshape(0), expected.reshape(0)
    with cudaly.device(0):
        view = read_with(array, stream_ptr=theirs.handle)
    assert (view.ptr, view.dtype, view.readonly) == (array.size and array.ptr, np.int32, False)
    strides = view.strides and [4 * step for step in view.strides]
    assert_same(read(view.ptr, view.shape, strides, view.dtype, theirs.handle), expected)


def test_we_import_cuda_cores_views(ptr):
    views = optional("cuda.core.utils").StridedMemoryView
    with cudaly.device(0):
        view = views.from_cuda_array_interface(Described(ptr, shape=(4, 6), strides=(4, 16)), stream_ptr=-1)
    array = cudaly.asarray(view, np.int32)
    del view
    assert array.ptr == ptr
    assert_same(array.to_numpy(), sample().reshape(6, 4).T)


def test_a_numpy_array_in_managed_memory_is_not_taken_for_the_hosts(ptr):
    producer = Producer(ptr, says=(MANAGED, 0), version=None)
    managed = np.from_dlpack(producer)
    with pytest.raises(TypeError, match="already on a device"):
        cudaly.to_device(managed)
    del managed  # before its producer, which holds its deleter


@pytest.mark.parametrize("shows_pointer", [False, True])
def test_managed_memory_is_on_the_device_of_its_pointer(shows_pointer, last_device):
    with raw_memory(sample(), last_device.index) as ptr:
        producer = Producer(ptr, says=(MANAGED, 0))
        if shows_pointer:
            producer.__cuda_array_interface__ = Described(ptr).__cuda_array_interface__
            assert cudaly.get_device(producer) is last_device
        array = cudaly.asarray(producer)
        assert array.device is last_device
        assert_same(array.to_numpy(), sample().ravel())
        array.close()
        finish_all_work()


@pytest.mark.parametrize("by_pointer", [False, True])
def test_an_array_shares_managed_memory_with_the_cpu(by_pointer, last_device):
    with last_device:
        pointer = int(call("cuMemAllocManaged", 16, 1))
        on_cpu = np.ctypeslib.as_array((ctypes.c_int32 * 4).from_address(pointer))
        on_cpu[:] = range(4)
    interface = {"version": 3, "data": (pointer, False), "shape": (4,), "typestr": "<i4"}
    producer = types.SimpleNamespace(__cuda_array_interface__=interface)
    array = cudaly.from_pointer(pointer, 4, np.int32) if by_pointer else cudaly.asarray(producer)
    assert (array.device, array.ptr, array.to_numpy().tolist()) == (last_device, pointer, [0, 1, 2, 3])
    array[1:3].fill(9)
    last_device.synchronize()
    assert on_cpu.tolist() == [0, 9, 9, 3]
    call("cuMemFree", pointer)
