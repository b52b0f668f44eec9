"""The simulated management library. Like the real one, it sees every GPU of the machine, in an order of its own."""

import ctypes
import os
import struct
import uuid
from collections.abc import Callable
from ctypes import c_uint

from cudaly.sim._api.devices import MIG_NAME, NAME, mig_uuid
from cudaly.sim._base.status import DriverError
from cudaly.sim._state.driver import Driver
from cudaly.sim._streams.objects import Context, Device, pci_bus_of, uuid_of

UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND, INSUFFICIENT_SIZE, VERSION_MISMATCH = 1, 2, 3, 6, 7, 25

_FIRST_HANDLE = 0x4E00
_UINT = 0xFFFFFFFF  # the upper half of a word that carries an int is arbitrary
_MEMORY_V2 = 2 << 24 | 40  # the version and the size of the structure
_MEGAHERTZ = (1980, 1980, 2619, 1755)  # graphics, multiprocessors, memory, video
_IDLE_CELSIUS, _BUSY_CELSIUS = 30, 60  # of the first slot; each further one is a degree warmer
_IDLE_MILLIWATTS, _BUSY_MILLIWATTS, _LIMIT_MILLIWATTS = 70_500, 350_000, 700_000


class Nvml:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._users = 0
        self._process = os.getpid()
        kinds = (False, True) if driver.settings.mig else (False,)
        # In the order of their handles: the GPUs, and then their MIG instances.
        self._uuids = [_uuid_text(slot, kind) for kind in kinds for slot in range(driver.settings.devices)]

    def answer(self, name: str, first: int, second: int, third: int) -> int:
        if self._process != os.getpid():  # a forked child must initialise it again
            self._process, self._users = os.getpid(), 0
        if name.startswith("nvmlInit"):
            self._users += 1
            return 0
        if not self._users:
            return UNINITIALIZED
        try:
            if name in _OF_THE_MACHINE:
                _OF_THE_MACHINE[name](self, first, second)
            else:
                _require(0 <= first - _FIRST_HANDLE < len(self._uuids))
                is_instance, slot = divmod(first - _FIRST_HANDLE, self._driver.settings.devices)
                _require(not is_instance or name in _OF_AN_INSTANCE)
                _OF_A_GPU[name](_Gpu(self._driver, slot, bool(is_instance)), second, third)
        except DriverError as error:
            return error.status
        return 0

    def ordinal_of(self, handle: int) -> int | None:
        """CUDA's number for the GPU of a handle, if it is one."""
        is_handle = 0 <= handle - _FIRST_HANDLE < len(self._uuids)
        uuid = uuid_of((handle - _FIRST_HANDLE) % self._driver.settings.devices)
        return next((each.ordinal for each in self._driver.devices if is_handle and each.uuid == uuid), None)

    def shut_down(self, *_: int) -> None:
        self._users -= 1

    def count(self, out: int, _: int) -> None:
        _write(out, "I", self._driver.settings.devices)

    def by_index(self, index: int, out: int) -> None:
        count = self._driver.settings.devices
        _require(index & _UINT < count)
        _write(out, "P", _FIRST_HANDLE + ((index & _UINT) + 1) % count)  # no GPU has the same index as in CUDA

    def by_uuid(self, text: int, out: int) -> None:
        _require(text != 0)
        _require(ctypes.string_at(text) in self._uuids, NOT_FOUND)
        _write(out, "P", _FIRST_HANDLE + self._uuids.index(ctypes.string_at(text)))

    def by_pci_bus_id(self, text: int, out: int) -> None:
        _require(text != 0)
        buses = [b"%02X" % pci_bus_of(slot) for slot in range(self._driver.settings.devices)]
        bus = ctypes.string_at(text).upper().rpartition(b":")[0].rpartition(b":")[2]
        _require(bus in buses, NOT_FOUND)
        _write(out, "P", _FIRST_HANDLE + buses.index(bus))


