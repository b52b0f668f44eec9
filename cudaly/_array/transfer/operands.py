"""The checks that come before a transfer queues anything."""

import numpy as np

from cudaly._array.views.dtypes import HostArray, native
from cudaly._array.views.view import View, element_type
from cudaly._core.contexts.context import Context
from cudaly._core.streams.streamlike import resolve_stream_on
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly.errors import InvalidDeviceError


def choose_stream(stream: object, own: Context, other: Context | None = None) -> StreamHandle:
    """Begin a call on the current stream of `own`, or on `stream`, which must be on one of the two devices."""
    handle = resolve_stream_on(stream, own)
    if handle.context.index != own.index and (other is None or handle.context.index != other.index):
        where = own if other in (None, own) else f"{own} or {other}"
        raise InvalidDeviceError(f"Cannot use {handle}: no array here is on its device. Pass a stream of {where}.")
    return handle


def require_copyable(target: View | HostArray, source: View | HostArray) -> None:
    kind: type[Exception]
    if target.dtype != source.dtype and native(target.dtype) != native(source.dtype):
        kind, cause = TypeError, "the dtypes differ. A copy never converts: use astype() first"
    elif target.shape != source.shape:
        kind, cause = ValueError, "the shapes differ. A copy never broadcasts: reshape or slice one of them"
    elif target.readonly if isinstance(target, View) else not target.flags.writeable:
        kind, cause = ValueError, "the target is read-only. Copy into a writable array"
    else:
        return
    raise kind(f"Cannot copy {label(source)} into {label(target)}: {cause}.")


def as_array(obj: object) -> HostArray:
    """`obj` as a NumPy array. An array is not copied."""
    if type(obj) is np.ndarray:
        return obj
    if isinstance(obj, np.ndarray) and isinstance(obj, np.ma.MaskedArray):
        raise TypeError("A device array has no mask, so a masked array cannot be copied. Pass its filled() or data.")
    return np.asarray(memoryview(obj) if isinstance(obj, bytes) and not isinstance(obj, np.bytes_) else obj)


def as_host_array(obj: object) -> HostArray:
    """`as_array`, if a device array can have its dtype, byte order aside."""
    array = as_array(obj)
    element_type(native(array.dtype))
    return array


def label(array: View | HostArray) -> str:
    where = array.context if isinstance(array, View) else "the host"
    return f"the {array.dtype} array of shape {array.shape} on {where}"
