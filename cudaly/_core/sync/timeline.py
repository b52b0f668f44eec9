"""The work that cudaly has queued on one driver stream, and what that work is known to come after.

To record an event after each operation, and wait at each change of stream, would cost driver calls that are seldom
needed. So an operation only takes a tick (see clock.py) on its stream's `Timeline`. Events carry vector times, so each
wait that a stream makes, the user's too, tells its timeline which ticks of other streams it now follows. `comes_after`
then shows most waits to be needless. For the rest, `event_after` records an event late, at the stream's tail.

- Memory refers to timelines, not streams, so a timeline may outlive its stream. Recording late needs a stream that
  still exists. The timelines of such streams are *lazy*: a default stream, one that `lender` keeps alive, or one of
  cudaly's own, whose tail `close` records first. On any other stream, an event is recorded after each operation.
- A driver call on the stream is counted in `users`, normally by `occupy`. A capture that begins meanwhile waits for the
  call, and the stream is not destroyed under it.
- Another library can capture any stream whose handle it knows, and nothing tells cudaly. Default and borrowed streams
  are *exposed* in this way from the start, and others by `StreamHandle.expose`. The driver is asked before each use of
  an exposed stream, and a call that would enter or invalidate that capture is refused or put off.
"""

import contextlib
import functools
import weakref

from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.sync.clock import Clock, Dependency, VectorTime, next_tick
from cudaly._core.sync.event_handle import UNTIMED, EventHandle, adopt_event, create_event
from cudaly._driver import calls
from cudaly.errors import CaptureError, CudaError, FatalDeviceError

# The driver's special handles. Each means "of the current context", and PER_THREAD also "of the calling thread".
LEGACY = 1
PER_THREAD = 2
WHOLE_CONTEXT = 0  # ours: stands for every stream of a context

closed_while_freeing: dict[Context, int] = {}
"""For each context, the last tick at which one of its streams was destroyed with frees still queued."""

_LEGACY, _WHOLE_CONTEXT = LEGACY, WHOLE_CONTEXT  # C integers when compiled
_MAX_SEEN = 128  # forgetting a stream costs a needless wait at worst
# Shared until a stream first waits, as most never do.
_NOTHING_SEEN: dict[Clock, int] = {}
_NO_DEPENDENCIES: list[Dependency] = []
_borrowed: dict[object, weakref.ref["Timeline"]] = {}


