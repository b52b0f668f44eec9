"""Uploads and downloads. The common case is here, and all others go on to host_layouts.py.

In the common case both arrays are one run of bytes with the same dtype, and no capture is open. Pinned memory is then
copied as it is. Pageable memory that fits one pinned buffer (`_memory/staging.py`) is copied into or out of that buffer
by the host. With no `stream`, a copy goes to the current stream of the array's device.
"""

import struct
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TypeGuard

import numpy as np

from cudaly._array.transfer import arrival, contiguous, host_layouts
from cudaly._array.transfer.operands import choose_stream, label
from cudaly._array.views.dtypes import HostArray
from cudaly._array.views.view import View
from cudaly._core.support import cpython
from cudaly._core.sync.capture import open_captures
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._memory import ordering, staging
from cudaly._memory.pinned import find_contiguous

_ndarray, _empty = np.ndarray, np.empty
_open_captures = open_captures
_UNPACK_ITEM = {np.dtype(code): struct.Struct(f"={code}").unpack_from for code in "?bBhHiIqQefd"}


def upload(target: View, source: object, stream: object) -> None:
    if target.readonly or not _try_upload(target, source, stream):
        host_layouts.upload(target, source, stream)


def upload_whole(target: View, array: HostArray, stream: object) -> None:
    """Copy whole elements, padding included, between arrays that are known to match."""
    if not _try_upload(target, array, stream):
        host_layouts.upload_whole(target, array, stream)


def download(source: View, target: object, stream: object) -> None:
    """It waits only if the copy has to be staged."""
    if not _try_download(source, target, stream, False):
        host_layouts.download(source, target, stream)


def to_numpy(source: View, out: object, stream: object) -> HostArray:
    if out is None and _is_plain(source) and source.nbytes <= staging.PIECE:
        result = _empty(source.shape, source.dtype)
        _download_staged(source, cpython.address_of(result), choose_stream(stream, source.memory.context))
        return result
    if _is_plain_pair(out, source) and _try_download(source, out, stream, True):
        return out
    return host_layouts.to_numpy(source, out, stream)


def to_numpy_async(source: View, out: object, stream: object) -> Coroutine[object, None, HostArray]:
    """The result has the values that `source` has at this call, whenever it is awaited."""
    return _begin_async(source, out, stream)()


def item(source: View, stream: object) -> object:
    _require_one_element(source)
    unpack = _UNPACK_ITEM.get(source.dtype)
    if unpack is None or not _is_plain(source):
        return to_numpy(source, None, stream).item()
    buffer = _fetch_and_wait(source, choose_stream(stream, source.memory.context))
    (value,) = unpack(buffer.bytes)
    buffer.reuse()
    return value


def item_async(source: View, stream: object) -> Coroutine[object, None, object]:
    _require_one_element(source)
    return arrival.of_item(_begin_async(source, None, stream))


def _is_plain(view: View) -> bool:
    return view.contiguous and view.size > 0 and not (view.conjugated or view.mapped or view.padded or _open_captures)


def _is_plain_pair(array: object, view: View) -> TypeGuard[HostArray]:
    return type(array) is _ndarray and _is_plain(view) and (array.dtype is view.dtype or array.dtype == view.dtype)


def _try_upload(target: View, source: object, stream: object) -> bool:
    """Returns false, with nothing queued, unless this is the common case."""
    if not (_is_plain_pair(source, target) and (address := cpython.address_if_contiguous(source, target.shape, False))):
        return False
    context, nbytes = target.memory.context, target.nbytes
    handle = choose_stream(stream, context)
    pinned = find_contiguous(source, address, nbytes, context)
    if pinned is not None and pinned.is_one_buffer:
        contiguous.copy(handle, target, target.ptr, pinned.region, address, nbytes)
    elif pinned is None and nbytes <= staging.PIECE:
        buffer, offset = staging.take_room(nbytes, context, handle)
        cpython.copy_bytes(buffer.region.ptr + offset, address, nbytes)
        contiguous.copy(handle, target, target.ptr, buffer.region, buffer.region.ptr + offset, nbytes)
        staging.share_rest(buffer, offset, handle)
    else:
        return False
    return True


def _try_download(source: View, target: object, stream: object, always_waits: bool) -> bool:
    """Returns false, with nothing queued, unless this is the common case."""
    if not (_is_plain_pair(target, source) and (address := cpython.address_if_contiguous(target, source.shape, True))):
        return False
    context, nbytes = source.memory.context, source.nbytes
    handle = choose_stream(stream, context)
    pinned = find_contiguous(target, address, nbytes, context)
    if pinned is not None and pinned.is_one_buffer:
        contiguous.copy(handle, pinned.region, address, source, source.ptr, nbytes)
        if always_waits:
            ordering.wait_for_work(handle)
    elif pinned is None and nbytes <= staging.PIECE:
        _download_staged(source, address, handle)
    else:
        return False
    return True


def _begin_async(source: View, out: object, stream: object) -> Callable[[], Coroutine[object, None, HostArray]]:
    """Queue a download, and return what makes the coroutine that ends it."""
    result = _empty(source.shape, source.dtype) if out is None and not source.padded else out
    if _is_plain_pair(result, source) and (address := cpython.address_if_contiguous(result, source.shape, True)):
        handle = choose_stream(stream, source.memory.context)
        pinned = find_contiguous(result, address, source.nbytes, source.memory.context)
        if pinned is not None and pinned.is_one_buffer:
            contiguous.copy(handle, pinned.region, address, source, source.ptr, source.nbytes)
            return partial(arrival.of_contiguous, result, handle.timeline(), handle.record_for_host(), None)
        if pinned is None and source.nbytes <= staging.PIECE and staging.has_room_to_download(source.nbytes):
            staged = _fetch(source, handle), source.shape, source.dtype
            return partial(arrival.of_contiguous, result, handle.timeline(), handle.record_for_host(), staged)
    result, _, steps = host_layouts.begin_to_numpy(source, result, stream, is_async=True)
    return partial(arrival.of_steps, result, steps)


def _download_staged(source: View, address: int, stream: StreamHandle) -> None:
    buffer = _fetch_and_wait(source, stream)
    cpython.copy_bytes(address, buffer.region.ptr, source.nbytes)
    buffer.reuse()


def _fetch_and_wait(source: View, stream: StreamHandle) -> staging.Buffer:
    buffer = _fetch(source, stream)
    ordering.wait_for_work(stream)
    buffer.require_written()
    return buffer


def _fetch(source: View, stream: StreamHandle) -> staging.Buffer:
    buffer = staging.for_download(source.nbytes, source.memory.context)
    contiguous.copy(stream, buffer.region, buffer.region.ptr, source, source.ptr, source.nbytes)
    return buffer


def _require_one_element(source: View) -> None:
    if source.size != 1:
        raise ValueError(f"item() needs exactly one element, and {label(source)} has {source.size}. Use to_numpy().")
