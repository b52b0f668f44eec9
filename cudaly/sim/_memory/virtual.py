"""Virtual memory: physical memory is a file in RAM, so a descriptor shares it with another process.

A mapping puts the file's pages into the address space. Work may span adjacent mappings, so each run of them with the
same access is one `Mapped` allocation. Runs are made anew at each change, and those of a reservation share one history.
"""

import os
import weakref
from bisect import bisect_right, insort
from itertools import groupby

from cudaly import _memfd
from cudaly.sim._base.sites import user_site
from cudaly.sim._base.status import DriverError, Status, require
from cudaly.sim._memory.address_space import SPREAD
from cudaly.sim._memory.memory import PINNED_JUNK_BYTES, Mapped, Memory
from cudaly.sim._races.allocation import ShadowState
from cudaly.sim._streams.objects import Device, new_handle

GRANULE = 2 << 20
_MARK = b"cudaly sim memory"  # a file ends with this, and then with its GPU's UUID
_TRAILER = len(_MARK) + 16


class Physical:
    """What a handle stands for. It lasts until its last reference is released and its last mapping is gone."""

    def __init__(self, file: int, size: int, device: Device, handle_types: int, is_imported: bool) -> None:
        self.handle = new_handle()
        self.file = file
        self.size = size
        self.device = device
        self.handle_types = handle_types
        self.inode = os.fstat(file).st_ino  # the same for each import
        self.references, self.mappings = 1, 0
        self.is_new = not is_imported
        self.site = user_site()
        self.close = weakref.finalize(self, os.close, file)
        self.close.atexit = False


class Mapping:
    def __init__(self, address: int, physical: Physical) -> None:
        self.address = address
        self.end = address + physical.size
        self.physical = physical
        self.access: dict[Device, int] = {}


class Reservation:
    def __init__(self, taken: range, address: int, size: int) -> None:
        self.taken = taken  # from the address space
        self.address = address
        self.end = address + size
        self.mappings: list[Mapping] = []  # in order
        self.runs: list[Mapped] = []
        self.shadow = ShadowState(starts_empty=False)  # another process may write it unseen


