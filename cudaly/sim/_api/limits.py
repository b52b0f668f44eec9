"""A context's limits, and its preference between cache and shared memory. Only the heap's size binds a kernel."""

from ctypes import c_int, c_size_t

from cudaly.sim._api.entry import Current, Int, entry
from cudaly.sim._base.status import Status, require
from cudaly.sim._state.code import DEFAULT_HEAP_SIZE, HEAP_LIMIT
from cudaly.sim._state.driver import Caller

CACHE_CONFIGS = range(4)

_DEFAULTS = {
    0: 1 << 10,  # STACK_SIZE
    1: 8_650_752,  # PRINTF_FIFO_SIZE
    HEAP_LIMIT: DEFAULT_HEAP_SIZE,
    4: 2048,  # DEV_RUNTIME_PENDING_LAUNCH_COUNT
    5: 64,  # MAX_L2_FETCH_GRANULARITY
    6: 0,  # PERSISTING_L2_CACHE_SIZE
}
_MAXIMA = {0: 512 << 10, 5: 128}
_SYNC_DEPTH = 3  # only devices before sm_90 have it


def _check(limit: int) -> None:
    require(limit != _SYNC_DEPTH, Status.UNSUPPORTED_LIMIT)
    require(limit in _DEFAULTS)


@entry("cuCtxGetLimit")
def get_limit(caller: Caller, context: Current, value: c_size_t, limit: Int) -> None:
    _check(limit)
    value.value = context.limits.get(limit, _DEFAULTS[limit])


@entry("cuCtxSetLimit")
def set_limit(caller: Caller, context: Current, limit: Int, value: int) -> None:
    _check(limit)
    require(value <= _MAXIMA.get(limit, value))
    require(limit != HEAP_LIMIT or context not in caller.driver.code.heaps)
    context.limits[limit] = value


@entry("cuCtxGetCacheConfig")
def get_cache_config(caller: Caller, context: Current, config: c_int) -> None:
    config.value = context.cache_config


@entry("cuCtxSetCacheConfig")
def set_cache_config(caller: Caller, context: Current, config: Int) -> None:
    require(config in CACHE_CONFIGS)
    context.cache_config = config
