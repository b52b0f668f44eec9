"""Exports a view to another library, through DLPack or the CUDA Array Interface, and orders that library's stream."""

import contextlib
import math

from cudaly._array.interop import dlpack_abi, dlpack_dtypes
from cudaly._array.interop.dlpack_abi import DLDataType, Tensor
from cudaly._array.transfer import device_copy, host_copy
from cudaly._array.views.dtypes import is_numeric
from cudaly._array.views.layout import c_strides
from cudaly._array.views.records import leaves
from cudaly._array.views.view import View
from cudaly._core.contexts import scope
from cudaly._core.contexts.context import Context
from cudaly._core.devices.device import device_at, devices
from cudaly._core.streams import foreign
from cudaly._core.streams.streamlike import resolve_stream_on
from cudaly._core.support import dlpack_codes
from cudaly._core.support.arguments import as_integer, short_repr
from cudaly._core.sync import waiting
from cudaly._core.sync.capture import reveal_address
from cudaly._core.sync.stream_handle import StreamHandle, default_handle
from cudaly._core.sync.timeline import LEGACY, PER_THREAD
from cudaly._memory import ordering
from cudaly._memory.ordering import Operation
from cudaly._memory.tracing import Holder

INTERFACE_VERSION = 3  # of the CUDA Array Interface

_HOST = (dlpack_codes.CPU, 0)


# DLPack


def to_dlpack(view: View, stream: object, max_version: object, dl_device: object, copy: object) -> object:
    """The capsule that `__dlpack__` returns for these arguments."""
    scope.activate()
    version = _agree_on_version(max_version)
    element = dlpack_dtypes.element_of(view.dtype)
    if not is_numeric(view.dtype):
        raise BufferError(
            f"Could not export an array of {view.dtype}: DLPack has only numbers. "
            "Use the CUDA Array Interface, or export a field, or a view as integers."
        )
    if element is None:
        raise BufferError(f"Could not export an array of {view.dtype}: DLPack lacks that type. View it as integers.")
    if copy not in (None, True, False):
        raise TypeError(f"copy must be True, False or None, not {short_repr(copy)}.")
    home = (dlpack_codes.CUDA, view.context.index)
    device = home if dl_device is None else _pair(dl_device, "dl_device", "(device type, index)")
    if device != home and copy is not None and not copy:
        raise BufferError(f"Could not export an array of {view.context} to DLPack's device {device} with copy=False.")

    if device == _HOST:
        return _export_to_host(view, element, version)
    context = view.context if device == home else _context_for(device)
    consumer = _consumer_stream(stream, context)
    if copy or device != home:
        return _export_in_place(device_copy.to(view, context, None), element, version, consumer, dlpack_abi.COPIED)
    return _export_in_place(view, element, version, consumer, 0)


def _export_to_host(view: View, element: DLDataType, version: tuple[int, int] | None) -> object:
    values = host_copy.to_numpy(view, None, None)
    if not values.flags.c_contiguous:
        values = values.copy()
    tensor = Tensor(values.ctypes.data, _HOST, element, view.shape, c_strides(view.shape, 1), dlpack_abi.COPIED)
    return dlpack_abi.pack(tensor, values, version)


