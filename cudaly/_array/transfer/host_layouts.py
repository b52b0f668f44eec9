"""The uploads and downloads that `host_copy.py` passes on: any values, layout and size, and those in a capture.

The GPU copies pinned memory asynchronously, if it is in native byte order and within one pinned allocation
(pinned_copy.py). Anything else is staged (staged_copy.py).

The padding of records may hold other data, so no copy into an existing array writes it. It may also never have been
written, so no download reads it.
"""

import itertools
from collections.abc import Iterable

import numpy as np

from cudaly._array.transfer import device_copy, pinned_copy, staged_copy, strided
from cudaly._array.transfer.operands import as_array, choose_stream, label, require_copyable
from cudaly._array.transfer.values import as_elements, convert_array, convert_list
from cudaly._array.views.dtypes import HostArray, native
from cudaly._array.views.view import View, new_view
from cudaly._core.streams.stream import as_stream
from cudaly._core.support.arguments import short_repr
from cudaly._core.sync import waiting
from cudaly._core.sync.capture import refuse_in_capture
from cudaly._core.sync.event_handle import UNTIMED, EventHandle
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._memory import ordering
from cudaly._memory.footprint import overlap
from cudaly._memory.pinned import Pinned, find_pinned

_UNTYPED = (list, tuple, range, int, float, complex)
_PIN_IT = "Copy outside the capture, or use an array from cudaly.pinned_empty(), which each replay copies anew."


def converted(source: object, dtype: np.dtype[np.generic], stream: StreamHandle) -> HostArray:
    """`source` as an array of `dtype`, byte order aside. An array that needs no conversion is not copied."""
    if isinstance(source, _UNTYPED) and not isinstance(source, np.generic):
        return convert_list(source, dtype)
    array = as_array(source)
    pinned = find_pinned(array, stream.context) if array.size and native(array.dtype) != dtype else None
    if pinned is not None:  # the host is about to read it
        refuse_in_capture("Converting a pinned array", "Give it the dtype of the device array.", stream.timeline())
        _wait(ordering.pending(pinned.region, writes=False), stream)
        pinned.region.memory.history().require_written(pinned.region)
    return convert_array(array, dtype)


def upload(target: View, source: object, stream: object) -> None:
    is_untyped = isinstance(source, _UNTYPED) and not isinstance(source, np.generic)
    array = as_elements(source, target.dtype) if is_untyped else as_array(source)
    require_copyable(target, array)
    if not (target.padded and target.size):
        upload_whole(target, array, stream)
        return
    own_stream = None if stream is None else as_stream(stream)
    arrived = new_view(target.shape, target.dtype, target.context, choose_stream(own_stream, target.context))
    upload_whole(arrived, array, own_stream)
    device_copy.assign(target, arrived, own_stream)


def upload_whole(target: View, array: HostArray, stream: object) -> None:
    """Copy whole elements, padding included, between arrays that are known to match."""
    handle = choose_stream(stream, target.context)
    if not target.size:
        return
    if target.padded:
        target = target.raw()
        array = array.view(target.dtype)
    pinned = find_pinned(array, target.context)
    if pinned is not None and _is_reachable(array, pinned):
        pinned_copy.upload(target, pinned.region, pinned.region, handle)
        return
    refuse_in_capture("to_device() or copy_from() of pageable host memory", _PIN_IT, handle.timeline())
    if pinned is not None:
        _wait(ordering.pending(pinned.region, writes=False), handle)
        pinned.region.memory.history().require_written(pinned.region)
        if overlap(pinned.region, target):
            array = array.copy()
    staged_copy.upload(target, array, handle)


def download(source: View, target: object, stream: object) -> None:
    """It waits only if the copy has to be staged."""
    array = _as_target(target, source)
    handle = choose_stream(stream, source.context)
    _wait(_begin_download(source, array, handle, is_async=False) or (), handle)


def to_numpy(source: View, out: object, stream: object) -> HostArray:
    result, handle, steps = begin_to_numpy(source, out, stream, is_async=False)
    _wait(steps, handle)
    return result


def begin_to_numpy(
    source: View, out: object, stream: object, is_async: bool
) -> tuple[HostArray, StreamHandle, Iterable[EventHandle]]:
    result = (np.zeros if source.padded else np.empty)(source.shape, source.dtype) if out is None else out
    array = _as_target(result, source)
    handle = choose_stream(stream, source.context)
    refuse_in_capture(
        "item() or to_numpy()", "Call it after a replay, or use copy_to() with a pinned array.", handle.timeline()
    )
    steps = _begin_download(source, array, handle, is_async)
    return (
        result if isinstance(result, np.ndarray) else array,
        handle,
        [handle.record_event(UNTIMED)] if steps is None else steps,
    )


def _begin_download(
    source: View, target: HostArray, stream: StreamHandle, is_async: bool
) -> Iterable[EventHandle] | None:
    """Returns the events to wait for in turn, which drives a staged copy, or `None` if the copy is not staged."""
    if not source.size:
        return ()
    pinned = find_pinned(target, source.context)
    if pinned is not None and _is_reachable(target, pinned) and not (is_async and _would_load_kernels(pinned, source)):
        if source.padded:
            pinned_copy.download_fields(pinned.region, source, stream)
        else:
            pinned_copy.download(pinned.region, pinned.region, source, stream)
        return None
    refuse_in_capture("copy_to() of pageable host memory", _PIN_IT, stream.timeline())
    if pinned is not None and overlap(pinned.region, source):
        source = staged_copy.packed_by_driver(source, stream)
    earlier = () if pinned is None else ordering.pending(pinned.region, writes=True)
    return itertools.chain(earlier, staged_copy.Download(source, target, stream, is_async).steps())


def _is_reachable(array: HostArray, pinned: Pinned) -> bool:
    return pinned.is_one_buffer and array.dtype.isnative


def _would_load_kernels(pinned: Pinned, source: View) -> bool:
    """An `await` must not load code. Until the strided kernels are loaded, it stages, and NumPy does their work."""
    return not (pinned_copy.is_direct(pinned.region, source) or strided.is_ready(source.context))


def _wait(events: Iterable[EventHandle], stream: StreamHandle) -> None:
    for event in events:
        waiting.wait(event, None, stream)


def _as_target(target: object, source: View) -> HostArray:
    """The array over `target`'s own memory. Whatever NumPy would have to copy cannot be written."""
    if not isinstance(target, np.ndarray | memoryview | bytearray):
        raise TypeError(f"Cannot copy {label(source)} into {short_repr(target)}. Pass a host or device array.")
    array = as_array(target)
    require_copyable(array, source)
    return array
