"""The race detector: finds unordered accesses to the same bytes, uses after a free, and reads of unwritten memory.

A race seldom shows in the results, because the work often happens to run in a harmless order. So the detector ignores
the order in which work ran, and uses only the order that the program asked for. Each operation has vector clocks of
the work that it follows, and each allocation has a `History` of reads and one of writes. Two accesses race if they
share a byte, at least one writes, and the later does not follow the earlier. `_check_touch` finds that, and
`reports.py` words the report.

Invariants:

- Operations are checked in the order in which they were queued, so a history holds only earlier work. A kernel's
  accesses are known only after it has run (it `declares_late`), so all later checks wait in `_unchecked` until then.
- An operation's clocks are fixed when it is queued, so a late check has the same result as an early one. Only a wait
  for a value in memory adds order afterwards, and `ValueWaits` records that.
- A use is forgotten only when its memory is freed, when a later use of the same bytes is ordered after it, or when all
  unchecked and future work is.
"""

from collections import deque
from typing import TYPE_CHECKING

from cudaly.sim._base.clocks import NOTHING, Clock
from cudaly.sim._races.allocation import Allocation, MemoryOperation, ShadowState
from cudaly.sim._races.box import Box
from cudaly.sim._races.footprints import Footprint
from cudaly.sim._races.history import Conflict
from cudaly.sim._races.reports import Reports, Use
from cudaly.sim._races.value_waits import ValueWaits
from cudaly.sim._streams.objects import Operation
from cudaly.sim._streams.work_graph import BACKLOG, WorkGraph

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_MIN_SWEEP = 1024

Touch = tuple[Allocation, Footprint, bool]  # and whether it writes