class Timeline:
    def __init__(self, context: Context, value: int, is_lazy: bool) -> None:
        self.context = context
        self.value = value
        self.name: str | None = None
        self.lender: object = None  # keeps a borrowed stream alive, if its timeline is lazy
        self.clock = Clock(context)
        self.is_lazy = is_lazy
        self.is_closed = False
        self.capture: object = None  # while it is set, new work on the stream is captured or refused
        self._is_paused = False  # by that capture, once earlier calls have returned: `_event` is then the tail
        self.is_exposed = value != _WHOLE_CONTEXT  # a new stream of ours has no handle yet
        self.is_lent = False  # other libraries queue work here that arrays must outlive
        self.has_printed = False  # a kernel may have left text with the driver
        self.users = 0  # calls under way that use `value`; a capture or the stream's destruction waits for them
        self.tick = 0  # of the last operation, or the last wait that added a dependency
        self.worked = 0  # of the last operation
        self.freed = 0  # of the last free of an allocation
        self._seen = _NOTHING_SEEN  # the latest tick of each clock that is known to come first
        self._dependencies = _NO_DEPENDENCIES  # the same, in the order in which they were added
        self._vector_time: VectorTime | None = None
        self._event: EventHandle | None = None
        self.spare: EventHandle | None = None  # of a wait on the host that has ended, for the next

    def __str__(self) -> str:
        if self.value == WHOLE_CONTEXT:
            return str(self.context)
        if self.value == LEGACY:
            return f"the default stream of {self.context}"
        if self.value == PER_THREAD:
            return f"the per-thread stream of {self.context}"
        return f"stream {hex(self.value) if self.name is None else repr(self.name)} of {self.context}"

    def occupy(self, capture: object) -> None:
        """Add a call to `users`, which the caller must decrement. Raises if another capture has the stream."""
        # No call comes between the test and the count, so a capture that begins later waits for the caller.
        if self.capture is not None and self.capture is not capture:
            raise self.refusal(self.capture)
        self.users += 1

    def refusal(self, capture: object) -> CaptureError:
        return CaptureError(
            f"Cannot use {self} here: other code has begun {capture}, which would capture this work or be "
            "invalidated by it. Use another stream, or wait until that capture has ended."
        )

    def advance(self) -> None:
        """Count an operation that has just been queued."""
        self.tick = self.worked = next_tick()
        if not self.is_lazy:
            self._record_now()

    def count_free(self) -> None:
        self.tick = self.freed = next_tick()

    def is_freeing(self) -> bool:
        """Whether the free of a dropped allocation may still be queued on this stream."""
        return not self.clock.has_finished(self.freed)

    def vector_time(self) -> VectorTime | None:
        """The present point, or `None` if all the tracked work is known to have finished."""
        if self.tick <= self.clock.finished:
            return None
        vector_time = self._vector_time
        if vector_time is None or vector_time.tick != self.tick:
            vector_time = self._vector_time = VectorTime(self.clock, self.tick, self._dependencies)
        return vector_time

    def comes_after(self, clock: Clock, tick: int) -> bool:
        """Whether work that is queued now is known to follow that tick of that clock."""
        return clock is self.clock or clock.has_finished(tick) or self._seen.get(clock, 0) >= tick

    def note_wait(self, vector_time: VectorTime) -> None:
        """Note that a wait for `vector_time` has just been queued, so later work comes after all that it covers."""
        if self.comes_after(vector_time.clock, vector_time.tick):
            return
        now = next_tick()
        for dependency in vector_time.dependencies_since(self._seen.get(vector_time.clock, 0)):
            if not self.comes_after(dependency.clock, dependency.tick):
                self._remember(dependency.clock, dependency.tick, now)
        self._remember(vector_time.clock, vector_time.tick, now)
        self.tick = max(self.tick, now)

    def is_in_foreign_capture(self) -> bool:
        """Ask the driver whether another library is capturing the stream, which must still exist."""
        if not self.is_exposed or self.capture is not None or not self.context.handle:
            return False
        previous = calls.enter(self.context.handle)
        try:
            return calls.stream_is_capturing(self, self.value)
        finally:
            calls.leave(previous)

    def is_captured(self) -> bool:
        return self.capture is not None or (self.is_exposed and self.is_in_foreign_capture())

    def refuse_in_foreign_capture(self) -> None:
        if self.is_exposed and self.is_in_foreign_capture():
            raise _foreign_capture_error(self)

    def is_idle(self) -> bool:
        """Ask the driver whether all queued work has finished. The stream must still exist."""
        if self.capture is not None:
            raise CaptureError(
                f"Cannot query, synchronize or await {self} during {self.capture}: captured work does not run. "
                "Do that after the capture, once the graph has been replayed."
            )
        self.refuse_in_foreign_capture()
        vector_time = None if self.tick <= self.clock.finished else self.vector_time()
        self.occupy(None)
        try:
            previous = calls.enter(self.context.handle)
            try:
                is_idle = calls.stream_query(self, self.value)
            finally:
                calls.leave(previous)
        finally:
            self.users -= 1
        if is_idle and vector_time is not None:
            vector_time.finish()
        return is_idle

    def is_open_stream_of(self, context: Context) -> bool:
        """Whether cudaly may queue work here without holding the stream, as long as it counts itself in `users`."""
        if not self.is_lazy or self.is_closed or self.capture is not None:
            return False
        return self.value != _WHOLE_CONTEXT and self.context is context

    def poll(self) -> None:
        """Find out, without waiting, whether the tracked work has finished."""
        if self.is_open_stream_of(self.context):
            self.users += 1
            try:
                self.is_idle()
            finally:
                self.users -= 1
        elif self._event is not None:
            self._event.is_reached()

    def poll_if_alive(self) -> None:
        """`poll` that ignores a fault, for a caller that may be working for another device."""
        with contextlib.suppress(FatalDeviceError):
            self.poll()

    def event_after(self, tick: int) -> EventHandle | None:
        """An event that is reached only after the operation with this tick, or `None` if that has finished."""
        if self.clock.has_finished(tick):
            return None
        event = self._event
        is_sealed = self.is_closed or self._is_paused
        if is_sealed or (event is not None and event.vector_time is not None and event.vector_time.tick >= tick):
            return event
        self.users += 1
        try:
            event = self.record_tail()
        finally:
            self.users -= 1
        if self.value == _LEGACY:
            self.clock.event = event
        return event

    def held_event_after(self, tick: int) -> EventHandle | None:
        """`event_after` for the host to wait for: it is never recorded again."""
        return _held(self.event_after(tick))

    def record_tail(self) -> EventHandle:
        """An event after all that is queued. Streams may share it: recording it again only makes a wait cover more."""
        self.refuse_in_foreign_capture()
        return self._record_tail()

    def is_shared(self) -> bool:
        """Whether a library on another thread could begin to capture it just after cudaly has checked."""
        return self.is_exposed and self.value != LEGACY

    def last_event(self, unless_idle: bool) -> EventHandle | None:
        """An event after all that is queued, or else the last one recorded, where a new record could harm a capture."""
        if not self.is_open_stream_of(self.context) or self.is_shared():
            return None if self._event is None or self._event.is_reached() else _held(self._event)
        self.users += 1
        try:
            if self.is_captured() or (unless_idle and self.is_idle()):
                return None
            vector_time = self.vector_time()
            with ContextGuard(self.context):
                event = adopt_event(self.context, calls.event_create_recorded(self, UNTIMED, self.value))
        finally:
            self.users -= 1
        event.vector_time = vector_time
        return event

    def keep_spare(self, reached: EventHandle) -> None:
        """Only cudaly's own streams do, since the others are never closed."""
        if self.is_lazy and self.value > _LEGACY and self.lender is None and not self.is_closed:
            self.spare = reached

    def pause(self) -> None:
        """Record the stream's tail, which cannot be recorded from the start of a capture until `resume`."""
        if self.is_exposed:  # for another library's work, which an import in the capture may have to follow
            self.advance()
        self._event = self.event_after(self.worked) if self.worked else None
        self._is_paused = True

    def resume(self) -> None:
        self.capture, self._is_paused = None, False
        if self.value == LEGACY:
            self._event = None

    def close(self) -> None:
        """The stream is about to be destroyed, so this is the last chance to record its tail."""
        if self.is_lent:
            self.advance()
        if self.worked:
            self.event_after(self.worked)
            self.context.unseen = next_tick()  # frees may be queued here, and nobody may keep this timeline
        if self.is_freeing():
            closed_while_freeing[self.context] = next_tick()
        self.is_closed, self.spare = True, None

    def _record_tail(self) -> EventHandle:
        vector_time = self.vector_time()
        event = self.clock.event if isinstance(self.clock.event, EventHandle) else self._event
        self.users += 1
        try:
            previous = calls.enter(self.context.handle)
            try:
                if event is None or event.holds:
                    event = create_event(self.context, UNTIMED)
                calls.event_record(self, event.value, self.value)
            finally:
                calls.leave(previous)
        finally:
            self.users -= 1
        if event.vector_time is None or (vector_time is not None and vector_time.tick > event.vector_time.tick):
            event.vector_time = vector_time
        if event is not self._event and self.value > _LEGACY and not self._is_covered(vector_time):
            self._event = event  # not on timelines that last for ever, where it would never be freed
        return event

    def _record_now(self) -> None:
        try:
            self._record_tail()
        except CudaError:
            # Later is too late: the stream may be gone, and on another thread its handle may mean another stream.
            with contextlib.suppress(CudaError):
                self._record_tail()
            raise

    def _remember(self, clock: Clock, tick: int, now: int) -> None:
        if self._dependencies is _NO_DEPENDENCIES or len(self._dependencies) >= 2 * min(len(self._seen) + 2, _MAX_SEEN):
            self._prune_dependencies()
        self._seen[clock] = tick
        self._dependencies.append(Dependency(clock, tick, now))

    def _prune_dependencies(self) -> None:
        """Keep only the dependencies that still matter. The list is new, since vector times share the old one."""
        useful = [
            dependency
            for dependency in self._dependencies
            if self._seen.get(dependency.clock) == dependency.tick
            and not dependency.clock.has_finished(dependency.tick)
        ][-_MAX_SEEN:]
        self._seen = {dependency.clock: dependency.tick for dependency in useful}
        self._dependencies = useful

    def _is_covered(self, vector_time: VectorTime | None) -> bool:
        """Whether another thread has meanwhile recorded an event at a later point."""
        kept = self._event
        return (
            kept is not None
            and kept.vector_time is not None
            and (vector_time is None or kept.vector_time.tick > vector_time.tick)
        )


def borrowed_timeline(context: Context, value: int, identity: object) -> Timeline:
    """The one timeline of a stream that is not cudaly's, however often it is borrowed."""
    key, fresh = (context.index, value, identity), Timeline(context, value, False)
    while (timeline := _borrowed.setdefault(key, weakref.ref(fresh, functools.partial(_borrowed.pop, key)))()) is None:
        _borrowed.pop(key, None)  # the collector has yet to do so
    return timeline


def borrowed_timelines() -> list[Timeline]:
    return [timeline for reference in list(_borrowed.values()) if (timeline := reference()) is not None]


def _held(event: EventHandle | None) -> EventHandle | None:
    if event is not None:
        event.holds = 1
    return event


def _foreign_capture_error(timeline: Timeline) -> CaptureError:
    captured = "a blocking stream, which it is ordered against" if timeline.value == LEGACY else "it"
    return CaptureError(
        f"Cannot use {timeline}, or wait for its work, while another library is capturing {captured}. cudaly could "
        "not order that graph's replays or keep their memory alive. Use another stream, do this after that capture, "
        "or capture both libraries' work with cudaly.capture() under share_stream()."
    )
