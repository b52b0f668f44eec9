"""A wait covers the work queued before the call, no less and no more, whatever is queued or recorded meanwhile."""

import asyncio
import concurrent.futures
import contextlib
import gc
import threading
import time

import numpy as np
import pytest
from support import PATIENCE, awaiting, call, eventually, stalled

import cudaly
from cudaly import Event, Stream
from cudaly._array.transfer import device_copy
from cudaly._core.sync import context_wait, waiting
from cudaly._driver import devices
from cudaly._memory import staging


@pytest.fixture
def begun(monkeypatch):
    """Starts a call on another thread, and returns its future once it has polled in vain."""
    polling, pause_after = threading.Event(), waiting.pause_after
    monkeypatch.setattr(waiting, "pause_after", lambda waited: polling.set() or max(pause_after(waited), 1e-4))

    def begin(function, *arguments):
        polling.clear()
        future = pool.submit(function, *arguments)
        assert polling.wait(PATIENCE)
        return future

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        yield begin


def goes_on(future):
    return not concurrent.futures.wait([future], 0.05).done


def record_by_handle(event, stream):
    call("cuEventRecord", event.handle, stream.handle)


every_event_wait = pytest.mark.parametrize(
    "wait", [Event.synchronize, lambda event: asyncio.run(awaiting(event))], ids=["synchronize", "await"]
)
every_record = pytest.mark.parametrize(
    ("share", "record"),
    [
        (repr, Event.record),
        (repr, record_by_handle),
        (lambda event: event.handle, Event.record),
        (lambda event: event.handle, record_by_handle),
        (Event.ipc_handle, Event.record),
    ],
    ids=["private", "shared meanwhile", "shared", "recorded by others", "interprocess"],
)


@every_event_wait
@every_record
def test_an_earlier_record_does_not_end_a_wait(begun, wait, share, record):
    busy, idle, event = Stream(), Stream(), Event(interprocess=True)
    with stalled(busy):
        event.record(busy)
        share(event)
        waiter = begun(wait, event)
        record(event, idle)
        assert eventually(event.query)
        assert goes_on(waiter)
    waiter.result(PATIENCE)


@every_event_wait
@every_record
def test_a_later_record_does_not_prolong_a_wait(begun, wait, share, record):
    busy, busier, event = Stream(), Stream(), Event(interprocess=True)
    with stalled(busier):
        with stalled(busy):
            event.record(busy)
            share(event)
            waiter = begun(wait, event)
            record(event, busier)
        waiter.result(PATIENCE)
        assert not event.query()


def test_a_handle_stays_the_same_through_a_wait(begun):
    stream = Stream()
    with stalled(stream):
        event = stream.record_event()
        waiter = begun(event.synchronize)
        handle = event.handle
        event.record(stream)
    waiter.result(PATIENCE)
    assert event.handle == handle


@pytest.mark.parametrize("is_shared", [False, True])
def test_elapsed_time_is_that_of_the_records_at_its_call(begun, is_shared):
    stream, other, start, end = Stream(), Stream(), Event(enable_timing=True), Event(enable_timing=True)
    start.record(stream)
    with stalled(other):
        with stalled(stream):
            end.record(stream)
            assert not is_shared or end.handle
            elapsed = begun(start.elapsed_time, end)
            start.record(other)
            end.record(other)
            time.sleep(0.02)
        if is_shared:
            assert "recorded again" in str(elapsed.exception(PATIENCE))
        else:
            assert elapsed.result(PATIENCE) >= 15


def upload_in_a_pin_block(array, stream):
    with cudaly.pin(np.ones(array.shape, np.float32)) as host:
        array.copy_from(host, stream=stream)


def upload_after_a_pinned_download(array, stream):
    pinned = cudaly.pinned_empty(array.shape)
    array.copy_to(pinned, stream=stream)
    cudaly.to_device(pinned.view(">f4"))


@pytest.mark.parametrize(
    "copy",
    [
        upload_in_a_pin_block,
        upload_after_a_pinned_download,
        lambda array, stream: array.to_numpy(stream=stream),
        lambda array, stream: asyncio.run(array.to_numpy_async(stream=stream)),
    ],
    ids=["pin", "pageable after pinned", "to_numpy", "to_numpy_async"],
)
def test_a_copy_does_not_wait_for_later_work(begun, monkeypatch, copy):
    monkeypatch.setattr(staging, "PIECE", 64)
    monkeypatch.setattr(staging, "AT_ONCE", 1024)
    stream, later, other, array = Stream(), Stream(), Stream(), cudaly.zeros(512)
    with stalled(later):
        with stalled(stream):
            copying = begun(copy, array, stream)
            stream.wait_stream(later)
            other.wait_stream(stream)  # which records the stream's own event
        copying.result(PATIENCE)


