"""The coroutines that end a download. Compiled, they would not be coroutines to `inspect`."""

from collections.abc import Callable, Coroutine, Iterable

from cudaly._array.views.dtypes import HostArray
from cudaly._core.sync.event_handle import EventHandle
from cudaly._core.sync.timeline import Timeline
from cudaly._memory.staging import Buffer


async def of_run(result: HostArray, timeline: Timeline, event: EventHandle, staged: Buffer | None) -> HostArray:
    from cudaly._core.sync import poller  # which imports asyncio

    poller.running_loop()  # so that it fails outside asyncio however soon the copy ends
    if not event.is_reached():
        await poller.event_reached(event)
    timeline.keep_spare(event)
    if staged is not None:
        staged.unpack(result.ctypes.data, result.nbytes)
    return result


async def of_steps(result: HostArray, steps: Iterable[EventHandle]) -> HostArray:
    from cudaly._core.sync import poller

    for event in steps:
        await poller.event_reached(event)  # which always lets the event loop run, between two pieces of a long copy
    return result


async def of_item(finish: Callable[[], Coroutine[object, None, HostArray]]) -> object:
    return (await finish()).item()
