"""Copies between pageable host memory and a device."""

import _thread
import asyncio
import contextlib
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays.support import assert_same, copy_calls, cuts, dtypes, numbers, seeded, shapes
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, OUT_OF_MEMORY, PATIENCE, UNKNOWN, counting_calls, stalled

import cudaly
from cudaly._memory import staging

MIB = 1 << 20


@pytest.fixture
def tiny_pieces(monkeypatch):
    """Makes a few hundred bytes a large transfer."""
    monkeypatch.setattr(staging, "PIECE", 48)
    monkeypatch.setattr(staging, "AT_ONCE", 256)


def check_round_trip(data):
    shape, dtype = data.draw(shapes), np.dtype(data.draw(dtypes))
    on_device, on_host, conjugate = data.draw(cuts(shape)), data.draw(cuts(shape)), data.draw(st.booleans())
    host_dtype = dtype.newbyteorder(data.draw(st.sampled_from("=S")))
    expected = numbers(on_device.whole, dtype)
    whole = cudaly.to_device(expected)
    view = on_device(whole).conj() if conjugate else on_device(whole)
    values = on_host(numbers(on_host.whole, host_dtype, start=50))

    view.copy_from(values)
    on_device(expected)[...] = values.conj() if conjugate else values
    assert_same(whole.to_numpy(), expected)
    assert_same(view.to_numpy(), values.astype(dtype))

    out, expected_out = np.zeros(on_host.whole, host_dtype), np.zeros(on_host.whole, host_dtype)
    on_host(expected_out)[...] = values
    if data.draw(st.booleans()):
        view.copy_to(on_host(out))
    else:
        asyncio.run(view.to_numpy_async(on_host(out)))
    assert_same(out, expected_out)


@seeded
@given(st.data())
def test_any_view_and_any_host_layout_exchange_just_their_own_elements(data):
    check_round_trip(data)


@settings(seeded, max_examples=25)
@given(st.data())
def test_so_they_do_in_many_pieces(tiny_pieces, data):
    check_round_trip(data)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_comes_back(dtype):
    for shape in [(), (0,), (2, 0, 3), (3, 5)]:
        assert_same(cudaly.to_device(numbers(shape, dtype)).to_numpy(), numbers(shape, dtype))


def test_host_arrays_as_people_have_them(tmp_path):
    clean = np.tile(numbers(4), (3, 1))
    np.save(tmp_path / "values.npy", clean)
    for host in [
        np.asfortranarray(clean),
        np.broadcast_to(clean[0], (3, 4)),
        clean.astype(">f4"),
        np.frombuffer(b"\0" + clean.tobytes(), np.float32, offset=1).reshape(3, 4),
        np.load(tmp_path / "values.npy", mmap_mode="r"),
        memoryview(clean),
    ]:
        assert_same(cudaly.to_device(host).to_numpy(), clean)
    assert_same(cudaly.to_device(clean.tolist()).to_numpy(), clean.astype(np.float64))
    assert_same(cudaly.to_device(b"ab").to_numpy(), np.array([97, 98], np.uint8))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 255], "uint8"),
        ([2**64 - 1, 1], "uint64"),
        ((True, False), "int8"),
        ([[1, 2.1]], "float32"),
        ([2**70, float("inf")], "float64"),
        ([1, 2j], "complex64"),
        (range(3), "int16"),
        ([], "int32"),
        (7, "float16"),
    ],
)
def test_a_list_takes_the_dtype_of_its_target(values, dtype):
    expected = np.array(values, dtype)
    target = cudaly.empty(expected.shape, dtype)
    target.copy_from(values)
    assert_same(target.to_numpy(), expected)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (np.zeros(3, np.uint8), ValueError, r"\(3,\) on the host.*\(2,\) on cuda:0"),
        (np.zeros((1, 2), np.uint8), ValueError, r"\(1, 2\).*\(2,\)"),
        (np.zeros(2, np.int8), TypeError, "the int8.*the uint8"),
        (np.zeros(2, object), TypeError, "object.*uint8"),
        (np.ma.zeros(2, np.uint8), TypeError, "mask"),
        ([1.5, 2], TypeError, "uint8.*real numbers"),
        ([1, 300], ValueError, "300.*uint8.*0 to 255"),
        ([-1, 2], ValueError, "-1.*uint8"),
        (["1", "2"], TypeError, "uint8.*<U1"),
        ([1, None], TypeError, "uint8.*object"),
        ([1, 2, 3], ValueError, r"\(3,\).*\(2,\)"),
    ],
)
def test_a_source_that_does_not_match_is_refused_before_anything_is_queued(source, error, message):
    target = cudaly.empty(2, np.uint8)
    with counting_calls() as calls, pytest.raises(error, match=message):
        target.copy_from(source)
    assert not copy_calls(calls)


