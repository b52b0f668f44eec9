"""NumPy arrays in pinned (page-locked) memory, whose copies are asynchronous, and device arrays over them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import SupportsIndex, TypeVar, overload

import numpy as np
import numpy.typing as npt

from cudaly._array.array import DeviceArray
from cudaly._array.base import wrap
from cudaly._array.interop import importing
from cudaly._array.transfer.operands import as_host_array
from cudaly._array.views import layout
from cudaly._array.views.dtypes import as_dtype
from cudaly._array.views.view import View, exact_dtype, view_over
from cudaly._core.contexts import scope
from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.devices.device import current_device, devices, named_device
from cudaly._core.support.arguments import short_repr
from cudaly._core.sync import clock, waiting
from cudaly._driver import pointers
from cudaly._memory import ordering
from cudaly._memory.memory import borrow_memory
from cudaly._memory.pinned import Pinned, find_pinned, new_array, pin_in_place, unpin_retired
from cudaly.errors import CudaError
from cudaly.protocols import DeviceLike

ScalarT = TypeVar("ScalarT", bound=np.generic)
ArrayT = TypeVar("ArrayT", bound=npt.NDArray[np.generic])


@overload
def pinned_empty(shape: SupportsIndex | Sequence[SupportsIndex]) -> npt.NDArray[np.float32]: ...
@overload
def pinned_empty(
    shape: SupportsIndex | Sequence[SupportsIndex], dtype: type[ScalarT] | np.dtype[ScalarT]
) -> npt.NDArray[ScalarT]: ...
@overload
def pinned_empty(shape: SupportsIndex | Sequence[SupportsIndex], dtype: type | str) -> npt.NDArray[np.generic]: ...
def pinned_empty(shape: SupportsIndex | Sequence[SupportsIndex], dtype: object = np.float32) -> npt.NDArray[np.generic]:
    """A new, uninitialized NumPy array in pinned memory, which every device can use.

    Copies to and from it are asynchronous. Wait for their stream before you read or write it.
    """
    element = exact_dtype(dtype)
    lengths = layout.as_shape(shape, element.itemsize)
    nbytes = math.prod(lengths) * element.itemsize
    return new_array(lengths, element, nbytes, _any_context()) if nbytes else np.empty(lengths, element)


@contextlib.contextmanager
def pin(array: ArrayT) -> Iterator[ArrayT]:
    """Pin a NumPy array in place for a `with` statement, so that its copies are asynchronous.

    Leaving the statement waits for those copies, except after Ctrl-C, a cancellation or a timeout. The array then stays
    pinned, and alive, until the copies have finished and a later call unpins it.
    """
    if not isinstance(array, np.ndarray):
        raise TypeError(f"pin needs a NumPy array, not {short_repr(array)}.")
    if array.dtype.hasobject:
        raise TypeError(f"An array of dtype {array.dtype} holds Python objects, which no device can use.")
    if not array.size:
        yield array
        return
    pinned = pin_in_place(array, _any_context())
    has_waited = False
    try:
        yield array
    except Exception as error:
        if not isinstance(error, TimeoutError):
            with contextlib.suppress(CudaError):  # the first error is the one to report
                _wait_for_copies(pinned)
            has_waited = True
        raise
    else:
        _wait_for_copies(pinned)
        has_waited = True
    finally:
        del pinned  # which a traceback would keep
        if has_waited:
            unpin_retired(array)


def mapped(pinned: npt.NDArray[ScalarT], device: DeviceLike | None = None) -> DeviceArray[ScalarT]:
    """A `DeviceArray` over a pinned host array, with no copy. Work on it runs on `device`, by default the current one.

    It keeps the memory alive and pinned. Wait for that work before you read or write the host array.
    """
    scope.activate()
    view = mapped_view(pinned, (current_device() if device is None else named_device(device))._context)
    if view is not None:
        return wrap(DeviceArray, view)
    if not _is_host_array(pinned):
        raise TypeError(f"mapped needs a host array from cudaly.pinned_empty() or pin(), not {short_repr(pinned)}.")
    raise ValueError(
        f"Cannot map a host array of shape {np.shape(pinned)}: it is pageable, or only partly pinned. "
        "Allocate it with cudaly.pinned_empty(), or pin all of it with cudaly.pin()."
    )


def mapped_view(array: object, context: Context) -> View | None:
    """A view of a host array that lies in one pinned buffer, or is empty. `None` for anything else."""
    if not _is_host_array(array):
        return None
    host = as_host_array(array)
    dtype, readonly = as_dtype(host.dtype), not host.flags.writeable
    if not host.size:
        nothing = borrow_memory(context, 0, 0, None, shared=False)
        return view_over(nothing, 0, host.shape, layout.c_strides(host.shape, dtype.itemsize), dtype, readonly)
    pinned = find_pinned(host, context)
    if pinned is None or not pinned.is_one_buffer:
        return None
    region = pinned.region
    with ContextGuard(context):
        is_mapped = pointers.is_mapped(region.start)
    if not is_mapped:  # ordering goes by address, so it would miss a conflict between the two addresses
        raise ValueError(
            f"Cannot map a host array of shape {host.shape}: {context} cannot reach it at its host address, as on "
            "some systems after pinning in place. Allocate it with cudaly.pinned_empty()."
        )
    return view_over(region.memory, region.ptr, region.shape, region.strides, dtype, readonly)


def _is_host_array(obj: object) -> bool:
    if isinstance(obj, np.ndarray | memoryview):
        return True
    return hasattr(type(obj), "__array__") and not isinstance(obj, np.generic) and not importing.is_device_array(obj)


def _wait_for_copies(pinned: Pinned) -> None:
    for event in ordering.pending(pinned.region, writes=True):
        waiting.wait(event, None, "the copies of a pinned array")
    pinned.region.memory.history().require_written(pinned.region)


def _any_context() -> Context:
    """Pinning needs a context. Prefer one that already exists and has not faulted."""
    current = current_device()._context
    if current.exists() and current not in clock.faults:
        return current
    for device in devices():
        if device._context.exists() and not clock.has_faulted(device._context):
            return device._context
    return current
