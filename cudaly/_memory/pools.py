"""The public side of memory pools: statistics, limits, and releasing unused memory."""

from __future__ import annotations

import contextlib
import functools
import gc
import time
from types import TracebackType
from typing import NamedTuple, NoReturn, Self, SupportsIndex

from cudaly._core.contexts import scope
from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.devices.device import Device, as_device, device_at
from cudaly._core.support import arguments
from cudaly._core.sync import backlog
from cudaly._core.sync.stream_handle import known_timelines
from cudaly._core.sync.timeline import closed_while_freeing
from cudaly._driver import memory, status
from cudaly._memory import deferred, pinned_cache, tracing
from cudaly._memory.pool_handle import NO_LIMIT, PoolHandle, note_reserved, pools, usage_of
from cudaly._memory.scratch import Scratch
from cudaly._memory.torch_cache import TorchCache
from cudaly.errors import CudaError, FatalDeviceError, OutOfMemoryError
from cudaly.protocols import DeviceLike

# A pool can release only the memory whose last use has ended. These bound the wait for that, in seconds.
_TIMEOUT = 0.25
_OUT_OF_MEMORY_TIMEOUT = 5.0
_RETRY_SECONDS = 1e-3


class MemoryStats(NamedTuple):
    """The bytes that arrays hold (`allocated`) and that pools have taken from the device (`reserved`), with peaks."""

    allocated: int
    peak_allocated: int
    reserved: int
    peak_reserved: int


class MemoryPool:
    """A separate memory pool on `device`, by default the current one, for the arrays that are created with `pool=`.

    An allocation that would take those arrays beyond `limit` bytes raises `OutOfMemoryError`. `with pool:` closes the
    pool on exit; it does not make the pool current.
    """

    def __init__(self, device: DeviceLike | None = None, *, limit: SupportsIndex | None = None) -> None:
        self._limit = None if limit is None else arguments.integer(limit, "limit", 0, NO_LIMIT)
        self._device = as_device(device)
        scope.activate()
        bound = NO_LIMIT if self._limit is None else self._limit
        self._handle: PoolHandle | None = PoolHandle(self._device._context, bound, self._device.total_memory)
        self._scratch = Scratch()

    @property
    def device(self) -> Device:
        return self._device

    @property
    def limit(self) -> int | None:
        """The maximum number of bytes that the pool's arrays may hold at a time, or `None`."""
        return self._limit

    def get_device(self) -> int:
        """The index of the device."""
        return self._device.index

    def stats(self) -> MemoryStats:
        """The memory use of this pool alone."""
        pool = open_pool(self)
        usage, (now, peak) = pool.usage, pool.reserved()
        reserved = max(now, usage.allocated + usage.pending)
        return MemoryStats(usage.allocated, usage.peak, reserved, max(peak, usage.peak, reserved))

    def trim(self) -> None:
        """Release unused memory to the device. It waits briefly for queued work, as `empty_cache` does."""
        pool = open_pool(self)
        _trim(pool.context, [pool], time.monotonic() + _TIMEOUT)

    def close(self) -> None:
        """Refuse new arrays. Existing ones stay valid, and the pool's memory is released after the last of them."""
        self._handle = None

    def __enter__(self) -> Self:
        open_pool(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        limit = "" if self._limit is None else f", limit {self._limit}"
        return f"<MemoryPool on {self._device}{limit}{', closed' if self._handle is None else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A MemoryPool cannot be pickled or copied. Create a new one where it is needed.")


MemoryPool.__module__ = MemoryStats.__module__ = "cudaly"


def memory_stats(device: DeviceLike | None = None) -> MemoryStats:
    """The totals of all cudaly's arrays and pools on `device`, by default the current one."""
    index = as_device(device).index
    scope.activate()
    usage, reserved = usage_of(index), note_reserved(index)
    return MemoryStats(usage.allocated, usage.peak, reserved, usage.peak_reserved)


def reset_peak_memory_stats(device: DeviceLike | None = None) -> None:
    """Reset the peaks of `device`, by default the current one, and of its pools to the present figures."""
    index = as_device(device).index
    scope.activate()
    for pool in pools(index):
        pool.usage.peak = pool.usage.allocated
        if pool.owned:
            with ContextGuard(pool.context):
                memory.pool_reset_peak(pool, pool.value)
    usage = usage_of(index)
    usage.peak, usage.peak_reserved = usage.allocated, 0


def empty_cache(device: DeviceLike | None = None) -> None:
    """Release the pools' unused memory on `device`, by default on every device, and free idle pinned buffers.

    It waits up to a quarter of a second for queued work. To release memory that longer work uses, synchronize first.
    """
    index = None if device is None else as_device(device).index
    scope.activate()
    deadline = time.monotonic() + _TIMEOUT
    for context in {pool.context for pool in pools(index)}:
        try:
            _trim(context, pools(context.index), deadline)
        except FatalDeviceError:
            if index is not None:  # otherwise the other devices still have memory to release
                raise
    for timeline in known_timelines():
        timeline.spare = None
    deferred.collect()
    pinned_cache.free_idle()