@pytest.mark.parametrize("method", ["copy_to", "to_numpy", "to_numpy_async"])
@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        (np.zeros(3, np.float32), ValueError, r"\(2,\) on cuda:0.*\(3,\) on the host"),
        (np.zeros(2), TypeError, "float32.*float64"),
        (np.broadcast_to(np.float32(0), 2), ValueError, "cuda:0.*host.*read-only"),
        ([0.0, 0.0], TypeError, "float32.*list"),
    ],
)
def test_so_is_a_target(method, target, error, message):
    source = cudaly.empty(2)
    with counting_calls() as calls, pytest.raises(error, match=message):
        getattr(source, method)(target)
    assert not copy_calls(calls)


def test_out_is_what_comes_back(tmp_path):
    out = np.memmap(tmp_path / "out", np.float32, "w+", shape=5)
    assert cudaly.to_device(numbers(5)).to_numpy(out) is out
    assert out.tolist() == numbers(5).tolist()


@pytest.mark.cudaly_devices(2)
def test_the_stream_must_be_on_the_device_of_the_array():
    array, elsewhere = cudaly.empty(2, device=0), cudaly.Stream(1)
    for method in (array.copy_from, array.copy_to, array.to_numpy, array.to_numpy_async):
        with pytest.raises(cudaly.InvalidDeviceError, match=r"cuda:1.*cuda:0"):
            method(np.zeros(2, np.float32), stream=elsewhere)


@pytest.mark.parametrize(
    "cut",
    [
        lambda a: a.T,
        lambda a: a[::-1, :, ::-1],
        lambda a: a[3, :, 7],
        lambda a: a[:, :, ::2].T,
        lambda a: a[:, 2:5],
        lambda a: a[::-2, 4, 1:9].T,
    ],
)
def test_a_view_with_one_pitch_comes_in_one_call(cudaly_machine, cut):
    values = numbers((20, 30, 40))
    view = cut(cudaly.to_device(values))
    with counting_calls() as calls:
        assert_same(view.to_numpy(), cut(values))
    assert copy_calls(calls) == 1


def test_rows_further_apart_than_any_pitch(cudaly_machine):
    ends = cudaly.empty(2**32 + 2, np.uint8)[1 :: 2**32]
    ends.copy_from([3, 4])
    ends[1:].fill(5)
    assert ends.to_numpy().tolist() == [3, 5]


def test_a_broadcast_view_is_fetched_once(tiny_pieces):
    row = cudaly.to_device(numbers(30))

    class Expanded:
        owner = row
        __cuda_array_interface__ = row.__cuda_array_interface__ | {"shape": (50, 30, 2), "strides": (0, 4, 0)}

    view = cudaly.asarray(Expanded())
    with counting_calls() as calls:
        assert_same(view.to_numpy(), np.broadcast_to(numbers(30)[:, None], (50, 30, 2)))
    assert copy_calls(calls) <= 3


@pytest.mark.parametrize("count", [3, 4 * MIB])
def test_an_upload_to_a_stalled_stream_returns_and_takes_the_values_of_its_call(count):
    stream, host = cudaly.Stream(), np.ones(count, np.float32)
    with stalled(stream):
        first = cudaly.to_device(host, stream=stream)
        host[:] = 2
        second = cudaly.to_device(host, stream=stream)
        host[:] = 3
        assert not stream.query()
    assert (first.to_numpy() == 1).all()
    assert (second.to_numpy() == 2).all()


def test_small_uploads_share_a_few_buffers_and_need_no_event():
    stream = cudaly.Stream()
    rows = cudaly.empty((300, 256), stream=stream)
    with counting_calls() as calls:
        for position, row in enumerate(rows):
            row.copy_from(np.full(256, position, np.float32), stream=stream)
    assert calls["cuEventRecord"] == calls["cuStreamWaitEvent"] == 0
    assert calls["cuMemHostAlloc"] <= 4
    assert (np.arange(300) == rows.to_numpy().T).all()


def test_buffers_are_reused_until_the_cache_is_emptied(cudaly_machine):
    before = cudaly_machine.live().pinned
    with counting_calls() as calls:
        for _ in range(10):
            cudaly.to_device(numbers(100)).to_numpy()
    assert calls["cuMemHostAlloc"] <= 2
    cudaly.empty_cache()
    assert cudaly_machine.live().pinned <= before


def test_a_host_that_runs_ahead_of_its_stream_holds_a_bounded_amount(cudaly_machine):
    host, target = np.ones(8 * MIB, np.uint8), cudaly.empty(8 * MIB, np.uint8)
    before = cudaly_machine.live().pinned
    for _ in range(24):
        target.copy_from(host)
    assert (cudaly_machine.live().pinned - before) * staging.PIECE <= 64 * MIB


