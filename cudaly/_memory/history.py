"""Which streams have read and written which bytes of some memory, and the waits that follow from that.

Work on two streams races if it touches the same bytes and either side writes. So each `Memory` has a `History` of the
uses that may still matter. `order` makes an operation's stream wait for each use that overlaps it, conflicts with it,
and is not already known to come first. `note` then adds the operation. All memory that other libraries can reach shares
histories by address (aliases.py).

- A history may cause a needless wait, but never misses one. A use is dropped only when it has finished, when its memory
  is freed, or when a later use covers it, as a write does. A long history is merged into coarser ranges.
- Only the thread that has claimed a history may change it. Finalizers read `uses` without a claim.
- If a context faults, waits for it are released as if its work had finished. So a use from another context is never
  dropped in favour of a later one, and memory computed from another context's write inherits that write. A fault then
  shows in the memory whose values depend on the lost work, and not in other memory.
"""

import itertools
import time

from cudaly._core.support import cpython
from cudaly._core.sync.clock import faults, has_faulted, lost_data
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._core.sync.timeline import Timeline
from cudaly._memory.footprint import Footprint, detached, extent, overlap
from cudaly.errors import FatalDeviceError

_MAX_USES = 128
_MANY_READERS = 32  # beyond this many reading streams, a read uses the `_Index`
_RETRY_SECONDS = 20e-6


class Use:
    """The latest read, or write, of some bytes by one stream."""

    __slots__ = ("footprint", "writes", "timeline", "tick", "is_superseded")

    def __init__(self, footprint: Footprint, writes: bool, timeline: Timeline, tick: int) -> None:
        self.footprint = footprint
        self.writes = writes
        self.timeline = timeline
        self.tick = tick
        self.is_superseded = False  # a later write from another context is the one to wait for

    def has_finished(self) -> bool:
        return self.timeline.clock.has_finished(self.tick)


class _Index:
    """Lets a read pass over the other streams' reads in a long list of uses, which grows only at its end."""

    __slots__ = ("uses", "count", "writes", "reads")

    def __init__(self, uses: list[Use]) -> None:
        self.uses = uses
        self.count = 0
        self.writes: list[Use] = []
        self.reads: dict[Timeline, list[Use]] = {}

    def catch_up(self) -> None:
        for use in self.uses[self.count :]:
            (self.writes if use.writes else self.reads.setdefault(use.timeline, [])).append(use)
        self.count = len(self.uses)


class History:
    """The uses that later work may have to wait for. Only the thread that has claimed it may change it."""

    __slots__ = ("uses", "sole", "claimant", "successor", "_max_uses", "_index", "__weakref__")

    def __init__(self) -> None:
        self.uses: list[Use] = []  # replaced, not edited, to remove some: a finalizer reads it without a claim
        self.sole: Timeline | None = None  # if set, every use is on this timeline, and none is superseded
        self.claimant = 0
        self.successor: History | None = None  # set once this has been merged into another
        self._max_uses = _MAX_USES
        self._index: _Index | None = None

    def latest(self) -> "History":
        history = self
        while history.successor is not None:
            history = history.successor
        return history

    def order(self, footprint: Footprint, writes: bool, stream: StreamHandle, timeline: Timeline) -> list[Use] | None:
        """Make `stream` wait for conflicting uses. Returns the unfinished writes by other contexts among them."""
        foreign: list[Use] | None = None
        for use in self._indexed().writes if not writes and self._is_crowded() else self.uses:
            if use.timeline is timeline or not (writes or use.writes):
                continue
            if use.writes and use.timeline.context is not timeline.context:
                if use.has_finished() or not overlap(use.footprint, footprint):
                    continue
                if use.timeline.context in faults:
                    raise lost_data(use.timeline.context)
                foreign = foreign or []
                foreign.append(use)
            if use.is_superseded or timeline.comes_after(use.timeline.clock, use.tick):
                continue
            if overlap(use.footprint, footprint):
                _wait(stream, use)
        return foreign

    def inherit(self, footprint: Footprint, source: Use, timeline: Timeline) -> None:
        """Note that what `timeline` is about to write here depends on `source`, a write by another context."""
        source.timeline.clock.owe(source.tick, timeline.context)
        for use in self.uses:
            if use.timeline is source.timeline and use.writes and use.footprint.is_same(footprint):
                use.tick = max(use.tick, source.tick)
                return
        use = Use(detached(footprint), True, source.timeline, source.tick)
        use.is_superseded = True
        self.uses.append(use)
        self.sole = None

    def note(self, footprint: Footprint, writes: bool, timeline: Timeline) -> None:
        """Remember the operation that `timeline` has just counted, and forget the uses that it makes needless."""
        same = None
        has_needless = False
        is_crowded = not writes and self._is_crowded()  # then the next write or compaction does the forgetting
        for use in self._indexed().reads.get(timeline, []) if is_crowded else self.uses:
            if use.timeline is timeline and use.writes == writes and use.footprint.is_same(footprint):
                same = use
            elif not is_crowded and _is_needless(use, footprint, writes, timeline):
                has_needless = True
        if has_needless:
            self.uses = [use for use in self.uses if use is same or not _is_needless(use, footprint, writes, timeline)]
            self._index = None
        if same is not None:
            same.tick, same.is_superseded = timeline.worked, False
        else:
            self.uses.append(Use(detached(footprint), writes, timeline, timeline.worked))
        if len(self.uses) > self._max_uses:
            self.uses, self._index = _compacted(self.uses), None
            self._max_uses = max(_MAX_USES, 2 * len(self.uses))
        self.sole = timeline
        for use in self.uses:
            if use.timeline is not timeline or use.is_superseded:
                self.sole = None
                break

    def unfinished(self, start: int, end: int) -> list[Use]:
        """The uses that may still be touching a range of addresses."""
        uses = [
            use
            for use in self.uses
            if use.footprint.start < end and start < use.footprint.end and not use.has_finished()
        ]
        for use in uses:
            if not use.is_superseded:
                return uses
        return []

    def require_written(self, footprint: Footprint) -> None:
        """Raise if some of these bytes were to come from a context that is known to have faulted."""
        for use in self.uses if faults else ():
            is_lost = use.writes and use.timeline.context in faults and not use.has_finished()
            if is_lost and overlap(use.footprint, footprint):
                raise lost_data(use.timeline.context)

    def forget(self, start: int, end: int) -> None:
        """Drop the uses that have finished, and those within a range whose memory is being freed."""
        thread = cpython.thread_serial()
        if self.claimant:  # possibly by this thread, interrupted by a finalizer
            return
        self.claimant = thread
        try:
            self.uses = [
                use
                for use in self.uses
                if not (use.has_finished() or (start <= use.footprint.start and use.footprint.end <= end))
            ]
            self.sole = self._index = None
        finally:
            self.claimant = 0

    def _is_crowded(self) -> bool:
        return len(self.uses) > _MANY_READERS and len(self._indexed().reads) > _MANY_READERS

    def _indexed(self) -> _Index:
        if self._index is None or self._index.uses is not self.uses:
            self._index = _Index(self.uses)
        self._index.catch_up()
        return self._index


