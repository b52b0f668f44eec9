"""Keeps torch from NCCL, whose kernels cannot run here, and which may hang once it has started."""

from collections.abc import Sequence
from typing import NoReturn

import torch
import torch.cuda.nccl
from torch import Tensor

from cudaly.sim._torch import internals


def do_without_nccl() -> None:
    """`DataParallel` then uses plain copies, as it does in a build without NCCL."""
    torch.cuda.nccl.is_available = lambda tensors: False
    internals.replace_broadcasts(_broadcast, _broadcast_out, _broadcast_coalesced)
    internals.replace_nccl(_refuse)


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        'NCCL does not run on cudaly\'s simulator. Use backend="gloo", which takes CUDA tensors too.'
    )


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(device, non_blocking=True) for device in devices]


def _broadcast_out(tensor: Tensor, outs: Sequence[Tensor]) -> list[Tensor]:
    return [out.copy_(tensor, non_blocking=True) for out in outs]


def _broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    return [[tensor.to(device, non_blocking=True) for tensor in tensors] for device in devices]
