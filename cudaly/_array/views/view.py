"""`View`, the inside of a `DeviceArray`: a dtype and a layout over a region of device or mapped memory."""

import math

import numpy as np

from cudaly._array.views import layout, records
from cudaly._array.views.dtypes import as_dtype, is_numeric
from cudaly._core.contexts.context import Context
from cudaly._core.support import cpython
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._memory.allocation import allocate
from cudaly._memory.memory import Borrowed, Memory
from cudaly._memory.pinned import HostOwner
from cudaly._memory.pool_handle import PoolHandle, default_pool
from cudaly._memory.region import Region

_SMALL = 1 << 28  # two such factors and a small item size cannot overflow
_SMALL_ITEM = 64
_MAX_AXES = layout.MAX_AXES
_element_types: dict[object, "ElementType"] = {}  # numbers only: by scalar type, by the dtype's class and by name


class ElementType:
    """A validated dtype, with cached attributes that are slow to get from NumPy."""

    __slots__ = ("dtype", "scalar_type", "itemsize", "strides", "padded", "zero")

    def __init__(self, dtype: np.dtype[np.generic]) -> None:
        self.dtype = dtype
        self.scalar_type = dtype.type
        self.padded = records.is_padded(dtype)
        self.itemsize = self.dtype.itemsize
        self.strides = (self.itemsize,)  # of a vector
        self.zero = dtype.type(0).tobytes() if is_numeric(dtype) else None  # not every float type has a zero


