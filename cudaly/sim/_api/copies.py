"""Copies and memsets: what they may touch, and when each call returns."""

import ctypes
import struct
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from cudaly.sim._api.attributes import MAX_PITCH
from cudaly.sim._api.entry import DefaultStream, entry, read_struct
from cudaly.sim._api.pointers import DEVICE, HOST
from cudaly.sim._base.status import DriverError, Status, require
from cudaly.sim._memory.memory import Mapped, Pinned, Plain, Pooled, rights
from cudaly.sim._memory.pools import READ, READ_WRITE
from cudaly.sim._races.allocation import Access
from cudaly.sim._races.box import Box
from cudaly.sim._state.driver import Caller, Driver
from cudaly.sim._state.transfers import Copy, Fill, repeater
from cudaly.sim._state.waiting import Wait, wait
from cudaly.sim._streams.objects import Context, Device, Operation, Stream
from cudaly.sim._streams.work_graph import frontier

_UNIFIED = 4  # the memory type that leaves it to the address
_ACCESS_ORDERS, _DURING_THE_CALL = {1, 2, 3}, 2
_MAX_IDLE_STAGING = 64 << 10  # a larger upload starts at once, or a program that never waits would fill the host

# A side is x, y, [z, level,] memory type, host address, device address, array, [context,] pitch[, rows in a layer].
_COPY_2D = struct.Struct(2 * "NNiPQPN" + "NN")
_COPY_3D = struct.Struct(2 * "NNNNiPQPPNN" + "NNN")

Sides = tuple[Access, Access] | None  # the target and the source, or nothing for a copy of no bytes


def _locate(caller: Caller, memory_type: int, box: Box) -> Access:
    """Find the allocation of some bytes, which must lie within it and be the type of memory that the call says."""
    memory = caller.driver.memory
    access = memory.locate(box, may_be_pageable=memory_type != DEVICE)
    if access.allocation is None:
        require(memory.address_space.is_mapped(box))
    elif memory_type == HOST:
        require(access.cpu_reaches)
    return access


def _linear(caller: Caller, target_type: int, target: int, source_type: int, source: int, size: int) -> Sides:
    if not size:
        return None
    return (
        _locate(caller, target_type, Box(target, size)),
        _locate(caller, source_type, Box(source, size)),
    )


def _pitched(caller: Caller, side: Sequence[int], width: int, rows: int, layers: int) -> Access:
    x, y, z, level, memory_type, host, device, _, _, pitch, layer_rows = side
    require(memory_type in (HOST, DEVICE, _UNIFIED) and not level)
    if pitch or rows > 1 or layers > 1 or y or z:
        require(x + width <= pitch <= MAX_PITCH)
    if layers > 1 or z:
        require(y + rows <= layer_rows)
    address = (host if memory_type == HOST else device) + (z * layer_rows + y) * pitch + x
    layer_pitch = layer_rows * pitch if layers > 1 else 0
    return _locate(caller, memory_type, Box(address, width, rows, pitch, layers, layer_pitch))


def _boxes(caller: Caller, fields: Sequence[int]) -> Sides:
    source, target, extent = fields[:11], fields[11:22], fields[22:]
    return (_pitched(caller, target, *extent), _pitched(caller, source, *extent)) if all(extent) else None


def _two_dimensional(caller: Caller, description: int) -> Sides:
    fields = read_struct(_COPY_2D, description)
    source, target = ((*side[:2], 0, 0, *side[2:6], 0, side[6], 0) for side in (fields[:7], fields[7:14]))
    return _boxes(caller, (*source, *target, *fields[14:], 1))


def _three_dimensional(caller: Caller, description: int, *, peer: bool = False) -> Sides:
    fields = read_struct(_COPY_3D, description)
    for memory_type, context in ((fields[4], fields[8]), (fields[15], fields[19])):
        if peer:
            require(memory_type != DEVICE or context in caller.driver.contexts, Status.INVALID_CONTEXT)
        else:
            require(not context)
    return _boxes(caller, fields)