def _export_in_place(
    view: View, element: DLDataType, version: tuple[int, int] | None, consumer: StreamHandle | None, flags: int
) -> object:
    if view.mapped:
        raise BufferError(
            "Could not export a mapped array: DLPack would present its host memory as device memory. "
            "Export its host array, or a copy from to(device), or use the CUDA Array Interface."
        )
    strides = plain_strides(view)
    if math.gcd(view.itemsize, *strides) != view.itemsize:
        raise BufferError(
            f"Could not export an array of {view.dtype} with the strides {view.strides}: DLPack counts them in whole "
            "elements. Export its contiguous() instead."
        )
    if view.readonly:
        if version is None:
            raise BufferError(
                "Could not export a read-only array: DLPack before 1.0 cannot mark it so. That takes a consumer that "
                "passes max_version, and NumPy 2.1 or later. Or export a copy."
            )
        flags |= dlpack_abi.READ_ONLY

    if view.size:
        view.memory.share()
        if consumer is not None:
            hand_over(view, consumer)
        else:
            reveal_address(view.memory.value)
        view.memory.lend(consumer)
    steps = tuple([stride // view.itemsize for stride in strides])
    tensor = Tensor(
        view.ptr if view.size else 0, (dlpack_codes.CUDA, view.context.index), element, view.shape, steps, flags
    )
    record = view.memory.record
    return dlpack_abi.pack(tensor, view if record is None else Holder(view, "export", [record]), version)


def _agree_on_version(max_version: object) -> tuple[int, int] | None:
    """The DLPack version to export. `None` means the pre-1.0 structure, which every consumer must accept."""
    if max_version is None:
        return None
    highest = _pair(max_version, "max_version", "(major, minor)")
    return min(highest, dlpack_abi.VERSION) if highest >= (1, 0) and dlpack_abi.NUMPY_MAKES_VERSIONED else None


def _context_for(device: tuple[int, int]) -> Context:
    kind, index = device
    if kind != dlpack_codes.CUDA or not 0 <= index < len(devices()):
        raise BufferError(
            f"Could not export an array to DLPack's device {device}. Ask for the host, {_HOST}, "
            f"or for a visible CUDA device, ({dlpack_codes.CUDA}, index)."
        )
    return device_at(index)._context


def _consumer_stream(stream: object, context: Context) -> StreamHandle | None:
    number = LEGACY if stream is None else as_integer(stream)
    if number is None:
        raise TypeError(f"DLPack's stream must be an integer handle or None, not {short_repr(stream)}.")
    if number == dlpack_abi.NO_WAIT:
        return None
    if number <= 0:
        raise ValueError(
            f"DLPack does not allow the stream {number}. Pass a handle, 1 for the legacy default stream, "
            "2 for the per-thread one, or -1 for no wait."
        )
    return stream_from_int(number, context)


def _pair(value: object, name: str, form: str) -> tuple[int, int]:
    if isinstance(value, tuple | list) and len(value) == 2:
        first, second = as_integer(value[0]), as_integer(value[1])
        if first is not None and second is not None:
            return first, second
    raise TypeError(f"{name} must be {form} or None, not {short_repr(value)}.")


# The CUDA Array Interface


def array_interface(view: View) -> dict[str, object]:
    """The value of `__cuda_array_interface__`."""
    if is_numeric(view.dtype) and not dlpack_dtypes.is_standard(view.dtype):
        raise BufferError(
            f"Could not export an array of {view.dtype}: the CUDA Array Interface cannot name that type. "
            "Use DLPack, or view it as integers."
        )
    strides = plain_strides(view)
    return {
        "version": INTERFACE_VERSION,
        "shape": view.shape,
        "typestr": view.dtype.str,
        "strides": None if view.contiguous or not view.size else strides,
        "data": (view.ptr if view.size else 0, view.readonly),
        "stream": _ready_stream(view) if view.size else None,
    } | _description(view)


def _description(view: View) -> dict[str, object]:
    """The `descr` of a record. Without one a consumer sees plain bytes, which will do where it cannot be written."""
    if view.dtype.names and all(dlpack_dtypes.is_standard(leaf) or not is_numeric(leaf) for leaf in leaves(view.dtype)):
        with contextlib.suppress(ValueError):  # the fields overlap, or are out of order
            return {"descr": view.dtype.descr}
    return {}


def _ready_stream(view: View) -> int:
    """A stream that has waited for the work on `view`, and that stays valid for as long as its memory lives.

    The current stream is preferred: it has usually done that work itself, so a mere `hasattr` queues nothing.
    """
    stream = resolve_stream_on(None, view.context)
    memory = view.memory
    if stream.owned and memory.named_stream in (None, stream):
        memory.named_stream = stream
    else:  # someone else could destroy it, or the memory would keep more and more streams alive
        stream = default_handle(view.context)
    memory.share()
    hand_over(view, stream)
    memory.lend(None)  # the consumer may use any other stream
    return stream.expose()


# Both protocols


def plain_strides(view: View) -> tuple[int, ...]:
    """The strides to export, in bytes. Raises `BufferError` if a consumer would not see the view's values."""
    if view.conjugated and view.size:
        raise BufferError(
            "Could not export a lazily conjugated array: another library would see it unconjugated. "
            "Export its contiguous() instead."
        )
    # A stride that is never stepped along may hold anything, so it is replaced by one that no consumer minds.
    usual = c_strides(view.shape, view.itemsize)
    if view.contiguous:
        return usual
    strides = tuple([view.strides[axis] if length > 1 else usual[axis] for axis, length in enumerate(view.shape)])
    if min(strides) < 0:
        raise BufferError(
            f"Could not export an array with the strides {view.strides}: other libraries misread a negative one. "
            "Export its contiguous() instead."
        )
    return strides


def hand_over(view: View, stream: StreamHandle) -> None:
    """Make `stream` wait for the pending work on `view` that could conflict with the consumer's."""
    timeline = stream.timeline()
    if timeline.is_in_foreign_capture():  # it can wait for nothing outside that capture, so the host does
        for event in ordering.pending(view, not view.readonly, aside_from=timeline):
            waiting.wait(event, None, view.memory)
        return
    with Operation(stream, reads=[view]) if view.readonly else Operation(stream, writes=[view]):
        pass


def stream_from_int(number: int, context: Context) -> StreamHandle:
    """The stream that another library names for an array in `context`. A default stream is that of its device."""
    return foreign.borrow_handle(number, device_at(context.index) if number in (LEGACY, PER_THREAD) else None, None)
