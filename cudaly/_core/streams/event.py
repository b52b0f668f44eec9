"""Events: points in a stream's work that other streams and the host can wait for."""

from __future__ import annotations

from collections.abc import Generator
from typing import NoReturn

from cudaly._core.contexts import scope
from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.devices.device import Device, current_device, device_at, named_device
from cudaly._core.streams.streamlike import resolve_stream
from cudaly._core.support import arguments, cpython
from cudaly._core.sync import waiting
from cudaly._core.sync.event_handle import BLOCKING, INTERPROCESS, UNTIMED, EventHandle, adopt_event, create_event
from cudaly._core.sync.stream_handle import StreamHandle, create_stream
from cudaly._driver import calls, streams
from cudaly.errors import CudaError, InvalidDeviceError
from cudaly.protocols import DeviceLike, StreamLike

_UNTIMED = UNTIMED  # a C constant when compiled


class Event:
    """A point in a stream's work. It belongs to the device of the stream that first records it.

    Until it is recorded it counts as complete. Creating one does not start the driver. `enable_timing` allows
    `elapsed_time`, and `interprocess` allows `ipc_handle`. With `blocking`, `synchronize` sleeps between polls from the
    start, instead of spinning at first.
    """

    __slots__ = ("_handle", "_context", "_flags", "_closed", "_is_exposed", "_records", "__weakref__")

    _handle: EventHandle | None
    _context: Context | None
    _flags: int
    _closed: bool
    _is_exposed: bool  # other code has the `CUevent`, so it cannot be replaced, and may be recorded unseen
    _records: int  # how often an exposed event has been recorded

    def __init__(self, *, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        if enable_timing and interprocess:
            raise ValueError("An interprocess event cannot have enable_timing=True. Use one event for each purpose.")
        self._prepare(0 if enable_timing else _UNTIMED)
        if blocking:
            self._flags |= BLOCKING
        if interprocess:
            self._flags |= INTERPROCESS

    @classmethod
    def from_ipc_handle(cls, device: DeviceLike, handle: bytes) -> Event:
        """Open an event that another process exported with `ipc_handle`. The exported event must outlive this one."""
        if not isinstance(handle, bytes | bytearray | memoryview):
            raise TypeError(f"handle must be the bytes from Event.ipc_handle(), not {arguments.short_repr(handle)}.")
        exported = bytes(handle)
        if len(exported) != streams.IPC_HANDLE_BYTES:
            raise ValueError(f"handle must be the 64 bytes from Event.ipc_handle(), not {len(exported)} bytes.")
        context = named_device(device)._context
        scope.activate()
        event = _blank_event(UNTIMED | INTERPROCESS)
        event._is_exposed = True
        with ContextGuard(context):
            event._bind(adopt_event(context, streams.event_import(context, exported)))
        return event

    @property
    def device(self) -> Device | None:
        """The event's device, or `None` until it is first recorded."""
        return None if self._context is None else device_at(self._context.index)

    @property
    def handle(self) -> int:
        """The driver's `CUevent`: 0 until the event is first recorded."""
        event = self._open_handle()
        return 0 if event is None else self._expose(event).value

    def record(self, stream: StreamLike | None = None) -> None:
        """Record the event after the work queued so far on `stream`, by default the current one."""
        self._record_on(resolve_stream(stream))

    def wait(self, stream: StreamLike | None = None) -> None:
        """Make later work on `stream`, by default the current one, wait for this event. The host does not wait."""
        self._make_wait(resolve_stream(stream))

    def query(self, /) -> bool:
        """Whether the recorded work has finished. This does not wait."""
        scope.activate()
        event = self._open_handle()
        return event is None or event.is_reached()

    def synchronize(self, *, timeout: float | None = None) -> None:
        """Wait on the host for the recorded work. Raises `TimeoutError` after `timeout` seconds."""
        limit = None if timeout is None else arguments.seconds(timeout)
        scope.activate()
        event = self._open_handle()
        if event is not None and not event.is_reached():
            held = self._hold(event)
            try:
                waiting.wait(held, limit, held, not self._flags & BLOCKING)
            finally:
                held.holds -= 1

    def elapsed_time(self, end: Event) -> float:
        """The milliseconds from this event to `end`. Both need `enable_timing=True`. This waits for both."""
        return self._time_until(as_event(end))

    def ipc_handle(self) -> bytes:
        """Export an `interprocess` event, as bytes for `from_ipc_handle` in another process.

        An event that has not been recorded yet is bound to the current device.
        """
        scope.activate()
        event = self._open_handle()
        if not self._flags & INTERPROCESS:
            raise CudaError(f"{self!r} cannot be shared. Create it with Event(interprocess=True).")
        context = current_device()._context if event is None else event.context
        with ContextGuard(context):
            if event is None:
                event = self._bind(create_event(context, self._flags))
            return streams.event_export(event, self._expose(event).value)

    def close(self) -> None:
        """Free the event now. Waits that have begun are not affected."""
        self._closed = True
        self._handle = None

    def __await__(self) -> Generator[object, None, None]:
        scope.activate()
        event = self._open_handle()
        if event is not None and not event.is_reached():
            from cudaly._core.sync import poller  # which imports asyncio

            held = self._hold(event)
            try:
                yield from poller.event_reached(held).__await__()
            finally:
                held.holds -= 1

    def __repr__(self) -> str:
        place = "unrecorded" if self._context is None else f"on {self._context}"
        return f"<Event {place}{', closed' if self._closed else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Event cannot be pickled or copied. To share one between processes, use ipc_handle().")

    def _prepare(self, flags: int) -> None:
        self._handle = None
        self._context = None
        self._flags = flags
        self._closed = self._is_exposed = False
        self._records = 0

    def _open_handle(self) -> EventHandle | None:
        if self._closed:
            raise arguments.closed_error(self, "Event")
        return self._handle

    def _bind(self, event: EventHandle) -> EventHandle:
        """Make `event` this object's handle, unless another thread has set one meanwhile."""
        bound = self._open_handle()
        if bound is not None:
            return bound
        self._handle = event
        self._context = event.context
        return event

    def _record_on(self, stream: StreamHandle) -> None:
        event = self._open_handle()
        if event is None:
            fresh = stream.record_event(self._flags)
            event = self._bind(fresh)
            if event is fresh:
                return
        if event.context.handle != stream.context.handle:
            raise InvalidDeviceError(
                f"Cannot record {event} on {stream}: an event stays with the device and context that first "
                "recorded it. Use a new Event."
            )
        if self._is_exposed:
            self._records += 1
            stream.record(event)
            event.vector_time = None
        elif event.holds or event.capture is not None or stream._timeline.capture is not None:
            # Use a new `CUevent`. Otherwise another thread's wait for the old record could join a capture.
            self._handle = stream.record_event(self._flags)
        else:
            stream.record(event)

    def _hold(self, event: EventHandle) -> EventHandle:
        """An event that stays at the present record, until the caller decrements its `holds`."""
        held = _follower(event) if self._is_exposed and not event.is_reached() else event
        held.holds += 1
        return held

    def _expose(self, event: EventHandle) -> EventHandle:
        if event.holds and not self._is_exposed:
            # Waits under way keep their handle, but with a follower's `CUevent`, since the original has the timestamp.
            held, event = event, _follower(event)
            held.value, event.value = event.value, held.value
            self._handle = event
        self._is_exposed = True
        event.vector_time = None  # others may record it, so its completion no longer shows which work has finished
        return event

    def _make_wait(self, stream: StreamHandle) -> None:
        event = self._open_handle()
        if event is not None:
            stream.wait(event)

    def _time_until(self, other: Event) -> float:
        first, last = self._timed_handle("start"), other._timed_handle("end")
        if first.context.handle != last.context.handle:
            raise InvalidDeviceError(
                f"Cannot time from {first} to {last}: they are on different devices or contexts. "
                "Record both on one device."
            )
        records, first_value, last_value = self._records + other._records, first.value, last.value
        scope.activate()
        first_held, last_held = self._hold(first), other._hold(last)
        try:
            if not first_held.is_reached():
                waiting.wait(first_held, None, first_held, not self._flags & BLOCKING)
            if not last_held.is_reached():
                waiting.wait(last_held, None, last_held, not other._flags & BLOCKING)
            if first.value != first_value:  # `_expose` has moved the `CUevent` to another handle
                first = self._timed_handle("start")
            if last.value != last_value:
                last = other._timed_handle("end")
            if self._records + other._records != records:
                raise CudaError(
                    "An event whose handle has been exported was recorded again during elapsed_time(), so its time "
                    "is lost. Use a new Event for each measurement."
                )
            previous = calls.enter(first.context.handle)
            try:
                return calls.event_elapsed_time(first, first.value, last.value)
            finally:
                calls.leave(previous)
        finally:
            first_held.holds -= 1
            last_held.holds -= 1

    def _timed_handle(self, role: str) -> EventHandle:
        event = self._open_handle()
        if self._flags & _UNTIMED:
            raise CudaError(f"The {role} event has no timing. Create it with Event(enable_timing=True).")
        if event is None:
            raise CudaError(f"The {role} event has not been recorded. Call its record() before elapsed_time().")
        return event


cpython.publish(Event, b"cudaly.Event", "(*, enable_timing=False, blocking=False, interprocess=False)")


def as_event(event: object) -> Event:
    if not isinstance(event, Event):
        raise TypeError(f"{arguments.short_repr(event)} is not a cudaly.Event.")
    return event


def recorded_event(stream: StreamHandle) -> Event:
    event = _blank_event(_UNTIMED)
    event._bind(stream.record_event(_UNTIMED))
    return event


def _follower(event: EventHandle) -> EventHandle:
    """A new event just after the present record of `event`. A stream's wait, unlike a poll, ignores later records."""
    stream = create_stream(event.context, False, 0, "event's wait")
    stream.wait(event)
    return stream.record_event(_UNTIMED)


def _blank_event(flags: int) -> Event:
    event = Event.__new__(Event)
    event._prepare(flags)
    return event
