"""Imports another library's device array, with no copy."""

import sys
from collections.abc import Callable
from typing import TypeGuard

import numpy as np

from cudaly._array.interop import dlpack_abi
from cudaly._array.interop.descriptor import ArrayDescriptor, from_interface, from_tensor
from cudaly._array.interop.exporting import stream_from_int
from cudaly._array.views.dtypes import is_numeric
from cudaly._array.views.view import View, view_over
from cudaly._core.contexts import scope
from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.devices.device import current_device, named_device
from cudaly._core.devices.locate import home_of_managed, locate
from cudaly._core.streams.stream import Stream
from cudaly._core.streams.streamlike import handle_of, resolve_stream, resolve_stream_on
from cudaly._core.support import dlpack_codes
from cudaly._core.support.arguments import short_repr
from cudaly._core.sync.capture import Capture, current_capture, open_captures, outside_capture
from cudaly._core.sync.stream_handle import StreamHandle, default_handle
from cudaly._core.sync.timeline import LEGACY, PER_THREAD, Timeline
from cudaly._driver.pointers import device_of_pointer
from cudaly._memory import ordering
from cudaly._memory.memory import borrow_memory
from cudaly._memory.region import Region
from cudaly.protocols import SupportsDLPack, supports_cuda_array_interface

_ndarray, _HOST = np.ndarray, dlpack_codes.HOST


def is_device_array(obj: object) -> bool:
    """Whether `obj` is a device array that `import_view` can take, rather than a host array or no array at all."""
    if type(obj) is _ndarray:  # one over memory that is not NumPy's may lie in managed memory
        return obj.base is not None and obj.__dlpack_device__()[0] not in _HOST
    if _has_dlpack(obj):
        return obj.__dlpack_device__()[0] not in _HOST
    return supports_cuda_array_interface(obj) or _member(obj, "__cuda_array_interface__") is not None


def import_view(obj: object, stream: object) -> View:
    """A view of the memory of `obj`, ready for use on `stream`, and through automatic ordering on any other."""
    capture = current_capture() if open_captures else None
    if capture is not None:
        return _import_in_capture(obj, stream, capture)
    view, producer = _borrow_array(obj, stream, in_own_capture=False)
    _follow_producer(view, producer, resolve_stream_on(stream, view.context))
    return view


def import_for_stream(obj: object, stream: object) -> View:
    """A view for use on `stream` alone. The producer's work is not counted as a write, so readers can overlap."""
    if current_capture() is not None:
        return import_view(obj, stream)
    view, ready = _borrow_array(obj, stream, in_own_capture=False)
    handle = resolve_stream_on(stream, view.context)
    if ready is not None and ready.timeline() is not handle.timeline():
        ready.timeline().refuse_in_foreign_capture()  # a wait would draw the stream into that capture
        handle.wait_stream(ready)
    return view


def read_descriptor(obj: object) -> tuple[ArrayDescriptor, int]:
    """The layout and device index of `obj`, without importing it: no wait is queued, and nothing is kept."""
    if not is_device_array(obj):
        raise TypeError(f"{short_repr(obj)} is not a device array. To make one, use cudaly.to_device().")
    scope.activate()
    if hasattr(obj, "__dlpack__"):
        try:
            return _read_dlpack(obj)
        except Exception:  # not every producer will export without a stream
            if not hasattr(obj, "__cuda_array_interface__"):
                raise
    descriptor, _ = from_interface(_member(obj, "__cuda_array_interface__"))
    device = device_of_pointer(descriptor.ptr) if descriptor.ptr else current_device().index
    if device is None:
        raise _in_host_memory(obj)
    return descriptor, device


def _read_dlpack(obj: object) -> tuple[ArrayDescriptor, int]:
    device = locate(obj)
    if device is None or not _has_dlpack(obj):
        raise _in_host_memory(obj)
    with ContextGuard(device._context):  # torch exports only from the current device
        owner = dlpack_abi.DLPackOwner(ask_for_capsule(obj.__dlpack__, dlpack_abi.NO_WAIT), obj)
    try:
        tensor = owner.read()
        home = device_of_pointer(tensor.ptr) if tensor.device[0] == dlpack_codes.MANAGED and tensor.ptr else None
        return from_tensor(tensor), device.index if home is None else home
    finally:
        owner.release()


