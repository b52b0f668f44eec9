"""Devices: one object for each visible GPU, and the current one."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Self

from cudaly._core.contexts import scope
from cudaly._core.contexts.context import Context, ContextGuard, DeviceBound
from cudaly._core.devices import naming
from cudaly._core.devices.properties import (
    ComputeCapability,
    DeviceAttribute,
    DeviceProperties,
    MemoryInfo,
    read_properties,
)
from cudaly._core.support import arguments, cpython
from cudaly._core.sync import backlog
from cudaly._core.sync.context_wait import wait_for_context
from cudaly._driver import calls, loader, status
from cudaly._driver import devices as driver
from cudaly.errors import CudaError, InvalidDeviceError
from cudaly.protocols import DeviceLike

peer_links: set[tuple[int, int]] = set()
"""The pairs (device, peer) for which the user has enabled peer access."""

after_peer_link: list[Callable[[int], None]] = []
"""Called with the index of the peer. The driver's pools ignore peer access, and need a grant of their own."""

after_synchronize: list[Callable[[], object]] = []
"""Called after `Device.synchronize()` with no timeout, just before the backlogs are worked off."""

_devices: tuple[Device, ...] = ()
_latest: Device | None = None  # the last current device, which is tried first


class DeviceBase(DeviceBound):
    """All of `Device` but its constructor, which a compiled class cannot have."""

    __slots__ = ("_properties",)

    _properties: DeviceProperties | None

    @property
    def index(self) -> int:
        """The device's position among the GPUs that this process can see."""
        return self._context.index

    @property
    def properties(self) -> DeviceProperties:
        """The device's fixed properties. Reading them creates no context."""
        if self._properties is None:
            self._properties = read_properties(self._context.index)
        return self._properties

    @property
    def name(self) -> str:
        return self.properties.name

    @property
    def uuid(self) -> str:
        """The UUID as nvidia-smi prints it. Unlike the index, it is the same in every process."""
        return self.properties.uuid

    @property
    def pci_bus_id(self) -> str:
        """The PCI address, as domain:bus:device.function."""
        return self.properties.pci_bus_id

    @property
    def total_memory(self) -> int:
        """The size of the device's memory, in bytes."""
        return self.properties.total_memory

    @property
    def compute_capability(self) -> ComputeCapability:
        return self.properties.compute_capability

    def attribute(self, which: DeviceAttribute) -> int:
        """Read one of the driver's device attributes."""
        if not isinstance(which, DeviceAttribute):
            raise TypeError(f"which must be a cudaly.DeviceAttribute, not {arguments.short_repr(which)}.")
        scope.activate()
        return driver.attribute(self._context.index, which)

    def memory_info(self) -> MemoryInfo:
        """The free and total bytes of the whole device. This creates its context if it has none."""
        scope.activate()
        with ContextGuard(self._context):
            return MemoryInfo(*driver.memory_info(self))

    def can_access_peer(self, peer: DeviceLike) -> bool:
        """Whether this device's kernels could use the memory of `peer` directly."""
        scope.activate()
        return driver.can_access_peer(self._context.index, named_device(peer)._context.index)

    def enable_peer_access(self, peer: DeviceLike) -> None:
        """Let this device use the memory of `peer` directly.

        Access is one-way, and enabling it again does nothing. This creates the contexts of both devices.
        """
        other = named_device(peer)
        if other._context is self._context:
            raise InvalidDeviceError(f"{self} cannot be its own peer. Choose another of: {_listing()}.")
        if not self.can_access_peer(other):
            raise CudaError(
                f"Could not enable peer access: {self} has no direct link to {other}. Check can_access_peer() first.",
                status.PEER_ACCESS_UNSUPPORTED,
                "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED",
            )
        with ContextGuard(self._context):
            driver.enable_peer_access(self, other._context.activate())
        peer_links.add((self._context.index, other._context.index))
        for extend in after_peer_link:
            extend(other._context.index)

    def synchronize(self, *, timeout: float | None = None) -> None:
        """Wait for all work on this device, other libraries' too. Raises `TimeoutError` after `timeout` seconds."""
        limit = None if timeout is None else arguments.seconds(timeout)
        scope.activate()
        if self._context.exists():
            wait_for_context(self._context, limit)
            if limit is None:
                for tidy in after_synchronize:
                    tidy()
                backlog.of(self._context).work_off()
                backlog.everywhere.work_off()

    def __index__(self) -> int:
        return self._context.index

    def __eq__(self, other: object) -> bool:
        if type(other) is int or isinstance(other, DeviceBase | numbers.Integral):
            return self._context.index == arguments.as_integer(other)  # a bool names no device
        return NotImplemented

    def __hash__(self) -> int:
        return self._context.index

    def __enter__(self, /) -> Self:
        scope.enter(self, self._context, None)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None:
        scope.leave(self, error)

    def __str__(self) -> str:
        return str(self._context)

    def __repr__(self) -> str:
        return f"Device({self._context.index})"

    def __reduce__(self) -> tuple[Callable[[str], Device], tuple[str]]:
        return Device, (self.uuid,)