class View(Region):
    __slots__ = ("dtype", "conjugated", "readonly", "mapped", "padded")

    dtype: np.dtype[np.generic]
    conjugated: bool  # the values are the conjugates of those in memory
    readonly: bool
    mapped: bool  # the memory is pinned host memory, which every device can reach
    padded: bool  # the elements are records with bytes that are in no field

    @property
    def context(self) -> Context:
        return self.memory.context

    def restrided(self, ptr: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> "View":
        view = self._sibling()
        view.lay_out(ptr, shape, strides, self.itemsize)
        return view

    def indexed(self, key: object) -> "View":
        if (isinstance(key, str) or type(key) is list) and self.dtype.names is not None:
            return self._fields(key)
        offset, shape, strides = layout.index(self.shape, self.strides, key)
        return self.restrided(self.ptr + offset if self.ptr else 0, shape, strides)

    def permuted(self, axes: object) -> "View":
        order = layout.as_permutation(axes, len(self.shape))
        shape = tuple([self.shape[axis] for axis in order])
        return self._reordered(shape, tuple([self.strides[axis] for axis in order]))

    def transposed(self) -> "View":
        return self._reordered(self.shape[::-1], self.strides[::-1])

    def matrix_transposed(self) -> "View":
        if len(self.shape) < 2:
            raise ValueError(
                f"mT and mH need at least 2 dimensions, and this array has shape {self.shape}. Use T or H."
            )
        return self._reordered(_swap_last(self.shape), _swap_last(self.strides))

    def conjugate(self) -> "View":
        view = self._reordered(self.shape, self.strides)
        view.conjugated = not self.conjugated and self.dtype.kind == "c"
        return view

    def reshaped(self, shape: object) -> "View":
        if type(shape) is tuple and 0 < _simple_size(shape) == self.size:
            new_shape = shape
        else:
            new_shape = layout.resolve_shape(shape, self.shape, self.size, self.itemsize)
        strides: tuple[int, ...] | None
        if new_shape == self.shape:
            strides = self.strides
        elif self.contiguous:
            strides = layout.c_strides(new_shape, self.itemsize)
        else:
            strides = layout.restride(self.shape, self.strides, new_shape, self.itemsize)
        if strides is None:
            raise ValueError(
                f"To reshape this view, of shape {self.shape} and strides {self.strides}, into {new_shape} would need "
                "a copy. Call contiguous() first."
            )
        return self.restrided(self.ptr, new_shape, strides)

    def retyped(self, dtype: np.dtype[np.generic]) -> "View":
        if dtype == self.dtype:
            return self
        if self.conjugated:
            raise ValueError(f"A lazily conjugated array cannot be viewed as {dtype}. Call contiguous() first.")
        shape, strides = self.shape, self.strides
        if dtype.itemsize != self.itemsize:
            shape, strides = layout.resize_items(shape, strides, self.itemsize, dtype.itemsize)
        return view_over(self.memory, self.ptr, shape, strides, dtype, self.readonly)

    def raw(self) -> "View":
        """The whole elements as plain bytes, padding included."""
        return self._part(0, records.raw_dtype(self.itemsize), ())

    def field_runs(self) -> list["View"]:
        """A view of plain bytes for each run of adjacent fields. Together they leave out just the padding."""
        return [self._part(start, records.raw_dtype(end - start), ()) for start, end in records.field_runs(self.dtype)]

    def _fields(self, key: str | list[str]) -> "View":
        if isinstance(key, str):
            offset = records.offset_of(self.dtype, key)
            model = records.field_of(np.empty(0, self.dtype), key)  # which has the axes of a subarray field
            return self._part(offset, element_type(model.dtype).dtype, model.shape[1:])
        if not key or not all(isinstance(name, str) for name in key):
            raise IndexError(f"A list as an index must hold names of fields, from {self.dtype.names}.")
        for name in key:
            records.offset_of(self.dtype, name)
        return self._part(0, records.part_of(self.dtype, key), ())

    def _part(self, offset: int, dtype: np.dtype[np.generic], inner: tuple[int, ...]) -> "View":
        """The array of shape `inner` that lies at `offset` in each element."""
        shape = layout.as_shape(self.shape + inner, dtype.itemsize) if inner else self.shape
        strides = self.strides + layout.c_strides(inner, dtype.itemsize)
        return view_over(self.memory, self.ptr + offset if self.ptr else 0, shape, strides, dtype, self.readonly)

    def _reordered(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> "View":
        view = self._sibling()
        view.lay_out_like(self, shape, strides)
        return view

    def _sibling(self) -> "View":
        view = _blank_view(self.memory, self.dtype, self.readonly)
        view.conjugated = self.conjugated
        view.mapped = self.mapped
        view.padded = self.padded
        return view


def element_type(spec: object) -> ElementType:
    element = _element_types.get(spec if type(spec) is type else type(spec))
    if element is not None and (spec is element.scalar_type or spec is element.dtype):
        return element
    return _find_element_type(spec)


def exact_dtype(spec: object) -> np.dtype[np.generic]:
    """`as_dtype`, quickly for the usual ones. Unlike an `ElementType`, it keeps the metadata of a number."""
    element = element_type(spec)
    return element.dtype if isinstance(spec, type) or spec is element.dtype or type(spec) is str else as_dtype(spec)


def view_over(
    memory: Memory,
    ptr: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype[np.generic],
    readonly: bool,
) -> View:
    view = _blank_view(memory, dtype, readonly)
    view.mapped = isinstance(memory, Borrowed) and type(memory.owner) is HostOwner
    view.padded = dtype.names is not None and records.is_padded(dtype)
    view.lay_out(ptr, shape, strides, dtype.itemsize)
    return view


def new_view(shape: object, dtype: np.dtype[np.generic], context: Context, stream: StreamHandle) -> View:
    """A new array in C order, whose allocation is ordered on `stream`. `shape` is checked here."""
    return allocate_view(shape, element_type(dtype), default_pool(context.index), stream)


def allocate_view(shape: object, element: ElementType, pool: PoolHandle, stream: StreamHandle) -> View:
    lengths: tuple[int, ...]
    if type(shape) is tuple:
        lengths = shape
        size = _simple_size(lengths)
    else:
        size = cpython.natural_below(shape, _SMALL)
        lengths = (size,)
    if not size or element.itemsize > _SMALL_ITEM:
        lengths = layout.as_shape(shape, element.itemsize)
        size = math.prod(lengths)
    strides = element.strides if len(lengths) == 1 else layout.c_strides(lengths, element.itemsize)
    memory = allocate(pool, size * element.itemsize, stream)
    view = _blank_view(memory, element.dtype, False)
    view.padded = element.padded
    view.lay_out_in_c_order(memory.value, lengths, strides, element.itemsize, size)
    return view


def _simple_size(shape: tuple[object, ...]) -> int:
    """The number of elements, if `shape` is small positive ints and so needs no further checks. Otherwise 0."""
    size = 1 if len(shape) <= _MAX_AXES else 0
    for length in shape:
        size = size * cpython.natural_below(length, _SMALL) if size < _SMALL else 0
    return size


def _find_element_type(spec: object) -> ElementType:
    element = _element_types.get(spec) if type(spec) is str else None
    if element is None:
        dtype = as_dtype(spec)
        if not is_numeric(dtype):  # there is no end to these, so they are not cached
            return ElementType(dtype)
        element = _element_types.get(dtype.type)
        if element is None:
            element = _element_types[dtype.type] = _element_types[type(dtype)] = ElementType(np.dtype(dtype.type))
        if type(spec) is str:
            _element_types[spec] = element
    return element


def _blank_view(memory: Memory, dtype: np.dtype[np.generic], readonly: bool) -> View:
    view = View.__new__(View)
    view.memory = memory
    view.dtype = dtype
    view.conjugated = view.mapped = view.padded = False
    view.readonly = readonly
    return view


def _swap_last(axes: tuple[int, ...]) -> tuple[int, ...]:
    if len(axes) == 2:
        return axes[1], axes[0]
    swapped = list(axes)
    swapped[-1], swapped[-2] = axes[-2], axes[-1]
    return tuple(swapped)