class RaceDetector:
    def __init__(self, work_graph: WorkGraph, reports: Reports) -> None:
        self._work_graph = work_graph
        self._reports = reports
        self._unchecked: deque[tuple[Operation, Allocation | None]] = deque()  # each with what it frees
        self._declared: dict[Operation, list[Touch]] = {}
        self._value_waits = ValueWaits()
        self._with_history: set[ShadowState] = set()
        self._kept = self._added = 0  # the uses that the last sweep left, and those that came since
        self._swept = NOTHING  # what was known at the last sweep: until that changes, another would forget nothing
        work_graph.inspect = self.add

    def add(self, operation: Operation, freed: Allocation | None = None) -> None:
        """Queue the check of an operation that touches or frees memory."""
        self._unchecked.append((operation, freed))
        for access in operation.writes if isinstance(operation, MemoryOperation) else ():
            if access.allocation:
                access.allocation.shadow.writers[operation.stream.number] = operation.position
        if len(self._unchecked) > BACKLOG:
            self._work_graph.demand([self._unchecked[0][0]])
        self._check_ready()

    def declare(
        self, operation: Operation, allocation: Allocation, starts: "ArrayLike", sizes: "ArrayLike", *, writes: bool
    ) -> None:
        """Say, from the `run` of an operation whose class sets `declares_late`, which bytes it really touched.

        They are checked as if they had been known when it was queued. Fewer and larger calls are cheaper.

        Args:
            operation: The one that is running.
            allocation: What the pointer meant when the operation was queued. It may have been freed since. Ranges
                that leave it are reported as out of bounds.
            starts: Absolute addresses, in any order. Ranges may repeat and overlap. The array is not kept.
            sizes: The length of each range, or one length for all.
            writes: Whether they were written. An atomic update is a write.
        """
        from cudaly.sim._races.scatter import gather

        if (scatter := gather(starts, sizes)) is not None:
            whole = Box(scatter.address, scatter.end - scatter.address)
            footprint = whole if len(scatter.starts) == 1 else scatter
            self._declared.setdefault(operation, []).append((allocation, footprint, writes))
            if writes:
                writers, number = allocation.shadow.writers, operation.stream.number
                writers[number] = max(writers.get(number, 0), operation.position)

    def has_unordered_writes(self, allocation: Allocation, reader: Operation) -> bool:
        """Whether the CPU, or work that `reader` does not follow, may have written to an allocation."""
        return allocation.cpu_reaches or any(
            number != reader.stream.number and position > max(reader.past[number], reader.known[number])
            for number, position in allocation.shadow.writers.items()
        )

    def note_value_wait(self, operation: Operation) -> None:
        """Say, as its `run` ends, that an operation which `declares_late` waited for a value in memory."""
        self._value_waits.add(operation, self._work_graph.retired)

    def catch_up(self) -> int:
        """Check all that can be checked now, and count the uses that are still remembered."""
        self._work_graph.demand([operation for operation, _ in self._unchecked if operation.declares_late])
        self._check_ready()
        self._sweep()
        return self._kept

    def note_wait(self) -> None:
        self._check_ready()
        if self._added > self._kept:
            self._sweep()

    def _check_ready(self) -> None:
        unchecked = self._unchecked
        while unchecked and (unchecked[0][0].done or not unchecked[0][0].declares_late):
            operation, freed = unchecked.popleft()
            if freed is not None:
                self._check_free(operation, freed)
            elif isinstance(operation, MemoryOperation):
                self._check_work(operation)
            if self._added > 2 * self._kept + _MIN_SWEEP and self._known_to_all() is not self._swept:
                self._sweep()

    def _check_work(self, operation: MemoryOperation) -> None:
        touches = self._declared.pop(operation, [])
        for access in operation.reads:
            if access.allocation:
                touches.append((access.allocation, access.footprint, False))
        for access in operation.writes:
            if access.allocation:
                touches.append((access.allocation, access.footprint, True))
        for allocation, footprint, writes in touches:
            self._check_touch(operation, allocation, footprint, writes)
        if not (operation.is_copy and self._carries_junk(operation)):
            for allocation, footprint, writes in touches:
                if writes and allocation.shadow.written is not None:
                    allocation.shadow.written.add(footprint)

    def _check_touch(self, operation: Operation, allocation: Allocation, footprint: Footprint, writes: bool) -> None:
        shadow, action = allocation.shadow, "writes" if writes else "reads"
        if shadow.freed is not None:
            free = Use(shadow.freed, "frees", allocation.whole)
            self._reports.used_after_free(free, Use(operation, action, footprint))
            return
        if operation.declares_late and (footprint.address < allocation.address or footprint.end > allocation.end):
            self._reports.overrun(Use(operation, action, footprint), allocation)
        if shadow.allocated is not None and not self._is_after(operation, shadow.allocated):
            allocated = Use(shadow.allocated, "allocates", allocation.whole)
            self._reports.used_before_allocation(allocated, Use(operation, action, footprint))
        if conflicts := shadow.writes.conflicts(operation, footprint):
            self._report_races(conflicts, "writes", Use(operation, action, footprint), allocation)
        if writes and (conflicts := shadow.reads.conflicts(operation, footprint)):
            self._report_races(conflicts, "reads", Use(operation, action, footprint), allocation)
        (shadow.writes if writes else shadow.reads).add(operation, footprint)
        self._with_history.add(shadow)
        self._added += 1

    def _report_races(self, conflicts: list[Conflict], action: str, use: Use, allocation: Allocation) -> None:
        for other, theirs, address in conflicts:
            if not self._value_waits.order(other, use.operation):
                self._reports.race(Use(other, action, theirs), use, address - allocation.address)

    def _is_after(self, operation: Operation, earlier: Operation) -> bool:
        return operation.follows(earlier) or self._value_waits.precedes(earlier, operation)

    def _check_free(self, operation: Operation, allocation: Allocation) -> None:
        shadow, free = allocation.shadow, Use(operation, "frees", allocation.whole)
        by_host = operation.stream.public_handle is None  # which may free at once what nothing has used
        if not by_host and shadow.allocated is not None and not self._is_after(operation, shadow.allocated):
            self._reports.used_before_allocation(Use(shadow.allocated, "allocates", allocation.whole), free)
        for history, action in ((shadow.writes, "writes"), (shadow.reads, "reads")):
            for other, theirs, _ in history.conflicts(operation, free.footprint):
                if not self._value_waits.precedes(other, operation):
                    self._reports.freed_in_use(Use(other, action, theirs), free)
        self._with_history.discard(shadow)
        allocation.shadow = ShadowState(starts_empty=False)
        allocation.shadow.freed = operation

    def _carries_junk(self, copy: MemoryOperation) -> bool:
        """Whether a copy reads never-written bytes. That is a problem only once they reach the host."""
        (source,), (target,) = copy.reads, copy.writes
        if source.allocation is None or (origin := source.allocation.shadow.written) is None:
            return False
        if (gap := origin.first_gap(source.footprint)) is None:
            return False
        if target.on_host:
            self._reports.uninitialized(Use(copy, "reads", source.box), source.allocation, gap)
        elif target.allocation and target.allocation.shadow.written is not None:
            target.allocation.shadow.written.copy(target.box, source.box, origin)
        return True

    def _known_to_all(self) -> Clock:
        """The work that all unchecked and future work follows."""
        return self._unchecked[0][0].known if self._unchecked else self._work_graph.known

    def _sweep(self) -> None:
        """Forget the uses that all later work follows. Callers let enough new uses gather to pay for the sweep."""
        self._swept = known = self._known_to_all()
        counts = {shadow: shadow.reads.drop(known) + shadow.writes.drop(known) for shadow in self._with_history}
        self._with_history = {shadow for shadow, count in counts.items() if count}
        self._kept, self._added = sum(counts.values()), 0