def _import_in_capture(obj: object, stream: object, capture: Capture) -> View:
    """A stream outside the capture waits for the producer's work, and the first replay waits for that stream.

    The producer's own stream may be part of the capture. What it has queued since then is ordered within the graph.
    """
    with outside_capture(), Stream(capture.context.index) as side:
        view, producer = _borrow_array(obj, side, in_own_capture=True)
        if producer is None or not producer.timeline().is_captured():
            _follow_producer(view, producer, handle_of(side))
            return view
        for event in capture.earlier_work():
            outside = handle_of(Stream(capture.context.index))
            outside.wait(event)
            _count_as_write(view, outside)
    handle = resolve_stream_on(stream, view.context)
    if producer.timeline().capture is None:  # the other library has joined it to the capture
        capture.admit(handle.timeline(), handle)
        capture.link(producer.timeline(), handle.timeline())
        if producer is handle_of(side):
            capture.adopt(producer.timeline(), producer)
        else:
            _note_before_capture(view, producer)
        producer = handle
    _count_as_write(view, producer)
    return view


def _borrow_array(obj: object, stream: object, in_own_capture: bool) -> tuple[View, StreamHandle | None]:
    # DLPack comes first: torch's array interface names no stream, and drops a lazy conjugation.
    if _goes_by_dlpack(obj):
        return _borrow_by_dlpack(obj, stream, in_own_capture)
    return _borrow_by_interface(obj, stream)


def _has_dlpack(obj: object) -> TypeGuard[SupportsDLPack]:
    return _member(obj, "__dlpack__") is not None and _member(obj, "__dlpack_device__") is not None


def _goes_by_dlpack(obj: object) -> TypeGuard[SupportsDLPack]:
    """Whether to import by DLPack, which has only numbers."""
    dtype = _member(obj, "dtype")
    if isinstance(dtype, np.dtype) and not is_numeric(dtype) and supports_cuda_array_interface(obj):
        return False
    return _has_dlpack(obj)


def _member(obj: object, name: str) -> object:
    """Unlike the structural tests, this finds what a wrapper forwards with `__getattr__`."""
    return None if isinstance(obj, type) else getattr(obj, name, None)


def _borrow_by_dlpack(obj: SupportsDLPack, stream: object, in_own_capture: bool) -> tuple[View, StreamHandle | None]:
    """The view, and a stream that comes after the producer's work."""
    kind, number = obj.__dlpack_device__()
    is_managed = kind == dlpack_codes.MANAGED
    device = named_device(number) if kind == dlpack_codes.CUDA else home_of_managed(obj) if is_managed else locate(obj)
    if device is None and not is_managed:
        raise _in_host_memory(obj)
    refuse_negated(obj)
    context = named_device(resolve_stream(stream).context.index if device is None else device)._context
    handle = resolve_stream_on(stream, context)
    # torch refuses the per-thread stream, and no producer expects a stream of another device.
    is_usual = handle.context is context and handle.value != PER_THREAD
    ready = handle if is_usual else default_handle(context)
    with ContextGuard(context):  # torch exports only from the current device
        # The producer makes our stream wait for its own. If only one is being captured, that invalidates the capture.
        ready = ready if in_own_capture else _capturing_stream_of(obj) or ready
        can_wait = not ready.timeline().is_in_foreign_capture()
        must_wait = can_wait and not _is_torchs_stream(obj, ready)
        capsule = ask_for_capsule(obj.__dlpack__, ready.expose() if must_wait else dlpack_abi.NO_WAIT)

    owner = dlpack_abi.DLPackOwner(capsule, obj)
    try:
        tensor = owner.read()
        if tensor.device != (dlpack_codes.CUDA, context.index) and tensor.device[0] != dlpack_codes.MANAGED:
            raise BufferError(
                f"Could not import this {type(obj).__name__}: it says that it is on {context}, "
                f"but its capsule names DLPack's device {tensor.device}."
            )
        descriptor = from_tensor(tensor)
        index = _device_holding(descriptor, obj) if descriptor.ptr else context.index
    except BaseException:
        owner.release()  # now, rather than when the traceback is dropped
        raise
    return borrow(descriptor, named_device(index)._context if is_managed else context, owner), ready


def refuse_negated(obj: object) -> None:
    is_negated = getattr(obj, "is_neg", None)
    if callable(is_negated) and is_negated() is True:  # torch would export the values without their sign
        raise BufferError("Could not import a lazily negated tensor. Import its resolve_neg() instead.")


