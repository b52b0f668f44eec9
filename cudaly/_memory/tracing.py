"""`trace_memory`: which lines made the device memory that is in use, and what holds it.

An allocation that is made while a trace is open gets a `Record`, which refers to nothing that holds memory. Any other
has none, so all that the rest of cudaly pays is a test of that field. Finalizers only queue what they have to say.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections import Counter, deque
from types import FrameType, TracebackType
from typing import Literal, NamedTuple, Self

from cudaly._core.devices.device import Device, device_at
from cudaly._core.sync.timeline import Timeline
from cudaly._driver import interrupts
from cudaly._memory import deferred
from cudaly.errors import CudaError

open_traces: list[MemoryTrace] = []

_HOLDERS: tuple[Literal["array", "export", "graph"], ...] = ("array", "export", "graph")  # the first that holds, counts
_CUDALY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FEWEST_TO_SWEEP = 256
_LINES_IN_ERRORS = 3

_lock = threading.RLock()
_news: deque[_Hold | Record] = deque()  # of holds that have ended, and of allocations that were dropped


class Allocation(NamedTuple):
    """Device memory in a trace, with the line that allocated it.

    `held_by` is `"array"`, `"export"` (another library, through DLPack), `"graph"`, or `"stream"` for memory that was
    dropped while queued work still uses it. Of several holders, it is the first in that order.
    """

    nbytes: int
    device: Device
    file: str
    line: int
    held_by: Literal["array", "export", "graph", "stream"]


class Holder:
    """Keeps something for an export or a graph, and tells traces for how long."""

    def __init__(self, kept: object, kind: str, records: list[Record]) -> None:
        self._kept = kept
        for record in records:
            record.hold(self, kind)


class _Hold(weakref.ref[object]):
    __slots__ = ("record", "kind", "key")

    record: Record
    kind: str
    key: int


class Record:
    def __init__(self, nbytes: int, index: int, pointer: int) -> None:
        self.nbytes, self.index, self.pointer = nbytes, index, pointer
        self.file, self.line = user_line()
        self.traces = [weakref.ref(trace) for trace in open_traces]
        self.holds: dict[int, _Hold] = {}
        self.uses: list[tuple[weakref.ref[Timeline], int]] = []  # the last ones, once it has been dropped
        with _lock:
            _catch_up()
            for trace in self._traces():
                trace._add(self)

    def hold(self, holder: object, kind: str) -> None:
        """Count something as a holder for as long as it lives, or until `let_go`."""
        hold = _Hold(holder, _news.append)
        hold.record, hold.kind, hold.key = self, kind, id(holder)
        with _lock:
            _catch_up()
            if kind != "array" or self.holds:  # its first array is what it was made for
                self._will_change()
            self.holds[hold.key] = hold

    def let_go(self, holder: object) -> None:
        if (hold := self.holds.get(id(holder))) is not None:
            _news.append(hold)

    def drop(self, uses: list[tuple[Timeline, int]]) -> None:
        self.uses = [(weakref.ref(timeline), tick) for timeline, tick in uses]
        _news.append(self)

    def describe(self, is_dropped: bool = False) -> Allocation:
        kinds = {hold.kind for hold in self.holds.values()}
        held_by = min(_HOLDERS, key=lambda kind: kind not in kinds)
        return Allocation(self.nbytes, device_at(self.index), self.file, self.line, "stream" if is_dropped else held_by)

    def busy_timelines(self) -> list[Timeline]:
        return [each for use, tick in self.uses if (each := use()) is not None and not each.clock.has_finished(tick)]

    def _traces(self) -> list[MemoryTrace]:
        return [trace for reference in self.traces if (trace := reference()) is not None]

    def _will_change(self) -> None:
        for trace in self._traces():
            trace._remember(self)


class MemoryTrace:
    """What `trace_memory` returns. It follows what was allocated in its `with` statement, also after that."""

    def __init__(self) -> None:
        self._held: dict[Record, int] = {}  # each with its number, in the order of allocation
        self._dropped: dict[int, Record] = {}  # by address, since a stream reuses memory before its work has run
        self._count = self._nbytes = self._peak = self._count_at_peak = 0
        self._at_peak: dict[Record, Allocation] = {}  # only those that have changed since
        self._sweep_at = _FEWEST_TO_SWEEP

    def live(self) -> list[Allocation]:
        """The memory that is in use now, the largest first. It waits for nothing."""
        with _lock:
            _catch_up()
            busy = {timeline for record in self._dropped.values() for timeline in record.busy_timelines()}
        deferred.collect()
        for timeline in busy:
            try:
                timeline.poll()
            except CudaError:  # a fault or a capture, which is not this caller's concern
                continue
        with _lock:
            self._sweep()
            dropped = [record.describe(is_dropped=True) for record in self._dropped.values()]
            return _largest_first([record.describe() for record in self._held] + dropped)

    def at_peak(self) -> list[Allocation]:
        """What arrays, exports and graphs held at the moment when they held the most, on all devices together."""
        with _lock:
            _catch_up()
            earlier = [record for record, number in self._held.items() if number <= self._count_at_peak]
            return _largest_first([*({record: record.describe() for record in earlier} | self._at_peak).values()])

    def __enter__(self) -> Self:
        if self in open_traces:
            raise RuntimeError("This trace is already open. Call cudaly.trace_memory() once for each `with`.")
        open_traces[sys.maxsize :] = [self]  # Ctrl-C could fall just after a call of `append`
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None:
        open_traces.remove(self)

    def _add(self, record: Record) -> None:
        self._count += 1
        self._nbytes += record.nbytes
        self._held[record] = self._count
        self._dropped.pop(record.pointer, None)
        if self._nbytes > self._peak:
            self._peak, self._count_at_peak, self._at_peak = self._nbytes, self._count, {}

    def _remember(self, record: Record) -> None:
        if record in self._held and self._held[record] <= self._count_at_peak and record not in self._at_peak:
            self._at_peak[record] = record.describe()

    def _drop(self, record: Record) -> None:
        if self._held.pop(record, 0):
            self._nbytes -= record.nbytes
            self._dropped[record.pointer] = record
            if len(self._dropped) >= self._sweep_at:
                self._sweep()

    def _sweep(self) -> None:
        self._dropped = {pointer: record for pointer, record in self._dropped.items() if record.busy_timelines()}
        self._sweep_at = max(_FEWEST_TO_SWEEP, 2 * len(self._dropped))


interrupts.protect(MemoryTrace, interrupts.begun, "__exit__")
Allocation.__module__ = MemoryTrace.__module__ = "cudaly"


def trace_memory() -> MemoryTrace:
    """A `with` statement that notes the line behind each allocation of device memory, on every thread and device.

    While one is open, `OutOfMemoryError` names the lines that hold the most. A trace keeps nothing alive.
    """
    return MemoryTrace()


def biggest_lines(index: int) -> list[tuple[str, int]]:
    """The lines whose memory on a device is the most, with their bytes, by the oldest open trace."""
    nbytes: Counter[str] = Counter()
    for trace in open_traces[:1]:
        for each in trace.live():
            if each.device.index == index:
                nbytes[f"{each.file}:{each.line}"] += each.nbytes
    return nbytes.most_common(_LINES_IN_ERRORS)


def user_line() -> tuple[str, int]:
    """The innermost line outside cudaly, and outside the standard library unless that has called it directly."""
    frame: FrameType | None = sys._getframe()
    found = None
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_CUDALY):
            here = frame.f_code.co_filename, frame.f_lineno or 0
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("contextlib", "copy", "functools"):
                return here
            found = found or here
        frame = frame.f_back
    return found or ("<unknown>", 0)


def _catch_up() -> None:
    while _news:
        news = _news.popleft()
        record = news.record if isinstance(news, _Hold) else news
        record._will_change()
        if isinstance(news, Record):
            record.holds.clear()
            for trace in record._traces():
                trace._drop(record)
        elif record.holds.get(news.key) is news:
            del record.holds[news.key]


def _largest_first(allocations: list[Allocation]) -> list[Allocation]:
    return sorted(allocations, key=lambda each: -each.nbytes)
