"""A graph capture as memory sees it: what the captured work reads and writes, and the memory that it allocates.

Captured work does not run until a replay, so it cannot be ordered through the histories, and its addresses must stay
valid for every replay. So a `MemoryCapture` keeps its own record of which member stream touched which bytes, and turns
each conflict between two of them into an edge of the graph.

- Captured work never enters a history. `take_regions` sums it up, and each replay is ordered as one operation that
  reads and writes those regions.
- Memory is allocated on a stream outside the capture, so it exists at once and the graph has no allocation nodes. An
  array holds it through a `GraphAllocation`. When that is dropped, later allocations of the same capture may reuse it.
- Threads that share a capture take turns, from `begin` to `end`.
"""

import bisect
import contextlib
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cudaly._core.contexts.context import ContextGuard
from cudaly._core.sync.capture import Capture, current_capture, join_capture
from cudaly._core.sync.stream_handle import StreamHandle, create_stream
from cudaly._core.sync.timeline import Timeline
from cudaly._driver import interrupts
from cudaly._memory.coverage import Users
from cudaly._memory.footprint import Footprint, detached
from cudaly._memory.memory import GraphAllocation, Memory, graph_allocation
from cudaly._memory.pool_handle import PoolHandle
from cudaly._memory.region import Region, region_over
from cudaly._memory.scratch import Block, Tenant


class Access(NamedTuple):
    region: Region
    writes: bool

    def key(self) -> object:
        """The same for each repeat of this access."""
        region = self.region
        return self.writes, region.memory, region.ptr, region.shape, region.strides, region.itemsize


class _Spares:
    """The memory from one pool that the capturing code has dropped, for reuse."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._by_size: dict[int, deque[Memory]] = {}

    def __iter__(self) -> Iterator[Memory]:
        return itertools.chain.from_iterable(self._by_size.values())

    def add(self, backing: Memory) -> None:
        if backing.nbytes not in self._by_size:
            bisect.insort(self._sizes, backing.nbytes)
        self._by_size.setdefault(backing.nbytes, deque()).append(backing)

    def take(self, nbytes: int) -> Memory | None:
        """The oldest of the smallest that are large enough, unless over half of it would be wasted."""
        at = bisect.bisect_left(self._sizes, nbytes)
        if at == len(self._sizes) or self._sizes[at] > 2 * nbytes:
            return None
        spares = self._by_size[self._sizes[at]]
        if len(spares) == 1:
            del self._by_size[self._sizes.pop(at)]
        return spares.popleft()


class Queued(NamedTuple):
    """For a capture's log: an operation that reads the first `reads` of these, and writes the rest."""

    footprints: tuple[Footprint, ...]
    reads: int


