"""Copies between device arrays, on one device or two, and the new arrays of `to`, `contiguous` and `astype`."""

import numpy as np

from cudaly._array.transfer import strided
from cudaly._array.transfer.operands import choose_stream, label, require_copyable
from cudaly._array.transfer.plan import memory_order, plan_copy
from cudaly._array.views.dtypes import is_numeric
from cudaly._array.views.view import View, new_view
from cudaly._core.contexts.context import Context
from cudaly._core.streams.stream import Stream
from cudaly._core.streams.streamlike import handle_of
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._driver import status
from cudaly._memory import peers
from cudaly._memory.footprint import Footprint, overlap
from cudaly.errors import CudaError


def copy(target: View, source: View, stream: object) -> None:
    """Copy whole elements. With no `stream`, on the current stream of the target's device."""
    require_copyable(target, source)
    copy_on(choose_stream(stream, target.context, source.context), target, source)


def assign(target: View, source: View, stream: object) -> None:
    """`copy`, except that it leaves the padding of records alone, since that may hold other data."""
    require_copyable(target, source)
    handle = choose_stream(stream, target.context, source.context)
    if not (target.padded and target.size):
        copy_on(handle, target, source)
        return
    if _are_apart(target, source) or overlap(target, source):
        source = clone(source, _worker(handle, target, source), handle)
    for target_run, source_run in zip(target.field_runs(), source.field_runs(), strict=True):
        copy_on(handle, target_run, source_run)


def to(source: View, context: Context, stream: object) -> View:
    """A new array. With no `stream`, the copy is on the current stream of the source's device."""
    return clone(source, context, choose_stream(stream, source.memory.context, context))


def clone(source: View, context: Context, stream: StreamHandle) -> View:
    """A copy in `context`, in C order and with no lazy conjugation."""
    target = new_view(source.shape, source.dtype, context, stream)
    copy_on(stream, target, source)
    return target


def is_plain(view: View) -> bool:
    return view.contiguous and not view.conjugated


def new_like(model: Footprint, dtype: np.dtype[np.generic], context: Context, stream: StreamHandle) -> View:
    """A dense array with `model`'s order and direction of axes, so that a copy between the two reorders nothing."""
    order = memory_order(model.shape, model.strides)
    view = new_view(tuple([model.shape[axis] for axis in order]), dtype, context, stream)
    view = view.permuted([order.index(axis) for axis in range(len(order))])
    return view.indexed(tuple([slice(None, None, -1 if stride < 0 else 1) for stride in model.strides]))


def copy_on(stream: StreamHandle, target: View, source: View) -> None:
    """Copy between views of one shape and dtype. `stream` is on the device of one of them."""
    if not target.size:
        return
    if _are_apart(target, source):
        _between_devices(stream, target, source)
    elif not overlap(target, source):
        _within_device(stream, target, source)
    elif (target.ptr, target.strides, target.conjugated) != (source.ptr, source.strides, source.conjugated):
        _copy_through(_worker(stream, target, source), stream, target, source)


def _are_apart(target: View, source: View) -> bool:
    """Whether the views are in the memory of two devices."""
    return target.memory.context.index != source.memory.context.index and not (target.mapped or source.mapped)


def _worker(stream: StreamHandle, target: View, source: View) -> Context:
    """The context that can reach both views."""
    if target.mapped:
        return stream.context if source.mapped else source.memory.context
    return target.memory.context


def _copy_through(context: Context, stream: StreamHandle, target: View, source: View) -> None:
    """Copy by way of a dense array in `context` that is laid out like the target."""
    temporary = new_like(target, target.dtype, context, stream)
    temporary = temporary.conjugate() if target.conjugated else temporary
    copy_on(stream, temporary, source)
    copy_on(stream, target, temporary)


def _within_device(stream: StreamHandle, target: View, source: View) -> None:
    index = _worker(stream, target, source).index
    if stream.context.index != index:
        # A stream cannot reach the memory of a device that is not its peer, so a stream of that device stands in.
        stream.timeline().refuse_in_foreign_capture()
        local_stream = handle_of(Stream(index))
        local_stream.wait_stream(stream)
        _within_device(local_stream, target, source)
        stream.wait_stream(local_stream)
        return
    plan = plan_copy(target, source)
    # The driver's copy from host memory to host memory would block the host.
    if target.conjugated != source.conjugated or not plan.is_quick() or (target.mapped and source.mapped):
        strided.copy(target, source, stream)
        return
    try:
        plan.run(stream, target, source)
    except CudaError as error:
        if error.code != status.INVALID_VALUE or plan.rows.length == 1:
            raise
        strided.copy(target, source, stream)  # within a device, the driver may refuse pitches that it did not choose


def _between_devices(stream: StreamHandle, target: View, source: View) -> None:
    """Only contiguous bytes go between devices, so a strided view is packed before the copy, or unpacked after it."""
    if not target.dense:
        _copy_through(target.context, stream, target, source)
    elif target.conjugated != source.conjugated or not plan_copy(target, source).is_one_run():
        _copy_through(source.context, stream, target, source)
    else:
        peers.copy(stream, target, source)


# New arrays in C order


def contiguous(view: View, stream: object) -> View:
    handle = choose_stream(stream, view.context)
    return view if is_plain(view) else clone(view, view.context, handle)


def astype(view: View, dtype: np.dtype[np.generic], stream: object) -> View:
    context = view.memory.context
    handle = choose_stream(stream, context)
    if dtype == view.dtype:
        return clone(view, context, handle)
    kind, new_kind = strided.kind_of(view.dtype), strided.kind_of(dtype)
    if kind is None or new_kind is None:
        raise _cannot_convert(view, dtype)
    target = new_view(view.shape, dtype, context, handle)
    if target.size:
        aligned = view if view.alignment() >= view.itemsize else clone(view, context, handle)
        strided.cast(target, new_kind, aligned, kind, handle)
    return target


def _cannot_convert(view: View, dtype: np.dtype[np.generic]) -> TypeError:
    if not (is_numeric(view.dtype) and is_numeric(dtype)):
        return TypeError(
            f"Cannot convert {label(view)} to {dtype}: astype converts only numbers. "
            "Convert a field at a time or on the host, or use view() to see the same bytes as another type."
        )
    return TypeError(
        f"Cannot convert {label(view)} to {dtype}: of the types of ml_dtypes, astype takes bfloat16 and not "
        f"{view.dtype if strided.kind_of(view.dtype) is None else dtype}. Convert on the host, or with a kernel of "
        "your own."
    )
