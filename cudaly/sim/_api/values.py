"""Stream memory operations: waiting for a value in memory, and writing one."""

import ctypes
from collections.abc import Callable
from ctypes import c_uint32, c_uint64
from functools import partial
from time import monotonic

from cudaly.sim._api.entry import UInt, entry
from cudaly.sim._base.costs import EVENT_SECONDS
from cudaly.sim._base.status import Status, require
from cudaly.sim._memory.memory import rights
from cudaly.sim._memory.pools import READ, READ_WRITE
from cudaly.sim._races.allocation import Access, MemoryOperation
from cudaly.sim._races.box import Box
from cudaly.sim._state.driver import Caller, Driver
from cudaly.sim._state.transfers import Transfer, repeater
from cudaly.sim._streams.objects import Stream

Word = c_uint32 | c_uint64
Condition = Callable[[int, int, int], object]  # of what is in memory, the value, and a word of all ones

_CONDITIONS: tuple[Condition, ...] = (
    lambda found, value, ones: (found - value) & ones <= ones >> 1,  # GEQ, which is cyclic
    lambda found, value, ones: found == value,  # EQ
    lambda found, value, ones: found & value,  # AND
    lambda found, value, ones: ~(found | value) & ones,  # NOR
)
_FLUSH = 1 << 30
_NO_MEMORY_BARRIER = 1


def _bytes_of(word: Word) -> Box:
    return Box(ctypes.addressof(word), ctypes.sizeof(word))


class _ValueWait(MemoryOperation):
    """It declares no read, since its purpose is to read what others write meanwhile."""

    __slots__ = ("_driver", "_source", "_value", "_condition", "_reached_at")
    declares_late = True  # the work behind it is checked once the wait's predecessors are known

    def __init__(self, driver: Driver, source: Access, value: Word, condition: Condition) -> None:
        super().__init__()
        self._driver = driver
        self._source = source
        self._value = value
        self._condition = condition
        self._reached_at: float | None = None

    def run(self) -> bool:
        driver, context, found = self._driver, self.stream.context, type(self._value)()
        if not (context.fault or driver.memory.address_space.copy(_bytes_of(found), self._source.box)):
            driver.work_graph.poison(context, Status.ILLEGAL_ADDRESS)
        if context.fault or self._condition(found.value, self._value.value, type(found)(-1).value):
            self.duration += monotonic() - self._reached_at if self._reached_at else 0
            driver.memory.detector.note_value_wait(self)
            return True
        self._reached_at = self._reached_at or monotonic()
        driver.stalls.add(self)
        return False


class _ValueWrite(Transfer):
    __slots__ = ("_value",)

    def __init__(self, driver: Driver, target: Access, value: Word) -> None:
        super().__init__(driver, EVENT_SECONDS, (), (target,))
        self._value = value
        if target.cpu_reaches:  # the CPU may be looking for it, with no driver call
            driver.host_threads.expect(self)

    def perform(self) -> bool:
        return self.driver.memory.address_space.copy(self.writes[0].box, _bytes_of(self._value))


def _locate(caller: Caller, stream: Stream, address: int, size: int, needed: int) -> Access:
    require(address and address % size == 0)
    access = caller.driver.memory.locate(Box(address, size), may_be_pageable=False)
    require(access.allocation and rights(stream.context, access.allocation) >= needed)
    return access


def _declare(word: type[Word]) -> None:
    size = ctypes.sizeof(word)

    @entry(f"cuStreamWaitValue{8 * size}", f"cuStreamWaitValue{8 * size}_v2")
    def wait_for_value(caller: Caller, stream: Stream, address: int, value: int, flags: UInt) -> None:
        require(flags & ~_FLUSH < len(_CONDITIONS))
        require(not flags & _FLUSH, Status.NOT_SUPPORTED)
        source = _locate(caller, stream, address, size, READ)
        caller.driver.captures.submit(
            stream, partial(_ValueWait, caller.driver, source, word(value), _CONDITIONS[flags])
        )

    @entry(f"cuStreamWriteValue{8 * size}", f"cuStreamWriteValue{8 * size}_v2")
    def write_value(caller: Caller, stream: Stream, address: int, value: int, flags: UInt) -> None:
        require(flags <= _NO_MEMORY_BARRIER)
        target = _locate(caller, stream, address, size, READ_WRITE)
        caller.driver.captures.submit(
            stream, repeater(caller.driver, partial(_ValueWrite, caller.driver, value=word(value)), target)
        )


_declare(c_uint32)
_declare(c_uint64)
