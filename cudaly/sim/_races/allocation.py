"""Allocations as the race detector sees them, and the operations that access them."""

import itertools
from typing import ClassVar

from cudaly.sim._base.sites import user_site
from cudaly.sim._races.box import Box
from cudaly.sim._races.footprints import simplified
from cudaly.sim._races.history import History
from cudaly.sim._races.written import Written
from cudaly.sim._streams.objects import Device, Operation

new_identifier = itertools.count(1).__next__


class ShadowState:
    """What the race detector knows of an allocation."""

    __slots__ = ("allocated", "freed", "reads", "writes", "writers", "written")

    def __init__(self, starts_empty: bool) -> None:
        self.allocated: Operation | None = None  # if it is ordered on a stream
        self.freed: Operation | None = None
        self.reads, self.writes = History(), History()
        self.writers: dict[int, int] = {}  # by stream number, the position of the last write, checked or not
        self.written = Written() if starts_empty else None  # not for memory that the CPU can write unseen


class Allocation:
    """What one call handed out or registered. A later allocation at the same address is another object."""

    __slots__ = ("address", "size", "end", "identifier", "device", "sync_memops", "origin", "site", "shadow")
    on_host = False
    cpu_reaches = False  # if so, it may be read and written unseen

    def __init__(self, address: int, size: int, device: Device) -> None:
        self.address = address
        self.size = size
        self.end = address + size
        self.identifier = new_identifier()
        self.device = device
        self.sync_memops = False
        self.origin = ""  # the entry point that made it
        self.site = user_site()
        self.shadow = ShadowState(starts_empty=not self.cpu_reaches)

    @property
    def whole(self) -> Box:
        """Its bytes. The box does not keep it alive."""
        return Box(self.address, self.size)


class Access:
    """Some bytes, and the allocation that held them when the work was enqueued. Pageable memory has none."""

    __slots__ = ("allocation", "box", "footprint", "on_host", "cpu_reaches")

    def __init__(self, allocation: Allocation | None, box: Box) -> None:
        self.allocation = allocation
        self.box = box
        self.footprint = simplified(box) if box.pitch else box
        self.on_host = allocation is None or allocation.on_host
        self.cpu_reaches = allocation is None or allocation.cpu_reaches


class MemoryOperation(Operation):
    """Work that the race detector checks. It lists its `reads` and `writes`, unless it `declares_late`."""

    __slots__ = ()

    touches_memory = True
    is_copy: ClassVar[bool] = False  # of its one read to its one write
    reads: tuple[Access, ...] = ()
    writes: tuple[Access, ...] = ()

    @property
    def nbytes(self) -> int:
        return self.writes[0].box.nbytes if self.writes else 0
