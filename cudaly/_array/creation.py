# Built-in functions cannot show a default such as np.float32 in their signature.
# cython: binding=True
"""The functions that create arrays."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Sequence
from typing import SupportsIndex, overload

import numpy as np
import numpy.typing as npt

from cudaly._array import multi_gpu
from cudaly._array.array import DeviceArray, ScalarT
from cudaly._array.base import ArrayBase, view_of, wrap
from cudaly._array.interop import host_arrays, importing
from cudaly._array.transfer import fill, host_copy, host_layouts, values
from cudaly._array.transfer.operands import as_array, as_host_array
from cudaly._array.views import dtypes
from cudaly._array.views.view import View, allocate_view, element_type
from cudaly._core.contexts import scope
from cudaly._core.contexts.context import Context
from cudaly._core.devices.device import named_device
from cudaly._core.streams.stream import as_stream
from cudaly._core.streams.streamlike import current_handle, handle_of, resolve_stream
from cudaly._core.support.arguments import short_repr
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._memory.pool_handle import PoolHandle, default_pool
from cudaly._memory.pools import MemoryPool, open_pool
from cudaly.errors import InvalidDeviceError
from cudaly.protocols import ArrayLike, DeviceLike, StreamLike, SupportsDLPack


@overload
def empty(
    shape: SupportsIndex | Sequence[SupportsIndex],
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.float32]: ...
@overload
def empty(
    shape: SupportsIndex | Sequence[SupportsIndex],
    dtype: type[ScalarT] | np.dtype[ScalarT],
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[ScalarT]: ...
@overload
def empty(
    shape: SupportsIndex | Sequence[SupportsIndex],
    dtype: type | str,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]: ...
def empty(
    shape: SupportsIndex | Sequence[SupportsIndex],
    dtype: object = np.float32,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]:
    """A new, uninitialized array in C order.

    The device defaults to that of `pool` or `stream`, or else to the current device. If several are passed, they must
    agree. `pool` defaults to cudaly's own pool on that device.
    """
    return wrap(DeviceArray, _allocate(shape, dtype, device, stream, pool))


@overload
def zeros(
    shape: SupportsIndex | Sequence[SupportsIndex],
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.float32]: ...
@overload
def zeros(
    shape: SupportsIndex | Sequence[SupportsIndex],
    dtype: type[ScalarT] | np.dtype[ScalarT],
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[ScalarT]: ...
@overload
def zeros(
    shape: SupportsIndex | Sequence[SupportsIndex],
    dtype: type | str,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]: ...
def zeros(
    shape: SupportsIndex | Sequence[SupportsIndex],
    dtype: object = np.float32,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]:
    """Like `empty`, but filled with zeros."""
    element = element_type(dtype)
    return _filled(shape, element.zero or bytes(element.itemsize), element.dtype, device, stream, pool)


@overload
def ones(
    shape: SupportsIndex | Sequence[SupportsIndex],
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.float32]: ...
@overload
def ones(
    shape: SupportsIndex | Sequence[SupportsIndex],
    dtype: type[ScalarT] | np.dtype[ScalarT],
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[ScalarT]: ...
@overload
def ones(
    shape: SupportsIndex | Sequence[SupportsIndex],
    dtype: type | str,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]: ...
def ones(
    shape: SupportsIndex | Sequence[SupportsIndex],
    dtype: object = np.float32,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]:
    """Like `empty`, but filled with ones."""
    checked = element_type(dtype).dtype
    return _filled(shape, values.as_bytes(1, checked), checked, device, stream, pool)


@overload
def full(
    shape: SupportsIndex | Sequence[SupportsIndex],
    value: complex | np.generic | tuple[object, ...] | str | bytes | datetime.date | datetime.timedelta,
    dtype: type[ScalarT] | np.dtype[ScalarT],
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[ScalarT]: ...
@overload
def full(
    shape: SupportsIndex | Sequence[SupportsIndex],
    value: ScalarT,
    dtype: None = None,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[ScalarT]: ...
@overload
def full(
    shape: SupportsIndex | Sequence[SupportsIndex],
    value: complex | np.generic | tuple[object, ...] | str | bytes | datetime.date | datetime.timedelta,
    dtype: type | str | None = None,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]: ...
def full(
    shape: SupportsIndex | Sequence[SupportsIndex],
    value: complex | np.generic | tuple[object, ...] | str | bytes | datetime.date | datetime.timedelta,
    dtype: object = None,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]:
    """Like `empty`, but filled with `value`. The default `dtype` is the one that NumPy infers for the value."""
    if dtype is None and (isinstance(value, tuple) or np.asarray(value).dtype.hasobject):
        raise TypeError(f"value must be one that NumPy has a type for, not {short_repr(value)}. Pass a dtype.")
    checked = element_type(np.asarray(value).dtype if dtype is None else dtype).dtype
    return _filled(shape, values.as_bytes(value, checked), checked, device, stream, pool)


@overload
def to_device(
    host: npt.NDArray[ScalarT] | ScalarT,
    device: DeviceLike | None = None,
    *,
    dtype: None = None,
    stream: StreamLike | None = None,
) -> DeviceArray[ScalarT]: ...
@overload
def to_device(
    host: npt.ArrayLike | SupportsDLPack | Sequence[object],
    device: DeviceLike | None = None,
    *,
    dtype: type[ScalarT] | np.dtype[ScalarT],
    stream: StreamLike | None = None,
) -> DeviceArray[ScalarT]: ...
@overload
def to_device(
    host: npt.ArrayLike | SupportsDLPack,
    device: DeviceLike | None = None,
    *,
    dtype: None = None,
    stream: StreamLike | None = None,
) -> DeviceArray[np.generic]: ...
@overload
def to_device(
    host: npt.ArrayLike | SupportsDLPack | Sequence[object],
    device: DeviceLike | None = None,
    *,
    dtype: type | str | None,
    stream: StreamLike | None = None,
) -> DeviceArray[np.generic]: ...
def to_device(
    host: npt.ArrayLike | SupportsDLPack | Sequence[object],
    device: DeviceLike | None = None,
    *,
    dtype: object = None,
    stream: StreamLike | None = None,
) -> DeviceArray[np.generic]:
    """Queue a copy of a host array into a new device array in C order.

    Pageable memory is read before this returns. Pinned memory is read when the copy runs, so do not change it until
    then. With `dtype`, the values are converted on the host, and must fit.
    """
    if importing.is_device_array(host):
        raise TypeError(f"{short_repr(host)} is already on a device. Use its to(device), or cudaly.asarray().")
    own_stream = None if stream is None else as_stream(stream)
    given = host_arrays.for_reading(host)
    if dtype is None:
        source = as_array(given)
    else:
        waiter = resolve_stream(own_stream) if device is None else current_handle(named_device(device)._context)
        source = host_layouts.converted(given, dtypes.as_dtype(dtype), waiter)
    found = source.dtype
    view = _allocate(source.shape, found if found.isnative else dtypes.native(found), device, own_stream, None)
    host_copy.upload_whole(view, source, own_stream)
    return wrap(DeviceArray, view)


@overload
def asarray(
    obj: DeviceArray[ScalarT], dtype: None = None, *, stream: StreamLike | None = None
) -> DeviceArray[ScalarT]: ...
@overload
def asarray(
    obj: ArrayLike, dtype: type[ScalarT] | np.dtype[ScalarT], *, stream: StreamLike | None = None
) -> DeviceArray[ScalarT]: ...
@overload
def asarray(
    obj: ArrayLike, dtype: type | str | None = None, *, stream: StreamLike | None = None
) -> DeviceArray[np.generic]: ...
def asarray(obj: ArrayLike, dtype: object = None, *, stream: StreamLike | None = None) -> DeviceArray[np.generic]:
    """Wrap another library's device array as a `DeviceArray`, without a copy.

    It never converts: if the array's dtype is not `dtype`, it raises `TypeError`.
    """
    expected = None if dtype is None else element_type(dtype).dtype
    array = obj if isinstance(obj, DeviceArray) else wrap(DeviceArray, importing.import_view(obj, stream))
    found = view_of(array).dtype
    if expected is not None and found != expected:
        raise TypeError(f"The array has dtype {found}, not {expected}. asarray never copies: use astype().")
    return array


def broadcast(
    array: DeviceArray[ScalarT] | npt.NDArray[ScalarT], devices: Iterable[DeviceLike]
) -> list[DeviceArray[ScalarT]]:
    """A copy of a device or host array on each of `devices`."""
    contexts = _contexts(devices)
    source = _source(array)
    if isinstance(source, View):
        return [wrap(DeviceArray, view) for view in multi_gpu.broadcast(source, contexts)]
    return [to_device(source, context.index) for context in contexts]


def scatter(
    array: DeviceArray[ScalarT] | npt.NDArray[ScalarT], devices: Iterable[DeviceLike], axis: SupportsIndex = 0
) -> list[DeviceArray[ScalarT]]:
    """Split a device or host array as `np.array_split` does, and copy one part to each of `devices`."""
    source, contexts = _source(array), _contexts(devices)
    if isinstance(source, View):
        return [wrap(DeviceArray, view) for view in multi_gpu.scatter(source, contexts, axis)]
    keys = multi_gpu.split(as_host_array(source), len(contexts), axis)
    return [to_device(source[key], context.index) for key, context in zip(keys, contexts, strict=True)]


def gather(arrays: Iterable[DeviceArray[ScalarT]], device: DeviceLike, axis: SupportsIndex = 0) -> DeviceArray[ScalarT]:
    """Join arrays from any devices along `axis`, into a new array on `device`."""
    if isinstance(arrays, ArrayBase) or not isinstance(arrays, Iterable):
        raise TypeError(f"arrays must be a sequence of device arrays, not {short_repr(arrays)}.")
    parts = [view_of(asarray(array)) for array in arrays]
    return wrap(DeviceArray, multi_gpu.gather(parts, named_device(device)._context, axis))


def _allocate(shape: object, dtype: object, device: object, stream: object, pool: object) -> View:
    element = element_type(dtype)
    if device is None and pool is None:
        handle = resolve_stream(stream)
        return allocate_view(shape, element, default_pool(handle.context.index), handle)
    source, handle = placement(device, stream, pool)
    return allocate_view(shape, element, source, handle)


def placement(device: object, stream: object, pool: object) -> tuple[PoolHandle, StreamHandle]:
    """Where a new array comes from, and on which stream. The device, the stream and the pool must agree."""
    if device is None and pool is None:
        handle = resolve_stream(stream)
        return default_pool(handle.context.index), handle
    scope.activate()
    pool_handle = None if pool is None else open_pool(pool)
    context = pool_handle.context if device is None and pool_handle is not None else named_device(device)._context
    handle = current_handle(context) if stream is None else handle_of(stream)
    if handle.context.index != context.index:
        raise InvalidDeviceError(f"Cannot make an array on {context} with {handle}. Pass a stream of that device.")
    if pool_handle is not None and pool_handle.context is not context:
        raise InvalidDeviceError(f"Cannot make an array on {context} from {pool_handle}. Pass a pool of that device.")
    return default_pool(context.index) if pool_handle is None else pool_handle, handle


def _filled(
    shape: object, element: bytes, dtype: object, device: object, stream: object, pool: object
) -> DeviceArray[np.generic]:
    own_stream = None if stream is None else as_stream(stream)
    view = _allocate(shape, dtype, device, own_stream, pool)
    fill.repeat(view.raw() if view.padded else view, element, own_stream)
    return wrap(DeviceArray, view)


def _source(array: DeviceArray[ScalarT] | npt.NDArray[ScalarT]) -> View | npt.NDArray[ScalarT]:
    if isinstance(array, ArrayBase):
        return view_of(array)
    return (
        importing.import_view(array, None)
        if importing.is_device_array(array)
        else np.asarray(host_arrays.for_reading(array))
    )


def _contexts(devices: Iterable[DeviceLike]) -> list[Context]:
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise TypeError(f"devices must be a sequence of devices, such as cudaly.devices(), not {short_repr(devices)}.")
    contexts = [named_device(device)._context for device in devices]
    if not contexts:
        raise ValueError("devices is empty. Pass at least one, such as cudaly.devices().")
    return contexts
