"""Describes a CUDA tensor without keeping it, so that torch's allocator reuses its block as early as on a GPU."""

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeVar

import torch

from cudaly.sim._races.box import Box
from cudaly.sim._torch import internals

T = TypeVar("T")

CPU = torch.device("cpu")
_MAX_BOXES = 4096  # for one tensor; with more, the gaps between its elements count too


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: torch.dtype
    is_conj: bool
    is_neg: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        return Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())

    def over(self, elements: torch.Tensor) -> torch.Tensor:
        """A view of a flat tensor."""
        view = elements.as_strided(self.shape, self.strides)
        view = view.conj() if self.is_conj else view
        return internals.negated(view) if self.is_neg else view

    def allocate(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


class Region(NamedTuple):
    """Where a CUDA tensor lies."""

    address: int
    layout: Layout

    @staticmethod
    def of(tensor: torch.Tensor) -> "Region":
        return Region(tensor.data_ptr(), Layout.of(tensor))

    @property
    def extent(self) -> int:
        return geometry(self.layout).extent

    def boxes(self) -> list[Box]:
        return [Box(self.address + offset, *sides) for offset, *sides in geometry(self.layout).boxes]

    def on_cpu(self) -> torch.Tensor:
        """A CPU tensor over the same bytes. It cannot grow, so no kernel can overrun them by resizing it."""
        if extent := self.extent:
            return self.layout.over(_elements(self.address, extent, self.layout.dtype))
        return self.layout.allocate(CPU)


@lru_cache(4096)
def _elements(address: int, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=dtype)


class Geometry(NamedTuple):
    extent: int  # from the first byte to the last
    boxes: tuple[Box, ...]  # exactly its bytes, from address 0
    is_dense: bool  # whether it has no gaps and no byte twice


@lru_cache(4096)
def geometry(layout: Layout) -> Geometry:
    if 0 in layout.shape:
        return Geometry(0, (), True)
    width = itemsize = layout.dtype.itemsize
    steps = sorted((stride * itemsize, size) for stride, size in zip(layout.strides, layout.shape, strict=True))
    extent = itemsize + sum(stride * (size - 1) for stride, size in steps)
    axes: list[tuple[int, int]] = []  # the size and the pitch of each that has gaps
    for stride, size in steps:
        if size == 1 or (not axes and stride <= width):
            width += (size - 1) * stride
        elif axes and stride == math.prod(axes[-1]):
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        else:
            axes.append((size, stride))
    inner = axes[:2] if len(axes) > 1 and axes[1][1] >= math.prod(axes[0]) else axes[:1]
    outer = [range(0, size * stride, stride) for size, stride in axes[len(inner) :]]
    if math.prod(map(len, outer)) > _MAX_BOXES:
        return Geometry(extent, (Box(0, extent),), False)
    boxes = tuple(Box(sum(offsets), width, *itertools.chain(*inner)) for offsets in itertools.product(*outer))
    return Geometry(extent, boxes, not axes and extent == itemsize * math.prod(layout.shape))


def mapped(function: Callable[[object], object], value: object) -> object:
    """An operator's argument or result, with a function applied to it, or to each item if it is a list."""
    return [mapped(function, each) for each in value] if isinstance(value, list) else function(value)


def leaves(value: object, kind: type[T]) -> Iterator[T]:
    """What an argument or result holds of one type."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from leaves(each, kind)


def to_cpu(value: object) -> object:
    return value.on_cpu() if isinstance(value, Region) else value
