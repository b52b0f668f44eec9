"""Virtual memory management. None of it needs a context."""

import ctypes
import mmap
import os
import struct
from ctypes import c_int, c_size_t, c_uint64

from cudaly.sim._api.entry import Int, entry, read_struct
from cudaly.sim._api.pools import device_at, located, read_grants
from cudaly.sim._base.status import DriverError, Status, require
from cudaly.sim._memory.pools import NO_ACCESS
from cudaly.sim._memory.virtual import GRANULE, Mapping, Physical
from cudaly.sim._state.driver import Caller
from cudaly.sim._streams.objects import Device

_FILE_DESCRIPTOR = 1  # the one type of shareable handle that is simulated
_PROPERTIES = struct.Struct("iiiiP8x")  # allocation type, handle types, location, security attributes


def _read_properties(caller: Caller, properties: int) -> tuple[Device, int]:
    require(caller.driver.settings.virtual_memory, Status.NOT_SUPPORTED)
    allocation_type, handle_types, kind, ordinal, security = read_struct(_PROPERTIES, properties)
    require(not security)
    require(handle_types in (0, _FILE_DESCRIPTOR), Status.NOT_SUPPORTED)
    return device_at(caller, kind, ordinal, allocation_type), handle_types


def _physical(caller: Caller, handle: int) -> Physical:
    physical = caller.driver.virtual.physical.get(handle)
    if physical is None or not physical.references:
        raise DriverError(Status.INVALID_VALUE)
    return physical


def _mapping(caller: Caller, address: int) -> Mapping:
    if (mapping := caller.driver.virtual.mapping_at(address)) is None:
        raise DriverError(Status.INVALID_VALUE)
    return mapping


@entry("cuMemGetAllocationGranularity")
def get_granularity(caller: Caller, granularity: c_size_t, properties: int, option: Int) -> None:
    require(option in (0, 1))
    _read_properties(caller, properties)
    granularity.value = GRANULE


@entry("cuMemCreate")
def create(caller: Caller, handle: c_uint64, size: int, properties: int, flags: int) -> None:
    device, handle_types = _read_properties(caller, properties)
    require(size and size % GRANULE == 0 and not flags)
    handle.value = caller.driver.virtual.create(device, size, handle_types).handle


@entry("cuMemRelease")
def release(caller: Caller, handle: int) -> None:
    caller.driver.virtual.release(_physical(caller, handle))


@entry("cuMemRetainAllocationHandle")
def retain(caller: Caller, handle: c_uint64, address: int) -> None:
    physical = _mapping(caller, address).physical
    physical.references += 1
    handle.value = physical.handle


@entry("cuMemGetAllocationPropertiesFromHandle")
def get_properties(caller: Caller, properties: int, handle: int) -> None:
    require(properties)
    physical = _physical(caller, handle)
    ctypes.memmove(
        properties, _PROPERTIES.pack(1, physical.handle_types, 1, physical.device.ordinal, 0), _PROPERTIES.size
    )


@entry("cuMemExportToShareableHandle")
def export(caller: Caller, file: c_int, handle: int, kind: Int, flags: int) -> None:
    physical = _physical(caller, handle)
    require(kind == physical.handle_types == _FILE_DESCRIPTOR and not flags)
    try:
        file.value = os.dup(physical.file)
    except OSError:
        raise DriverError(Status.OUT_OF_MEMORY) from None


@entry("cuMemImportFromShareableHandle")
def open_shared(caller: Caller, handle: c_uint64, file: Int, kind: Int) -> None:
    require(caller.driver.settings.virtual_memory and kind == _FILE_DESCRIPTOR, Status.NOT_SUPPORTED)
    handle.value = caller.driver.virtual.open(file, caller.driver.devices, kind).handle


@entry("cuMemAddressReserve")
def reserve(caller: Caller, address: c_uint64, size: int, alignment: int, hint: int, flags: int) -> None:
    require(caller.driver.settings.virtual_memory, Status.NOT_SUPPORTED)
    require(size and size % mmap.PAGESIZE == hint % mmap.PAGESIZE == alignment & alignment - 1 == flags == 0)
    address.value = caller.driver.virtual.reserve(size, max(alignment, GRANULE))


@entry("cuMemAddressFree")
def free(caller: Caller, address: int, size: int) -> None:
    caller.driver.virtual.free(address, size)


@entry("cuMemMap")
def map_memory(caller: Caller, address: int, size: int, offset: int, handle: int, flags: int) -> None:
    physical = _physical(caller, handle)
    require(size and address % GRANULE == size % GRANULE == flags == 0)
    require(size == physical.size and not offset, Status.NOT_SUPPORTED)
    caller.driver.virtual.map(address, physical)


@entry("cuMemUnmap")
def unmap(caller: Caller, address: int, size: int) -> None:
    caller.driver.virtual.unmap(address, size)


@entry("cuMemSetAccess")
def set_access(caller: Caller, address: int, size: int, grants: int, count: int) -> None:
    caller.driver.virtual.grant(address, size, read_grants(caller, grants, count), caller.driver.settings.peer_access)


@entry("cuMemGetAccess")
def get_access(caller: Caller, flags: c_uint64, location: int, address: int) -> None:
    flags.value = _mapping(caller, address).access.get(located(caller, location), NO_ACCESS)
