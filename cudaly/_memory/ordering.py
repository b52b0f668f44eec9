"""Automatic ordering: each operation says what it reads and writes, and its stream waits for conflicting work.

Every driver call that touches an array's memory stands inside `Operation(stream, reads=..., writes=...)`, or between
`begin` and `end` on the hot path. `begin` claims the regions' histories against other threads, and has `History.order`
queue the waits. `end` takes a tick (`_core/sync/clock.py`), records the uses and releases the claims. Other threads
that need those histories are held up in between, so the host must never wait there. During a graph capture, `begin` and
`end` defer to `_memory/capture.py`.

Another library's work is an `OpenOperation`, which holds no claim while that library runs.
"""

import contextlib
from collections.abc import Iterator, Sequence

from cudaly._core.support import cpython
from cudaly._core.sync import clock, waiting
from cudaly._core.sync.capture import current_capture, open_captures
from cudaly._core.sync.event_handle import EventHandle
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._core.sync.timeline import Timeline
from cudaly._driver import calls, interrupts
from cudaly._memory import deferred, unchecked
from cudaly._memory.capture import MemoryCapture, capture_for
from cudaly._memory.footprint import detached, overlap
from cudaly._memory.history import History, Use, pause_for_claim
from cudaly._memory.region import Region
from cudaly.errors import ClosedError

_SAME_CONTEXT = -1  # from `calls.enter`, if it has switched nothing
_CAPTURED = -3  # from `begin`, in place of a context
_NO_REGIONS: list[Region] = []
_WITHDRAWN = "This array is in a channel's slot, whose `with` statement has ended. Copy it inside that statement."

_open_captures, _printing_contexts = open_captures, waiting.printing_contexts
_open_operations: list["OpenOperation"] = []
_catching_up: set[int] = set()  # the threads that are in `_catch_up`
_is_enabled = True


class Operation:
    """`begin` and `end` as a context manager, for code off the hot path. The host must not wait inside it."""

    __slots__ = ("_stream", "_regions", "_reads", "_previous")

    def __init__(self, stream: StreamHandle, reads: Sequence[Region] = (), writes: Sequence[Region] = ()) -> None:
        self._stream = stream
        self._regions = [*reads, *writes]
        self._reads = len(reads)

    def __enter__(self) -> None:
        can_skip_exit = cpython.can_skip_exit()
        self._previous = begin(self._stream, self._regions, self._reads)
        if can_skip_exit:
            try:
                cpython.check_signals()
            except BaseException:
                self.__exit__(None, None, None)
                raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        regions, self._regions = self._regions, []
        end(self._stream, regions, self._reads, self._previous)


class OpenOperation:
    """Work that other code may queue on a stream at any time between `_open` and `_close`, unseen.

    An empty operation stands in for it, which waits for what conflicts and counts all that the stream has queued as its
    uses. One is made at each end, and on both sides of any conflicting operation on another stream in between.
    """

    __slots__ = ("_stream", "_timeline", "_regions", "_reads")

    _stream: StreamHandle | None  # None unless it is open
    _timeline: Timeline
    _regions: list[Region]
    _reads: int

    def _open(self, stream: StreamHandle, regions: list[Region], reads: int) -> None:
        """It is listed during the operations at both ends, or another thread's could slip in next to one, unordered."""
        self._timeline = stream.timeline() if stream._thread else stream._timeline
        self._stream, self._regions, self._reads = stream, regions, reads
        _open_operations.append(self)
        try:
            self._timeline.refuse_in_foreign_capture()
            self._count(stream)
        except Exception:
            self._unlist()
            raise

    def _close(self) -> None:
        """It can be repeated after Ctrl-C."""
        stream = self._stream
        if stream is None:
            return
        try:
            self._count(stream)
        except Exception:
            self._unlist()
            raise
        self._unlist()

    def _count(self, stream: StreamHandle) -> None:
        """Make the empty operation. If no other stream has used the memory, that takes no driver call."""
        regions, timeline, thread = self._regions, self._timeline, cpython.thread_serial()
        if timeline.is_lazy and len(_open_operations) == 1 and not (_open_captures or deferred.is_due):
            try:
                if _try_claim(regions, thread, timeline) and not _note_uses(
                    stream, regions, self._reads, _SAME_CONTEXT
                ):
                    return
            except BaseException:
                _release(regions, thread)
                raise
            _release(regions, thread)
        end(stream, regions, self._reads, begin(stream, regions, self._reads))

    def _unlist(self) -> None:
        if _open_operations and _open_operations[-1] is self:
            del _open_operations[-1]  # with no call since the test, so no other thread has added one
        elif self in _open_operations:
            _open_operations.remove(self)
        self._stream, self._regions = None, _NO_REGIONS

    def _renew(self, timeline: Timeline | None, regions: list[Region], reads: int) -> None:
        stream, own, own_reads = self._stream, self._regions, self._reads
        if stream is None or self._timeline is timeline or not _conflict(own, own_reads, regions, reads):
            return
        # Another thread's per-thread stream is out of reach, and no wait can enter or leave a capture.
        if stream.timeline() is self._timeline and self._timeline.capture is current_capture():
            end(stream, own, own_reads, begin(stream, own, own_reads))