def _between(caller: Caller, target: int, to: Context, source: int, of: Context, size: int) -> Sides:
    sides = _linear(caller, DEVICE, target, DEVICE, source, size)
    for side, context in zip(sides or (), (to, of), strict=False):
        require(side.allocation and (side.cpu_reaches or side.allocation.device is context.device))
    return sides


def _check_rights(caller: Caller, stream: Stream, target: Access, source: Access, peer: bool) -> None:
    """Any copy can reach another device's plain memory. Other kinds take a grant of access, or a peer copy."""
    if isinstance(target.allocation, Plain) and isinstance(source.allocation, Plain):
        return
    require(not (isinstance(target.allocation, Pinned) and target.allocation.read_only))
    for side, needed in ((target, READ_WRITE), (source, READ)):
        if isinstance(side.allocation, Pooled) and not peer:
            require(caller.current() is stream.context, Status.INVALID_CONTEXT)
            require(rights(stream.context, side.allocation) >= needed)
        elif isinstance(side.allocation, Mapped):
            require(rights(side.allocation.device.primary if peer else stream.context, side.allocation) >= needed)


class _CopyWait(Wait):
    """If Ctrl-C or an error ends the wait, the copy is cancelled: the caller is about to free its buffer."""

    def __init__(self, caller: Caller, copies: list[Copy]) -> None:
        super().__init__(caller, copies[0].stream.context, copies[:1], blocking=True)
        self._copies = copies

    def __call__(self) -> int:
        try:
            return super().__call__()
        finally:
            if not self._copies[0].done:
                for copy in self._copies:
                    copy.cancelled = True


def _finish(caller: Caller, copies: list[Copy]) -> Wait | None:
    """Wait for the first step of a copy."""
    return wait(caller, copies[0].stream.context, copies[:1], blocking=True) and _CopyWait(caller, copies)


def _staging_for(source: Box) -> tuple[Access, ctypes.Array[ctypes.c_char]]:
    try:
        staging = ctypes.create_string_buffer(source.nbytes)
    except MemoryError:
        raise DriverError(Status.OUT_OF_MEMORY) from None
    width, rows = source.width, source.rows
    return Access(None, Box(ctypes.addressof(staging), width, rows, width, source.layers, width * rows)), staging


def _staged_now(driver: Driver, target: Access, source: Access) -> Copy:
    """A copy that has read its source already."""
    staged, staging = _staging_for(source.box)
    require(driver.memory.address_space.copy(staged.box, source.box))
    return Copy(driver, target, staged, staging)


def _copy_async(caller: Caller, stream: Stream, sides: Sides, *, peer: bool = False) -> Wait | None:
    """It is done with pageable memory when it returns. A captured copy touches that memory at each launch."""
    if sides is None:
        return None
    target, source = sides
    _check_rights(caller, stream, target, source, peer)
    driver = caller.driver
    if driver.captures.open and driver.captures.of(stream) is not None:
        driver.captures.submit(stream, repeater(driver, partial(Copy, driver), target, source))
        return None
    if source.allocation is None and not target.on_host:
        driver.work_graph.enqueue(stream, copy := _staged_now(driver, target, source))
        if source.box.nbytes > _MAX_IDLE_STAGING:
            driver.work_graph.demand([copy])
        return None
    driver.work_graph.enqueue(stream, copy := Copy(driver, target, source))
    return _finish(caller, [copy]) if target.allocation is None or (target.on_host and source.on_host) else None


def _enqueue_serialized(driver: Driver, stream: Stream, copy: Copy, devices: set[Device]) -> None:
    """Put a copy after all earlier work of some devices, and before all their later work."""
    contexts = [each for each in driver.contexts.values() if each.active and each.device in devices]
    driver.work_graph.enqueue(stream, copy, [tail for context in contexts for tail in context.tails.values()])
    for context in contexts:
        context.barrier = copy
        if context is not stream.context:  # so that a wait for that context, or for its default stream, covers it
            driver.work_graph.enqueue(context.legacy_stream, Operation())


