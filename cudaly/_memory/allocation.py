"""Device memory that cudaly owns: allocated in stream order, and freed after its last use on every stream."""

import contextlib
import functools
from collections.abc import Callable

from cudaly._core.contexts.handle import Handle
from cudaly._core.support import cpython
from cudaly._core.sync import backlog
from cudaly._core.sync.capture import open_captures
from cudaly._core.sync.stream_handle import StreamHandle, default_handle
from cudaly._core.sync.timeline import WHOLE_CONTEXT, Timeline
from cudaly._driver import calls, interrupts
from cudaly._driver import memory as driver
from cudaly._memory import deferred, pools, tracing
from cudaly._memory.capture import capture_for
from cudaly._memory.footprint import extent
from cudaly._memory.history import History, Use
from cudaly._memory.memory import Memory
from cudaly._memory.pool_handle import PoolHandle, default_pool, own_pool
from cudaly._memory.torch_cache import TorchCache
from cudaly.errors import CudaError, OutOfMemoryError

_open_captures = open_captures
_open_traces = tracing.open_traces


class Allocation(Memory):
    __slots__ = ("pool", "_origin", "_origin_tick")

    pool: PoolHandle
    _origin: Timeline | None  # the stream that allocated it; the allocation counts as its history's first write
    _origin_tick: int

    def __str__(self) -> str:
        return f"{self.nbytes} bytes of {self.context}"

    def first_history(self) -> History:
        history = History()
        origin = self._origin
        if origin is not None:
            history.uses.append(Use(extent(self.value, self.value + self.nbytes), True, origin, self._origin_tick))
        return history

    def destroy(self) -> None:
        is_unused = self._history is None and self._borrowers is None
        if self.record is not None:
            self.record.drop([] if is_unused else [(use.timeline, use.tick) for use in self.last_uses()])
        if not (is_unused and self._free_on(self._origin)):
            self._free_after_uses()

    def _take_on(self, timeline: Timeline, pointer: int) -> None:
        self.own(pointer)
        self._origin = timeline
        try:
            timeline.advance()
        finally:
            self._origin_tick = timeline.worked

    def _free_after_uses(self) -> None:
        start, uses = self.value, self.last_uses()
        cache = self.pool.cache
        if cache is not None:  # it reuses memory in the order of the default stream
            uses = _not_before(default_handle(self.context).timeline(), uses)
        if not self._free_on(_after_all(uses)):
            # A wait here would hold up one of the user's streams for the sake of another, so the host frees it later.
            unfreed = _Unfreed(self.pool, start, self.nbytes)
            self.keep_through(uses, unfreed)
            self.value, unfreed.owned = 0, True  # only now, or Ctrl-C could make it free the memory early
            self.pool.count(-self.nbytes, self.nbytes)
            if cache is not None:
                _watch(uses)
        self.history().forget(start, start + self.nbytes)

    def _free_on(self, timeline: Timeline | None) -> bool:
        """Queue the free, if this is a stream that can take it."""
        if timeline is None or not self.pool.value or not timeline.is_open_stream_of(self.context):
            return False
        timeline.users += 1
        try:
            if timeline.is_captured():
                return False
            calls.pool_free(self, self.value, timeline.value)
            self.value = 0
            timeline.count_free()
        finally:
            timeline.users -= 1
            if not self.value:
                self.pool.count(-self.nbytes, 0)
        return True


class _Unfreed(Handle):
    """A dropped allocation that waits for its last uses."""

    __slots__ = ("_pool", "_nbytes")

    def __init__(self, pool: PoolHandle, pointer: int, nbytes: int) -> None:
        self.prepare(pool.context)
        self._pool = pool
        self._nbytes = nbytes
        self.value = pointer
        cpython.hide_from_collector(self)

    def __str__(self) -> str:
        return f"{self._nbytes} bytes of {self.context}"

    def destroy(self) -> None:
        if self._pool.value:
            calls.free(self, self.value)
            self.value = 0
            self._pool.count(0, -self._nbytes)
        elif self._pool.cache is not None:
            pointer, self.value = self.value, 0  # first, so that Ctrl-C cannot free it twice
            try:
                self._pool.cache.give_back(pointer)
            finally:
                self._pool.count(0, -self._nbytes)
        else:  # freeing memory that is not from a pool waits for the whole device
            backlog.of(self.context).add(
                self.value, functools.partial(_free_plain, self._pool, self.value, self._nbytes)
            )


def _free_plain(pool: PoolHandle, pointer: int, nbytes: int) -> None:
    backlog.make(pool.context, driver.free, f"{nbytes} bytes of {pool.context}", pointer)
    pool.count(0, -nbytes)


def allocate(pool: PoolHandle, nbytes: int, stream: StreamHandle) -> Memory:
    """Allocate memory that work on `stream` may use at once. Automatic ordering makes other streams wait for it."""
    if _open_captures and nbytes:
        capture = capture_for(stream)
        if capture is not None:
            if capture.pool is not None and pool is default_pool(capture.pool.context.index):
                pool = capture.pool
            return capture.allocate(pool, nbytes, _allocator(pool, nbytes))
    return _allocate(pool, nbytes, stream)


