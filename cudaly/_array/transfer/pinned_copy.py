"""Copies between pinned host memory and a device array, each in any layout. The host never waits for one.

A mapped array is copied by way of device memory, since the driver's copy within host memory blocks the host, and since
the two sides may overlap.
"""

import numpy as np

from cudaly._array.transfer import contiguous, device_copy, strided
from cudaly._array.transfer.plan import memory_order, plan_copy
from cudaly._array.views.records import field_runs
from cudaly._array.views.view import View, new_view, view_over
from cudaly._core.contexts.context import ContextGuard
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._driver import pointers
from cudaly._memory.footprint import Footprint, footprint_over, overlap
from cudaly._memory.region import Region, region_over

# Scattered pinned elements may be uploaded as one span, gaps included. The gaps cost device memory and bus time.
_MAX_SPAN_BYTES = 256 << 20
_MAX_SPAN_RATIO = 8  # of the span's bytes to the elements' bytes


def upload(target: View, source: Footprint, pinned: Region, stream: StreamHandle) -> None:
    """`source` lies within `pinned`."""
    if target.mapped:
        arrived = device_copy.new_like(target, target.dtype, target.context, stream)
        upload(arrived, source, pinned, stream)
        device_copy.copy_on(stream, target, arrived)
        return
    plan = plan_copy(target, source)
    if plan.is_quick() and not target.conjugated:
        plan.run(stream, target, pinned)
        return
    once = footprint_over(source.ptr, without_repeats(source), source.strides, source.itemsize)
    if _is_scattered(once) and _gather(target, pinned, stream):
        return
    arrived = device_copy.new_like(once, target.dtype, target.context, stream)
    plan_copy(arrived, once).run(stream, arrived, pinned)
    strides = tuple([own if theirs else 0 for own, theirs in zip(arrived.strides, source.strides, strict=True)])
    device_copy.copy_on(stream, target, arrived.restrided(arrived.ptr, target.shape, strides))


def download(target: Footprint, pinned: Region, source: View, stream: StreamHandle) -> None:
    """`target` lies within `pinned`. The bytes between its elements may be in use, so they are never written."""
    if source.mapped:
        packed = device_copy.new_like(target, source.dtype, source.context, stream)
        device_copy.copy_on(stream, packed, source)
        source = packed
    plan = plan_copy(target, source)
    if source.conjugated or not plan.is_quick():
        if _is_scattered(target) and _is_mapped(pinned, source):
            strided.copy(_view_at(pinned, pinned.ptr, pinned, source), source, stream)
            return
        packed = device_copy.new_like(target, source.dtype, source.context, stream)
        device_copy.copy_on(stream, packed, source)
        source, plan = packed, plan_copy(target, packed)
    plan.run(stream, pinned, source)


def download_fields(target: Region, source: View, stream: StreamHandle) -> None:
    if overlap(target, source):
        source = device_copy.clone(source, source.context, stream)
    for run, (start, end) in zip(source.field_runs(), field_runs(source.dtype), strict=True):
        part = region_over(target.memory, target.ptr + start, target.shape, target.strides, end - start)
        download(part, part, run, stream)


def is_direct(host: Region, view: View) -> bool:
    """Whether a download needs no kernel."""
    return not (view.conjugated or view.padded) and plan_copy(host, view).is_quick()


def without_repeats(layout: Footprint) -> tuple[int, ...]:
    """The shape, with one element along each axis that is broadcast."""
    return tuple([length if stride else 1 for length, stride in zip(layout.shape, layout.strides, strict=True)])


def _is_scattered(host: Footprint) -> bool:
    """Whether it would take many calls or narrow rows even with a dense array of the same order on the device."""
    strides, step = [0] * len(host.shape), host.itemsize
    for axis in reversed(memory_order(host.shape, host.strides)):
        strides[axis] = -step if host.strides[axis] < 0 else step
        step *= host.shape[axis]
    return not plan_copy(footprint_over(0, host.shape, tuple(strides), host.itemsize), host).is_quick()


def _gather(target: View, source: Region, stream: StreamHandle) -> bool:
    """Upload scattered elements with a kernel. Returns False if only the driver's row-by-row copies can do it."""
    nbytes = source.end - source.start
    if nbytes <= min(_MAX_SPAN_BYTES, _MAX_SPAN_RATIO * target.nbytes):
        uploaded = new_view(nbytes, np.dtype(np.uint8), target.context, stream)
        span = region_over(source.memory, source.start, (nbytes,), (1,), 1)
        contiguous.copy(stream, uploaded, uploaded.ptr, span, span.ptr, nbytes)
        strided.copy(target, _view_at(uploaded, uploaded.ptr + source.ptr - source.start, source, target), stream)
    elif _is_mapped(source, target):
        strided.copy(target, _view_at(source, source.ptr, source, target), stream)
    else:
        return False
    return True


def _is_mapped(host: Region, view: View) -> bool:
    with ContextGuard(view.context):
        return pointers.is_mapped(host.start)


def _view_at(within: Region, ptr: int, host: Region, partner: View) -> View:
    """A view with the layout of `host` and the dtype of `partner`."""
    return view_over(within.memory, ptr, host.shape, host.strides, partner.dtype, False)