def pause_for_claim() -> None:
    """Sleep before trying a claim again. The caller has released its other claims, so threads cannot deadlock."""
    time.sleep(_RETRY_SECONDS)


def _is_needless(use: Use, footprint: Footprint, writes: bool, timeline: Timeline) -> bool:
    """Whether all that would have to wait for `use` will wait for the new use, and no fault can change that."""
    if use.has_finished():
        return True
    if not ((writes or (use.timeline is timeline and not use.writes)) and footprint.covers(use.footprint)):
        return False
    use.is_superseded = use.timeline.context is not timeline.context
    return not use.is_superseded


def _wait(stream: StreamHandle, use: Use) -> None:
    try:
        event = use.timeline.event_after(use.tick)
        if event is not None:
            stream.wait(event)
    except FatalDeviceError:
        if use.timeline.context is stream.context or not has_faulted(use.timeline.context):
            raise
        if use.writes:  # a read there will never happen, so it is in nobody's way
            raise lost_data(use.timeline.context) from None


def _compacted(uses: list[Use]) -> list[Use]:
    """Fewer uses that cover at least as much. That can add a wait, but never lose one."""
    groups: dict[tuple[Timeline, bool], list[Use]] = {}
    for use in uses:
        groups.setdefault((use.timeline, use.writes), []).append(use)
    kept: list[Use] = []
    for (timeline, _), group in groups.items():
        if timeline.is_closed or not timeline.is_lazy:  # nobody else may ever ask whether these have ended
            timeline.poll_if_alive()
        kept += _merged([use for use in group if not use.has_finished()], max(1, len(group) // 4))
    return kept


def _merged(group: list[Use], limit: int) -> list[Use]:
    """Join neighbours until `limit` are left, keeping the widest gaps open."""
    if len(group) <= limit:
        return group
    group.sort(key=lambda use: use.footprint.start)
    reaches = list(itertools.accumulate([use.footprint.end for use in group], max))
    by_gap = sorted(range(1, len(group)), key=lambda at: reaches[at - 1] - group[at].footprint.start)
    cuts = [0, *sorted(by_gap[: limit - 1]), len(group)]
    return [_joined(group[first:last]) for first, last in itertools.pairwise(cuts)]


def _joined(run: list[Use]) -> Use:
    if len(run) == 1:
        return run[0]
    hull = extent(run[0].footprint.start, max([use.footprint.end for use in run]))
    joined = Use(hull, run[0].writes, run[0].timeline, max([use.tick for use in run]))
    joined.is_superseded = all(use.is_superseded for use in run)
    return joined