class VirtualMemory:
    def __init__(self, memory: Memory) -> None:
        self.physical: dict[int, Physical] = {}  # by handle
        self._memory = memory
        self._reservations: list[Reservation] = []

    def create(self, device: Device, size: int, handle_types: int) -> Physical:
        require(size <= device.free_memory, Status.OUT_OF_MEMORY)
        try:
            physical = Physical(_memfd.create("cudaly-sim"), size, device, handle_types, is_imported=False)
            os.pwrite(physical.file, _MARK + device.uuid, size)
        except OSError:
            raise DriverError(Status.OUT_OF_MEMORY) from None
        return self._add(physical)

    def open(self, file: int, devices: list[Device], handle_types: int) -> Physical:
        try:
            size = os.fstat(file).st_size - _TRAILER
            trailer = os.pread(file, _TRAILER, size)
        except OSError:
            raise DriverError(Status.INVALID_VALUE) from None
        require(trailer.startswith(_MARK))
        device = next((each for each in devices if trailer.endswith(each.uuid)), None)
        if device is None:
            raise DriverError(Status.INVALID_DEVICE)
        physical = Physical(os.dup(file), size, device, handle_types, is_imported=True)
        require(size <= device.free_memory or self._has_twin(physical), Status.OUT_OF_MEMORY)
        return self._add(physical)

    def release(self, physical: Physical) -> None:
        physical.references -= 1
        self._free_if_unused(physical)

    def reserve(self, size: int, alignment: int) -> int:
        length = SPREAD * size + alignment
        start = self._memory.address_space.take(length)
        reservation = Reservation(range(start, start + length), start + -start % alignment, size)
        insort(self._reservations, reservation, key=_address)
        return reservation.address

    def free(self, address: int, size: int) -> None:
        reservation = self.reservation_at(address)
        if reservation is None or (reservation.address, reservation.end) != (address, address + size):
            raise DriverError(Status.INVALID_VALUE)
        require(not reservation.mappings)
        self._reservations.remove(reservation)
        self._memory.address_space.unused.add(reservation.taken.start, len(reservation.taken))

    def map(self, address: int, physical: Physical) -> None:
        mapping, reservation = Mapping(address, physical), self.reservation_at(address)
        if reservation is None or mapping.end > reservation.end:
            raise DriverError(Status.INVALID_VALUE)
        require(not any(each.address < mapping.end and address < each.end for each in reservation.mappings))
        self._memory.address_space.map_file(address, physical.size, physical.file, PINNED_JUNK_BYTES * physical.is_new)
        physical.is_new = False
        physical.mappings += 1
        insort(reservation.mappings, mapping, key=_address)
        self._join(reservation)

    def unmap(self, address: int, size: int) -> None:
        """It waits for nothing, so work that is still queued is reported, and finds junk."""
        reservation, mappings = self._exactly(address, size)
        self._memory.note_unmapped(_run_of(reservation, mappings))
        self._memory.address_space.map_file(address, size, -1, 0)
        for mapping in mappings:
            reservation.mappings.remove(mapping)
            mapping.physical.mappings -= 1
            self._free_if_unused(mapping.physical)
        self._join(reservation)

    def grant(self, address: int, size: int, access: dict[Device, int], has_peers: bool) -> None:
        reservation, mappings = self._exactly(address, size)
        owners = {mapping.physical.device for mapping in mappings}
        require(has_peers or len(owners | access.keys()) == 1, Status.INVALID_DEVICE)
        for mapping in mappings:
            mapping.access = mapping.access | access
        self._join(reservation)

    def reservation_at(self, address: int) -> Reservation | None:
        index = bisect_right(self._reservations, address, key=_address)
        return self._reservations[index - 1] if index and address < self._reservations[index - 1].end else None

    def mapping_at(self, address: int) -> Mapping | None:
        mappings = reservation.mappings if (reservation := self.reservation_at(address)) else []
        index = bisect_right(mappings, address, key=_address)
        return mappings[index - 1] if index and address < mappings[index - 1].end else None

    def _add(self, physical: Physical) -> Physical:
        self.physical[physical.handle] = physical
        self._count(physical, 1)
        return physical

    def _free_if_unused(self, physical: Physical) -> None:
        if not (physical.references or physical.mappings):
            del self.physical[physical.handle]
            self._count(physical, -1)
            physical.close()

    def _count(self, physical: Physical, change: int) -> None:
        if not self._has_twin(physical):
            physical.device.free_memory -= change * physical.size
        self._memory.device_allocations += change
        self._memory.device_bytes += change * physical.size

    def _has_twin(self, physical: Physical) -> bool:
        return any(other.inode == physical.inode for other in self.physical.values() if other is not physical)

    def _exactly(self, address: int, size: int) -> tuple[Reservation, list[Mapping]]:
        """The whole mappings that make up a range."""
        reservation = self.reservation_at(address)
        if reservation is None:
            raise DriverError(Status.INVALID_VALUE)
        mappings = [each for each in reservation.mappings if address <= each.address and each.end <= address + size]
        require(mappings and sum(each.physical.size for each in mappings) == size)
        return reservation, mappings

    def _join(self, reservation: Reservation) -> None:
        keys, gaps, end = {}, 0, reservation.address
        for mapping in reservation.mappings:
            gaps, end = gaps + mapping.address - end, mapping.end
            keys[mapping] = gaps, mapping.physical.device, mapping.access
        runs = [_run_of(reservation, list(group)) for _, group in groupby(keys, keys.get)]
        self._memory.replace(reservation.runs, runs)
        reservation.runs = runs


def _address(thing: Reservation | Mapping) -> int:
    return thing.address


def _run_of(reservation: Reservation, mappings: list[Mapping]) -> Mapped:
    first = mappings[0]
    return Mapped(
        first.address, mappings[-1].end - first.address, first.physical.device, first.access, reservation.shadow
    )