def _capturing_stream_of(obj: object) -> StreamHandle | None:
    """The current stream of the library of `obj`, if that is being captured. No protocol asks for it."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(obj, getattr(torch, "Tensor", ())) and torch.cuda.is_current_stream_capturing():
        return handle_of(torch.cuda.current_stream())
    if cupy and isinstance(obj, getattr(cupy, "ndarray", ())) and cupy.cuda.get_current_stream().is_capturing():
        return handle_of(cupy.cuda.get_current_stream())
    return None


def _is_torchs_stream(obj: object, stream: StreamHandle) -> bool:
    """Whether `obj` is a tensor, and torch is on that stream too. Its export takes four times as long to find out."""
    torch = sys.modules.get("torch")
    if torch is None or type(obj) is not getattr(torch, "Tensor", None):
        return False
    return bool((torch.cuda.current_stream(stream.context.index).cuda_stream or LEGACY) == stream.value)


def ask_for_capsule(method: Callable[..., object], stream: int | None) -> object:
    try:
        return method(stream=stream, max_version=dlpack_abi.VERSION, copy=False)
    except TypeError:  # an older producer, which lacks some of the keywords
        pass
    try:
        return method(stream=stream, max_version=dlpack_abi.VERSION)
    except TypeError:
        pass
    return method(stream=stream)


def _borrow_by_interface(obj: object, stream: object) -> tuple[View, StreamHandle | None]:
    entries = _member(obj, "__cuda_array_interface__")
    if entries is None:
        raise TypeError(
            f"{short_repr(obj)} is not a device array: it offers neither DLPack nor the CUDA Array Interface. "
            "To copy host data to a device, use cudaly.to_device()."
        )
    descriptor, stream_number = from_interface(entries)
    if not descriptor.ptr:  # an empty array is as much on one device as on another
        return borrow(descriptor, named_device(resolve_stream(stream).context.index)._context, obj), None
    context = named_device(_device_holding(descriptor, obj))._context
    producer = None if stream_number is None else stream_from_int(stream_number, context)
    view = borrow(descriptor, context, obj)
    view.memory.producer = producer
    return view, producer


def _device_holding(descriptor: ArrayDescriptor, obj: object) -> int:
    index = device_of_pointer(descriptor.ptr)
    if index is None:
        raise _in_host_memory(obj)
    starts_outside = descriptor.start != descriptor.ptr and device_of_pointer(descriptor.start) is None
    if starts_outside or device_of_pointer(descriptor.end - 1) is None:
        raise BufferError(
            f"Could not import this {type(obj).__name__}: with shape {descriptor.shape} "
            f"and byte strides {descriptor.strides} "
            f"it reaches outside the device memory at {descriptor.ptr:#x}."
        )
    return index


def _in_host_memory(obj: object) -> TypeError:
    return TypeError(
        f"This {type(obj).__name__} is not in device memory, so it cannot be used without a copy. "
        "To copy host data to a device, use cudaly.to_device()."
    )


def borrow(descriptor: ArrayDescriptor, context: Context, owner: object) -> View:
    # If our array dies in a reference cycle, the collector finalizes all that only the cycle holds, at once, whatever
    # work is pending. It does not look inside an ndarray, so an owner in one goes only when the ndarray does.
    shelter = np.empty(1, object)
    shelter[0] = owner
    memory = borrow_memory(context, descriptor.start, descriptor.end, shelter, shared=True)
    return view_over(
        memory, descriptor.ptr, descriptor.shape, descriptor.strides, descriptor.dtype, descriptor.readonly
    )


def _follow_producer(view: View, ready: StreamHandle | None, stream: StreamHandle) -> None:
    """Order later uses of `view` after the producer's work, which `ready` has already waited for."""
    if ready is None or not view.size:
        return
    if ready.timeline().is_in_foreign_capture():
        _note_before_capture(view, ready)
        return
    _count_as_write(view, ready)
    if stream is not ready and not stream.timeline().is_in_foreign_capture():
        _order_only(view, stream, False)


def _note_before_capture(view: View, captured: StreamHandle) -> None:
    """No event can be recorded for the work before the stream's capture until that ends, so keep the stream alive."""
    timeline = captured.timeline()
    if timeline.value == PER_THREAD:
        timeline.refuse_in_foreign_capture()
    if not timeline.is_lazy:
        timeline = Timeline(timeline.context, timeline.value, True)
        timeline.lender = captured
    ordering.note_earlier_write(view, timeline)


def _count_as_write(view: View, stream: StreamHandle) -> None:
    """Have every stream wait for the work queued on `stream` so far, before it uses `view`."""
    _order_only(view, stream, True)


def _order_only(view: View, stream: StreamHandle, writes: bool) -> None:
    """An operation that queues no work, so the producer's stream need not wait for it."""
    regions: list[Region] = [view]
    producer, view.memory.producer = view.memory.producer, None
    try:
        ordering.end(stream, regions, not writes, ordering.begin(stream, regions, not writes))
    finally:
        view.memory.producer = producer
