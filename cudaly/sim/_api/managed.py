"""Managed memory. The CPU and every device reach the same bytes, so attaching, prefetching and advice move nothing."""

from ctypes import c_int, c_size_t, c_uint64, c_void_p
from enum import IntEnum
from typing import Annotated, NamedTuple

from cudaly.sim._api.entry import Current, Int, UInt, entry
from cudaly.sim._base.status import DriverError, Status, require
from cudaly.sim._memory.hints import Location
from cudaly.sim._memory.memory import Managed
from cudaly.sim._state.driver import Caller
from cudaly.sim._streams.objects import Operation, Stream

_ATTACH_GLOBAL, _ATTACH_HOST, _ATTACH_SINGLE = 1, 2, 4
_DEVICE, _HOST, _HOST_NUMA, _NEAREST_HOST_NUMA = 1, 2, 3, 4  # the kinds of location
_CPU, _NO_DEVICE = -1, -2  # where a device's ordinal would stand
_NOWHERE, _ON_HOST = Location(0, _NO_DEVICE), Location(_HOST, _CPU)


class _Query(IntEnum):
    """A range's attributes. Advice 2n - 1 sets the nth of the first three, and advice 2n unsets it."""

    READ_MOSTLY = 1
    PREFERRED = 2
    ACCESSED_BY = 3
    PREFETCHED = 4
    PREFERRED_TYPE = 5
    PREFERRED_ID = 6
    PREFETCHED_TYPE = 7
    PREFETCHED_ID = 8


class _Range(NamedTuple):
    allocation: Managed
    start: int
    end: int

    def give(self, subject: object, value: Location | None) -> None:
        self.allocation.hints.give(subject, self.start, self.end, value)

    def common(self, subject: object) -> Location:
        return self.allocation.hints.common(subject, self.start, self.end) or _NOWHERE


def _range(caller: Caller, pointer: int, size: int) -> _Range:
    allocation = caller.driver.memory.find(pointer)
    if not isinstance(allocation, Managed) or not size or pointer + size > allocation.end:
        raise DriverError(Status.INVALID_VALUE)
    return _Range(allocation, pointer - allocation.address, pointer + size - allocation.address)


# The structure is passed by value, which puts both of its ints in one word.
_LocationWord = Annotated[Location, lambda caller, word: Location(c_int(word).value, c_int(word >> 32).value)]


def _location_of(ordinal: int) -> Location:
    return _ON_HOST if ordinal == _CPU else Location(_DEVICE, ordinal)


def _checked(caller: Caller, location: Location) -> Location:
    """The host has one NUMA node."""
    kind, number = location
    if kind == _DEVICE:
        require(0 <= number < len(caller.driver.devices), Status.INVALID_DEVICE)
        return location
    require(kind in (_HOST, _NEAREST_HOST_NUMA) or location == (_HOST_NUMA, 0))
    return _ON_HOST if kind == _HOST else Location(_HOST_NUMA, 0)


@entry("cuMemAllocManaged")
def allocate(caller: Caller, context: Current, pointer: c_uint64, size: int, flags: UInt) -> None:
    require(size and flags in (_ATTACH_GLOBAL, _ATTACH_HOST))
    pointer.value = caller.driver.memory.allocate(context, size, Managed).address


@entry("cuStreamAttachMemAsync")
def attach(caller: Caller, stream: Stream, pointer: int, size: int, flags: UInt) -> None:
    allocation, offset, _ = _range(caller, pointer, 1)
    require(not offset and size in (0, allocation.size) and flags in (_ATTACH_GLOBAL, _ATTACH_HOST, _ATTACH_SINGLE))
    require(flags != _ATTACH_SINGLE or stream is not stream.context.legacy_stream)
    caller.driver.work_graph.enqueue(stream, Operation())


@entry("cuMemPrefetchAsync_v2")
def prefetch(caller: Caller, pointer: int, size: int, location: _LocationWord, flags: UInt, stream: Stream) -> None:
    require(not flags)
    _range(caller, pointer, size).give(_Query.PREFETCHED, _checked(caller, location))
    caller.driver.work_graph.enqueue(stream, Operation())


@entry("cuMemPrefetchAsync")
def prefetch_by_ordinal(caller: Caller, pointer: int, size: int, ordinal: Int, stream: Stream) -> None:
    prefetch(caller, pointer, size, _location_of(ordinal), 0, stream)


@entry("cuMemAdvise_v2")
def advise(caller: Caller, pointer: int, size: int, advice: Int, location: _LocationWord) -> None:
    pages, (subject, unsets) = _range(caller, pointer, size), divmod(advice + 1, 2)
    if subject == _Query.READ_MOSTLY:
        pages.give(subject, None if unsets else _ON_HOST)  # any value will do
    elif subject == _Query.PREFERRED:
        pages.give(subject, None if unsets else _checked(caller, location))
    else:
        require(subject == _Query.ACCESSED_BY and location.kind in (_DEVICE, _HOST))
        accessor = _checked(caller, location)
        pages.give(accessor, None if unsets else accessor)


@entry("cuMemAdvise")
def advise_by_ordinal(caller: Caller, pointer: int, size: int, advice: Int, ordinal: Int) -> None:
    advise(caller, pointer, size, advice, _location_of(ordinal))


def _answer(caller: Caller, pages: _Range, query: int) -> list[int]:
    if query == _Query.ACCESSED_BY:
        ordinals = (*range(len(caller.driver.devices)), _CPU)
        return [ordinal for ordinal in ordinals if pages.common(_location_of(ordinal)) != _NOWHERE]
    if query == _Query.READ_MOSTLY:
        return [pages.common(query) != _NOWHERE]
    is_preference = query in (_Query.PREFERRED, _Query.PREFERRED_TYPE, _Query.PREFERRED_ID)
    kind, number = pages.common(_Query.PREFERRED if is_preference else _Query.PREFETCHED)
    if query in (_Query.PREFERRED_TYPE, _Query.PREFETCHED_TYPE):
        return [kind]
    return [_CPU if kind == _HOST_NUMA and query in (_Query.PREFERRED, _Query.PREFETCHED) else number]


@entry("cuMemRangeGetAttribute")
def get_attribute(caller: Caller, data: int, room: int, query: Int, pointer: int, size: int) -> None:
    require(data and query in list(_Query) and room and room % 4 == 0 and (room == 4 or query == _Query.ACCESSED_BY))
    values = _answer(caller, _range(caller, pointer, size), query)
    for index in range(room // 4):
        c_int.from_address(data + 4 * index).value = values[index] if index < len(values) else _NO_DEVICE


@entry("cuMemRangeGetAttributes")
def get_attributes(caller: Caller, outputs: int, rooms: int, queries: int, count: int, pointer: int, size: int) -> None:
    require(outputs and rooms and queries and count)
    columns = ((c_void_p, outputs), (c_size_t, rooms), (c_int, queries))
    for data, room, query in zip(*((kind * count).from_address(at) for kind, at in columns), strict=True):
        get_attribute(caller, data, room, query, pointer, size)