def begin(stream: StreamHandle, regions: list[Region], reads: int) -> int:
    """Order `stream` for work that reads the first `reads` regions and writes the rest, and make its context current.

    Pass the result to `end`. Until then, other threads' operations on the same memory wait their turn, and so does a
    capture of the stream.
    """
    if _open_operations:
        _catch_up(stream.timeline(), regions, reads)
    if _open_captures and _is_captured(stream, regions, reads):
        return _CAPTURED
    if deferred.is_due:
        deferred.collect()
    timeline, thread = stream.timeline() if stream._thread else stream._timeline, cpython.thread_serial()
    timeline.occupy(None)
    try:
        if timeline.is_exposed:
            timeline.refuse_in_foreign_capture()
        is_alone = _try_claim(regions, thread, timeline)
        while is_alone is None:
            _release(regions, thread)
            pause_for_claim()
            is_alone = _try_claim(regions, thread, timeline)
        if not is_alone and _is_enabled:
            for position in range(len(regions)):
                region = unchecked.region_at(regions, position)
                history = _history_of(region)
                if history.sole is timeline:
                    continue
                if region.memory.is_withdrawn:
                    raise ClosedError(_WITHDRAWN)
                foreign = history.order(region, position >= reads, stream, timeline)
                if foreign is not None:
                    _pass_on(foreign, regions[reads:], timeline)
        return calls.enter(timeline.context.handle or timeline.context.activate())
    except BaseException:
        timeline.users -= 1
        _release(regions, thread)
        raise


def end(stream: StreamHandle, regions: list[Region], reads: int, previous: int) -> None:
    """Record the uses and release the claims. Call it after a failure too, since some work may have been queued."""
    if previous == _CAPTURED:
        _end_captured(stream)
    else:
        try:
            has_producer = _note_uses(stream, regions, reads, previous)
        finally:
            timeline = stream.timeline() if stream._thread else stream._timeline  # no call that Ctrl-C could fall in
            timeline.users -= 1
        if has_producer:
            _make_producers_wait(stream, regions)
    if _open_operations:
        _catch_up(stream.timeline(), regions, reads)


def _note_uses(stream: StreamHandle, regions: list[Region], reads: int, previous: int) -> bool:
    """Returns whether any region has a producer."""
    timeline = stream.timeline() if stream._thread else stream._timeline
    has_producer = False
    try:
        timeline.advance()
    finally:
        try:
            for position in range(len(regions)):
                region = unchecked.region_at(regions, position)
                has_producer = has_producer or region.memory.producer is not None
                if region.size and not _is_repeat(region, position >= reads, timeline):
                    _history_of(region).note(region, position >= reads, timeline)
        finally:
            _release(regions, cpython.thread_serial())
            calls.leave(previous)
    return has_producer


def pending(region: Region, writes: bool, aside_from: Timeline | None = None) -> list[EventHandle]:
    """The events that the host must wait for before it reads a region, or with `writes`, before it writes it."""
    if _open_operations:
        _catch_up(aside_from, [region], 0 if writes else 1)
    events = [
        use.timeline.held_event_after(use.tick)
        for use in region.memory.history().unfinished(region.start, region.end)
        if (writes or use.writes) and use.timeline is not aside_from and overlap(use.footprint, region)
        if not use.is_superseded and (use.writes or not clock.has_faulted(use.timeline.context))
    ]
    return [event for event in dict.fromkeys(events) if event is not None]


