"""The coroutines that end a download. Compiled, they would not be coroutines to `inspect`."""

from collections.abc import Callable, Coroutine, Iterable

import numpy as np

from cudaly._array.views.dtypes import HostArray
from cudaly._core.sync.event_handle import EventHandle
from cudaly._core.sync.timeline import Timeline
from cudaly._memory.staging import Buffer

Staged = tuple[Buffer, tuple[int, ...], np.dtype[np.generic]]


async def of_contiguous(result: HostArray, timeline: Timeline, event: EventHandle, staged: Staged | None) -> HostArray:
    from cudaly._core.sync import poller  # which imports asyncio

    await poller.event_reached_soon(event)
    timeline.keep_spare(event)
    if staged is not None:
        buffer, shape, dtype = staged
        buffer.require_written()
        np.copyto(result, np.ndarray(shape, dtype, buffer.bytes), casting="no")  # which checks `result` as it is now
        buffer.reuse()
    return result


async def of_steps(result: HostArray, steps: Iterable[EventHandle]) -> HostArray:
    from cudaly._core.sync import poller

    for event in steps:
        await poller.event_reached(event)  # which always lets the event loop run, between two pieces of a long copy
    return result


async def of_item(finish: Callable[[], Coroutine[object, None, HostArray]]) -> object:
    return (await finish()).item()
