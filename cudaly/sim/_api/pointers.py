"""Questions about pointers."""

import ctypes
import sys
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p
from enum import IntEnum

from cudaly.sim._api.entry import Current, Int, UInt, entry
from cudaly.sim._base.status import DriverError, Status, require
from cudaly.sim._memory.memory import Managed, Pinned, Plain, Pooled, rights
from cudaly.sim._state.driver import Caller

HOST, DEVICE = 1, 2  # memory types
_NO_DEVICE = -2


class Attribute(IntEnum):
    CONTEXT = 1
    MEMORY_TYPE = 2
    DEVICE_POINTER = 3
    HOST_POINTER = 4
    P2P_TOKENS = 5
    SYNC_MEMOPS = 6
    BUFFER_ID = 7
    IS_MANAGED = 8
    DEVICE_ORDINAL = 9
    IS_LEGACY_CUDA_IPC_CAPABLE = 10
    RANGE_START_ADDR = 11
    RANGE_SIZE = 12
    MAPPED = 13
    ALLOWED_HANDLE_TYPES = 14
    IS_GPU_DIRECT_RDMA_CAPABLE = 15
    ACCESS_FLAGS = 16
    MEMPOOL_HANDLE = 17
    MAPPING_SIZE = 18
    MAPPING_BASE_ADDR = 19
    MEMORY_BLOCK_ID = 20
    IS_HW_DECOMPRESS_CAPABLE = 21


# The size of each value. Truth values are written as one byte, because clients pass either a bool or a zeroed int.
_SIZES: dict[int, int] = {
    Attribute.CONTEXT: 8,
    Attribute.MEMORY_TYPE: 4,
    Attribute.DEVICE_POINTER: 8,
    Attribute.HOST_POINTER: 8,
    Attribute.P2P_TOKENS: 12,
    Attribute.SYNC_MEMOPS: 1,
    Attribute.BUFFER_ID: 8,
    Attribute.IS_MANAGED: 1,
    Attribute.DEVICE_ORDINAL: 4,
    Attribute.IS_LEGACY_CUDA_IPC_CAPABLE: 1,
    Attribute.RANGE_START_ADDR: 8,
    Attribute.RANGE_SIZE: 8,
    Attribute.MAPPED: 1,
    Attribute.ALLOWED_HANDLE_TYPES: 4,
    Attribute.IS_GPU_DIRECT_RDMA_CAPABLE: 1,
    Attribute.ACCESS_FLAGS: 4,
    Attribute.MEMPOOL_HANDLE: 8,
    Attribute.MAPPING_SIZE: 8,
    Attribute.MAPPING_BASE_ADDR: 8,
    Attribute.MEMORY_BLOCK_ID: 8,
    Attribute.IS_HW_DECOMPRESS_CAPABLE: 1,
}


def _describe(caller: Caller, pointer: int) -> dict[int, int]:
    """The attributes that are not zero."""
    allocation = caller.driver.memory.find(pointer)
    if allocation is None:
        return {Attribute.DEVICE_ORDINAL: _NO_DEVICE}
    access = rights(caller.stack[-1] if caller.stack else allocation.device.primary, allocation)
    whole = caller.driver.virtual.reservation_at(pointer) or allocation
    mapping = caller.driver.virtual.mapping_at(pointer) or allocation
    return {
        Attribute.CONTEXT: allocation.context.handle if isinstance(allocation, (Plain, Pinned)) else 0,
        Attribute.MEMORY_TYPE: HOST if allocation.on_host else DEVICE,
        Attribute.DEVICE_POINTER: pointer if access else 0,
        Attribute.HOST_POINTER: pointer if allocation.cpu_reaches else 0,
        Attribute.SYNC_MEMOPS: allocation.sync_memops,
        Attribute.BUFFER_ID: allocation.identifier,
        Attribute.IS_MANAGED: isinstance(allocation, Managed),
        Attribute.DEVICE_ORDINAL: allocation.device.ordinal,
        Attribute.RANGE_START_ADDR: whole.address,
        Attribute.RANGE_SIZE: whole.end - whole.address,
        Attribute.MAPPED: True,
        Attribute.ACCESS_FLAGS: access,
        Attribute.MEMPOOL_HANDLE: allocation.pool.handle if isinstance(allocation, Pooled) else 0,
        Attribute.MAPPING_SIZE: mapping.end - mapping.address,
        Attribute.MAPPING_BASE_ADDR: mapping.address,
        Attribute.MEMORY_BLOCK_ID: allocation.identifier,
    }


def _write(address: int, which: int, values: dict[int, int]) -> None:
    ctypes.memmove(address, values.get(which, 0).to_bytes(_SIZES[which], sys.byteorder, signed=True), _SIZES[which])


@entry("cuPointerGetAttribute")
def get_attribute(caller: Caller, value: int, which: Int, pointer: int) -> None:
    require(value and which in _SIZES and caller.driver.memory.find(pointer))
    values = _describe(caller, pointer)
    if which == Attribute.DEVICE_POINTER:
        caller.current()
    require(which not in (Attribute.DEVICE_POINTER, Attribute.HOST_POINTER) or values[which])
    _write(value, which, values)


@entry("cuPointerGetAttributes")
def get_attributes(caller: Caller, count: UInt, attributes: int, outputs: int, pointer: int) -> None:
    """Unlike the call for one attribute, this one succeeds for an unknown pointer, with null values."""
    require(count and attributes and outputs)
    wanted = list(zip((c_int * count).from_address(attributes), (c_void_p * count).from_address(outputs), strict=True))
    require(all(which in _SIZES and address for which, address in wanted))
    values = _describe(caller, pointer)
    for which, address in wanted:
        _write(address, which, values)


@entry("cuPointerSetAttribute")
def set_attribute(caller: Caller, value: ctypes.c_bool, which: Int, pointer: int) -> None:
    allocation = caller.driver.memory.find(pointer)
    if allocation is None or which != Attribute.SYNC_MEMOPS:
        raise DriverError(Status.INVALID_VALUE)
    allocation.sync_memops = value.value


@entry("cuMemGetAddressRange_v2")
def get_range(caller: Caller, context: Current, base: c_uint64 | None, size: c_size_t | None, pointer: int) -> None:
    allocation = caller.driver.virtual.mapping_at(pointer) or caller.driver.memory.find(pointer)
    if allocation is None:
        raise DriverError(Status.NOT_FOUND)
    if base is not None:
        base.value = allocation.address
    if size is not None:
        size.value = allocation.end - allocation.address


def _pinned(caller: Caller, pointer: int) -> Pinned:
    allocation = caller.driver.memory.find(pointer)
    if not isinstance(allocation, Pinned):
        raise DriverError(Status.INVALID_VALUE)
    return allocation


@entry("cuMemHostGetDevicePointer_v2")
def get_device_pointer(caller: Caller, context: Current, address: c_uint64, pointer: int, flags: UInt) -> None:
    require(flags == 0)
    _pinned(caller, pointer)
    address.value = pointer


@entry("cuMemHostGetFlags")
def get_host_flags(caller: Caller, context: Current, flags: c_uint, pointer: int) -> None:
    flags.value = _pinned(caller, pointer).flags


@entry("cuIpcOpenMemHandle")
def open_memory_handle(caller: Caller, address: int, exported: int) -> None:
    """Unlike other missing calls this needs a symbol: without one, `numba.cuda.is_available()` raises."""
    raise DriverError(Status.NOT_SUPPORTED)
