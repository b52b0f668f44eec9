"""The part of `DeviceArray` that does not depend on the element type, and so can be compiled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import NoReturn, Self, SupportsIndex, TypeVar

import numpy as np
import numpy.typing as npt

from cudaly._array.interop import host_arrays, importing
from cudaly._array.transfer import device_copy, host_copy
from cudaly._array.transfer.contiguous import copy as copy_run
from cudaly._array.views.view import View
from cudaly._core.contexts import scope
from cudaly._core.contexts.context import DeviceBound
from cudaly._core.devices.device import Device, device_at, named_device
from cudaly._core.streams.stream import current_stream_of
from cudaly._core.streams.streamlike import handle_of, resolve_stream_on
from cudaly._core.support import cpython
from cudaly._core.support.arguments import closed_error
from cudaly._core.sync.capture import open_captures
from cudaly._memory import ordering
from cudaly._memory.capture import reveal
from cudaly._memory.region import Region
from cudaly.protocols import ArrayLike, DeviceLike, StreamLike

Array = TypeVar("Array", bound="ArrayBase")

_open_captures = open_captures


class ArrayBase(DeviceBound):
    __slots__ = ("_view",)

    _view: View | None  # None once closed

    @property
    def shape(self) -> tuple[int, ...]:
        return self._open().shape

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self._open().dtype

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in bytes."""
        return self._open().strides

    @property
    def ndim(self) -> int:
        return len(self._open().shape)

    @property
    def size(self) -> int:
        return self._open().size

    @property
    def itemsize(self) -> int:
        """The size of one element, in bytes."""
        return self._open().itemsize

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie in C order with no gaps."""
        return self._open().contiguous

    @property
    def nbytes(self) -> int:
        """The bytes that the elements of this view take, without any gaps between them."""
        return self._open().nbytes

    @property
    def ptr(self) -> int:
        """The device address of the first element. Queue your own work on it inside `cudaly.using`."""
        view = self._open()
        if _open_captures:
            reveal(view.memory)
        if not view.memory.is_revealed:  # the address may come back, through `from_pointer` or another library
            view.memory.share()
            view.memory.is_revealed = True
        return view.ptr

    def data_ptr(self) -> int:
        """`ptr`, under the name that Triton looks for."""
        return self.ptr

    @property
    def device(self) -> Device:
        return device_at(self._context.index)

    @property
    def readonly(self) -> bool:
        """Whether writes are refused, as for an array that another library exported as read-only."""
        return self._open().readonly

    @property
    def closed(self) -> bool:
        return self._view is None

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return wrap(type(self), self._open().transposed())

    @property
    def mT(self) -> Self:
        """A view with the last two axes swapped."""
        return wrap(type(self), self._open().matrix_transposed())

    @property
    def H(self) -> Self:
        """`T`, lazily conjugated."""
        return wrap(type(self), self._open().transposed().conjugate())

    @property
    def mH(self) -> Self:
        """`mT`, lazily conjugated."""
        return wrap(type(self), self._open().matrix_transposed().conjugate())

    def conj(self) -> Self:
        """A lazily conjugated view: memory is unchanged, and each copy to or from the view conjugates the values."""
        return wrap(type(self), self._open().conjugate())

    def reshape(self, *shape: SupportsIndex | Sequence[SupportsIndex]) -> Self:
        """A view in another shape, in which one length may be -1. It never copies."""
        return wrap(type(self), self._open().reshaped(shape[0] if len(shape) == 1 else shape))

    def transpose(self, *axes: SupportsIndex | Sequence[SupportsIndex] | None) -> Self:
        """A view with the axes in this order, by default reversed."""
        if not axes or (len(axes) == 1 and axes[0] is None):
            return self.T
        return wrap(type(self), self._open().permuted(axes[0] if len(axes) == 1 else axes))

    def copy_from(self, source: ArrayLike | npt.ArrayLike, *, stream: StreamLike | None = None) -> None:
        """Queue a copy from a host or device array of the same shape and dtype.

        Pageable host memory is read before this returns. Pinned memory is read when the copy runs, so do not change it
        until then.
        """
        if isinstance(source, ArrayBase):
            assign_view(self._open(), view_of(source), stream)
        elif importing.is_device_array(source):
            target = self._open()
            device_copy.assign(target, importing.import_view(source, stream), stream)
        else:
            host_copy.upload(self._open(), host_arrays.for_reading(source), stream)

    def copy_to(self, target: ArrayLike, *, stream: StreamLike | None = None) -> None:
        """Copy into a host or device array of the same shape and dtype. Only a pageable host target makes it wait."""
        source = self._open()
        if not (isinstance(target, ArrayBase) or importing.is_device_array(target)):
            host_copy.download(source, host_arrays.for_writing(target), stream)
            return
        view = view_of(target) if isinstance(target, ArrayBase) else importing.import_view(target, stream)
        assign_view(view, source, current_stream_of(self._context) if stream is None else stream)

    def copy(self, *, stream: StreamLike | None = None) -> Self:
        """A copy in C order on the same device."""
        return wrap(type(self), device_copy.to(self._open(), self._context, stream))

    def to(self, device: DeviceLike, *, stream: StreamLike | None = None) -> Self:
        """A copy on `device`, which may be this array's own."""
        return wrap(type(self), device_copy.to(self._open(), named_device(device)._context, stream))

    def contiguous(self, *, stream: StreamLike | None = None) -> Self:
        """The same values in C order, with any lazy conjugation applied. It copies only if it has to."""
        return wrap(type(self), device_copy.contiguous(self._open(), stream))

    def record_stream(self, stream: StreamLike) -> None:
        """Declare that another library uses this array on `stream`. Prefer `cudaly.using` where a `with` fits.

        That stream waits for cudaly's earlier work on the array, and cudaly's later work waits for what the stream has
        queued so far. When the array is freed, its memory is not reused until the stream has finished all the work
        queued by then.
        """
        view = self._open()
        scope.activate()
        handle = handle_of(stream)
        regions: list[Region] = [view]
        previous = ordering.begin(handle, regions, 0)
        try:
            view.memory.lend(handle)
        finally:
            ordering.end(handle, regions, 0, previous)

    def close(self) -> None:
        """Release the memory. It is reused once no other view of it is left and all work on it has finished."""
        view, self._view = self._view, None
        if view is not None and view.memory.record is not None:
            view.memory.record.let_go(self)

    def __getitem__(
        self, key: SupportsIndex | slice | EllipsisType | tuple[SupportsIndex | slice | EllipsisType | None, ...] | None
    ) -> Self:
        return wrap(type(self), self._open().indexed(key))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d array has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("The values of a DeviceArray are on the GPU. Test `to_numpy()`, `size` or `is None` instead.")

    def __array__(self, dtype: object = None, copy: bool | None = None) -> npt.NDArray[np.generic]:
        raise TypeError("A DeviceArray is not copied to the host implicitly. For NumPy, call its to_numpy().")

    def __repr__(self) -> str:
        view = self._view
        if view is None:
            return f"<DeviceArray on {self._context}, closed>"
        notes = ", conjugated" * view.conjugated + ", read-only" * view.readonly + ", mapped" * view.mapped
        return f"<DeviceArray {view.dtype}{list(view.shape)} on {self._context}{notes}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A DeviceArray cannot be pickled. Pickle its to_numpy().")

    def _open(self) -> View:
        view = self._view
        if view is None:
            raise closed_error(self, "array")
        return view


