"""Which elements an indexing operator touches, so that two streams may use different rows of one tensor.

The operator that reads the same elements is applied to their offsets, in place of their values.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cudaly.sim._torch.tensors import Region, mapped, to_cpu

_MAX_RUNS = 1 << 18  # sorting more would take longer than the operator; then all from the first to the last count

Arguments = Mapping[str, Any]
Picker = Callable[[torch.Tensor, Arguments], torch.Tensor]


def _by_indices(offsets: torch.Tensor, given: Arguments) -> torch.Tensor:
    return torch.ops.aten.index(offsets, given["indices"])


def _along_axis(offsets: torch.Tensor, given: Arguments) -> torch.Tensor:
    return offsets.index_select(given["dim"], given["index"].reshape(-1) % offsets.shape[given["dim"]])


def _each(offsets: torch.Tensor, given: Arguments) -> torch.Tensor:
    return offsets.gather(given["dim"], given["index"])


def _flat(offsets: torch.Tensor, given: Arguments) -> torch.Tensor:
    return offsets.take(given["index"])


PICKERS: dict[str, Picker] = {
    **dict.fromkeys(("index", "_index_put_impl_"), _by_indices),
    **dict.fromkeys(("index_select", "index_add_", "index_copy_", "index_fill_", "index_reduce_"), _along_axis),
    **dict.fromkeys(("gather", "scatter_", "scatter_add_", "scatter_reduce_"), _each),
    **dict.fromkeys(("take", "put_"), _flat),
}


class Selection(NamedTuple):
    region: Region  # it has an axis, and elements
    writes: bool
    pick: Picker
    arguments: Arguments

    def runs(self) -> tuple[NDArray[np.int64], int]:
        """The addresses at which the touched bytes begin, and how many there are at each."""
        layout = self.region.layout
        shape, strides, dtype = layout.shape, layout.strides, layout.dtype
        given = {name: mapped(to_cpu, self.arguments.get(name)) for name in ("indices", "index", "dim")}
        if isinstance(axis := given["dim"], int):
            given["dim"] = axis % len(shape)
        # Contiguous axes that come after the indexed ones make longer runs.
        axes, length, indexed = len(shape), 1, self._indexed_axes(given)
        while axes > indexed and strides[axes - 1] == length:
            axes -= 1
            length *= shape[axes]
        along = [(torch.arange(shape[axis]) * strides[axis]) for axis in range(axes)]
        first, *rest = (self.pick(offsets, given) for offsets in torch.meshgrid(along, indexing="ij"))
        offsets = sum(rest, first).reshape(-1)
        if len(offsets) > _MAX_RUNS:
            offsets, length = offsets.min(), length + int(offsets.max() - offsets.min())
        return self.region.address + np.atleast_1d(offsets.numpy()) * dtype.itemsize, length * dtype.itemsize

    def _indexed_axes(self, given: Arguments) -> int:
        if self.pick is _by_indices:
            return max(1, sum(index.dim() if is_mask(index) else 1 for index in given["indices"]))
        return int(given["dim"]) + 1 if self.pick is _along_axis else len(self.region.layout.shape)


def is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
