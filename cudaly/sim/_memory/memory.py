"""Every allocation of the machine, and the ways in which one begins and ends."""

import os
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable
from typing import NamedTuple

from cudaly.sim._base.ranges import ALIGNMENT, round_up
from cudaly.sim._base.status import DriverError, Status, require
from cudaly.sim._memory.address_space import SPREAD, AddressSpace
from cudaly.sim._memory.hints import Hints
from cudaly.sim._memory.pools import NO_ACCESS, READ, READ_WRITE, Pool, PoolFree
from cudaly.sim._native.shim import Shim
from cudaly.sim._races.allocation import Access, Allocation, ShadowState, new_identifier
from cudaly.sim._races.box import Box
from cudaly.sim._races.detector import RaceDetector
from cudaly.sim._races.reports import Reports, Use
from cudaly.sim._streams.objects import Context, Device, Operation, Stream
from cudaly.sim._streams.work_graph import WorkGraph

PINNED_JUNK_BYTES = 64 << 20
"""How much of an allocation is filled with junk when the CPU or a kernel is to read it directly."""


class Pooled(Allocation):
    __slots__ = ("pool", "allocated", "inherited")

    def __init__(self, address: int, size: int, pool: Pool, allocated: Operation, inherited: list[PoolFree]) -> None:
        super().__init__(address, size, pool.device)
        self.pool = pool
        self.allocated = self.shadow.allocated = allocated  # its place on a stream
        self.inherited = inherited  # the frees, unfinished at the time, whose memory it took over


class Plain(Allocation):
    """Device memory that ends with its context."""

    __slots__ = ("context",)

    def __init__(self, address: int, size: int, context: Context) -> None:
        super().__init__(address, size, context.device)
        self.context = context

    @staticmethod
    def charge(size: int) -> int:
        """How much of the device's memory it takes."""
        return round_up(size, ALIGNMENT)


class Variable(Plain):
    """A module's global or constant variable. It ends with its module, and is not the program's to free."""

    __slots__ = ()

    @staticmethod
    def charge(size: int) -> int:
        """Small ones are free: a header of libcu++ brings hundreds of constants, which a real driver packs together."""
        return Plain.charge(size) if size >= ALIGNMENT else 0


class Managed(Plain):
    """Memory that the CPU and every device reach. It can outgrow a device, so only the host's memory limits it."""

    __slots__ = ("hints",)
    cpu_reaches = True

    def __init__(self, address: int, size: int, context: Context) -> None:
        super().__init__(address, size, context)
        self.hints = Hints()

    @staticmethod
    def charge(size: int) -> int:
        return 0


class ManagedVariable(Managed, Variable):
    """A `__managed__` variable. All the contexts that have loaded its library share it."""

    __slots__ = ()


class GraphOwned(Plain):
    """What one launch of a graph allocated."""

    __slots__ = ("owner", "end_on_stream")

    def __init__(self, address: int, size: int, context: Context, owner: object) -> None:
        super().__init__(address, size, context)
        self.owner = owner  # kept alive, so that a later capture can still free this address
        self.end_on_stream: Operation | None = None


class Pinned(Allocation):
    """Host memory that the devices reach. It ends with its context."""

    __slots__ = ("context", "flags", "registered", "read_only")
    on_host = cpu_reaches = True

    def __init__(
        self, address: int, size: int, context: Context, flags: int, registered: bool = False, read_only: bool = False
    ) -> None:
        super().__init__(address, size, context.device)
        self.context = context
        self.flags = flags
        self.registered = registered
        self.read_only = read_only


class Mapped(Allocation):
    """Adjacent mappings of virtual memory with the same access. It is their physical memory that counts as live."""

    __slots__ = ("access",)

    def __init__(self, address: int, size: int, device: Device, access: dict[Device, int], shadow: ShadowState) -> None:
        super().__init__(address, size, device)
        self.access = access
        self.shadow = shadow


def rights(context: Context, allocation: Allocation) -> int:
    """What work in a context may do to an allocation directly."""
    if isinstance(allocation, Pooled):
        return allocation.pool.access.get(context.device, NO_ACCESS)
    if isinstance(allocation, Mapped):
        return allocation.access.get(context.device, NO_ACCESS)
    if isinstance(allocation, Plain) and allocation.device is not context.device:
        return READ_WRITE if allocation.cpu_reaches or allocation.context in context.peers else NO_ACCESS
    return READ if isinstance(allocation, Pinned) and allocation.read_only else READ_WRITE


