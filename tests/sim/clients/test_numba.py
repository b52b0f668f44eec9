"""numba-cuda runs unchanged on the suite's driver. No call here goes through cudaly."""

import functools
import gc
import linecache

import numpy as np
import pytest
from support import call, current_context, in_thread, primary_context

pytest.importorskip("numba_cuda")
cuda = pytest.importorskip("numba.cuda")


def with_numba(test):
    """Runs a test on a thread of its own, then has numba make the frees that it puts off."""

    def run(**fixtures):
        test(**fixtures)
        gc.collect()
        for gpu in cuda.gpus:
            with gpu:
                context = cuda.current_context()
                context.deallocations.clear()
                context.memory_manager.deallocations.clear()

    return functools.wraps(test)(lambda **fixtures: in_thread(functools.partial(run, **fixtures)))


@with_numba
def test_each_device_has_its_primary_context():
    assert len(cuda.gpus) == call("cuDeviceGetCount")
    for index, gpu in enumerate(cuda.gpus):
        with gpu:
            assert cuda.get_current_device().id == index
            assert current_context() == primary_context(index)
            assert cuda.current_context().get_memory_info().total == call("cuDeviceTotalMem", index)


@with_numba
def test_closing_lets_a_thread_choose_another_device(last_device):
    for index in (0, last_device.index, 0):
        cuda.select_device(index)
        assert current_context() == primary_context(index)
        assert cuda.to_device(np.arange(5)).copy_to_host().sum() == 10
        cuda.close()
        assert current_context() == 0


@pytest.mark.parametrize("order", ["C", "F"])
@with_numba
def test_arrays_make_the_round_trip(order):
    values = np.arange(24.0).reshape((4, 6), order=order)
    first, second = cuda.to_device(values), cuda.device_array_like(values)
    second.copy_to_device(first)
    assert np.array_equal(second.copy_to_host(), values)
    assert second[2, 3] == values[2, 3]


@with_numba
def test_an_event_orders_two_streams_and_times_them():
    upload, download, start, end = cuda.stream(), cuda.stream(), cuda.event(), cuda.event()
    source, target = cuda.pinned_array(1000, np.int32), cuda.pinned_array(1000, np.int32)
    source[:] = range(1000)
    start.record(upload)
    array = cuda.to_device(source, stream=upload)
    end.record(upload)
    end.wait(download)
    array.copy_to_host(target, stream=download)
    download.synchronize()
    assert target.tolist() == list(range(1000))
    assert start.elapsed_time(end) > 0


@with_numba
def test_an_event_of_a_held_stream_is_not_done(cudaly_machine):
    stream, event = cuda.stream(), cuda.event()
    with cudaly_machine.hold(stream):
        event.record(stream)
        assert not event.query()
    event.synchronize()
    assert event.query()


@with_numba
def test_a_numpy_array_can_be_pinned_for_a_while():
    values, stream = np.arange(4096), cuda.stream()
    array = cuda.to_device(values[::-1].copy())
    with cuda.pinned(values):
        assert call("cuMemHostGetDevicePointer", values.ctypes.data, 0)
        array.copy_to_host(values, stream=stream)
        stream.synchronize()
    assert values.tolist() == list(reversed(range(4096)))


@with_numba
def test_the_device_reads_and_writes_mapped_memory():
    mapped = cuda.mapped_array(8, np.uint8)
    mapped[:] = range(8)
    array = cuda.device_array(8, np.uint8)
    cuda.driver.device_to_device(array, mapped, 8)
    cuda.driver.device_memset(mapped, 7, 4)
    cuda.synchronize()
    assert array.copy_to_host().tolist() == list(range(8))
    assert mapped.tolist() == [7, 7, 7, 7, 4, 5, 6, 7]


@with_numba
def test_a_numpy_array_can_be_mapped_for_a_while():
    values = np.zeros(4096, np.uint8)
    with cuda.mapped(values) as array:
        array.copy_to_device(np.full(4096, 3, np.uint8))
        cuda.synchronize()
    assert set(values) == {3}


@with_numba
def test_a_profiled_block_reaches_the_driver(cudaly_machine):
    before = cudaly_machine.calls.copy()
    with cuda.profiling():
        pass
    made = cudaly_machine.calls - before
    assert (made["cuProfilerStart"], made["cuProfilerStop"]) == (1, 1)


def add_one(values):
    values[cuda.grid(1)] += 1


@pytest.fixture(scope="module")
def kernel():
    return cuda.jit(add_one)


small_grids = pytest.mark.filterwarnings("ignore:Grid size")


@small_grids
@with_numba
def test_a_kernel_updates_managed_memory(kernel):
    values = cuda.managed_array(64, np.int32)
    values[:] = range(64)
    kernel[2, 32](values)
    cuda.synchronize()
    assert values.tolist() == list(range(1, 65))


@small_grids
@pytest.mark.parametrize("waits", [True, pytest.param(False, marks=pytest.mark.cudaly_expect("race"))])
@with_numba
def test_a_race_between_kernels_is_reported_with_both_launches(cudaly_machine, kernel, waits):
    values, first, second = cuda.to_device(np.zeros(64, np.int32)), cuda.stream(), cuda.stream()
    before = len(cudaly_machine.problems())
    kernel[2, 32, first](values)
    if waits:
        first.synchronize()
    kernel[2, 32, second](values)
    cuda.synchronize()
    kernel.configure.cache_clear()  # it keeps the streams
    calls = [call for problem in cudaly_machine.problems()[before:] for call in problem.operations]
    lines = {linecache.getline(call.file, call.line).strip() for call in calls}
    assert lines == (set() if waits else {"kernel[2, 32, first](values)", "kernel[2, 32, second](values)"})
