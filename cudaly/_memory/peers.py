"""Queues a copy of contiguous bytes from one device to another.

The driver has two calls for it. The peer copy needs no access to either pool, but cannot be captured, and is known to
lose data once a pool has been opened to another device. The plain copy has neither problem, but the stream's device
must have access to both pools. So cudaly uses the peer copy, and opens a pool only where it has to use the plain one.
That goes for the device's default pool too while arrays come from it, and other libraries may have opened that one.
"""

from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.devices.device import device_at, peer_links
from cudaly._core.sync.capture import capture_error, current_capture, open_captures
from cudaly._core.sync.clock import has_faulted
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._driver import calls, devices, memory, pointers, status
from cudaly._memory import ordering
from cudaly._memory.allocation import Allocation
from cudaly._memory.pool_handle import PoolHandle, pools
from cudaly._memory.region import Region
from cudaly.errors import CudaError, FatalDeviceError

_paths: dict[tuple[Context, Context], bool] = {}


def copy(stream: StreamHandle, target: Region, source: Region) -> None:
    """Both are dense and of one size. `stream` is on the device of one of them."""
    to, origin = target.memory.context, source.memory.context
    has_path = _open_path(to, origin) and _open_path(origin, to)  # without one, the driver goes through the host
    remote = source if stream.context.index == to.index else target
    is_captured = bool(open_captures) and current_capture() is not None
    is_plain = (is_captured or _is_granted(target) or _is_granted(source)) and _reach(remote, stream.context, has_path)
    if is_captured and not is_plain:
        reason = "another library's pool holds the array" if has_path else "they have no direct link"
        raise capture_error(f"A copy from {origin} to {to}, where {reason},", "Copy outside the capture.")
    regions, nbytes = [source, target], source.nbytes
    try:
        previous = ordering.begin(stream, regions, 1)
        try:
            if is_plain:
                calls.memcpy(stream, target.start, source.start, nbytes, stream.value)
            else:
                calls.memcpy_peer(stream, target.start, to.handle, source.start, origin.handle, nbytes, stream.value)
        finally:
            ordering.end(stream, regions, 1, previous)
    except FatalDeviceError as error:
        if not has_faulted(stream.context) and has_faulted(remote.memory.context):  # the call reports either's fault
            error._device = device_at(remote.memory.context.index)
        raise


def kernels_can_reach(region: Region, user: Context) -> bool:
    """Whether the user has enabled peer access to another device's memory, and its pool, if any, honours that."""
    if (user.index, region.memory.context.index) not in peer_links:
        return False
    with ContextGuard(user):
        pool = pointers.pool_of(region.start) if region.size else 0
        return memory.pool_is_open_to(region.memory, pool, user.index) if pool else not _is_virtual(region)


def _open_path(user: Context, owner: Context) -> bool:
    """Enable peer access if there can be any. Pools are not affected by it."""
    has_path = _paths.get((user, owner))
    if has_path is None:
        owner.activate()
        with ContextGuard(user):
            has_path = devices.can_access_peer(user.index, owner.index)
            try:
                if has_path:
                    devices.enable_peer_access(user, owner.handle)
            except CudaError as error:
                if error.code != status.TOO_MANY_PEERS:
                    raise
                has_path = False
        _paths[user, owner] = has_path
    return has_path


def _own_pool_of(region: Region) -> PoolHandle | None:
    """A pool that cudaly created knows its grants, so the driver need not be asked."""
    if not isinstance(region.memory, Allocation):
        return None
    allocation: Allocation = region.memory
    return allocation.pool if allocation.pool.owned else None


def _is_granted(region: Region) -> bool:
    own = _own_pool_of(region)
    if own is not None:
        return bool(own.granted)
    granted = [pool.value for pool in pools(region.memory.context.index) if pool.is_open_to_any()]
    return bool(granted) and pointers.pool_of(region.start) in granted


def _is_virtual(region: Region) -> bool:
    """For memory of no pool. Peer access does not open a channel's, nor torch's expandable segments."""
    return region.size > 0 and not pointers.has_context(region.start)


def _reach(region: Region, user: Context, has_path: bool) -> bool:
    """Let the plain copy on a stream of `user` reach another device's memory, if that is possible."""
    own = _own_pool_of(region)
    if own is not None and user.index in own.granted:
        return True
    pool = pointers.pool_of(region.start)
    if not pool:
        return not _is_virtual(region)
    ours = [handle for handle in pools(region.memory.context.index) if handle.value == pool]
    if ours and has_path:
        ours[0].grant(user.index)
    with ContextGuard(user):
        return memory.pool_is_open_to(region.memory, pool, user.index)
