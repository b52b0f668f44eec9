"""Contiguous copies and plain values take a short route, which must end where the general one does."""

import asyncio
import gc
import inspect
import time

import numpy as np
import pytest
from arrays.support import assert_same, numbers
from support import PATIENCE, counting_calls, stalled

import cudaly
from cudaly._memory import staging
from cudaly.kernels import Out, kernel

SIZES = [1, 63, 1 << 16, (1 << 16) + 1, staging.PIECE, staging.PIECE + 1]


def noise(nbytes, seed):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("is_busy", [False, True])
def test_uploads_in_a_row_each_keep_their_values(nbytes, is_busy):
    stream, host, arrays = cudaly.Stream(), np.empty(nbytes, np.uint8), []
    with stalled(stream if is_busy else cudaly.Stream()):
        for seed in range(4):
            host[:] = noise(nbytes, seed)
            arrays.append(cudaly.to_device(host, stream=stream))
    for seed, array in enumerate(arrays):
        assert_same(array.to_numpy(), noise(nbytes, seed))


def test_downloads_of_changing_sizes_never_share_a_buffer():
    arrays = [cudaly.to_device(noise(nbytes, nbytes)) for nbytes in SIZES + SIZES[::-1]]

    async def together():
        return await asyncio.gather(*[array.to_numpy_async() for array in arrays])

    for results in ([array.to_numpy() for array in arrays], asyncio.run(together())):
        for result in results:
            assert_same(result, noise(result.size, result.size))


def test_a_download_is_one_coroutine_that_needs_asyncio(recwarn):
    array = cudaly.zeros(1)
    for download in (array.to_numpy_async, array.item_async):
        closed = download()
        assert inspect.iscoroutine(closed)
        closed.close()
        started = download()
        cudaly.synchronize()
        with pytest.raises(RuntimeError, match="asyncio"):
            started.send(None)
    gc.collect()
    assert not recwarn.list


@pytest.mark.no_gpu
def test_the_driver_is_not_asked_about_our_own_pinned_arrays():
    pinned, array = cudaly.pinned_empty((4, 6)), cudaly.zeros(6)
    with counting_calls() as calls:
        array.copy_to(pinned[2])
        array.copy_from(pinned.reshape(-1)[12:18].view(np.int32).view(np.float32))
    assert calls["cuMemcpyAsync"] == 2 and not calls["cuPointerGetAttributes"]


def test_both_routes_to_a_pinned_array_are_ordered_against_each_other():
    writer, reader, pinned, values = cudaly.Stream(), cudaly.Stream(), cudaly.pinned_empty(8), numbers(8)
    source = cudaly.to_device(values)
    with stalled(writer):
        source.copy_to(pinned, stream=writer)
        every_other = cudaly.to_device(pinned[::2], stream=reader)
        by_buffer = cudaly.to_device(np.frombuffer(memoryview(pinned), np.float32), stream=reader)
    assert_same(every_other.to_numpy(), values[::2])
    assert_same(by_buffer.to_numpy(), values)


def test_a_pinned_array_in_a_dropped_cycle_outlasts_its_copy():
    stream, cycle = cudaly.Stream(), [cudaly.pinned_empty(9)]
    cycle[0][:] = numbers(9)
    cycle.append(cycle)
    with stalled(stream):
        array = cudaly.to_device(cycle[0], stream=stream)
        del cycle
        gc.collect()
        cudaly.pinned_empty(9)[:] = 0
    assert_same(array.to_numpy(), numbers(9))


@pytest.mark.parametrize("host", [np.ones((3, 2), "f"), np.ones(6, "f"), np.ones((2, 3), "i")], ids=str)
def test_the_same_number_of_bytes_is_not_enough(host):
    array = cudaly.zeros((2, 3))
    for copy in (array.copy_from, array.copy_to, array.to_numpy, array.to_numpy_async):
        with pytest.raises((TypeError, ValueError), match="differ"):
            copy(host)


def test_a_read_only_array_is_no_target():
    array, host = cudaly.zeros(4), np.ones(4, np.float32)
    host.flags.writeable = False
    for copy in (array.copy_to, array.to_numpy, array.to_numpy_async):
        with pytest.raises(ValueError, match="read-only"):
            copy(host)
    assert host.all()


@pytest.mark.parametrize("dtype", "bBhHiIqQefd")
def test_a_python_number_fills_as_a_0d_array_of_it_does(dtype):
    def outcome(value):
        try:
            return cudaly.full(1, value, dtype).to_numpy().tobytes()
        except ValueError:
            return "refused"

    integers = [sign * (2**bits + nudge) for bits in (0, 7, 8, 16, 31, 53, 62) for nudge in (-1, 0) for sign in (1, -1)]
    for value in [*integers, 0.1, -0.0, 2.0, 65519.9, 65520.0, 3.5e38, 1e-50, 6e-8, float("inf"), float("nan")]:
        assert outcome(value) == outcome(np.array(value)), value


def test_a_loop_of_awaited_downloads_lets_other_tasks_run():
    flag = cudaly.zeros(1, np.int32)

    async def main():
        asyncio.get_running_loop().call_soon(flag.fill, 1)
        deadline = time.monotonic() + PATIENCE
        while not await flag.item_async():
            assert time.monotonic() < deadline

    asyncio.run(main())


def test_a_target_that_changes_before_the_await_is_refused():
    out = np.zeros(4, np.int32)
    download = cudaly.full(4, 7, np.int32).to_numpy_async(out)
    out.resize(1 << 20, refcheck=False)
    with pytest.raises(ValueError, match="shape"):
        asyncio.run(download)
    assert not out.any()


def test_a_pinned_array_and_a_view_keep_the_metadata_of_their_dtype():
    labelled = np.dtype(np.float32, metadata={"unit": "m"})
    assert cudaly.pinned_empty(2, labelled).dtype.metadata == {"unit": "m"}
    assert cudaly.zeros(2, np.int32).view(labelled).dtype.metadata == {"unit": "m"}


@pytest.mark.no_gpu
def test_a_download_flushes_what_a_kernel_has_printed_on_another_stream():
    @kernel('__global__ void greet(float* out) { *out = 1; printf("hello"); }')
    def greet(out: Out[np.float32]) -> None: ...

    array = cudaly.zeros(1)
    greet.configure(1, 1, stream=cudaly.Stream())(array)
    with counting_calls() as calls:
        assert array.item() == 1
    assert calls["cuStreamSynchronize"] + calls["cuEventSynchronize"] == 1