class FreeRecord:
    """A link in the chain of frees. Nothing keeps the links that lie before the oldest `Snapshot`."""

    __slots__ = ("allocation", "next")

    def __init__(self, allocation: Allocation | None) -> None:
        self.allocation = allocation
        self.next: FreeRecord | None = None


class Snapshot(NamedTuple):
    identifier: int  # greater than that of every allocation made so far
    last_free: FreeRecord  # the latest


class Free(Operation):
    """The end of an allocation that is not from a pool."""

    __slots__ = ("memory", "allocation")

    def __init__(self, memory: "Memory", allocation: Plain | Pinned) -> None:
        super().__init__()
        self.memory = memory
        self.allocation = allocation

    def run(self) -> bool:
        self.memory.reclaim(self.allocation)
        return True


class BadAddress(DriverError):
    """A call named bytes that no single allocation holds."""

    def __init__(self, box: Box) -> None:
        super().__init__(Status.INVALID_VALUE)
        self.box = box


class Memory:
    def __init__(self, shim: Shim[object], work_graph: WorkGraph, reports: Reports) -> None:
        self.detector = RaceDetector(work_graph, reports)
        self._reports = reports
        self._work_graph = work_graph
        self._host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.address_space = AddressSpace(shim)
        self.pools: dict[int, Pool] = {}
        self.default_pools: dict[Device, Pool] = {}  # created on first use
        self.current_pools: dict[Device, Pool] = {}  # where the program has set one
        self.device_allocations = self.device_bytes = self.pinned = 0
        self._last_free = FreeRecord(None)
        self._starts: list[int] = []
        self._by_start: dict[int, Allocation] = {}
        self._by_context: dict[Context, set[Plain | Pinned]] = {}

    def find(self, address: int) -> Allocation | None:
        """The live allocation that holds an address."""
        return self._by_start.get(address) or self.last_overlap(address, address + 1)

    def snapshot(self) -> Snapshot:
        return Snapshot(new_identifier(), self._last_free)

    def find_as_of(self, snapshot: Snapshot, address: int) -> Allocation | None:
        """The allocation that held an address then, or else the one that holds it now."""
        live, link = self.find(address), snapshot.last_free.next
        while link is not None and (live is None or live.identifier > snapshot.identifier):
            gone = link.allocation
            if gone is not None and gone.identifier < snapshot.identifier and gone.address <= address < gone.end:
                return gone
            link = link.next
        return live

    def locate(self, box: Box, *, may_be_pageable: bool) -> Access:
        """Find the allocation that holds all of these bytes. Pageable memory has none."""
        allocation = self.find(box.address)
        if allocation is None:
            if not may_be_pageable or self.address_space.overlaps(box.address, box.end):
                raise BadAddress(box)
        elif box.end > allocation.end:
            raise BadAddress(box)
        return Access(allocation, box)

    def last_below(self, address: int) -> Allocation | None:
        return self.last_overlap(0, address + 1)

    def last_overlap(self, start: int, end: int) -> Allocation | None:
        index = bisect_right(self._starts, end - 1)
        if index and (allocation := self._by_start[self._starts[index - 1]]).end > start:
            return allocation
        return None

    def allocate(self, context: Context, size: int, kind: type[Plain] = Plain) -> Plain:
        require(kind.charge(size) <= context.device.free_memory, Status.OUT_OF_MEMORY)
        allocation = kind(self._take(size, for_cpu=kind.cpu_reaches), size, context)
        context.device.free_memory -= kind.charge(size)
        self.add(allocation)
        return allocation

    def allocate_pinned(self, context: Context, size: int, flags: int) -> Pinned:
        allocation = Pinned(self._take(size, for_cpu=True), size, context, flags)
        self.add(allocation)
        return allocation

    def _take(self, size: int, *, for_cpu: bool) -> int:
        padded = round_up(size, ALIGNMENT)
        require(not for_cpu or padded <= self._host_bytes, Status.OUT_OF_MEMORY)
        address = self.address_space.take(SPREAD * padded)
        if for_cpu:
            self._host_bytes -= padded
            self.address_space.expose(address, padded, junk=PINNED_JUNK_BYTES)
        return address

    def allocate_from(self, pool: Pool, size: int, stream: Stream) -> Pooled:
        address, inherited = pool.take(size, stream)
        allocation = Pooled(address, size, pool, Operation(), inherited)
        self.add(allocation)
        self._work_graph.enqueue(stream, allocation.allocated, inherited)
        return allocation

    def add(self, allocation: Allocation) -> None:
        allocation.origin = self._work_graph.call_name
        insort(self._starts, allocation.address)
        self._by_start[allocation.address] = allocation
        self._count(allocation, 1)
        if isinstance(allocation, (Plain, Pinned)):
            self._by_context.setdefault(allocation.context, set()).add(allocation)

    def replace(self, old: list[Mapped], new: list[Mapped]) -> None:
        for run in old:
            self._remove(run)
        for run in new:
            self.add(run)

    def note_unmapped(self, run: Mapped) -> None:
        self._note_free_by_host(run.device.primary, run)

    def counted(self) -> list[Allocation]:
        return [each for each in self._by_start.values() if not isinstance(each, (Variable, Mapped))]

    def _remove(self, allocation: Allocation) -> None:
        del self._starts[bisect_left(self._starts, allocation.address)], self._by_start[allocation.address]
        self._count(allocation, -1)
        self._last_free.next = self._last_free = FreeRecord(allocation)
        if isinstance(allocation, (Plain, Pinned)):
            self._by_context[allocation.context].remove(allocation)

    def _count(self, allocation: Allocation, change: int) -> None:
        if allocation.on_host:
            self.pinned += change
        elif not isinstance(allocation, (Variable, Mapped)):
            self.device_allocations += change
            self.device_bytes += change * allocation.size
        if isinstance(allocation, GraphOwned):  # its next launch takes the same memory, so it is back at once
            allocation.device.free_memory -= change * allocation.size

    def free_on(
        self, stream: Stream, allocation: Pooled | Plain | Pinned, after: Iterable[Operation] = ()
    ) -> Operation:
        """The pointer is unknown from now on. Its bytes last until the stream gets here."""
        free = self._enqueue_free(stream, allocation, after)
        self._note_free(free, allocation)
        return free

    def _note_free(self, free: Operation, allocation: Allocation) -> None:
        self._reports.note_free(Use(free, "frees", allocation.whole))
        self.detector.add(free, allocation)

    def _note_free_by_host(self, context: Context, allocation: Allocation) -> None:
        by_host = Operation()
        self._work_graph.stamp(context.join_stream, by_host)
        self._note_free(by_host, allocation)

    def _enqueue_free(
        self, stream: Stream, allocation: Pooled | Plain | Pinned, after: Iterable[Operation]
    ) -> Operation:
        self._remove(allocation)
        if isinstance(allocation, Pooled):
            free = PoolFree(allocation.pool, allocation.address, allocation.size)
            self._work_graph.enqueue(stream, free, after)
            allocation.pool.expect(free)
            return free
        end = Free(self, allocation)
        if isinstance(allocation, GraphOwned):
            allocation.end_on_stream = end
        self._work_graph.enqueue(stream, end, after)
        return end

    def free_when_idle(self, allocation: Plain | Pinned) -> None:
        """Free after all the work that its context has now."""
        self.free_on(allocation.context.join_stream, allocation, allocation.context.tails.values())

    def free_now(self, allocation: Pooled | Pinned | GraphOwned) -> None:
        """Work that is still queued is left with junk."""
        context = allocation.allocated.stream.context if isinstance(allocation, Pooled) else allocation.context
        self._note_free_by_host(context, allocation)
        if not isinstance(allocation, Pooled):
            self._remove(allocation)
            self.reclaim(allocation)
        elif all(free.done for free in allocation.inherited):
            self._remove(allocation)
            allocation.pool.free_now(allocation.address, allocation.size)
        else:  # the memory's last owner may still use it, and is not at fault
            self._enqueue_free(allocation.allocated.stream, allocation, ())

    def reclaim(self, allocation: Plain | Pinned) -> None:
        padded = round_up(allocation.size, ALIGNMENT)
        if isinstance(allocation, GraphOwned):
            self.address_space.fill_with_junk(allocation.address, padded)
            return
        if isinstance(allocation, Plain):
            allocation.device.free_memory += allocation.charge(allocation.size)
        elif allocation.registered:
            return
        if allocation.cpu_reaches:
            self._host_bytes += padded
        self.address_space.fill_with_junk(allocation.address, padded)
        self.address_space.unused.add(allocation.address, SPREAD * padded)

    def hand_over(self, allocation: Plain, context: Context) -> None:
        """Let it end with another context."""
        self._by_context[allocation.context].remove(allocation)
        self._by_context.setdefault(context, set()).add(allocation)
        allocation.context = context

    def end_context(self, context: Context) -> None:
        for allocation in list(self._by_context.get(context, ())):
            self.free_when_idle(allocation)
        self._by_context.pop(context, None)

    def release_unused(self) -> None:
        """What each synchronisation does to the pools."""
        for pool in self.pools.values():
            if pool.reserved > pool.release_threshold:
                pool.trim(pool.release_threshold)
