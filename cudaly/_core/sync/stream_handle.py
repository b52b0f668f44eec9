"""A driver stream: where events are recorded, and where one stream is made to wait for another.

Several `Stream` objects may share one handle. Each driver call runs with the stream's context current.
"""

from cudaly._core.contexts import handle
from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.contexts.handle import Handle
from cudaly._core.support import cpython
from cudaly._core.sync.capture import join_capture, prepare_captured_wait
from cudaly._core.sync.clock import VectorTime
from cudaly._core.sync.event_handle import FOREIGN_CAPTURE, UNTIMED, EventHandle, adopt_event
from cudaly._core.sync.timeline import LEGACY, PER_THREAD, Timeline, borrowed_timeline, borrowed_timelines
from cudaly._driver import calls, streams

_NON_BLOCKING = streams.NON_BLOCKING  # a C integer when compiled
_default_handles: list["StreamHandle | None"] = []
_own_timelines: dict[int, Timeline] = {}  # by handle, to recognise a stream that comes back through another library


class StreamHandle(Handle):
    __slots__ = ("lender", "_timeline", "_thread")

    lender: object  # keeps a borrowed stream alive
    _timeline: Timeline
    _thread: int  # for the per-thread stream, the thread that `_timeline` belongs to; otherwise 0

    def __str__(self) -> str:
        return str(self._timeline)

    def destroy(self) -> None:
        timeline = self._timeline
        is_captured = timeline.is_in_foreign_capture()
        if not is_captured:
            timeline.close()
        if is_captured or timeline.users:
            handle.try_later(self)
            return
        _own_timelines.pop(self.value, None)
        calls.stream_destroy(self, self.value)

    def timeline(self) -> Timeline:
        if self._thread and self._thread != cpython.thread_serial():
            return self._timeline_here()
        return self._timeline

    def is_idle(self) -> bool:
        if self._thread or not self.context.handle:
            return not self.context.exists() or self.timeline().is_idle()
        return self._timeline.is_idle()

    def record_event(self, flags: int) -> EventHandle:
        """A new event after the work that is queued so far."""
        timeline = self.timeline() if self._thread else self._timeline
        vector_time, capture = _time_of(timeline), self._capture(timeline)
        timeline.occupy(capture)
        try:
            previous = self.enter()
            try:
                event = adopt_event(self.context, calls.event_create_recorded(self, flags, self.value))
            finally:
                calls.leave(previous)
        finally:
            timeline.users -= 1
        _note_record(event, vector_time, capture)
        return event

    def record_for_host(self) -> EventHandle:
        """`record_event` for one wait on the host. Once that has ended, pass the event to `Timeline.keep_spare`."""
        timeline = self._timeline
        event, timeline.spare = timeline.spare, None
        if event is None:
            return self.record_event(UNTIMED)
        self.record(event)
        return event

    def record(self, event: EventHandle) -> None:
        timeline = self.timeline() if self._thread else self._timeline
        vector_time, capture = _time_of(timeline), self._capture(timeline)
        timeline.occupy(capture)
        try:
            event.vector_time = None
            previous = self.enter()
            try:
                calls.event_record(self, event.value, self.value)
            finally:
                calls.leave(previous)
        finally:
            timeline.users -= 1
        _note_record(event, vector_time, capture)

    def wait(self, event: EventHandle) -> None:
        """Make later work wait for `event`. The user's waits and those of automatic ordering both come here."""
        timeline = self.timeline() if self._thread else self._timeline
        if event.capture is not None or timeline.capture is not None:
            prepare_captured_wait(timeline, self, event)
        else:
            timeline.refuse_in_foreign_capture()
        vector_time = event.vector_time
        timeline.occupy(event.capture)
        try:
            previous = self.enter()
            try:
                calls.stream_wait_event(self, self.value, event.value)
            finally:
                calls.leave(previous)
        finally:
            timeline.users -= 1
        if vector_time is not None:
            timeline.note_wait(vector_time)

    def wait_stream(self, other: "StreamHandle") -> None:
        """Make later work wait for all that `other` has queued so far."""
        if other is not self and (other.context.handle or other.context.exists()):
            timeline = other.timeline()
            if timeline.is_captured():
                event = other.record_event(UNTIMED)
            else:
                timeline.occupy(None)
                try:
                    event = timeline.record_tail()
                finally:
                    timeline.users -= 1
            self.wait(event)

    def expose(self) -> int:
        """Return the `CUstream` for use outside cudaly. From now on another library may be capturing the stream."""
        self._timeline.is_exposed = True
        return self.value

    def _timeline_here(self) -> Timeline:
        return borrowed_timeline(self.context, self.value, cpython.thread_serial())

    def _capture(self, timeline: Timeline) -> object:
        if timeline.capture is not None:
            return join_capture(timeline, self)
        if not timeline.is_exposed or not timeline.is_in_foreign_capture():
            return None
        if timeline.value == LEGACY:  # which takes no part in any capture
            timeline.refuse_in_foreign_capture()
        return FOREIGN_CAPTURE

    def enter(self) -> int:
        """Make the context current, and return what `calls.leave` needs to undo that."""
        return calls.enter(self.context.handle or self.context.activate())


def create_stream(context: Context, is_blocking: bool, priority: int, name: str | None) -> StreamHandle:
    stream = _blank_handle(Timeline(context, 0, True), None)
    stream._timeline.name = name
    previous = stream.enter()
    try:
        stream.own(calls.stream_create(context, 0 if is_blocking else _NON_BLOCKING, priority))
        stream._timeline.value = stream.value
        _own_timelines[stream.value] = stream._timeline
    finally:
        calls.leave(previous)
    return stream


def default_handle(primary: Context) -> StreamHandle:
    stream = cpython.item(_default_handles, primary.index)
    return _make_default_handle(primary) if stream is None else stream


def borrowed_handle(context: Context, value: int, lender: object) -> StreamHandle:
    if value == LEGACY:
        return default_handle(context)
    if value == PER_THREAD:
        serial = cpython.thread_serial()
        stream = _blank_handle(borrowed_timeline(context, value, serial), lender)
        stream._thread = serial
        return stream
    timeline = _own_timelines.get(value)
    if timeline is None:
        with ContextGuard(context):  # a handle can be reused, but not an id
            timeline = borrowed_timeline(context, value, streams.stream_id(f"stream {value:#x}", value))
    return _blank_handle(timeline, lender)


def known_timelines() -> list[Timeline]:
    """The timelines of cudaly's own streams, of the default streams that have been used, and of borrowed streams."""
    defaults = [stream.timeline() for stream in _default_handles if stream is not None and stream.context.handle]
    return [*_own_timelines.copy().values(), *defaults, *borrowed_timelines()]


def _make_default_handle(primary: Context) -> StreamHandle:
    while len(_default_handles) <= primary.index:
        _default_handles.append(None)
    fresh = _blank_handle(Timeline(primary, LEGACY, True), None)
    stream = _default_handles[primary.index] = _default_handles[primary.index] or fresh  # another thread may be first
    return stream


def _time_of(timeline: Timeline) -> VectorTime | None:
    return None if timeline.tick <= timeline.clock.finished else timeline.vector_time()


def _note_record(event: EventHandle, vector_time: VectorTime | None, capture: object) -> None:
    event.vector_time = vector_time if capture is None else None
    event.capture = capture


def _blank_handle(timeline: Timeline, lender: object) -> StreamHandle:
    stream = StreamHandle.__new__(StreamHandle)
    stream.prepare(timeline.context)
    stream.value = timeline.value
    stream.lender = lender
    stream._timeline = timeline
    stream._thread = 0
    return stream