def _copy(caller: Caller, stream: Stream, sides: Sides, *, peer: bool = False) -> Wait | None:
    """A synchronous copy returns as soon as the host's side of it is done."""
    if sides is None:
        return None
    target, source = sides
    _check_rights(caller, stream, target, source, peer)
    driver = caller.driver
    if source.allocation is None and not target.cpu_reaches:
        staged, staging = _staging_for(source.box)
        copies = [Copy(driver, staged, source, staging), Copy(driver, target, staged, staging)]
        driver.work_graph.enqueue(stream, copies[0])
    else:
        copies = [Copy(driver, target, source)]
    devices = {side.allocation.device for side in sides if side.allocation and not side.cpu_reaches}
    if peer or len(devices) > 1:
        _enqueue_serialized(driver, stream, copies[-1], devices | {stream.context.device})
    else:
        driver.work_graph.enqueue(stream, copies[-1])
    return _finish(caller, copies) if target.cpu_reaches or source.cpu_reaches else None


def _declare_linear(symbol: str, async_symbol: str, target_type: int, source_type: int) -> None:
    @entry(symbol)
    def copy(caller: Caller, stream: DefaultStream, target: int, source: int, size: int) -> Wait | None:
        return _copy(caller, stream, _linear(caller, target_type, target, source_type, source, size))

    @entry(async_symbol)
    def copy_async(caller: Caller, target: int, source: int, size: int, stream: Stream) -> Wait | None:
        return _copy_async(caller, stream, _linear(caller, target_type, target, source_type, source, size))


_declare_linear("cuMemcpy", "cuMemcpyAsync", _UNIFIED, _UNIFIED)
_declare_linear("cuMemcpyHtoD_v2", "cuMemcpyHtoDAsync_v2", DEVICE, HOST)
_declare_linear("cuMemcpyDtoH_v2", "cuMemcpyDtoHAsync_v2", HOST, DEVICE)
_declare_linear("cuMemcpyDtoD_v2", "cuMemcpyDtoDAsync_v2", DEVICE, DEVICE)


@entry("cuMemcpyPeer")
def copy_peer(
    caller: Caller, stream: DefaultStream, target: int, to: Context, source: int, of: Context, size: int
) -> Wait | None:
    return _copy(caller, stream, _between(caller, target, to, source, of, size), peer=True)


@entry("cuMemcpyPeerAsync")
def copy_peer_async(
    caller: Caller, target: int, to: Context, source: int, of: Context, size: int, stream: Stream
) -> Wait | None:
    if fault := stream.context.fault or of.fault:
        raise DriverError(fault)
    return _copy_async(caller, stream, _between(caller, target, to, source, of, size), peer=True)


@entry("cuMemcpy2D_v2", "cuMemcpy2DUnaligned_v2")
def copy_2d(caller: Caller, stream: DefaultStream, description: int) -> Wait | None:
    return _copy(caller, stream, _two_dimensional(caller, description))


@entry("cuMemcpy2DAsync_v2")
def copy_2d_async(caller: Caller, description: int, stream: Stream) -> Wait | None:
    return _copy_async(caller, stream, _two_dimensional(caller, description))


@entry("cuMemcpy3D_v2")
def copy_3d(caller: Caller, stream: DefaultStream, description: int) -> Wait | None:
    return _copy(caller, stream, _three_dimensional(caller, description))


@entry("cuMemcpy3DAsync_v2")
def copy_3d_async(caller: Caller, description: int, stream: Stream) -> Wait | None:
    return _copy_async(caller, stream, _three_dimensional(caller, description))


@entry("cuMemcpy3DPeer")
def copy_3d_peer(caller: Caller, stream: DefaultStream, description: int) -> Wait | None:
    return _copy(caller, stream, _three_dimensional(caller, description, peer=True), peer=True)


@entry("cuMemcpy3DPeerAsync")
def copy_3d_peer_async(caller: Caller, description: int, stream: Stream) -> Wait | None:
    return _copy_async(caller, stream, _three_dimensional(caller, description, peer=True), peer=True)


