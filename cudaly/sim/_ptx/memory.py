"""Turns the addresses of many lanes into positions in arrays, and faults those that lead nowhere."""

from collections import defaultdict
from typing import NamedTuple, Protocol

import numpy as np

from cudaly.sim._base.ranges import round_up
from cudaly.sim._base.status import Status
from cudaly.sim._ptx import heap, workspace
from cudaly.sim._ptx.errors import LaneFault
from cudaly.sim._ptx.footprint import Footprint, merge
from cudaly.sim._ptx.host import Host
from cudaly.sim._ptx.polling import Polling
from cudaly.sim._ptx.syntax import WINDOW_SHIFT, WINDOWS, DType, Values

JUNK = 0xCD
WIDEST_ACCESS = 32
# Cooperative groups keep the state of tiles larger than a warp here. It lies apart, so that overruns are still caught.
RESERVED_SHARED, _RESERVED_SIZE = 1 << 23, 288
_SPACES = {window >> WINDOW_SHIFT: space for space, window in WINDOWS.items()}


class Accessor(Protocol):
    """The lanes that make an access."""

    lanes: Values
    stack: slice

    @property
    def blocks(self) -> Values: ...


class Region:
    """The bytes from an address on."""

    def __init__(self, data: Values, base: int = 0) -> None:
        self.data = data
        self.base = base
        self.end = base + len(data)
        self.footprints: defaultdict[int, Footprint] = defaultdict(Footprint)  # by the size of the access
        self._views: dict[tuple[DType, int], Values] = {}

    def elements(self, dtype: DType, count: int) -> Values:
        """The aligned elements, or rows of `count` elements."""
        view = self._views.get((dtype, count))
        if view is None:
            size = dtype.itemsize * count
            data = self.data[-self.base % size :]
            view = data[: len(data) // size * size].view(dtype)
            view = self._views[dtype, count] = view if count == 1 else view.reshape(-1, count)
        return view


class Place(NamedTuple):
    positions: Values | None  # which of the addresses lead here; None for all
    region: Region
    indices: Values  # in units of the access's size
    space: str


def _extent(addresses: Values) -> tuple[int, int]:
    if len(addresses) == 1:
        return (only := addresses.item()), only
    return int(addresses.min()), int(addresses.max())


def _fault(
    status: Status, bad: Values, addresses: Values, space: str, size: int, write: bool, reason: str
) -> LaneFault:
    position = int(bad.argmax())
    address = int(addresses[position]) % (1 << 64)
    access = f"{'write' if write else 'read'} of {size} byte{'s' * (size > 1)}"
    return LaneFault(status, position, f"the {access} at {space} address {address:#x} is {reason}")


def check_alignment(space: str, addresses: Values, size: int, write: bool) -> int:
    """Returns the bitwise OR of the addresses."""
    bits: int = addresses.item() if len(addresses) == 1 else int(np.bitwise_or.reduce(addresses))
    if bits & (size - 1):
        raise _fault(Status.MISALIGNED_ADDRESS, addresses % size != 0, addresses, space, size, write, "misaligned")
    return bits


class Memory:
    """All that one launch can address."""

    def __init__(self, host: Host, arguments: bytes, shared_size: int, cooperative: bool) -> None:
        self.host = host
        self.workspace = workspace.Workspace() if cooperative else None
        self.missed_workspace = False  # the kernel has asked for one, in a launch that has none
        self.polling = Polling()
        self.shared_size = shared_size
        self.shared_stride = round_up(shared_size, WIDEST_ACCESS)
        self._arguments = Region(np.frombuffer(arguments, np.uint8))
        self._allocations: dict[tuple[int, bool], Region] = {}
        self._recent: tuple[list[Region], list[Region]] = [], []
        self.begin_batch(0, 0)

    def begin_batch(self, blocks: int, lanes: int) -> None:
        self._shared = Region(np.full(blocks * self.shared_stride, JUNK, np.uint8))
        self._blocks = blocks
        self._reserved: Region | None = None  # few kernels use it
        self.stacks: Values = np.empty((lanes, 0), np.uint8)
        self._local = Region(self.stacks.reshape(-1))

    def resume(self) -> None:
        """The host is asked afresh, since it may have unmapped memory during a pause."""
        self._recent = [], []

    def reserve_stack(self, size: int) -> None:
        lanes, old = self.stacks.shape
        if size > old:
            stacks = np.full((lanes, round_up(max(size, old + old // 2), WIDEST_ACCESS)), JUNK, np.uint8)
            stacks[:, :old] = self.stacks
            self.stacks, self._local = stacks, Region(stacks.reshape(-1))

    def locate(self, who: Accessor, space: str, addresses: Values, size: int, write: bool) -> list[Place]:
        """`addresses` has one element, or one for each lane. Every access that this allows counts as made."""
        bits = check_alignment(space, addresses, size, write)
        if space != "generic":
            return self._within(who, None, space, addresses, size, write)
        if not bits >> WINDOW_SHIFT:
            return self._within(who, None, "global", addresses, size, write)
        windows = addresses >> WINDOW_SHIFT
        low, high = _extent(windows)
        places = []
        for window in [low] if low == high else np.unique(windows).tolist():
            space = _SPACES.get(window, "global")
            positions = None if low == high else np.flatnonzero(windows == window)
            offsets = (addresses if positions is None else addresses[positions]) - WINDOWS[space]
            try:
                places += self._within(who, positions, space, offsets, size, write)
            except LaneFault as fault:
                fault.position = fault.position if positions is None else int(positions[fault.position])
                raise
        return places

    def _within(
        self, who: Accessor, positions: Values | None, space: str, addresses: Values, size: int, write: bool
    ) -> list[Place]:
        if space == "global":
            return self._global(positions, addresses, size, write)
        low, high = _extent(addresses)
        if space == "shared" and low >= RESERVED_SHARED and high + size <= RESERVED_SHARED + _RESERVED_SIZE:
            self._reserved = self._reserved or Region(np.full(self._blocks * _RESERVED_SIZE, JUNK, np.uint8))
            region, limit, owners, stride = self._reserved, high + size, who.blocks, _RESERVED_SIZE
            addresses = addresses - RESERVED_SHARED
        elif space == "shared":
            region, limit, owners, stride = self._shared, self.shared_size, who.blocks, self.shared_stride
        elif space == "local":
            region, limit, owners, stride = self._local, who.stack.stop, who.lanes, self.stacks.shape[1]
        else:
            region, limit, owners, stride = self._arguments, 0 if write else self._arguments.end, who.lanes[:1], 0
        if low < 0 or high + size > limit:
            bad = (addresses < 0) | (addresses > limit - size)
            reason = f"out of bounds: there are {limit} bytes of {space} memory"
            raise _fault(Status.ILLEGAL_ADDRESS, bad, addresses, space, size, write, reason)
        if positions is not None and len(owners) > 1:
            owners = owners[positions]
        return [Place(positions, region, (owners * stride + addresses) >> (size.bit_length() - 1), space)]

    def _global(self, positions: Values | None, addresses: Values, size: int, write: bool) -> list[Place]:
        low, high = _extent(addresses)
        if self.workspace and low >= workspace.ADDRESS and high + size <= workspace.ADDRESS + len(self.workspace.data):
            self.workspace.note_access(write)
            return [Place(positions, Region(self.workspace.data), (addresses - workspace.ADDRESS) // size, "global")]
        if low >= heap.ADDRESS and high < heap.END:
            return [self._in_heap(positions, addresses, size, write)]
        region = self._allocation(low, write)
        if region is not None and high + size <= region.end:
            return [self._touch(positions, region, addresses, size)]
        if high >= heap.ADDRESS and (in_heap := (addresses >= heap.ADDRESS) & (addresses < heap.END)).any():
            return self._in_parts(positions, addresses, size, write, [in_heap, ~in_heap])
        order = np.argsort(addresses, kind="stable")
        ascending = addresses[order]
        parts, start = [], 0
        while start < len(order):
            address = int(ascending[start])
            region = self._allocation(address, write)
            if region is None or address + size > region.end:
                reason = "out of bounds" + self._describe_address(address, write)
                raise _fault(Status.ILLEGAL_ADDRESS, addresses == address, addresses, "global", size, write, reason)
            stop = int(ascending.searchsorted(region.end - size, "right"))
            parts.append((region, np.sort(order[start:stop])))
            start = stop
        return [
            self._touch(part if positions is None else positions[part], region, addresses[part], size)
            for region, part in parts
        ]

    def _in_parts(
        self, positions: Values | None, addresses: Values, size: int, write: bool, masks: list[Values]
    ) -> list[Place]:
        places = []
        for part in map(np.flatnonzero, masks):
            with LaneFault.among(part):
                places += self._global(part if positions is None else positions[part], addresses[part], size, write)
        return places

    def _in_heap(self, positions: Values | None, addresses: Values, size: int, write: bool) -> Place:
        if not (valid := self.host.heap.holds(addresses, size)).all():
            reason = "out of bounds: it is not within memory from malloc, or that has been freed"
            raise _fault(Status.ILLEGAL_ADDRESS, ~valid, addresses, "global", size, write, reason)
        return Place(positions, Region(self.host.heap.data), (addresses - heap.ADDRESS) // size, "global")

    def _touch(self, positions: Values | None, region: Region, addresses: Values, size: int) -> Place:
        indices = (addresses - round_up(region.base, size)) >> (size.bit_length() - 1)
        region.footprints[size].add(indices)
        return Place(positions, region, indices, "global")

    def _allocation(self, address: int, write: bool) -> Region | None:
        recent = self._recent[write]
        for region in recent:
            if region.base <= address < region.end:
                return region
        found = self.host.resolve(address, write) if 0 <= address < 1 << WINDOW_SHIFT else None
        if found is None:
            return None
        base, data = found
        region = self._allocations.setdefault((base, write), Region(data, base))
        recent[:] = region, *recent[:7]
        return region

    def _describe_address(self, address: int, write: bool) -> str:
        if write and (readable := self._allocation(address, False)) and not self._allocation(address, True):
            return f": the allocation at {readable.base:#x} is read-only"
        below = [region for region in self._allocations.values() if region.base <= address]
        near = [region for region in below if address - region.end < max(len(region.data), 4096)]
        if not near:
            return ""
        region = max(near, key=lambda region: region.base)
        return f": offset {address - region.base} of the allocation of {len(region.data)} bytes at {region.base:#x}"

    def report(self) -> None:
        """Tells the host of the global memory that was used."""
        for (base, write), region in self._allocations.items():
            ranges = []
            for size, footprint in region.footprints.items():
                starts, ends = footprint.ranges()
                ranges.append((starts * size + -base % size, ends * size + -base % size))
            if ranges:
                self.host.touched(base, write, *merge(ranges))
