"""The past reads, or writes, of one allocation, indexed so that those which conflict with new work are found fast."""

from collections.abc import Iterable

from cudaly.sim._base.clocks import Clock
from cudaly.sim._races.box import Box
from cudaly.sim._races.footprints import Footprint, first_shared
from cudaly.sim._streams.objects import Operation, Stream

_SMALL_FRONT = 16
_MAX_OVERLAPPING = 64
_MAX_CONFLICTS = 8  # for one access, or n streams that all race would cost n * n

Scale = tuple[int, int, int]  # the bits of a footprint's extent, its pitch, and the bits of its width
Place = int  # its address without those bits (its band); with a pitch, `band * pitch + column`
Cell = dict[Stream, dict[Footprint, Operation]]  # oldest first
Conflict = tuple[Operation, Footprint, int]  # and the first byte that is shared


class History:
    """Operations must come in the order in which they were queued.

    A use is forgotten once a later one of the same bytes follows it: what races with the first races with the second.
    """

    __slots__ = ("_front", "_grids", "_unfiled", "_overlapping", "_low", "_high")

    def __init__(self) -> None:
        self._front: dict[Stream, Operation] = {}  # whatever follows these follows every use
        self._grids: dict[Scale, dict[Place, Cell]] = {}
        self._unfiled: dict[tuple[Footprint, Stream], Operation] = {}  # oldest first; most are never searched
        self._overlapping = 0  # how many of those might let an earlier use be forgotten
        self._low = self._high = 0  # no use lies outside these addresses

    def add(self, operation: Operation, footprint: Footprint) -> None:
        address, end = footprint.address, footprint.end
        if not self._front:
            self._low = self._high = address
        self._advance(operation)
        key = footprint, operation.stream
        if address < self._high and end > self._low and self._unfiled.pop(key, None) is None:
            self._overlapping += 1
            if self._overlapping > _MAX_OVERLAPPING:
                self._file_all()
        self._unfiled[key] = operation
        if address < self._low:
            self._low = address
        if end > self._high:
            self._high = end

    def _file_all(self) -> None:
        for (footprint, _), operation in self._unfiled.items():
            self._file(operation, footprint)
        self._unfiled, self._overlapping = {}, 0

    def _file(self, operation: Operation, footprint: Footprint) -> None:
        address = footprint.address
        bits = (footprint.end - address - 1).bit_length()
        if isinstance(footprint, Box) and (pitch := footprint.pitch):
            width_bits = (footprint.width - 1).bit_length()
            band, column = address >> bits, address % pitch >> width_bits
            scale, place = (bits, pitch, width_bits), band * pitch + column
        else:
            scale, place = (bits, 0, 0), address >> bits
        grid = self._grids.setdefault(scale, {})
        if (cell := grid.get(place)) is None:
            grid[place] = {operation.stream: {footprint: operation}}
            return
        own = cell.pop(operation.stream, {})
        own.pop(footprint, None)
        own[footprint] = operation
        if cell:
            uses = cell[stream := next(reversed(cell))]
            if (other := uses.get(footprint)) and operation.follows(other):
                del uses[footprint]
                if not uses:
                    del cell[stream]
        cell[operation.stream] = own

    def conflicts(self, operation: Operation, footprint: Footprint) -> list[Conflict]:
        """The first few uses that share a byte with this one and do not come before it."""
        if len(self._front) > _SMALL_FRONT:
            self._advance(operation)
        if footprint.address >= self._high or footprint.end <= self._low:
            return []
        for last in self._front.values():
            if not operation.follows(last):
                return self._search(operation, footprint)
        return []

    def _search(self, operation: Operation, footprint: Footprint) -> list[Conflict]:
        self._file_all()
        found: list[Conflict] = []
        for scale, grid in self._grids.items():
            for place in _near(footprint, scale, grid):
                for uses in grid[place].values() if place in grid else ():
                    for theirs, other in reversed(uses.items()):
                        if operation.follows(other):
                            break
                        if (address := first_shared(footprint, theirs)) is not None:
                            found.append((other, theirs, address))
                            if len(found) == _MAX_CONFLICTS:
                                return found
        return found

    def drop(self, known: Clock) -> int:
        """Forget the uses that the host knows to be done, and count the rest."""
        self._front = {stream: last for stream, last in self._front.items() if last.position > known[stream.number]}
        if not self._front:
            self._grids, self._unfiled, self._overlapping = {}, {}, 0
            return 0
        self._file_all()
        grids, self._grids, count = self._grids, {}, 0
        for scale, grid in grids.items():
            for place, cell in grid.items():
                for stream, uses in cell.items():
                    done = known[stream.number]
                    if left := {footprint: use for footprint, use in uses.items() if use.position > done}:
                        self._grids.setdefault(scale, {}).setdefault(place, {})[stream] = left
                        count += len(left)
        return count

    def _advance(self, operation: Operation) -> None:
        """Let an operation stand in the front for those that it follows."""
        front = self._front
        front.pop(operation.stream, None)
        while front and operation.follows(front[next(reversed(front))]):
            front.popitem()
        front[operation.stream] = operation


def _near(footprint: Footprint, scale: Scale, grid: dict[Place, Cell]) -> Iterable[Place]:
    """The places at which a footprint that meets this one could begin. Some may be empty."""
    bits, pitch, width_bits = scale
    bands = range((footprint.address + 1 >> bits) - 1, (footprint.end - 1 >> bits) + 1)
    if not pitch:
        return filter(bands.__contains__, grid) if len(bands) > len(grid) else bands
    columns = _columns(footprint, pitch, width_bits)
    if len(bands) * sum(map(len, columns)) > len(grid):
        return [place for place in grid if place // pitch in bands and any(place % pitch in each for each in columns)]
    return [band * pitch + column for each in columns for band in bands for column in each]


def _columns(footprint: Footprint, pitch: int, width_bits: int) -> list[range]:
    same_pitch = isinstance(footprint, Box) and footprint.pitch == pitch
    width = footprint.width if isinstance(footprint, Box) and same_pitch else footprint.end - footprint.address
    before = (1 << width_bits) - 1
    everywhere = range((pitch - 1 >> width_bits) + 1)
    if before + width >= pitch:
        return [everywhere]
    first, last = (footprint.address - before) % pitch, (footprint.address + width - 1) % pitch
    if first <= last:
        return [everywhere[first >> width_bits : (last >> width_bits) + 1]]
    return [everywhere[first >> width_bits :], everywhere[: (last >> width_bits) + 1]]