@pytest.mark.parametrize("cut", [lambda a: a[:, :1024], lambda a: a[::-1, ::2]], ids=["rows", "strided"])
def test_large_transfers_take_a_small_fixed_amount_of_host_memory(cudaly_machine, cut):
    host = cut(np.arange(10240 * 2048, dtype=np.int32).reshape(10240, 2048))
    out, before = np.empty(host.shape, host.dtype), cudaly_machine.live().pinned
    tracemalloc.start()
    try:
        cudaly.to_device(host).to_numpy(out)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.array_equal(out, host)
    assert peak < host.nbytes / 4
    assert cudaly_machine.live().pinned - before <= 2 * staging.DEPTH


def test_a_stalled_stream_does_not_starve_another(tiny_pieces):
    slow, fast, values = cudaly.Stream(), cudaly.Stream(), numbers(500)
    with ThreadPoolExecutor(2) as pool:
        with stalled(slow):
            late = pool.submit(cudaly.to_device, values, stream=slow)
            prompt = pool.submit(lambda: cudaly.to_device(values, stream=fast).to_numpy(stream=fast))
            assert_same(prompt.result(PATIENCE), values)
            assert not late.done()
        assert_same(late.result(PATIENCE).to_numpy(), values)


@pytest.mark.parametrize("method", ["copy_from", "copy_to"])
def test_ctrl_c_ends_a_large_transfer_and_the_next_one_works(tiny_pieces, method):
    stream, values = cudaly.Stream(), numbers(500)
    array, host = cudaly.to_device(values), values.copy()
    with stalled(stream), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, _thread.interrupt_main).start()
        getattr(array, method)(host, stream=stream)
    array.copy_from(values + 1)
    assert_same(array.to_numpy(), values + 1)
    assert_same(host, values)


@pytest.mark.parametrize("count", [5, 60, 500])
def test_an_awaited_download_has_the_values_of_its_call_and_lets_the_loop_run(tiny_pieces, count):
    stream, array = cudaly.Stream(), cudaly.to_device(numbers(count))

    async def main():
        with stalled(stream):
            arrival = asyncio.create_task(array.to_numpy_async(stream=stream))
            array.fill(0)
            await asyncio.sleep(0.01)
            assert not arrival.done()
        return await arrival

    assert_same(asyncio.run(main()), numbers(count))


def test_a_cancelled_download_keeps_its_buffer_from_others_until_the_copy_has_passed():
    slow, other, array = cudaly.Stream(), cudaly.Stream(), cudaly.to_device(numbers(9))
    with stalled(other):
        with stalled(slow):
            with pytest.raises(TimeoutError):
                asyncio.run(asyncio.wait_for(array.to_numpy_async(stream=slow), 0.01))
            array.to_numpy_async(stream=slow).close()
            ones = cudaly.to_device(np.ones(9), stream=other)
        slow.synchronize()
    assert_same(ones.to_numpy(), np.ones(9))


def test_threads_that_share_a_stream_never_share_staged_bytes():
    stream = cudaly.Stream()

    def round_trips(seed):
        arrays = [cudaly.to_device(np.full(50, seed + turn), stream=stream) for turn in range(30)]
        return [array.to_numpy(stream=stream).tolist() for array in arrays]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(round_trips, [0, 100, 200, 300]))
    assert results == [[[seed + turn] * 50 for turn in range(30)] for seed in (0, 100, 200, 300)]


@pytest.mark.parametrize("after", [0, 2])
@pytest.mark.parametrize("method", ["copy_from", "copy_to"])
@pytest.mark.parametrize(
    ("entry_point", "code", "times", "error"),
    [
        ("cuMemHostAlloc", OUT_OF_MEMORY, 2, cudaly.OutOfMemoryError),
        ("cuMemcpyAsync", UNKNOWN, 1, cudaly.CudaError),
        ("cuEventRecord", UNKNOWN, 1, cudaly.CudaError),
    ],
)
def test_a_failure_part_way_is_typed_and_leaks_nothing(
    cudaly_machine, monkeypatch, entry_point, code, times, error, method, after
):
    monkeypatch.setattr(staging, "PIECE", 64 << 10)
    monkeypatch.setattr(staging, "AT_ONCE", 64 << 10)
    values = numbers(100_000)
    array = cudaly.to_device(values)
    cudaly.empty_cache()
    if entry_point == "cuMemHostAlloc" and method == "copy_from":
        monkeypatch.setattr(staging, "AT_ONCE", MIB)
    cudaly_machine.fail(entry_point, code, after=after, times=times)
    busy = stalled(cudaly.current_stream()) if staging.AT_ONCE == MIB else contextlib.nullcontext()
    with busy, pytest.raises(error):  # on an idle stream, an upload would need only one buffer
        getattr(array, method)(values.copy())
    assert_same(array.to_numpy(), values)


@pytest.mark.parametrize("code", [201, 801])
def test_memory_that_the_driver_will_not_speak_of_is_pageable(code, cudaly_machine):
    cudaly_machine.fail("cuPointerGetAttributes", code, times=100)
    assert cudaly.to_device(np.arange(4)).to_numpy().tolist() == [0, 1, 2, 3]
