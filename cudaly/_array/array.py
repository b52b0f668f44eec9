"""`DeviceArray`, the public class around a `View`. The methods that are compiled are in `base`."""

from __future__ import annotations

import datetime
import warnings
from collections.abc import Coroutine, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Generic, Never, Self, SupportsIndex, TypeVar, cast, overload

import numpy as np
import numpy.typing as npt

from cudaly._array.base import ArrayBase, view_of, wrap
from cudaly._array.interop import exporting, host_arrays, importing
from cudaly._array.operators import WithoutOperators
from cudaly._array.transfer import assignment, device_copy, host_copy
from cudaly._array.transfer.fill import fill
from cudaly._array.views.view import exact_dtype
from cudaly._core.support import dlpack_codes
from cudaly.protocols import ArrayLike, StreamLike

ScalarT = TypeVar("ScalarT", bound=np.generic)
ScalarT_co = TypeVar("ScalarT_co", bound=np.generic, covariant=True)


class HostOnlyMemo(dict[int, object]):
    """A memo with which `copy.deepcopy` refuses device arrays."""


class DeviceArray(ArrayBase, WithoutOperators, Generic[ScalarT_co]):
    """A strided array in GPU memory. It offers views and copies, but no arithmetic.

    Create one with `empty`, `zeros`, `full`, `to_device` or `asarray`.

    cudaly orders the work that it queues on an array, across streams and devices. With `stream=None`, that work goes to
    the current stream of the array's device.
    """

    __slots__ = ()
    __module__ = "cudaly"

    def __init__(self, *unusable: Never, **by_name: Never) -> None:
        raise TypeError("Make a DeviceArray with cudaly.empty, zeros, full, to_device or asarray.")

    if TYPE_CHECKING:  # these are compiled, and a compiled class has no type parameter and no overloads

        @property
        def dtype(self) -> np.dtype[ScalarT_co]: ...

        @overload
        def __getitem__(
            self,
            key: SupportsIndex | slice | EllipsisType | tuple[SupportsIndex | slice | EllipsisType | None, ...] | None,
        ) -> Self: ...
        @overload
        def __getitem__(self, key: str) -> DeviceArray[np.generic]: ...
        @overload
        def __getitem__(self, key: list[str]) -> DeviceArray[np.void]: ...
        def __getitem__(self, key: object) -> object: ...

    @overload
    def __setitem__(
        self,
        key: SupportsIndex | slice | EllipsisType | tuple[SupportsIndex | slice | EllipsisType | None, ...] | None,
        value: complex | np.generic | ArrayLike | Sequence[object],
    ) -> None: ...
    @overload
    def __setitem__(
        self: DeviceArray[np.flexible | np.datetime64 | np.timedelta64],
        key: SupportsIndex | slice | EllipsisType | tuple[SupportsIndex | slice | EllipsisType | None, ...] | None,
        value: object,
    ) -> None: ...
    @overload
    def __setitem__(self, key: str | list[str], value: object) -> None: ...
    def __setitem__(self, key: object, value: object) -> None:
        """Queue a copy of a scalar, a list, or a host or device array. It broadcasts, and the values must fit."""
        target = view_of(self).indexed(key)
        if isinstance(value, ArrayBase):
            assignment.from_device(target, view_of(value))
        elif importing.is_device_array(value):
            assignment.from_device(target, importing.import_view(value, None))
        else:
            assignment.from_host(target, host_arrays.for_reading(value))

    @overload
    def view(self, dtype: type[ScalarT] | np.dtype[ScalarT]) -> DeviceArray[ScalarT]: ...
    @overload
    def view(self, dtype: type | str) -> DeviceArray[np.generic]: ...
    def view(self, dtype: object) -> DeviceArray[np.generic]:
        """A view of the same bytes as `dtype`. A different element size changes the last axis, as in NumPy."""
        return wrap(DeviceArray, view_of(self).retyped(exact_dtype(dtype)))

    def to_numpy(
        self, out: npt.NDArray[np.generic] | None = None, *, stream: StreamLike | None = None
    ) -> npt.NDArray[ScalarT_co]:
        """Copy the array to the host and wait for the copy. Returns `out`, or a new NumPy array."""
        return cast("npt.NDArray[ScalarT_co]", host_copy.to_numpy(view_of(self), out, stream))

    def to_numpy_async(
        self, out: npt.NDArray[np.generic] | None = None, *, stream: StreamLike | None = None
    ) -> Coroutine[object, None, npt.NDArray[ScalarT_co]]:
        """Like `to_numpy`, but awaitable. The result has the values as of this call, whenever it is awaited."""
        return cast(
            "Coroutine[object, None, npt.NDArray[ScalarT_co]]", host_copy.to_numpy_async(view_of(self), out, stream)
        )

    @overload
    def item(self: DeviceArray[np.bool_], *, stream: StreamLike | None = None) -> bool: ...
    @overload
    def item(
        self: DeviceArray[np.int8 | np.int16 | np.int32 | np.int64 | np.uint8 | np.uint16 | np.uint32 | np.uint64],
        *,
        stream: StreamLike | None = None,
    ) -> int: ...
    @overload
    def item(self: DeviceArray[np.float16 | np.float32 | np.float64], *, stream: StreamLike | None = None) -> float: ...
    @overload
    def item(self: DeviceArray[np.complex64 | np.complex128], *, stream: StreamLike | None = None) -> complex: ...
    @overload
    def item(self: DeviceArray[np.str_], *, stream: StreamLike | None = None) -> str: ...
    @overload
    def item(self: DeviceArray[np.bytes_], *, stream: StreamLike | None = None) -> bytes: ...
    @overload
    def item(self, *, stream: StreamLike | None = None) -> object: ...
    def item(self, *, stream: StreamLike | None = None) -> object:
        """Download the only element and wait for it. Returns a Python value, as NumPy's `item` does."""
        return host_copy.item(view_of(self), stream)

    @overload
    def item_async(
        self: DeviceArray[np.bool_], *, stream: StreamLike | None = None
    ) -> Coroutine[object, None, bool]: ...
    @overload
    def item_async(
        self: DeviceArray[np.int8 | np.int16 | np.int32 | np.int64 | np.uint8 | np.uint16 | np.uint32 | np.uint64],
        *,
        stream: StreamLike | None = None,
    ) -> Coroutine[object, None, int]: ...
    @overload
    def item_async(
        self: DeviceArray[np.float16 | np.float32 | np.float64], *, stream: StreamLike | None = None
    ) -> Coroutine[object, None, float]: ...
    @overload
    def item_async(
        self: DeviceArray[np.complex64 | np.complex128], *, stream: StreamLike | None = None
    ) -> Coroutine[object, None, complex]: ...
    @overload
    def item_async(self: DeviceArray[np.str_], *, stream: StreamLike | None = None) -> Coroutine[object, None, str]: ...
    @overload
    def item_async(
        self: DeviceArray[np.bytes_], *, stream: StreamLike | None = None
    ) -> Coroutine[object, None, bytes]: ...
    @overload
    def item_async(self, *, stream: StreamLike | None = None) -> Coroutine[object, None, object]: ...
    def item_async(self, *, stream: StreamLike | None = None) -> Coroutine[object, None, object]:
        """Like `item`, but awaitable. The result is the value as of this call."""
        return host_copy.item_async(view_of(self), stream)

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        if isinstance(memo, HostOnlyMemo):
            raise TypeError("This deep copy must queue no work, so it cannot include a DeviceArray.")
        return self.copy()

    @overload
    def fill(self, value: complex | np.generic, *, stream: StreamLike | None = None) -> None: ...
    @overload
    def fill(
        self: DeviceArray[np.flexible | np.datetime64 | np.timedelta64],
        value: tuple[object, ...] | str | bytes | datetime.date | datetime.timedelta,
        *,
        stream: StreamLike | None = None,
    ) -> None: ...
    def fill(self, value: object, *, stream: StreamLike | None = None) -> None:
        """Set every element to `value`, which must fit the dtype. A tuple is a record."""
        fill(view_of(self), value, stream)

    @overload
    def astype(
        self, dtype: type[ScalarT] | np.dtype[ScalarT], *, stream: StreamLike | None = None
    ) -> DeviceArray[ScalarT]: ...
    @overload
    def astype(self, dtype: type | str, *, stream: StreamLike | None = None) -> DeviceArray[np.generic]: ...
    def astype(self, dtype: object, *, stream: StreamLike | None = None) -> DeviceArray[np.generic]:
        """A copy in C order, converted as in NumPy. NaN or an out-of-range float becomes an unspecified integer."""
        result = wrap(DeviceArray, device_copy.astype(view_of(self), exact_dtype(dtype), stream))
        if self.dtype.kind == "c" and result.dtype.kind not in "cb":
            message = "Casting complex values to real discards the imaginary part"
            warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=2)
        return result

    def __dlpack__(
        self,
        /,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        return exporting.to_dlpack(view_of(self), stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_codes.CUDA, self.get_device()

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return exporting.array_interface(view_of(self))