@entry("cuMemcpyBatchAsync_v2")
def copy_batch(
    caller: Caller,
    targets: int,
    sources: int,
    sizes: int,
    count: int,
    attributes: int,
    firsts: int,
    groups: int,
    stream: Stream,
) -> Wait | None:
    """Each group of copies, from its entry in `firsts` on, has attributes that say when sources may be read."""
    require(0 < groups <= count < 1 << 32 and stream is not stream.context.legacy_stream)
    words, starts = struct.Struct(f"{count}Q"), read_struct(struct.Struct(f"{groups}Q"), firsts)
    orders = read_struct(struct.Struct(groups * "i20x"), attributes)
    require(starts[0] == 0 and all(a < b for a, b in pairwise((*starts, count))) and set(orders) <= _ACCESS_ORDERS)
    driver, copies = caller.driver, []
    for index, (to, of, size) in enumerate(
        zip(*(read_struct(words, each) for each in (targets, sources, sizes)), strict=True)
    ):
        if sides := _linear(caller, _UNIFIED, to, _UNIFIED, of, size):
            target, source = sides
            _check_rights(caller, stream, target, source, peer=False)
            early = orders[bisect_right(starts, index) - 1] == _DURING_THE_CALL
            copies.append(_staged_now(driver, target, source) if early else Copy(driver, target, source))
    for copy in copies:
        driver.work_graph.enqueue(stream, copy)
    to_pageable = [copy for copy in reversed(copies) if copy.writes[0].allocation is None]
    return _finish(caller, to_pageable) if to_pageable else None


@entry("cuMemcpyBatchAsync")
def copy_batch_v1(
    caller: Caller,
    targets: int,
    sources: int,
    sizes: int,
    count: int,
    attributes: int,
    firsts: int,
    groups: int,
    culprit: ctypes.c_size_t | None,
    stream: Stream,
) -> Wait | None:
    if culprit is not None:
        culprit.value = -1  # no copy in particular
    return copy_batch(caller, targets, sources, sizes, count, attributes, firsts, groups, stream)


def _declare_memsets(bits: int) -> None:
    element, mask = bits // 8, (1 << bits) - 1

    def enqueue(caller: Caller, stream: Stream, address: int, pitch: int, value: int, count: int, rows: int) -> bool:
        """Whether the CPU reaches the target."""
        if not (count and rows):
            return False
        require(address % element == 0 and (rows == 1 or (pitch % element == 0 and pitch >= count * element)))
        target = _locate(caller, DEVICE, Box(address, count * element, rows, pitch))
        require(target.allocation and rights(stream.context, target.allocation) == READ_WRITE)
        driver, pattern = caller.driver, (value & mask) * (0xFFFF_FFFF // mask)
        if driver.captures.of(stream) is None:
            driver.work_graph.enqueue(stream, Fill(driver, target, pattern))
        else:
            driver.captures.submit(stream, repeater(driver, partial(Fill, driver, pattern=pattern), target))
        return target.cpu_reaches

    @entry(f"cuMemsetD2D{bits}_v2")
    def fill_2d(
        caller: Caller, stream: DefaultStream, address: int, pitch: int, value: int, count: int, rows: int
    ) -> Wait | None:
        if enqueue(caller, stream, address, pitch, value, count, rows):
            return wait(caller, stream.context, frontier(stream), blocking=True)
        return None

    @entry(f"cuMemsetD{bits}_v2")
    def fill(caller: Caller, stream: DefaultStream, address: int, value: int, count: int) -> Wait | None:
        return fill_2d(caller, stream, address, 0, value, count, 1)

    @entry(f"cuMemsetD2D{bits}Async")
    def fill_2d_async(
        caller: Caller, address: int, pitch: int, value: int, count: int, rows: int, stream: Stream
    ) -> None:
        enqueue(caller, stream, address, pitch, value, count, rows)

    @entry(f"cuMemsetD{bits}Async")
    def fill_async(caller: Caller, address: int, value: int, count: int, stream: Stream) -> None:
        enqueue(caller, stream, address, 0, value, count, 1)


_declare_memsets(8)
_declare_memsets(16)
_declare_memsets(32)
