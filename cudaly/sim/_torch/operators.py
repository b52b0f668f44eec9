"""Chooses a kernel for each of torch's operators."""

from typing import NoReturn

import torch

from cudaly.sim._torch import internals
from cudaly.sim._torch.internals import Function
from cudaly.sim._torch.kernel import Kernel
from cudaly.sim._torch.operations import Queue
from cudaly.sim._torch.substitutes import DECOMPOSED, SUBSTITUTES
from cudaly.sim._torch.tensors import leaves

# These launch nothing, or only through other operators, so torch's own code serves. So it does for views.
_KEPT = frozenset(
    {"empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "is_set_to", "record_stream"}
    | {"_local_scalar_dense", "_fused_sdp_choice", "_use_cudnn_ctc_loss", "_use_miopen_ctc_loss", "_to_sparse"}
)
# These have one kernel for all devices, which goes straight to CUDA's code.
_ALSO_REPLACED = ("convolution", "_convolution", "ldexp.Tensor", "ldexp_", "ldexp.out")


def replace_kernels(queue: Queue) -> None:
    kernels: dict[str, Function] = {}
    keyed: dict[str, Function] = {"copy_": _Copy(queue)}
    for name in (*internals.cuda_operators(), *_ALSO_REPLACED):
        overload = internals.overload_named(name)
        if name.partition(".")[0] in _KEPT or internals.schema_of(overload).returns_view:
            continue
        if substitute := internals.decomposition_of(overload) if name in DECOMPOSED else SUBSTITUTES.get(name):
            kernels[name] = Kernel(queue, overload, substitute)
        elif not internals.has_cpu_kernel(overload):
            kernels[name] = _Refusal(name)
        elif name.startswith("_foreach_"):
            keyed[name] = _ForEach(queue, overload)
        else:
            kernels[name] = Kernel(queue, overload)
    for kind in (Kernel, _Copy, _ForEach, _Refusal):
        internals.hide_from_dynamo(kind.__call__.__code__)
    internals.register(kernels)
    internals.register(keyed, with_keyset=True)


class _Copy:
    """torch's own code makes every copy that is a memcpy, with its events and its pinned allocator."""

    def __init__(self, queue: Queue) -> None:
        self._native = torch.library.get_kernel("aten::copy_", "CUDA")
        self._convert = Kernel(queue, torch.ops.aten.copy_.default)

    def __call__(self, keys: object, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> object:
        with internals.PlainDispatch():
            if not isinstance(source, torch.Tensor):
                return target.fill_(source)
            if not (target.is_cuda and source.is_cuda) or _is_memcpy(target, source):
                return self._native.call_boxed(keys, target, source, non_blocking)
            if source.device != target.device:
                packed = torch.empty(source.shape, dtype=source.dtype, device=source.device).copy_(source)
                source = torch.empty_like(packed, device=target.device).copy_(packed)
            return self._convert(target, source)


def _is_memcpy(target: torch.Tensor, source: torch.Tensor) -> bool:
    kinds = {(each.dtype, each.shape, each.is_conj(), each.is_neg()) for each in (target, source)}
    return len(kinds) == 1 and bool(target.is_contiguous() and source.is_contiguous())


class _ForEach:
    """Lists whose tensors lie on several devices are taken one tensor at a time, as on a GPU."""

    def __init__(self, queue: Queue, overload: internals.Overload) -> None:
        self._together = Kernel(queue, overload)
        self._in_turn = torch.library.get_kernel(overload, "CPU")

    def __call__(self, keys: object, /, *args: object, **kwargs: object) -> object:
        with internals.PlainDispatch():
            if (
                len({tensor.get_device() for each in leaves(list(args), list) for tensor in leaves(each, torch.Tensor)})
                > 1
            ):
                return self._in_turn.call_boxed(keys, *args, **kwargs)
        return self._together(*args, **kwargs)


class _Refusal:
    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, /, *args: object, **kwargs: object) -> NoReturn:
        cure = ""
        if "attention" in self._name:
            cure = " Leave only the math backend on, as sdpa_kernel(SDPBackend.MATH) does."
        elif "cudnn" in self._name:
            cure = " Leave torch.backends.cudnn.enabled off."
        raise NotImplementedError(
            f"aten::{self._name} has only a CUDA kernel, which cudaly's simulator cannot run.{cure}"
        )