def note_earlier_write(region: Region, timeline: Timeline) -> None:
    """Count all that a lazy timeline has queued as a write, with no driver call and no wait."""
    regions, thread = [region], cpython.thread_serial()
    try:
        while _try_claim(regions, thread, timeline) is None:
            pause_for_claim()
        timeline.advance()
        history = _history_of(region)
        history.uses.append(Use(detached(region), True, timeline, timeline.worked))
        history.sole = None
    finally:
        _release(regions, thread)


def wait_for_work(stream: StreamHandle) -> None:
    """Wait on the host, interruptibly, for all that is queued."""
    if not stream.is_idle():
        waiting.wait_for_tail(stream, None)
    elif _printing_contexts and stream.context in _printing_contexts:  # perhaps on a stream that this one follows
        waiting.flush_printed(stream)


@contextlib.contextmanager
def unordered() -> Iterator[None]:
    """Leave out the waits, so that a test can show that it would notice."""
    global _is_enabled
    _is_enabled = False
    try:
        yield
    finally:
        _is_enabled = True


def _catch_up(timeline: Timeline | None, regions: list[Region], reads: int) -> None:
    """Bring up to date each open operation that conflicts with work on `timeline`."""
    if _open_operations and _open_operations[0] is _open_operations[-1]:  # usually the caller's own
        operation = _open_operations[0]
        if operation._timeline is timeline:
            return
    thread = cpython.thread_serial()
    if thread not in _catching_up:
        try:
            _catching_up.add(thread)
            for operation in _open_operations[:]:
                operation._renew(timeline, regions, reads)
        finally:
            _catching_up.discard(thread)


def _conflict(first: list[Region], first_reads: int, second: list[Region], second_reads: int) -> bool:
    for position, region in enumerate(first):
        for other in second if position >= first_reads else second[second_reads:]:
            if region.size and other.size and overlap(region, other):
                return True
    return False


def _is_captured(stream: StreamHandle, regions: list[Region], reads: int) -> bool:
    capture = capture_for(stream)
    if capture is not None:
        capture.begin(stream, regions, reads)
    return capture is not None


def _end_captured(stream: StreamHandle) -> None:
    timeline = stream.timeline() if stream._thread else stream._timeline
    capture = timeline.capture
    if isinstance(capture, MemoryCapture):
        capture.end()


def _pass_on(foreign: list[Use], written: list[Region], timeline: Timeline) -> None:
    for region in written:
        for use in foreign if region.size else ():
            _history_of(region).inherit(region, use, timeline)


def _make_producers_wait(stream: StreamHandle, regions: list[Region]) -> None:
    for region in regions:
        producer = region.memory.producer
        if producer is not None and producer.timeline() is not stream.timeline():
            if producer.timeline().is_captured():  # it can wait for nothing outside its capture, so the host does
                wait_for_work(stream)
            else:
                producer.wait_stream(stream)


def _history_of(region: Region) -> History:
    history = region.memory._history
    return region.memory.history() if history is None or history.successor is not None else history


def _is_repeat(region: Region, writes: bool, timeline: Timeline) -> bool:
    """The common case: update a use's tick, if it is to the same dense bytes on the memory's only stream."""
    history = region.memory._history  # if it has been merged, it has no uses to find
    if history is not None and history.sole is timeline and region.dense:
        for position in range(len(history.uses) - 1, -1, -1):
            use = unchecked.use_at(history.uses, position)
            if (
                use.writes == writes
                and use.footprint.dense
                and use.footprint.start == region.start
                and use.footprint.end == region.end
            ):
                use.tick = timeline.worked
                return True
    return False


def _try_claim(regions: list[Region], thread: int, timeline: Timeline) -> bool | None:
    """Claim the histories. Returns `None` if another thread has one, or else whether only `timeline` has used them."""
    is_alone = True
    for position in range(len(regions)):
        region = unchecked.region_at(regions, position)
        history = _history_of(region)
        # With no call between the test and the store, the GIL makes this a lock that costs no more than a field.
        if (history.claimant and history.claimant != thread) or history.successor is not None:
            return None
        history.claimant = thread
        is_alone = is_alone and history.sole is timeline
    return is_alone


def _release(regions: list[Region], thread: int) -> None:
    for position in range(len(regions)):
        history = _history_of(unchecked.region_at(regions, position))
        if history.claimant == thread:
            history.claimant = 0


interrupts.protect(Operation, interrupts.begun, "__exit__")
interrupts.protect(globals(), interrupts.begun, "end", "_end_captured")
interrupts.protect(globals(), interrupts.finished, "_note_uses", "_release")
