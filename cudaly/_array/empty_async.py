"""`empty_async`: an allocation that waits for room.

Memory comes back in many ways, also from other libraries and processes, so the first in line polls. The others wait
for their turn, on whichever event loop they run.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import math
import threading
import time
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import Future
from typing import SupportsIndex, overload

import numpy as np

from cudaly._array.array import DeviceArray, ScalarT
from cudaly._array.base import wrap
from cudaly._array.creation import empty, placement
from cudaly._array.views.dtypes import as_dtype
from cudaly._array.views.layout import as_shape, c_strides
from cudaly._array.views.view import view_over
from cudaly._core.contexts import scope
from cudaly._core.devices.device import device_at
from cudaly._core.sync.capture import current_capture
from cudaly._core.sync.poller import running_loop
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._memory import pools, tracing
from cudaly._memory.allocation import try_to_allocate
from cudaly._memory.memory import Memory
from cudaly._memory.pool_handle import PoolHandle
from cudaly._memory.pools import MemoryPool
from cudaly.protocols import DeviceLike, StreamLike

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-3, 0.02
_LATENESS = 0.1  # as a share of the time waited so far
_FIRST_COLLECTION = 1.0  # seconds. Garbage may hold the memory, but to collect it holds up the loop

_lines: dict[PoolHandle, dict[Future[None], None]] = {}  # each in the order of arrival
_lock = threading.RLock()


@overload
def empty_async(
    shape: SupportsIndex | Sequence[SupportsIndex],
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> Coroutine[object, None, DeviceArray[np.float32]]: ...
@overload
def empty_async(
    shape: SupportsIndex | Sequence[SupportsIndex],
    dtype: type[ScalarT] | np.dtype[ScalarT],
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> Coroutine[object, None, DeviceArray[ScalarT]]: ...
@overload
def empty_async(
    shape: SupportsIndex | Sequence[SupportsIndex],
    dtype: type | str,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> Coroutine[object, None, DeviceArray[np.generic]]: ...
def empty_async(
    shape: SupportsIndex | Sequence[SupportsIndex],
    dtype: object = np.float32,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> Coroutine[object, None, DeviceArray[np.generic]]:
    """Like `empty`, but if the pool or the device is full, wait for room without blocking the event loop.

    The requests on one pool are served in the order of their arrival, and each can be cancelled. One that is larger
    than the pool's limit or the device raises `OutOfMemoryError` at once.
    """
    line = tracing.user_line() if tracing.open_traces else None  # in a task of its own, no caller is on the stack
    return _empty(shape, dtype, device, stream, pool, line)


async def _empty(
    shape: object,
    dtype: object,
    device: DeviceLike | None,
    stream: StreamLike | None,
    pool: MemoryPool | None,
    line: tuple[str, int] | None,
) -> DeviceArray[np.generic]:
    element = as_dtype(dtype)
    lengths = as_shape(shape, element.itemsize)
    nbytes = math.prod(lengths) * element.itemsize
    if not nbytes or current_capture() is not None:
        return empty(lengths, element, device=device, stream=stream, pool=pool)
    source, handle = placement(device, stream, pool)
    if nbytes > min(source.limit, device_at(source.context.index).total_memory):
        raise pools.out_of_memory(source, nbytes)
    memory = None if source in _lines else try_to_allocate(source, nbytes, handle)
    if memory is None:
        running_loop()
        with _in_line(source) as turn:
            if not turn.done():
                await asyncio.shield(asyncio.wrap_future(turn))
            memory = await _poll(source, nbytes, handle, pool)
    if line is not None and memory.record is not None:
        memory.record.file, memory.record.line = line
    return wrap(
        DeviceArray, view_over(memory, memory.value, lengths, c_strides(lengths, element.itemsize), element, False)
    )


async def _poll(source: PoolHandle, nbytes: int, stream: StreamHandle, pool: MemoryPool | None) -> Memory:
    started, next_collection = time.monotonic(), _FIRST_COLLECTION
    while True:
        scope.activate()  # other tasks have had the thread meanwhile
        if pool is not None:
            pools.open_pool(pool)
        pools.hasten(source, nbytes)
        if (memory := try_to_allocate(source, nbytes, stream)) is not None:
            return memory
        if (waited := time.monotonic() - started) >= next_collection:
            gc.collect()
            next_collection = 2 * waited
        await asyncio.sleep(min(max(waited * _LATENESS, _SHORTEST_PAUSE), _LONGEST_PAUSE))


@contextlib.contextmanager
def _in_line(pool: PoolHandle) -> Iterator[Future[None]]:
    """Gives a future that is done once the caller is first."""
    turn: Future[None] = Future()
    try:
        with _lock:
            _lines.setdefault(pool, {})[turn] = None
            _call_first(pool)
        yield turn
    finally:
        with _lock:
            _lines.get(pool, {}).pop(turn, None)
            _call_first(pool)


def _call_first(pool: PoolHandle) -> None:
    first = next(iter(_lines.get(pool, ())), None)
    if first is None:
        _lines.pop(pool, None)
    elif not first.done():
        first.set_result(None)