class MemoryCapture(Capture):
    def __init__(self, origin: Timeline, legacy: Timeline, pool: PoolHandle | None, tenant: Tenant | None) -> None:
        super().__init__(origin, legacy)
        self.pool, self.tenant = pool, tenant  # for a graph that shares scratch memory (scratch.py)
        self._blocks: dict[Memory, Block] = {}
        self._accesses: dict[tuple[Timeline, object], Access] = {}
        self._readers, self._writers = Users(), Users()
        self._dropped: deque[Memory] = deque()  # by finalizers, at any moment, so `allocate` sorts them
        self._spares: defaultdict[object, _Spares] = defaultdict(_Spares)
        self._pool_of: dict[Memory, object] = {}  # each with the pool that it came from
        self._revealed: set[Memory] = set()  # from outside the capture, and with an address that the user has read
        self._allocator: StreamHandle | None = None
        self._endings: list[contextlib.ExitStack] = []  # of the operations that have begun

    def begin(self, stream: StreamHandle, regions: list[Region], reads: int) -> None:
        """`ordering.begin`, within the graph."""
        with contextlib.ExitStack() as ending:
            ending.enter_context(self._turn)
            self._require_open()
            self._order(stream.timeline(), regions, reads)
            if self.log is not None:
                self.log.append(Queued(tuple(map(detached, regions)), reads))
            ending.enter_context(ContextGuard(stream.context))
            self._endings.append(ending.pop_all())

    @interrupts.begun
    def end(self) -> None:
        self._endings.pop().close()

    def allocate(self, pool: object, nbytes: int, allocate: Callable[[StreamHandle], Memory]) -> Memory:
        """Memory that the graph keeps at one address. What the capturing code drops is reused."""
        with self._turn:
            self._require_open()
            while self._dropped:
                dropped = self._dropped.popleft()
                self._spares[self._pool_of[dropped]].add(dropped)
            tenant = self.tenant if pool is self.pool else None
            line = tenant and tenant.next_line()
            backing = self._spares[pool].take(nbytes)
            if backing is None and tenant and (block := tenant.take(nbytes, line)):
                backing, self._blocks[block.memory] = block.memory, block
            if backing is None:
                if self._allocator is None:  # a stream outside the capture, so that the memory exists at once
                    self._allocator = create_stream(self.context, False, 0, "capture's allocations")
                backing = allocate(self._allocator)
            self._pool_of[backing] = pool
            if tenant:
                self._blocks[backing] = tenant.occupy(backing, nbytes, line)
            if backing.record is not None:
                backing.record.hold(self, "graph")
            if self.log is not None:
                self.log.append(range(backing.value, backing.value + backing.nbytes))
        return graph_allocation(backing, self._take_back)

    def allocations(self) -> set[Memory]:
        """All the memory that the capture has allocated so far."""
        return set(self._pool_of)

    def memory_at(self, start: int, end: int) -> Memory | None:
        """The memory that holds a range, among all that the capture has allocated or has revealed the address of."""
        known = (*self._pool_of, *self._revealed)
        return next((each for each in known if each.value <= start and end <= each.value + each.nbytes), None)

    def take_blocks(self) -> list[Block]:
        """The shared memory that a replay writes. What the capture has dropped is free for other graphs from now on."""
        blocks, self._blocks = self._blocks, {}
        for backing in blocks:
            whole = Access(region_over(backing, backing.value, (backing.nbytes,), (1,), 1), True)
            self._accesses[self._origin, whole.key()] = whole
        for backing in (*self._dropped, *self._spares[self.pool]):
            self._take_back(backing, False)
        return list(blocks.values())

    def take_regions(self) -> tuple[list[Region], list[Region]]:
        """What a replay only reads, and what it writes. The capture then drops its references to memory."""
        by_memory: dict[Memory, list[Access]] = {}
        for access in self._accesses.values():
            by_memory.setdefault(access.region.memory, []).append(access)
        needed = [access for accesses in by_memory.values() for access in _uncovered(accesses)]
        reads = [access.region for access in needed if not access.writes]
        writes = [access.region for access in needed if access.writes]
        self._accesses.clear()
        self._pool_of.clear()
        self._revealed.clear()
        self._dropped.clear()
        self._spares.clear()
        self._readers, self._writers = Users(), Users()
        self._allocator = None
        return reads, writes

    def _order(self, timeline: Timeline, regions: list[Region], reads: int) -> None:
        accesses = [Access(self._of_backing(region), at >= reads) for at, region in enumerate(regions) if region.size]
        conflicts = {
            other: None
            for access in accesses
            for users in ((self._writers, self._readers) if access.writes else (self._writers,))
            for other in users.of(access.region, aside_from=timeline)
        }
        for other in conflicts:
            self.link(other, timeline)
        for access in accesses:
            key = timeline, access.key()
            if key not in self._accesses:
                (self._writers if access.writes else self._readers).add(access.region, timeline)
                self._accesses[key] = access

    def _of_backing(self, region: Region) -> Region:
        """The same bytes without their `GraphAllocation`, if it is one that this capture may reuse."""
        memory = region.memory
        if not isinstance(memory, GraphAllocation) or memory.backing not in self._pool_of:
            return region
        return region_over(memory.backing, region.ptr, region.shape, region.strides, region.itemsize)

    def _take_back(self, backing: Memory, is_used_outside: bool) -> None:
        if self.is_open:
            self._dropped.append(backing)
        if self.tenant is not None and (self.is_open or not is_used_outside):  # else a replay may need those values
            self.tenant.note_dropped(backing, is_free=not self.is_open)


def capture_for(stream: StreamHandle) -> MemoryCapture | None:
    """Return the capture that work on `stream` would go into, if any, and make the stream a member."""
    capture = join_capture(stream.timeline(), stream)
    return capture if isinstance(capture, MemoryCapture) else None


def reveal(memory: Memory) -> None:
    """`reveal_address`, for an address that may come back through `from_pointer`."""
    capture = current_capture()
    if isinstance(capture, MemoryCapture):
        capture.revealed.add(memory.value)
        if not isinstance(memory, GraphAllocation):
            capture._revealed.add(memory)


def _uncovered(accesses: list[Access]) -> Iterator[Access]:
    """Leave out each access to one memory that lies within a dense write, and each read within a dense read."""
    written = touched = 0  # the furthest end of a dense write, and of any dense access, so far
    for access in sorted(accesses, key=lambda access: (access.region.start, -access.region.end, not access.writes)):
        end = access.region.end
        if end > (written if access.writes else touched):
            yield access
            if access.region.dense:
                touched = max(touched, end)
                written = end if access.writes else written
