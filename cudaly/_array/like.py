"""New arrays with the shape, dtype and device of another."""

from __future__ import annotations

import datetime
import sys
from typing import overload

import numpy as np
import numpy.typing as npt

from cudaly._array.array import DeviceArray, ScalarT
from cudaly._array.base import view_of
from cudaly._array.creation import empty, full, zeros
from cudaly._array.interop import host_arrays, importing
from cudaly._array.views.dtypes import native
from cudaly._array.views.view import exact_dtype
from cudaly._core.devices.device import device_at
from cudaly._memory.pools import MemoryPool
from cudaly.protocols import ArrayLike, DeviceLike, StreamLike


@overload
def empty_like(
    model: DeviceArray[ScalarT] | npt.NDArray[ScalarT],
    dtype: None = None,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[ScalarT]: ...
@overload
def empty_like(
    model: ArrayLike | npt.ArrayLike,
    dtype: type[ScalarT] | np.dtype[ScalarT],
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[ScalarT]: ...
@overload
def empty_like(
    model: ArrayLike | npt.ArrayLike,
    dtype: type | str | None = None,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]: ...
def empty_like(
    model: ArrayLike | npt.ArrayLike,
    dtype: object = None,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]:
    """`empty` with the shape of any device or host array, and by default with its dtype and device."""
    shape, element, where = _imitate(model, dtype, device)
    return empty(shape, element, device=where, stream=stream, pool=pool)


@overload
def zeros_like(
    model: DeviceArray[ScalarT] | npt.NDArray[ScalarT],
    dtype: None = None,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[ScalarT]: ...
@overload
def zeros_like(
    model: ArrayLike | npt.ArrayLike,
    dtype: type[ScalarT] | np.dtype[ScalarT],
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[ScalarT]: ...
@overload
def zeros_like(
    model: ArrayLike | npt.ArrayLike,
    dtype: type | str | None = None,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]: ...
def zeros_like(
    model: ArrayLike | npt.ArrayLike,
    dtype: object = None,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]:
    """Like `empty_like`, but filled with zeros."""
    shape, element, where = _imitate(model, dtype, device)
    return zeros(shape, element, device=where, stream=stream, pool=pool)


@overload
def ones_like(
    model: DeviceArray[ScalarT] | npt.NDArray[ScalarT],
    dtype: None = None,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[ScalarT]: ...
@overload
def ones_like(
    model: ArrayLike | npt.ArrayLike,
    dtype: type[ScalarT] | np.dtype[ScalarT],
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[ScalarT]: ...
@overload
def ones_like(
    model: ArrayLike | npt.ArrayLike,
    dtype: type | str | None = None,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]: ...
def ones_like(
    model: ArrayLike | npt.ArrayLike,
    dtype: object = None,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]:
    """Like `empty_like`, but filled with ones."""
    shape, element, where = _imitate(model, dtype, device)
    return full(shape, 1, element, device=where, stream=stream, pool=pool)


@overload
def full_like(
    model: DeviceArray[ScalarT] | npt.NDArray[ScalarT],
    value: complex | np.generic | tuple[object, ...] | str | bytes | datetime.date | datetime.timedelta,
    dtype: None = None,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[ScalarT]: ...
@overload
def full_like(
    model: ArrayLike | npt.ArrayLike,
    value: complex | np.generic | tuple[object, ...] | str | bytes | datetime.date | datetime.timedelta,
    dtype: type[ScalarT] | np.dtype[ScalarT],
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[ScalarT]: ...
@overload
def full_like(
    model: ArrayLike | npt.ArrayLike,
    value: complex | np.generic | tuple[object, ...] | str | bytes | datetime.date | datetime.timedelta,
    dtype: type | str | None = None,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]: ...
def full_like(
    model: ArrayLike | npt.ArrayLike,
    value: complex | np.generic | tuple[object, ...] | str | bytes | datetime.date | datetime.timedelta,
    dtype: object = None,
    *,
    device: DeviceLike | None = None,
    stream: StreamLike | None = None,
    pool: MemoryPool | None = None,
) -> DeviceArray[np.generic]:
    """Like `empty_like`, but filled with `value`, which must fit the dtype."""
    shape, element, where = _imitate(model, dtype, device)
    return full(shape, value, element, device=where, stream=stream, pool=pool)


def _imitate(
    model: object, dtype: object, device: DeviceLike | None
) -> tuple[tuple[int, ...], np.dtype[np.generic], DeviceLike | None]:
    home: int | None
    if isinstance(model, DeviceArray):
        view = view_of(model)
        return (
            view.shape,
            view.dtype if dtype is None else exact_dtype(dtype),
            device_at(view.memory.context.index) if device is None else device,
        )
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.Tensor):
        model = model.detach()  # torch exports no tensor that requires gradients, such as a model's weights
    if importing.is_device_array(model):
        descriptor, home = importing.read_descriptor(model)
        shape, own = descriptor.shape, descriptor.dtype
    else:
        array = np.asarray(host_arrays.for_reading(model))
        shape, own, home = array.shape, native(array.dtype), None
    return shape, exact_dtype(own if dtype is None else dtype), home if device is None else device