class _Gpu:
    """One GPU, or its MIG instance, at one moment. It is busy while any of its work has not run."""

    def __init__(self, driver: Driver, slot: int, is_instance: bool) -> None:
        self._slot = slot
        self._is_instance = is_instance
        device: Device | None = next((each for each in driver.devices if each.uuid == uuid_of(slot)), None)
        self._contexts: list[Context] = [c for c in driver.contexts.values() if c.active and c.device is device]
        self._total = driver.settings.memory * (2 if driver.settings.mig and not is_instance else 1)
        self._used = 0 if device is None else device.total_memory - device.free_memory
        self._busy = any(not tail.done for context in self._contexts for tail in context.tails.values())

    def name(self, out: int, capacity: int) -> None:
        _write_text(out, capacity, (MIG_NAME if self._is_instance else NAME).encode())

    def uuid(self, out: int, capacity: int) -> None:
        _write_text(out, capacity, _uuid_text(self._slot, self._is_instance))

    def clock(self, kind: int, out: int) -> None:
        _require(kind & _UINT < len(_MEGAHERTZ))
        _write(out, "I", _MEGAHERTZ[kind & _UINT])

    def processes(self, count: int, out: int) -> None:
        _require(count != 0)
        room = c_uint.from_address(count).value
        _write(count, "I", 1 if self._contexts else 0)
        if self._contexts:
            _require(room >= 1, INSUFFICIENT_SIZE)
            _write(out, "IQII", os.getpid(), self._used, _UINT, _UINT)

    def power_limit(self, out: int, _: int) -> None:
        _write(out, "I", _LIMIT_MILLIWATTS)

    def fan_speed(self, *_: int) -> None:
        raise DriverError(NOT_SUPPORTED)  # a server's GPU has no fan

    def power(self, out: int, _: int) -> None:
        _write(out, "I", _BUSY_MILLIWATTS if self._busy else _IDLE_MILLIWATTS)

    def temperature(self, sensor: int, out: int) -> None:
        _require(sensor & _UINT == 0)
        _write(out, "I", (_BUSY_CELSIUS if self._busy else _IDLE_CELSIUS) + self._slot)

    def utilization(self, out: int, _: int) -> None:
        _write(out, "II", 100 * self._busy, 50 * self._busy)

    def memory(self, out: int, is_second_version: int) -> None:
        free = self._total - self._used
        if is_second_version:
            _require(out != 0)
            _require(c_uint.from_address(out).value == _MEMORY_V2, VERSION_MISMATCH)
            _write(out, "IQQQQ", _MEMORY_V2, self._total, 0, free, self._used)
        else:
            _write(out, "QQQ", self._total, free, self._used)


_OF_THE_MACHINE: dict[str, Callable[[Nvml, int, int], None]] = {
    "nvmlShutdown": Nvml.shut_down,
    "nvmlDeviceGetCount": Nvml.count,
    "nvmlDeviceGetHandleByIndex": Nvml.by_index,
    "nvmlDeviceGetHandleByUUID": Nvml.by_uuid,
    "nvmlDeviceGetHandleByPciBusId": Nvml.by_pci_bus_id,
}
_OF_A_GPU: dict[str, Callable[[_Gpu, int, int], None]] = {
    "nvmlDeviceGetName": _Gpu.name,
    "nvmlDeviceGetUUID": _Gpu.uuid,
    "nvmlDeviceGetClockInfo": _Gpu.clock,
    "nvmlDeviceGetComputeRunningProcesses": _Gpu.processes,
    "nvmlDeviceGetEnforcedPowerLimit": _Gpu.power_limit,
    "nvmlDeviceGetFanSpeed": _Gpu.fan_speed,
    "nvmlDeviceGetPowerUsage": _Gpu.power,
    "nvmlDeviceGetTemperature": _Gpu.temperature,
    "nvmlDeviceGetUtilizationRates": _Gpu.utilization,
    "nvmlDeviceGetMemoryInfo": _Gpu.memory,
}
_OF_AN_INSTANCE = frozenset(
    {"nvmlDeviceGetName", "nvmlDeviceGetUUID", "nvmlDeviceGetMemoryInfo", "nvmlDeviceGetComputeRunningProcesses"}
)
NAMES = frozenset({"nvmlInit", "nvmlInitWithFlags", *_OF_THE_MACHINE, *_OF_A_GPU})


def _require(condition: bool, status: int = INVALID_ARGUMENT) -> None:
    if not condition:
        raise DriverError(status)


def _uuid_text(slot: int, is_instance: bool) -> bytes:
    if is_instance:
        return f"MIG-{uuid.UUID(bytes=mig_uuid(uuid_of(slot)))}".encode()
    return f"GPU-{uuid.UUID(bytes=uuid_of(slot))}".encode()


def _write(address: int, layout: str, *values: int | bytes) -> None:
    _require(address != 0)
    packed = struct.pack(layout, *values)
    ctypes.memmove(address, packed, len(packed))


def _write_text(address: int, capacity: int, text: bytes) -> None:
    _require(len(text) < capacity & _UINT, INSUFFICIENT_SIZE)
    _write(address, f"{len(text) + 1}s", text)