class BoundOnce:
    """A method that is bound once for each device, where `with` would create two bound methods on every entry.

    Without it, the benchmark's "switch device and back" takes 1.3 times as long.
    """

    __slots__ = ("_method", "_bound")

    def __init__(self, method: Callable[..., object]) -> None:
        self._method = method
        self._bound: list[object] = []

    def __get__(self, instance: DeviceBase | None, owner: type | None) -> object:
        if instance is None:
            return self._method
        bound = cpython.item(self._bound, _index_of(instance))
        return self._bind_all()[_index_of(instance)] if bound is None else bound

    def _bind_all(self) -> list[object]:
        self._bound = [self._method.__get__(known) for known in _devices]
        return self._bound


class Device(DeviceBase):
    """A visible GPU. There is one object for each, and `with device:` makes it current.

    `Device(1)` and `Device("cuda:1")` return that object, and `Device()` the current one. This creates no context.
    A device equals its index, and hashes like it.
    """

    __slots__ = ()
    __module__ = "cudaly"  # where pickles look for it

    def __new__(cls, device: DeviceLike | None = None) -> Device:
        return as_device(device)

    if not TYPE_CHECKING:
        __enter__ = BoundOnce(DeviceBase.__enter__)
        __exit__ = BoundOnce(DeviceBase.__exit__)


def devices() -> tuple[Device, ...]:
    """The visible GPUs, in the driver's order."""
    scope.activate()
    return _all()


def current_device() -> Device:
    """The device of the driver's current context, or device 0 if there is none. This creates no context."""
    scope.activate()
    return driver_device()


def set_device(device: DeviceLike) -> None:
    """Make `device` current until the enclosing device or stream scope ends. Outside any, set it for the thread."""
    scope.select(named_device(device)._context, None)


def synchronize(device: DeviceLike | None = None, *, timeout: float | None = None) -> None:
    """Wait for all work on `device`, by default the current one. Raises `TimeoutError` after `timeout` seconds."""
    as_device(device).synchronize(timeout=timeout)


def as_device(device: object) -> Device:
    """The `Device` for any `DeviceLike`, or the current one for `None`."""
    return current_device() if device is None else named_device(device)


def named_device(device: object) -> Device:
    if isinstance(device, DeviceBase):
        own: DeviceBase = device
        return _devices[own._context.index]
    if type(device) is int and 0 <= device < len(_devices):
        return _devices[device]
    return _look_up(device)


def _look_up(device: object) -> Device:
    name = naming.parse(device)
    if name is None:
        return current_device()
    known = _all()
    if isinstance(name, int):
        if not 0 <= name < len(known):
            raise InvalidDeviceError(f"There is no device {device!r}. The visible devices are: {_listing()}.")
        return known[name]
    found = naming.matches(name, [candidate.properties for candidate in known])
    if len(found) != 1:
        raise InvalidDeviceError(
            f"{name!r} names {'more than one' if found else 'no'} CUDA device. Pass an index, 'cuda:N', a UUID or a "
            f"PCI bus id. The visible devices are: {_listing()}."
        )
    return known[found[0]]


def is_known() -> bool:
    """Whether the devices can be looked up without starting the driver."""
    return len(_devices) != 0 or loader.is_started()


def device_at(index: int) -> Device:
    """For an index that is known to be valid."""
    return _devices[index]


def driver_device() -> Device:
    """The current device, for a caller that has called `scope.activate`."""
    global _latest
    device = _all()[0] if _latest is None else _latest  # which also starts the driver
    handle = calls.get_context()
    if device._context.handle != handle or not handle:
        device = _device_with(handle)
    _latest = device
    return device


def _device_with(context: int) -> Device:
    if not context:
        return _devices[0]
    for device in _devices:
        if device._context.handle == context:
            return device
    return _devices[calls.context_device()]


def _index_of(device: DeviceBase) -> int:
    return device._context.index


def _all() -> tuple[Device, ...]:
    global _devices
    if not _devices:
        found = tuple([_new_device(index) for index in range(loader.count())])
        _devices = _devices or found  # another thread may have come first
    return _devices


def _new_device(index: int) -> Device:
    device = DeviceBase.__new__(Device)
    device._context = Context(index)
    device._properties = None
    return device


def _note_device(error: CudaError, subject: object) -> None:
    owner = subject._context if isinstance(subject, DeviceBound) else getattr(subject, "context", subject)
    index = owner.index if isinstance(owner, Context) else driver.index_in(str(subject))
    if index is not None and 0 <= index < len(_devices):
        error._device = _devices[index]


def _listing() -> str:
    return ", ".join([f"{device} ({device.name}, {device.uuid})" for device in _all()])


status.note_device.append(_note_device)