def open_pool(pool: object) -> PoolHandle:
    if not isinstance(pool, MemoryPool):
        raise TypeError(f"pool must be a cudaly.MemoryPool or None, not {arguments.short_repr(pool)}.")
    scope.activate()
    handle = pool._handle
    if handle is None:
        raise arguments.closed_error(pool, "MemoryPool")
    return handle


def wait_for_room(pool: PoolHandle, nbytes: int) -> None:
    """For a pool at its limit: wait for its dropped arrays, if those would make room. No cache is touched."""
    gc.collect()
    deadline = time.monotonic() + _OUT_OF_MEMORY_TIMEOUT
    while pool.room() < nbytes <= pool.limit - pool.usage.allocated and time.monotonic() < deadline:
        _hasten_frees(pool.context)
        time.sleep(_RETRY_SECONDS * (pool.room() < nbytes))


def hasten(pool: PoolHandle, nbytes: int) -> None:
    """Make what room can be made without waiting. Other pools give up their caches only if the device lacks it."""
    context = pool.context
    if pool.device_usage.pending or not pool.value:
        _hasten_frees(context)
    if nbytes <= pool.room() and nbytes > _unused(pool) + device_at(context.index).memory_info().free:
        for timeline in known_timelines():
            if timeline.context is context and timeline.is_freeing():
                with contextlib.suppress(CudaError):
                    timeline.poll()
        if closed_while_freeing.get(context, 0) > context.finished:
            backlog.start_barrier(context)
        backlog.everywhere.start()  # closed pools
        _release_unused(context, [other for other in pools(context.index) if other.value and other is not pool])


def reclaim(context: Context) -> None:
    """Free all that can be freed on a device whose memory has run out."""
    gc.collect()
    usage = usage_of(context.index)
    deadline = time.monotonic() + _OUT_OF_MEMORY_TIMEOUT
    while usage.pending and deferred.waits_outside(context) and time.monotonic() < deadline:
        deferred.collect()
        time.sleep(_RETRY_SECONDS)
    is_coming = usage.pending or _is_freeing(context)
    _trim(context, pools(context.index), deadline if is_coming else time.monotonic() + _TIMEOUT)
    backlog.everywhere.work_off()  # dropped code and closed pools


def out_of_memory(pool: PoolHandle, nbytes: int) -> OutOfMemoryError:
    device = device_at(pool.context.index)
    free, total = device.memory_info()
    held = memory_stats(device)
    fix = "Drop arrays that are no longer needed, or work in smaller pieces."
    if pool.limit != NO_LIMIT:
        in_pool = pool.usage.allocated + pool.usage.pending
        fix = f"The pool holds {_amount(in_pool)} of its limit of {_amount(pool.limit)}. {fix}"
    elif pool.cache is not None:
        fix = f"torch's allocator has refused it; see torch.cuda.memory_summary(). {fix}"
    if lines := tracing.biggest_lines(device.index):
        fix += " These lines hold the most:" + "".join(f"\n  {line}: {_amount(size)}" for line, size in lines)
    return OutOfMemoryError(
        f"Out of memory on {device}: asked for {_amount(nbytes)}, with {_amount(free)} free of {_amount(total)} in "
        f"total. {_amount(held.reserved)} are held by cudaly, {_amount(held.allocated)} of them by arrays. {fix}",
        status.OUT_OF_MEMORY,
        "CUDA_ERROR_OUT_OF_MEMORY",
        device,
    )


def _hasten_frees(context: Context) -> None:
    deferred.collect()
    if deferred.waits_for_whole(context):
        backlog.start_barrier(context)
    else:
        backlog.of(context).start()


def _unused(pool: PoolHandle) -> int:
    return pool.reserved()[0] - pool.usage.allocated - pool.usage.pending


def _is_freeing(context: Context) -> bool:
    """Whether the free of a dropped array, of whichever pool, may still be queued behind work."""
    if closed_while_freeing.get(context, 0) > context.finished:
        return True
    return any(timeline.context is context and timeline.is_freeing() for timeline in known_timelines())


def _trim(context: Context, chosen: list[PoolHandle], deadline: float) -> None:
    if not context.captures:
        backlog.settle(context, deadline)
    deferred.collect()
    _release_unused(context, [pool for pool in chosen if pool.value])
    for pool in chosen:
        if pool.cache is not None:
            backlog.of(context).add(TorchCache, functools.partial(pool.cache.release_unused, context))
            backlog.of(context).work_off(0 if context.captures else max(deadline - time.monotonic(), 0))


def _release_unused(context: Context, chosen: list[PoolHandle]) -> None:
    with ContextGuard(context):
        note_reserved(context.index)
        for pool in chosen:
            memory.pool_trim(pool, pool.value)


def _amount(nbytes: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB")):
        if nbytes >> shift:
            return f"{nbytes} bytes ({nbytes / (1 << shift):.1f} {unit})"
    return f"{nbytes} bytes"
