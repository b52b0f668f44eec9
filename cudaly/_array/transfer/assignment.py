"""Item assignment. Unlike a copy it broadcasts and converts, but only rounding to a float may change a value."""

import numpy as np

from cudaly._array.transfer import device_copy, host_copy, host_layouts, values
from cudaly._array.transfer.fill import fill
from cudaly._array.transfer.operands import choose_stream, label
from cudaly._array.views.dtypes import HostArray, is_numeric
from cudaly._array.views.view import View, new_view


def from_host(target: View, value: object) -> None:
    _require_writable(target)
    if values.is_scalar(value, target.dtype):
        fill(target, value, None)
        return
    stream = choose_stream(None, target.context)
    array = host_layouts.converted(value, target.dtype, stream)
    if array.shape == target.shape:
        host_copy.upload(target, array, None)
        return
    _broadcast_strides(array, target)  # which raises before anything is queued
    arrived = new_view(array.shape, target.dtype, target.context, stream)  # so that each value crosses the bus once
    host_copy.upload_whole(arrived, array, None)
    from_device(target, arrived)


def from_device(target: View, source: View) -> None:
    _require_writable(target)
    if source.shape == target.shape and source.dtype == target.dtype:
        device_copy.assign(target, source, None)
        return
    strides = _broadcast_strides(source, target)
    if source.dtype != target.dtype:
        if not (is_numeric(source.dtype) and is_numeric(target.dtype) and np.can_cast(source.dtype, target.dtype)):
            raise TypeError(
                f"Cannot assign {label(source)} to {label(target)}: converting it could change its values, which are "
                "on the GPU. Convert it first, with astype()."
            )
        source = device_copy.astype(source, target.dtype, None)
        strides = _broadcast_strides(source, target)
    if source.shape != target.shape and source.context is not target.context and not source.mapped:
        source = device_copy.clone(source, target.context, choose_stream(None, target.context))
        strides = _broadcast_strides(source, target)
    device_copy.assign(target, source.restrided(source.ptr, target.shape, strides), None)


def _require_writable(target: View) -> None:
    if target.readonly:
        raise ValueError(f"Cannot assign to {label(target)}: it is read-only. Assign to its copy().")


def _broadcast_strides(source: View | HostArray, target: View) -> tuple[int, ...]:
    """The strides that repeat `source` to the shape of `target`. As in NumPy, it may have extra leading axes of 1."""
    axes = list(zip(source.shape, source.strides, strict=True))
    while len(axes) > len(target.shape) and axes[0][0] == 1:
        del axes[0]
    axes[:0] = [(1, 0)] * (len(target.shape) - len(axes))
    pairs = list(zip(axes, target.shape, strict=False))
    if len(axes) > len(target.shape) or any(length not in (1, wanted) for (length, _), wanted in pairs):
        raise ValueError(
            f"Cannot assign {label(source)} to {label(target)}: its shape does not broadcast to the target's. "
            "Reshape or slice one of them."
        )
    return tuple([stride if length == wanted else 0 for (length, stride), wanted in pairs])
