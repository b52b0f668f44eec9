"""What a CUDA kernel checks and does, beyond what its schema and the CPU's kernel say."""

from collections.abc import Mapping, Set
from typing import Any

import torch

from cudaly.sim._torch.calls import Call
from cudaly.sim._torch.indexing import is_mask
from cudaly.sim._torch.internals import Overload, Schema
from cudaly.sim._torch.tensors import Region, leaves

_MAY_BE_ON_CPU = frozenset({"indices", "input_lengths", "target_lengths", "scalars"})
_TAKE_MASKS = frozenset({"index", "_index_put_impl_"})
_READ_THEIR_STATUS = frozenset({"_linalg_eigh", "_linalg_eigvals", "_linalg_svd", "linalg_eig"})
_SCALE_SELF = frozenset({"addbmm", "addmm", "addmv", "addr", "baddbmm"})
_RUNNING_STATISTICS = frozenset({"running_mean", "running_var"})


def device_of(schema: Schema, given: Mapping[str, Any]) -> int:
    """The one device that the tensors are on. A CPU tensor may stand for a scalar."""
    first = stray = None
    for name, value in given.items():
        for tensor in leaves(value, torch.Tensor):
            if not tensor.is_cuda:
                if name in schema.mutable or (tensor.dim() and not _may_be_on_cpu(schema, name)):
                    stray = tensor
            elif first is None:
                first = tensor
            elif tensor.get_device() != first.get_device():
                stray = tensor
    if first is None:
        index = given["device"].index
        return int(torch.cuda.current_device() if index is None else index)
    if stray is not None:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{first.device} and {stray.device}! (when checking the arguments of aten::{schema.name})"
        )
    return int(first.get_device())


def _may_be_on_cpu(schema: Schema, name: str) -> bool:
    return name in _MAY_BE_ON_CPU and (name != "indices" or schema.name in _TAKE_MASKS)


def written(schema: Schema, given: Mapping[str, object]) -> Set[str]:
    """The parameters that a call writes. Batch norm's schemas do not say when its running statistics are among them."""
    names = schema.mutable & given.keys()
    if "running_mean" not in given or "backward" in schema.name:
        return names
    return names | _RUNNING_STATISTICS if given.get("training", True) else names - _RUNNING_STATISTICS


def ignores_self(schema: Schema, given: Mapping[str, object]) -> bool:
    return schema.name in _SCALE_SELF and given.get("beta") == 0


def waits_for_stream(overload: Overload, schema: Schema, given: Mapping[str, Any]) -> bool:
    """Whether the host needs a value from the GPU before the call can return."""
    if schema.name in _TAKE_MASKS:
        indices = [index for index in given["indices"] if index is not None]
        if len(indices) == 1 and is_mask(indices[0]) and indices[0].is_cuda and _is_a_masked_fill(given):
            return False
        return any(is_mask(index) or not index.is_cuda for index in indices)
    if torch.Tag.dynamic_output_shape in overload.tags or schema.name == "_unique":  # which torch 2.11 does not tag
        return given.get("output_size") is None
    return schema.returns_number or schema.name in _READ_THEIR_STATUS


def _is_a_masked_fill(given: Mapping[str, Any]) -> bool:
    values = given.get("values")
    return values is not None and not values.is_cuda and values.numel() == 1 and not given.get("accumulate")


def is_elementwise(overload: Overload, schema: Schema) -> bool:
    return (
        torch.Tag.pointwise in overload.tags
        or schema.name in ("copy_", "fill_")
        or schema.name.startswith(("_foreach_", "_fused_ada", "_fused_sgd"))
    )


def require_no_partial_overlap(schema: Schema, call: Call) -> None:
    """The CPU's kernel cannot tell, since each tensor reaches it with a storage of its own."""
    regions = {name: value for name, value in call.arguments.items() if isinstance(value, Region)}
    for target in (regions[name] for name in schema.mutable & regions.keys()):
        start, end = target.address, target.address + target.extent
        for other in regions.values():
            low, high = other.address, other.address + other.extent
            overlaps = max(start, low) < min(end, high) and (low, high, other.layout.strides) != (
                start,
                end,
                target.layout.strides,
            )
            if overlaps and target.layout.is_dense and other.layout.is_dense:
                raise RuntimeError(
                    "unsupported operation: some elements of the input tensor and the written-to tensor refer to a "
                    "single memory location. Please clone() the tensor before performing the operation."
                )


def has_elements(region: Region) -> bool:
    return bool(region.layout.shape and region.extent)
