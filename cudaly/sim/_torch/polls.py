"""Keeps the polls of torch's allocators from hiding races.

An allocator polls events to learn which blocks it may reuse. A poll that succeeds orders all later work after the
event, though on a GPU that is luck: one `pin_memory()` would make up for a missing `wait_stream`. So such a poll gets
"not ready", which a busy GPU could say too, until the host knows better or the allocator has waited long enough.
"""

import dis
import sys
from functools import lru_cache
from types import CodeType
from weakref import WeakKeyDictionary

from cudaly.sim._base.status import Status
from cudaly.sim._state.driver import Caller
from cudaly.sim._streams.objects import Event, Operation

# Without limits, a loop that polls would never end, and one that never waits would pin all the host's memory.
MAX_REFUSALS = 1024
MAX_NEW_PINNED_BLOCKS = 32


class _Refusals:
    def __init__(self, record: Operation, pinned_blocks: int) -> None:
        self.record = record
        self.pinned_blocks = pinned_blocks  # at the first one
        self.count = 0


_refusals: WeakKeyDictionary[Event, _Refusals] = WeakKeyDictionary()


def screen(caller: Caller, handle: int) -> int:
    """Success, if `cudaEventQuery` may go on to ask the driver."""
    driver = caller.driver
    event = driver.events.get(handle)
    if event is None or (record := event.record) is None or event.context.fault or driver.inherited:
        return Status.SUCCESS
    if record.position <= driver.work_graph.known[record.stream.number] or _is_the_programs():
        return Status.SUCCESS
    if event not in _refusals or _refusals[event].record is not record:
        _refusals[event] = _Refusals(record, driver.memory.pinned)
    refusals = _refusals[event]
    refusals.count += 1
    if refusals.count > MAX_REFUSALS or driver.memory.pinned - refusals.pinned_blocks > MAX_NEW_PINNED_BLOCKS:
        return Status.SUCCESS
    return Status.NOT_READY


def _is_the_programs() -> bool:
    """Whether the line of Python that led here calls `query`."""
    frame = sys._getframe(2).f_back  # past `screen` and the dispatcher
    return frame is not None and frame.f_lineno in _lines_with_query(frame.f_code)


@lru_cache(256)
def _lines_with_query(code: CodeType) -> frozenset[int | None]:
    steps = dis.get_instructions(code) if "query" in code.co_names else ()
    return frozenset(step.positions.lineno for step in steps if step.positions and step.argval == "query")
