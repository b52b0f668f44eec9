"""Every private name of torch's that the simulator uses. `installing.py` reports a version that lacks one."""

import operator
import warnings
from collections.abc import Callable, Iterator
from functools import cache, reduce
from types import CodeType
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch

from cudaly.errors import CudaUnavailableError
from cudaly.sim._torch import runtime

Overload: TypeAlias = Any  # such as torch.ops.aten.add.Tensor
Function: TypeAlias = Callable[..., object]

_CPU_KEYS = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd")
_WAIT_FOR_THREADS = ("_engine_run_backward", "parallel_apply")
_libraries: list[object] = []


class Schema(NamedTuple):
    name: str  # without the namespace and the overload
    parameters: tuple[str, ...]
    mutable: frozenset[str]
    outs: frozenset[str]
    tensors: frozenset[str]  # the parameters that take exactly one tensor
    returns: tuple[str | None, ...]  # for each result, the parameter that it is, if any
    returns_view: bool
    returns_number: bool


def require_all() -> None:
    """Raises `AttributeError` for a name that would otherwise be missed only by the first operator."""
    with PlainDispatch():
        operator.attrgetter("_C._cuda_getCurrentRawStream", "_C._cuda_sleep", "Tensor._neg_view")(torch)


@cache
def schema_of(overload: Overload) -> Schema:
    schema = overload._schema
    arguments, results = schema.arguments, schema.returns
    mutable = [each for each in arguments if each.alias_info and each.alias_info.is_write]
    by_alias = {frozenset(each.alias_info.before_set): each.name for each in mutable}
    return Schema(
        schema.name.partition("::")[2],
        tuple(each.name for each in arguments),
        frozenset(each.name for each in mutable),
        frozenset(each.name for each in arguments if each.is_out),
        frozenset(each.name for each in arguments if str(each.type) in ("Tensor", "Optional[Tensor]")),
        tuple(each.alias_info and by_alias.get(frozenset(each.alias_info.before_set)) for each in results),
        any(each.alias_info and not each.alias_info.is_write for each in results),
        any("Tensor" not in str(each.type) for each in results),
    )


def cuda_operators() -> Iterator[str]:
    """The ATen operators that have a CUDA kernel, by names such as "add.Tensor"."""
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            yield name.removeprefix("aten::")


def overload_named(name: str) -> Overload:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def has_cpu_kernel(overload: Overload) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key) for key in _CPU_KEYS)


def decomposition_of(overload: Overload) -> Function | None:
    from torch._decomp import decomposition_table

    function: Function | None = decomposition_table.get(overload)
    return function


def register(kernels: dict[str, Function], *, with_keyset: bool = False) -> None:
    """Replace CUDA kernels for good. A `torch.library.Library` would put the old ones back at exit."""
    _libraries.append(library := torch._C._dispatch_library("IMPL", "aten", ""))
    with warnings.catch_warnings(action="ignore"):  # of the replacement itself
        for name, kernel in kernels.items():
            library.impl(name, torch._C.DispatchKey.CUDA, kernel, with_keyset)


class PlainDispatch:
    """A guard that sets aside the thread's autograd, autocast, modes, subclasses, tracing and transforms."""

    def __enter__(self) -> None:
        self._keys = torch._C._ForceDispatchKeyGuard(*_plain_keys())
        self._functions = torch._C.DisableTorchFunction()
        self._keys.__enter__()
        self._functions.__enter__()

    def __exit__(self, *_: object) -> None:
        self._functions.__exit__(None, None, None)
        self._keys.__exit__(None, None, None)


@cache
def _plain_keys() -> tuple[object, object]:
    """The dispatch keys to include, and those to exclude."""
    keys, key_set = torch._C.DispatchKey, torch._C.DispatchKeySet
    excluded = ("AutogradFunctionality", "ADInplaceOrView", "AutocastCPU", "AutocastCUDA", "Python")
    return key_set(keys.BackendSelect), reduce(operator.or_, (key_set(getattr(keys, name)) for name in excluded))


def hide_from_dynamo(code: CodeType) -> None:
    """`torch.compile` would otherwise trace a function that torch's C++ calls, and all that it calls in turn."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP))


def current_stream(device: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(device))


def negated(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._neg_view()


def waiting_stack() -> runtime.Stack:
    """The calls that led a thread to wait for autograd's threads, or for those of `DataParallel`."""
    for stack in runtime.stacks().values():
        for depth, (code, _) in enumerate(stack):
            if code.co_name in _WAIT_FOR_THREADS:
                return stack[depth:]
    return []


def switch_off_jit_fuser() -> None:
    torch._C._jit_set_texpr_fuser_enabled(False)


def replace_sleep(sleep: Callable[[int], None]) -> None:
    torch._C._cuda_sleep = sleep


def replace_broadcasts(broadcast: Function, broadcast_out: Function, broadcast_coalesced: Function) -> None:
    torch._C._broadcast, torch._C._broadcast_out = broadcast, broadcast_out
    torch._C._broadcast_coalesced = broadcast_coalesced


def replace_nccl(refuse: Callable[..., NoReturn]) -> None:
    for name in ("all_gather", "all_reduce", "broadcast", "init_rank", "reduce", "reduce_scatter", "unique_id"):
        setattr(torch._C, f"_nccl_{name}", refuse)
    if torch.distributed.is_nccl_available():
        torch.distributed.ProcessGroupNCCL.__init__ = refuse


def refuse_cuda(reason: str) -> None:
    """Leave torch its CPU, and have its first use of a GPU say why there is none."""

    def refuse() -> NoReturn:
        raise CudaUnavailableError(reason)

    torch._C._cuda_init = refuse
