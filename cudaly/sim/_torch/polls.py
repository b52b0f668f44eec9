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

MAX_REFUSALS = 1024  # for one record, or a loop that polls would never end
MAX_AGE = 256  # in later operations of its stream, or a loop that never waits would pin all the host's memory

_refusals: WeakKeyDictionary[Event, tuple[Operation, int]] = WeakKeyDictionary()


def screen(caller: Caller, handle: int) -> int:
    """Success, if `cudaEventQuery` may go on to ask the driver."""
    driver = caller.driver
    event = driver.events.get(handle)
    if event is None or (record := event.record) is None or event.context.fault or driver.inherited:
        return Status.SUCCESS
    is_known = record.position <= driver.work_graph.known[record.stream.number]
    if is_known or record.stream.length - record.position > MAX_AGE or _is_the_programs():
        return Status.SUCCESS
    refused, count = _refusals.get(event, (None, 0))
    count = count + 1 if refused is record else 1
    _refusals[event] = record, count
    return Status.SUCCESS if count > MAX_REFUSALS else Status.NOT_READY


def _is_the_programs() -> bool:
    """Whether the line of Python that led here calls `query`."""
    frame = sys._getframe(2).f_back  # past `screen` and the dispatcher
    return frame is not None and frame.f_lineno in _lines_with_query(frame.f_code)


@lru_cache(256)
def _lines_with_query(code: CodeType) -> frozenset[int | None]:
    steps = dis.get_instructions(code) if "query" in code.co_names else ()
    return frozenset(step.positions.lineno for step in steps if step.positions and step.argval == "query")
