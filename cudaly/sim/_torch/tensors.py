"""Describes a CUDA tensor without keeping it, so that torch's allocator reuses its block as early as on a GPU."""

import ctypes
import itertools
import math
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

import torch

from cudaly.sim._races.box import Box
from cudaly.sim._torch import internals

T = TypeVar("T")

CPU = torch.device("cpu")
_REMEMBERED = 8192
_MAX_BOXES = 4096  # for one tensor; with more, the gaps between its elements count too


class Layout:
    """Get one from `layout_of`, so that equal ones are mostly the same object, and quick to compare."""

    __slots__ = ("shape", "strides", "dtype", "is_conj", "is_neg", "extent", "boxes", "is_dense")

    def __init__(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, is_conj: bool, is_neg: bool
    ) -> None:
        self.shape = shape
        self.strides = strides  # in elements
        self.dtype = dtype
        self.is_conj, self.is_neg = is_conj, is_neg
        last = sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True))
        self.extent: int = 0 if 0 in shape else (last + 1) * dtype.itemsize  # from the first byte to the last
        self.boxes = _boxes(self) if self.extent else []  # its bytes, from address 0
        self.is_dense = self.boxes == [Box(0, math.prod(shape) * dtype.itemsize)]

    def over(self, elements: torch.Tensor) -> torch.Tensor:
        """A view of a flat tensor."""
        view = elements.as_strided(self.shape, self.strides)
        view = view.conj() if self.is_conj else view
        return internals.negated(view) if self.is_neg else view

    def allocate(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


class Region:
    """Where a CUDA tensor lies. Get one from `region_of`: a loop meets the same few again and again."""

    __slots__ = ("address", "layout", "extent", "boxes", "_elements")

    def __init__(self, address: int, layout: Layout) -> None:
        self.address = address
        self.layout = layout
        self.extent = layout.extent
        self.boxes = [box.moved(address) for box in layout.boxes]
        self._elements: torch.Tensor | None = None

    def on_cpu(self, *, copy: bool = False) -> torch.Tensor:
        """A CPU tensor over the same bytes, which no kernel can overrun by resizing it, or a copy that can grow."""
        if not self.extent:
            return self.layout.allocate(CPU)
        if self._elements is None:
            memory = (ctypes.c_char * self.extent).from_address(self.address)
            with torch.inference_mode(False):
                self._elements = torch.frombuffer(memory, dtype=self.layout.dtype)
        return self.layout.over(self._elements.clone() if copy else self._elements)


_layouts, _regions = lru_cache(_REMEMBERED)(Layout), lru_cache(_REMEMBERED)(Region)


def layout_of(tensor: torch.Tensor) -> Layout:
    return _layouts(tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())


def region_of(tensor: torch.Tensor) -> Region:
    return _regions(tensor.data_ptr(), layout_of(tensor))


def _boxes(layout: Layout) -> list[Box]:
    width = itemsize = layout.dtype.itemsize
    axes: list[tuple[int, int]] = []  # the size and the pitch of each that has gaps
    for stride, size in sorted(zip((stride * itemsize for stride in layout.strides), layout.shape, strict=True)):
        if size == 1 or (not axes and stride <= width):
            width += (size - 1) * stride
        elif axes and stride == math.prod(axes[-1]):
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        else:
            axes.append((size, stride))
    inner = axes[:2] if len(axes) > 1 and axes[1][1] >= math.prod(axes[0]) else axes[:1]
    outer = [range(0, size * stride, stride) for size, stride in axes[len(inner) :]]
    if math.prod(map(len, outer)) > _MAX_BOXES:
        return [Box(0, layout.extent)]
    return [Box(sum(offsets), width, *itertools.chain(*inner)) for offsets in itertools.product(*outer)]


def mapped(function: Callable[[object], object], value: object) -> object:
    """An operator's argument or result, with a function applied to it, or to each item if it is a list."""
    return list(map(function, value)) if isinstance(value, list) else function(value)


def leaves(value: object, kind: type[T]) -> list[T]:
    """What an argument or result holds of one type."""
    if isinstance(value, list):
        return [each for each in value if isinstance(each, kind)]
    return [value] if isinstance(value, kind) else []


def to_cpu(value: object) -> object:
    return value.on_cpu() if isinstance(value, Region) else value