def wrap(kind: type[Array], view: View) -> Array:
    array = cpython.blank(kind)
    array._view = view
    array._context = view.memory.context
    if view.memory.record is not None:
        view.memory.record.hold(array, "array")
    return array


def view_of(array: ArrayBase) -> View:
    return array._open()


def assign_view(target: View, source: View, stream: object) -> None:
    """`device_copy.assign`, with the same fast path as `copy_view`."""
    if target.padded:
        device_copy.assign(target, source, stream)
    else:
        copy_view(target, source, stream)


def copy_view(target: View, source: View, stream: object) -> None:
    """`device_copy.copy`, with a fast path for its commonest case: a contiguous copy within one device."""
    context = target.memory.context
    if not (
        source.memory.context is context
        and source.contiguous
        and target.contiguous
        and source.dtype is target.dtype
        and source.size == target.size
        and (len(source.shape) == len(target.shape) == 1 or source.shape == target.shape)
        and source.conjugated == target.conjugated
        and not target.readonly
        and not target.mapped
        and target.size
        and (source.end <= target.start or target.end <= source.start)
    ):
        device_copy.copy(target, source, stream)
        return
    handle = resolve_stream_on(stream, context)
    if handle.context is context:
        copy_run(handle, target, target.ptr, source, source.ptr, target.nbytes)
    else:
        device_copy.copy(target, source, stream)
