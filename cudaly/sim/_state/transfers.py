"""Copies and memsets as enqueued work."""

import ctypes
from collections.abc import Callable

from cudaly.sim._base.costs import (
    DEVICE_BYTES_PER_SECOND,
    PAGEABLE_BYTES_PER_SECOND,
    PEER_BYTES_PER_SECOND,
    PINNED_BYTES_PER_SECOND,
    TRANSFER_SECONDS,
)
from cudaly.sim._base.status import Status
from cudaly.sim._races.allocation import Access, MemoryOperation
from cudaly.sim._state.driver import Driver
from cudaly.sim._streams.objects import Operation


class Transfer(MemoryOperation):
    """Work that touches exactly the bytes of its `reads` and `writes`."""

    __slots__ = ("driver", "reads", "writes")

    def __init__(self, driver: Driver, duration: float, reads: tuple[Access, ...], writes: tuple[Access, ...]) -> None:
        Operation.__init__(self, duration)  # `super()` would add a thirtieth to a copy
        self.driver = driver
        self.reads = reads
        self.writes = writes

    def run(self) -> bool:
        context = self.stream.context
        if not context.fault and not self.perform():
            self.driver.work_graph.poison(context, Status.ILLEGAL_ADDRESS)
        return True

    def perform(self) -> bool:
        """Move the bytes. False if some were not mapped."""
        raise NotImplementedError


class Copy(Transfer):
    __slots__ = ("staging", "cancelled")
    is_copy = True

    def __init__(
        self, driver: Driver, target: Access, source: Access, staging: ctypes.Array[ctypes.c_char] | None = None
    ) -> None:
        duration = TRANSFER_SECONDS + target.box.nbytes / _bandwidth(driver, target, source)
        Transfer.__init__(self, driver, duration, (source,), (target,))
        self.staging = staging  # the driver's own buffer, if one side is that
        self.cancelled = False

    @property
    def is_cancelled(self) -> bool:
        return self.cancelled or super().is_cancelled

    def perform(self) -> bool:
        copied = self.cancelled or self.driver.memory.address_space.copy(self.writes[0].box, self.reads[0].box)
        self.staging = None
        return copied


class Fill(Transfer):
    __slots__ = ("pattern",)

    def __init__(self, driver: Driver, target: Access, pattern: int) -> None:
        bandwidth = PINNED_BYTES_PER_SECOND if target.on_host else DEVICE_BYTES_PER_SECOND
        super().__init__(driver, TRANSFER_SECONDS + target.box.nbytes / bandwidth, (), (target,))
        self.pattern = pattern

    def perform(self) -> bool:
        return self.driver.memory.address_space.fill(self.writes[0].box, self.pattern)


class StaleTransfer(Transfer):
    """A graph's copy or memset over freed memory. It is reported, and moves nothing: the bytes may be anyone's now."""

    __slots__ = ()

    def perform(self) -> bool:
        return True


def repeater(driver: Driver, make: Callable[..., Operation], *sides: Access) -> Callable[[], Operation]:
    """Makes the runs of a graph's node from its target and any source. A graph keeps addresses, not allocations."""
    latest = list(sides)

    def repeat() -> Operation:
        present = [_as_of_now(driver, side) for side in sides]
        latest[:] = [now or then for now, then in zip(present, latest, strict=True)]
        if all(present):
            return make(*latest)
        target, *sources = latest
        return StaleTransfer(driver, TRANSFER_SECONDS, tuple(sources), (target,))

    return repeat


def _as_of_now(driver: Driver, access: Access) -> Access | None:
    if access.allocation is None:
        return access
    allocation = driver.memory.find(access.box.address)
    return Access(allocation, access.box) if allocation and access.box.end <= allocation.end else None


def _bandwidth(driver: Driver, target: Access, source: Access) -> float:
    if target.allocation is None or source.allocation is None:
        return PAGEABLE_BYTES_PER_SECOND
    if target.on_host or source.on_host:
        return PINNED_BYTES_PER_SECOND
    if target.allocation.device is source.allocation.device:
        return DEVICE_BYTES_PER_SECOND
    return PEER_BYTES_PER_SECOND if driver.settings.peer_access else PINNED_BYTES_PER_SECOND / 2