def try_to_allocate(pool: PoolHandle, nbytes: int, stream: StreamHandle) -> Memory | None:
    """`allocate` outside a capture, if there is room now."""
    allocation = _blank_allocation(pool, nbytes)
    return allocation if _try_to_take(allocation, allocation.pool, stream) else None


def _allocator(pool: PoolHandle, nbytes: int) -> Callable[[StreamHandle], Memory]:
    return lambda stream: _allocate(pool, nbytes, stream)


def _allocate(pool: PoolHandle, nbytes: int, stream: StreamHandle) -> Allocation:
    allocation = _blank_allocation(pool, nbytes)
    if nbytes and not _try_to_take(allocation, allocation.pool, stream):
        _take_after_reclaiming(allocation, allocation.pool, stream)
    return allocation


def _blank_allocation(pool: PoolHandle, nbytes: int) -> Allocation:
    allocation = Allocation.__new__(Allocation)
    allocation.init(pool.context, nbytes)
    allocation.pool = pool
    if not cpython.fields_start_as_none():
        allocation._origin = None
    if deferred.is_due:
        deferred.collect()
    if not pool.value:
        if pool.cache is not None and default_handle(pool.context).timeline().is_captured():
            pool = allocation.pool = own_pool(pool.context.index)  # nothing can wait for the default stream now
        backlog.of(pool.context).work_off()
    return allocation


def _try_to_take(allocation: Allocation, pool: PoolHandle, stream: StreamHandle) -> bool:
    nbytes = allocation.nbytes
    if nbytes > pool.room():
        return False
    pool.usage.pending += nbytes  # so that threads cannot pass the limit together
    try:
        context = stream.context if pool.value else pool.context
        previous = calls.enter(context.handle or context.activate())
        try:
            if pool.value:
                timeline = stream.timeline()
                timeline.occupy(None)
                try:
                    timeline.refuse_in_foreign_capture()
                    allocation._take_on(timeline, calls.pool_allocate(pool.context, nbytes, pool.value, stream.value))
                finally:
                    timeline.users -= 1
            elif pool.cache is not None:
                _take_from_cache(allocation, pool.cache, stream)
            else:
                allocation.own(driver.allocate(pool.context, nbytes))
        finally:
            calls.leave(previous)
    except OutOfMemoryError:
        if allocation.owned:  # a later call failed, and a second try would leak this allocation
            raise
        return False
    finally:
        pool.usage.pending -= nbytes
        if allocation.owned:
            pool.count(nbytes, 0)
    if _open_traces:
        allocation.record = tracing.Record(nbytes, pool.context.index, allocation.value)
    return True


def _take_from_cache(allocation: Allocation, cache: TorchCache, stream: StreamHandle) -> None:
    from cudaly._core.sync import poller  # which imports asyncio

    poller.start()
    timeline = stream.timeline()
    timeline.occupy(None)
    try:
        timeline.refuse_in_foreign_capture()
        allocation.own(cache.take(allocation.context, allocation.nbytes))
        stream.wait_stream(default_handle(allocation.context))  # whose earlier work may still use this memory
        allocation._take_on(timeline, allocation.value)
    finally:
        timeline.users -= 1


def _watch(uses: list[Use]) -> None:
    """Have memory go back as soon as `uses` finish. torch may need it before the program next calls cudaly."""
    from cudaly._core.sync import poller  # imported already, when the memory was taken

    for timeline in {use.timeline for use in uses}:
        with contextlib.suppress(CudaError):  # then it goes back at a later call, as other dropped memory does
            event = None if timeline.value == WHOLE_CONTEXT else timeline.held_event_after(timeline.worked)
            if event is not None:
                poller.watch(timeline.clock, event)


def _not_before(timeline: Timeline, uses: list[Use]) -> list[Use]:
    return [use for use in uses if not timeline.comes_after(use.timeline.clock, use.tick)]


def _take_after_reclaiming(allocation: Allocation, pool: PoolHandle, stream: StreamHandle) -> None:
    if allocation.nbytes > pool.room():
        pools.wait_for_room(pool, allocation.nbytes)
        if _try_to_take(allocation, pool, stream):
            return
    if allocation.nbytes <= pool.room():  # so it is the device that is full
        pools.reclaim(pool.context)
        if _try_to_take(allocation, pool, stream):
            return
    raise pools.out_of_memory(pool, allocation.nbytes)


def _after_all(uses: list[Use]) -> Timeline | None:
    """A stream that is already ordered after all of `uses`, if there is one."""
    for candidate in uses:
        for use in reversed(uses):  # the latest is the likeliest to rule it out
            if not candidate.timeline.comes_after(use.timeline.clock, use.tick):
                break
        else:
            return candidate.timeline
    return None


interrupts.protect(Allocation, interrupts.finished, "_take_on")
