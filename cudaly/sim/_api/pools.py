"""Creating, choosing and tuning memory pools. None of this needs a context."""

import struct
from ctypes import c_int, c_uint64, c_void_p

from cudaly.sim._api.entry import Int, entry, read_struct
from cudaly.sim._base.status import Status, require
from cudaly.sim._memory.pools import NO_ACCESS, READ, READ_WRITE, Pool
from cudaly.sim._state.driver import Caller
from cudaly.sim._streams.objects import Device

_PINNED = 1  # the type of allocation that stays where it is
_ON_DEVICE, _LAST_LOCATION = 1, 4

_LOCATION = struct.Struct("ii")  # its type, its number
_PROPERTIES = struct.Struct("iiiiPN")  # allocation type, handle types, location, security attributes, maxSize
_GRANT = struct.Struct("iii")  # location, flags

_POLICIES = {1: "follows_events", 2: "is_opportunistic", 3: "adds_dependencies"}
_RELEASE_THRESHOLD, _RESERVED_HIGH, _USED_HIGH = 4, 6, 8
_SIZES = {4: "release_threshold", 5: "reserved", 6: "reserved_high", 7: "used", 8: "used_high"}


def require_pools(caller: Caller) -> None:
    require(caller.driver.settings.memory_pools, Status.NOT_SUPPORTED)


def _new_pool(caller: Caller, device: Device, max_size: int = 0) -> Pool:
    require_pools(caller)
    pool = Pool(caller.driver.memory.address_space, device, max_size)
    caller.driver.memory.pools[pool.handle] = pool
    return pool


def default_pool(caller: Caller, device: Device) -> Pool:
    pools = caller.driver.memory.default_pools
    if device not in pools:
        pools[device] = _new_pool(caller, device)
    return pools[device]


def current_pool(caller: Caller, device: Device) -> Pool:
    return caller.driver.memory.current_pools.get(device) or default_pool(caller, device)


def device_at(caller: Caller, kind: int, ordinal: int, allocation_type: int = _PINNED) -> Device:
    """Pools of host memory and of managed memory are not simulated."""
    require(allocation_type > 0 and _ON_DEVICE <= kind <= _LAST_LOCATION)
    require(allocation_type == _PINNED and kind == _ON_DEVICE, Status.NOT_SUPPORTED)
    require(0 <= ordinal < len(caller.driver.devices), Status.INVALID_DEVICE)
    return caller.driver.devices[ordinal]


def located(caller: Caller, location: int, allocation_type: int = _PINNED) -> Device:
    kind, ordinal = read_struct(_LOCATION, location)
    return device_at(caller, kind, ordinal, allocation_type)


def read_grants(caller: Caller, grants: int, count: int) -> dict[Device, int]:
    access = {}
    for index in range(count):
        kind, ordinal, flags = read_struct(_GRANT, grants and grants + index * _GRANT.size)
        require(flags in (NO_ACCESS, READ, READ_WRITE))
        access[device_at(caller, kind, ordinal)] = flags
    return access


@entry("cuMemPoolCreate")
def create(caller: Caller, handle: c_void_p, properties: int) -> None:
    allocation_type, handle_types, kind, ordinal, security, max_size = read_struct(_PROPERTIES, properties)
    require(not security)
    require(not handle_types, Status.NOT_SUPPORTED)  # each process has a machine of its own
    handle.value = _new_pool(caller, device_at(caller, kind, ordinal, allocation_type), max_size).handle


@entry("cuMemPoolDestroy")
def destroy(caller: Caller, pool: Pool) -> None:
    """Its allocations stay, and each returns its memory to the device when it is freed."""
    memory = caller.driver.memory
    require(pool is not memory.default_pools.get(pool.device))
    if pool is memory.current_pools.get(pool.device):
        del memory.current_pools[pool.device]
    del memory.pools[pool.handle]
    pool.destroyed = True
    pool.trim(0)


@entry("cuDeviceGetDefaultMemPool")
def get_default(caller: Caller, handle: c_void_p, device: Device) -> None:
    handle.value = default_pool(caller, device).handle


@entry("cuDeviceGetMemPool")
def get_current(caller: Caller, handle: c_void_p, device: Device) -> None:
    handle.value = current_pool(caller, device).handle


@entry("cuDeviceSetMemPool")
def set_current(caller: Caller, device: Device, pool: Pool) -> None:
    require(pool.device is device)
    caller.driver.memory.current_pools[device] = pool


@entry("cuMemGetDefaultMemPool")
def get_default_at(caller: Caller, handle: c_void_p, location: int, allocation_type: Int) -> None:
    get_default(caller, handle, located(caller, location, allocation_type))


@entry("cuMemGetMemPool")
def get_current_at(caller: Caller, handle: c_void_p, location: int, allocation_type: Int) -> None:
    get_current(caller, handle, located(caller, location, allocation_type))


@entry("cuMemSetMemPool")
def set_current_at(caller: Caller, location: int, allocation_type: Int, pool: Pool) -> None:
    set_current(caller, located(caller, location, allocation_type), pool)


@entry("cuMemPoolGetAttribute")
def get_attribute(caller: Caller, pool: Pool, which: Int, value: int) -> None:
    require(value and (which in _POLICIES or which in _SIZES))
    if which in _POLICIES:
        c_int.from_address(value).value = getattr(pool, _POLICIES[which])
    else:
        c_uint64.from_address(value).value = getattr(pool, _SIZES[which])


@entry("cuMemPoolSetAttribute")
def set_attribute(caller: Caller, pool: Pool, which: Int, value: int) -> None:
    require(value)
    if which in _POLICIES:
        setattr(pool, _POLICIES[which], bool(c_int.from_address(value).value))
        return
    number = c_uint64.from_address(value).value
    if which == _RELEASE_THRESHOLD:
        pool.release_threshold = number
    elif which == _RESERVED_HIGH and number == 0:
        pool.reserved_high = pool.reserved
    else:
        require(which == _USED_HIGH and number == 0)
        pool.used_high = pool.used


@entry("cuMemPoolTrimTo")
def trim(caller: Caller, pool: Pool, keep: int) -> None:
    pool.trim(keep)


@entry("cuMemPoolSetAccess")
def set_access(caller: Caller, pool: Pool, grants: int, count: int) -> None:
    """As with the driver, an impossible grant on an unused pool succeeds, and makes its allocations fail."""
    access = pool.access | read_grants(caller, grants, count)
    require(access[pool.device] == READ_WRITE, Status.INVALID_DEVICE)
    impossible = not caller.driver.settings.peer_access and sum(map(bool, access.values())) > 1
    require(not (impossible and pool.reserved), Status.INVALID_DEVICE)
    pool.access, pool.has_impossible_grant = access, impossible


@entry("cuMemPoolGetAccess")
def get_access(caller: Caller, flags: c_int, pool: Pool, location: int) -> None:
    flags.value = pool.access.get(located(caller, location), NO_ACCESS)
