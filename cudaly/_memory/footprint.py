"""The bytes that a strided array touches."""

from types import SimpleNamespace
from typing import Literal, cast

import numpy as np
import numpy.typing as npt

from cudaly._core.support import cpython

MAX_WORK = 10_000
"""The candidates that `overlap` tries before it answers "overlaps". The exact question is NP-complete."""


class Footprint:
    """Elements of `itemsize` bytes at `ptr` plus multiples of `strides`, all between `start` and `end`."""

    __slots__ = ("ptr", "shape", "strides", "itemsize", "size", "nbytes", "start", "end", "dense", "contiguous")

    ptr: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    size: int
    nbytes: int
    start: int
    end: int
    dense: bool  # every byte from `start` to `end` belongs to exactly one element
    contiguous: bool  # dense, in C order

    def lay_out(self, ptr: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> None:
        """Set every field. It is called once, by whoever creates the object."""
        self.ptr = self.start = ptr
        self.shape = shape
        self.strides = strides
        self.itemsize = itemsize
        self.end = ptr + itemsize
        self.size = 1
        self.contiguous = True
        for axis in range(len(shape) - 1, -1, -1):
            length, stride = shape[axis], strides[axis]
            if length != 1:
                self.contiguous = self.contiguous and stride == self.size * itemsize
                self.size *= length
                if stride < 0:
                    self.start += stride * (length - 1)
                else:
                    self.end += stride * (length - 1)
        self.nbytes = self.size * itemsize
        if self.size == 0:
            self.start = self.end = ptr
            self.contiguous = True
        self.dense = self.contiguous or (self.end - self.start == self.nbytes and _tiles(shape, strides, itemsize))

    def lay_out_in_c_order(
        self, ptr: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, size: int
    ) -> None:
        """`lay_out` for `size` elements that are known to be contiguous."""
        self.shape = shape
        self.strides = strides
        self.itemsize, self.size, self.nbytes = itemsize, size, size * itemsize
        self.ptr, self.start, self.end = ptr, ptr, ptr + self.nbytes
        self.dense = self.contiguous = True

    def lay_out_like(self, other: "Footprint", shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        """`lay_out` for the axes of `other` in another order, which covers the same bytes."""
        self.ptr, self.start, self.end, self.dense = other.ptr, other.start, other.end, other.dense
        self.itemsize, self.size, self.nbytes = other.itemsize, other.size, other.nbytes
        self.shape = shape
        self.strides = strides
        self.contiguous = True
        expected = self.itemsize
        for axis in range(len(shape) - 1, -1, -1):
            length, stride = shape[axis], strides[axis]
            if length != 1 and stride != expected:
                self.contiguous = self.size == 0
                return
            expected *= length

    def alignment(self) -> int:
        """The largest power of two that divides the size of the elements, and the address of each."""
        bits = self.itemsize | self.ptr
        for stride in self.strides:
            bits |= stride
        return bits & -bits

    def is_same(self, other: "Footprint") -> bool:
        if self.start != other.start or self.end != other.end or self.dense != other.dense:
            return False
        return self.dense or (
            self.shape == other.shape and self.strides == other.strides and self.itemsize == other.itemsize
        )

    def covers(self, other: "Footprint") -> bool:
        """Whether every byte of `other` is in this footprint. For strided ones it may wrongly answer no."""
        return self.start <= other.start and other.end <= self.end and (self.dense or self.is_same(other))


def overlap(first: Footprint, second: Footprint) -> bool:
    """Whether two footprints share a byte. If that takes more than `MAX_WORK` to decide, the answer is yes."""
    if first.end <= second.start or second.end <= first.start or not first.size or not second.size:
        return False
    return (first.dense and second.dense) or first.is_same(second) or _interleaved_overlap(first, second)


def extent(start: int, end: int) -> Footprint:
    """Every byte from `start` up to `end`."""
    whole = Footprint.__new__(Footprint)
    whole.lay_out_in_c_order(start, (end - start,), (1,), 1, end - start)
    return whole


def footprint_over(ptr: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Footprint:
    footprint = Footprint.__new__(Footprint)
    footprint.lay_out(ptr, shape, strides, itemsize)
    return footprint


def footprint_of(array: npt.NDArray[np.generic]) -> Footprint:
    return footprint_over(cpython.address_of(array), array.shape, array.strides, array.itemsize)


def detached(footprint: Footprint) -> Footprint:
    """A copy without what a subclass adds, such as a reference to the memory."""
    return footprint_over(footprint.ptr, footprint.shape, footprint.strides, footprint.itemsize)


def _tiles(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    """Whether some order of the axes, each in either direction, is contiguous."""
    expected = itemsize
    for stride, length in sorted([(abs(stride), length) for stride, length in zip(strides, shape, strict=True)]):
        if length != 1:
            if stride != expected:
                return False
            expected *= length
    return True


def _interleaved_overlap(first: Footprint, second: Footprint) -> bool:
    try:
        limit = cast("Literal[0]", MAX_WORK)  # NumPy's types admit only its two special values
        return bool(np.shares_memory(_phantom(first), _phantom(second), max_work=limit))
    except (np.exceptions.TooHardError, OverflowError):
        return True


def _phantom(footprint: Footprint) -> npt.NDArray[np.void]:
    """An array at the footprint's address, for NumPy to reason about. Nothing may read it, not even `repr`."""
    interface = {
        "version": 3,
        "data": (footprint.ptr, True),
        "typestr": f"|V{footprint.itemsize}",
        "shape": footprint.shape,
        "strides": footprint.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
