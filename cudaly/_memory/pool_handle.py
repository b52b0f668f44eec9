"""A source of device memory, and cudaly's usage of it.

| Source | `value` | `owned` | `cache` |
|---|---|---|---|
| A pool that cudaly created | its handle | yes | |
| The device's default pool | its handle | no | |
| torch's caching allocator | 0 | no | set |
| Plain allocations, on a device without pools | 0 | no | |

Other libraries share the default pool, so its settings and peaks are left alone, and no grant on it is ever revoked.
"""

import contextlib
import functools
import sys
import weakref
from typing import NamedTuple

from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.contexts.handle import Handle
from cudaly._core.devices import device
from cudaly._core.support import cpython
from cudaly._core.sync import backlog
from cudaly._driver import interrupts, memory
from cudaly._memory.torch_cache import TorchCache
from cudaly.errors import FatalDeviceError

NO_LIMIT = sys.maxsize
_GRANULE = 32 << 20


class Source(NamedTuple):
    is_shared: bool = False
    cache: TorchCache | None = None  # without one, the shared source is the device's default pool


_OWN = _source = Source()
_defaults: list["PoolHandle | None"] = []  # of `_source`. A shared one that is replaced lasts until its last array
_own_pools: dict[int, "PoolHandle"] = {}
_usages: dict[int, "PoolUsage"] = {}
_live_pools: dict[int, weakref.ref["PoolHandle"]] = {}


class PoolUsage:
    """The bytes in use, as they were requested and not as the driver rounds them."""

    __slots__ = ("allocated", "peak", "pending", "peak_reserved")

    def __init__(self) -> None:
        self.allocated = 0
        self.peak = 0
        self.pending = 0  # dropped, but not yet freed because work may still use them
        self.peak_reserved = 0  # for a device, the most that its pools have held together, as of `note_reserved`


class PoolHandle(Handle):
    __slots__ = ("limit", "usage", "device_usage", "granted", "cache", "__weakref__")

    def __init__(self, context: Context, limit: int, address_space: int, source: Source = _OWN) -> None:
        self.prepare(context)
        self.limit = limit
        self.usage = PoolUsage()
        self.device_usage = usage_of(context.index)
        self.granted: set[int] = set()
        self.cache = source.cache
        context.activate()
        if self.cache is None and device.device_at(context.index).properties.memory_pools_supported:
            with ContextGuard(context):
                if source.is_shared:
                    self.value = memory.default_pool(context, context.index)
                else:
                    self.own(memory.pool_create(context, context.index, -(-address_space // _GRANULE) * _GRANULE))
                    memory.pool_keep_freed_memory(self, self.value)
        key = id(self)
        _live_pools[key] = weakref.ref(self, functools.partial(_live_pools.pop, key))
        self.grant_to_peers()

    def __str__(self) -> str:
        return f"a memory pool of {self.context}"

    def destroy(self) -> None:
        _live_pools.pop(id(self), None)
        with contextlib.suppress(FatalDeviceError):
            note_reserved(self.context.index, memory.pool_reserved(self, self.value)[0])
        if self.granted:
            memory.pool_trim(self, self.value)
            backlog.everywhere.add(self.value, functools.partial(_destroy, self.context, self.value, self.granted))
        else:
            memory.pool_destroy(self, self.value)

    def room(self) -> int:
        """The bytes that its limit still allows."""
        return self.limit - self.usage.allocated - self.usage.pending

    def reserved(self) -> tuple[int, int]:
        """The bytes that back it, now and at the peak. Of a shared source, only what cudaly has taken counts."""
        if self.owned:
            return memory.pool_reserved(self, self.value)
        return self.usage.allocated + self.usage.pending, self.usage.peak

    def grant(self, user: int) -> None:
        """Let another device use the pool's memory directly."""
        if self.value and not self.is_open_to(user):
            with ContextGuard(self.context):
                memory.pool_set_access(self, self.value, user, True)
                self.granted.add(user)

    def is_open_to(self, user: int) -> bool:
        if self.owned or not self.value:
            return user in self.granted
        with ContextGuard(self.context):  # other libraries grant and revoke too
            return memory.pool_is_open_to(self, self.value, user)

    def is_open_to_any(self) -> bool:
        if self.owned or not self.value:
            return bool(self.granted)
        others = [peer.index for peer in device.devices() if peer.index != self.context.index]
        return any(map(self.is_open_to, others))

    def grant_to_peers(self) -> None:
        for user, owner in list(device.peer_links):
            if owner == self.context.index:
                self.grant(user)

    def count(self, allocated: int, pending: int) -> None:
        """Add to the pool's and the device's usage. It makes no call, so that Ctrl-C cannot fall in the middle."""
        own, total = self.usage, self.device_usage
        own.allocated += allocated
        own.pending += pending
        total.allocated += allocated
        total.pending += pending
        if own.allocated > own.peak:
            own.peak = own.allocated
        if total.allocated > total.peak:
            total.peak = total.allocated


def default_pool(index: int) -> PoolHandle:
    """Where the arrays of a device come from if they name no pool."""
    pool = cpython.item(_defaults, index)
    return _make_default(index) if pool is None else pool


def own_pool(index: int) -> PoolHandle:
    if index not in _own_pools:  # another thread may yet come first
        _own_pools.setdefault(index, PoolHandle(device.device_at(index)._context, NO_LIMIT, 0))
    return _own_pools[index]


def choose_source(source: Source) -> None:
    global _source
    _source, _defaults[:] = source, [None] * len(_defaults)


def usage_of(index: int) -> PoolUsage:
    return _usages.setdefault(index, PoolUsage())


def pools(index: int | None) -> list[PoolHandle]:
    """The live pools on one device, or with `None`, on all."""
    alive = [reference() for reference in list(_live_pools.values())]
    return [pool for pool in alive if pool is not None and (index is None or index == pool.context.index)]


def note_reserved(index: int, besides: int = 0) -> int:
    """What a device's pools hold now. They only grow until one is trimmed or destroyed, so call it before that."""
    usage, each = usage_of(index), [pool.reserved() for pool in pools(index)]
    total = max(besides + sum([now for now, _ in each]), usage.allocated + usage.pending)
    usage.peak_reserved = max([usage.peak_reserved, usage.peak, total] + [peak for _, peak in each])
    return total


def _make_default(index: int) -> PoolHandle:
    source = _source
    fresh = PoolHandle(device.device_at(index)._context, NO_LIMIT, 0, source) if source.is_shared else own_pool(index)
    if source is not _source:  # another thread has chosen anew meanwhile
        return fresh
    while len(_defaults) <= index:
        _defaults.append(None)
    pool = _defaults[index] = _defaults[index] or fresh  # another thread may have come first
    return pool


def _destroy(context: Context, pool: int, granted: set[int]) -> None:
    """Revoke the grants, then destroy the pool. A later pool may get the same handle, and would inherit them."""
    subject = f"a memory pool of {context}"
    for user in granted:
        backlog.barrier(device.device_at(user)._context)  # its work may still use the grant
        backlog.make(context, memory.pool_set_access, subject, pool, user, False)
    backlog.make(context, memory.pool_destroy, subject, pool)


def _grant_to_peers(index: int) -> None:
    for pool in pools(index):
        pool.grant_to_peers()


interrupts.protect(PoolHandle, interrupts.begun, "count")
device.after_peer_link.append(_grant_to_peers)