@pytest.mark.parametrize("stream_count", [1, 12])
def test_cancelled_downloads_pin_a_bounded_amount(cudaly_machine, monkeypatch, stream_count):
    monkeypatch.setattr(staging, "_ALLOWANCE", 4 << 16)
    streams, values = [Stream() for _ in range(stream_count)], np.arange(1 << 14, dtype=np.float32)
    array = cudaly.to_device(values)
    cudaly.synchronize()
    cudaly.empty_cache()

    async def retry():
        for stream in streams * (12 // stream_count):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(array.to_numpy_async(stream=stream), 0.001)
            array.to_numpy_async(stream=stream).close()

    with contextlib.ExitStack() as stalls:
        for stream in streams:
            stalls.enter_context(stalled(stream))
        before = cudaly_machine.live().pinned
        asyncio.run(retry())
        assert cudaly_machine.live().pinned - before <= 4
        assert (array.to_numpy() == values).all()
        last = array.to_numpy_async(stream=streams[0])
        array.fill(0)
    assert (asyncio.run(last) == values).all()


def test_a_small_download_is_queued_at_once_however_many_are_in_flight(begun, monkeypatch):
    monkeypatch.setattr(staging, "_ALLOWANCE", 0)
    stream, array = Stream(), cudaly.full(4, 1, np.float32)
    with stalled(stream):
        copying = begun(lambda: array.to_numpy(stream=stream))
        array.fill(2, stream=stream)
    assert copying.result(PATIENCE).tolist() == [1] * 4


def test_an_awaited_download_needs_no_room_on_the_device(monkeypatch):
    def full(*_):
        raise cudaly.OutOfMemoryError("full")

    monkeypatch.setattr(staging, "_ALLOWANCE", 0)
    monkeypatch.setattr(device_copy, "clone", full)
    array = cudaly.full(4, 1, np.float32)
    download = array.to_numpy_async()
    array.fill(2)
    assert asyncio.run(download).tolist() == [1] * 4


@contextlib.contextmanager
def capture_elsewhere():
    """Returns the calls that begin another thread's capture, and have it end after some seconds."""
    entered, lengths = threading.Event(), concurrent.futures.Future()

    def capture():
        with cudaly.capture(Stream()):
            entered.set()
            time.sleep(lengths.result(PATIENCE))

    thread = threading.Thread(target=capture)
    yield lambda: (thread.start(), entered.wait(PATIENCE)), lengths.set_result
    thread.join()


def test_a_timeout_of_zero_does_not_wait_for_a_capture(monkeypatch):
    monkeypatch.setattr(context_wait, "_CAPTURE_TIMEOUT", 2 * PATIENCE)
    with capture_elsewhere() as (begin, end_after):
        begin()
        with pytest.raises(cudaly.CaptureError):
            cudaly.synchronize(timeout=0)
        end_after(0)


def test_a_capture_that_begins_as_a_device_wait_does_gets_time_to_end(cudaly_machine, monkeypatch):
    monkeypatch.setattr(context_wait, "_CAPTURE_TIMEOUT", PATIENCE)
    stream, can_record = Stream(), devices.can_record_context
    with capture_elsewhere() as (begin, end_after):

        def just_before_the_record():
            monkeypatch.setattr(devices, "can_record_context", can_record)
            begin()
            end_after(0.05)
            return can_record()

        monkeypatch.setattr(devices, "can_record_context", just_before_the_record)
        stream.device.synchronize()
        assert devices.can_record_context is can_record


def test_a_callback_s_error_is_logged_if_nobody_asks_for_it(caplog):
    stream = Stream()
    with stalled(stream):
        future = stream.when_done(lambda: 1 / 0)
        with pytest.raises(TimeoutError):
            future.result(0)
        del future
    assert eventually(lambda: caplog.records)
    (record,) = caplog.records
    assert (record.name, record.levelname, record.exc_info[0]) == ("cudaly", "ERROR", ZeroDivisionError)


@pytest.mark.parametrize("ask", ["result", "exception"])
def test_a_callback_s_error_is_not_logged_once_it_has_been_seen(caplog, ask):
    stream = Stream()
    with contextlib.suppress(ZeroDivisionError):
        getattr(stream.when_done(lambda: 1 / 0), ask)(PATIENCE)
    stream.when_done(int).result(PATIENCE)
    gc.collect()
    assert not caplog.records
