"""The attributes, parameters and occupancy of kernels and functions."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_size_t
from typing import Annotated, NoReturn

from cudaly.sim._api import attributes as limits
from cudaly.sim._api.entry import Current, Int, UInt, entry
from cudaly.sim._api.limits import CACHE_CONFIGS
from cudaly.sim._api.modules import FunctionHandle, KernelHandle, look_up
from cudaly.sim._base.console import explain
from cudaly.sim._base.ranges import round_up
from cudaly.sim._base.status import DriverError, Status, require
from cudaly.sim._state.code import Attributes, Function, Kernel
from cudaly.sim._state.driver import Caller
from cudaly.sim._state.images import ARCHITECTURE
from cudaly.sim._streams.objects import Context, Device

_MAX_DYNAMIC_SHARED, _CARVEOUT = 8, 9
_CLUSTER_ATTRIBUTES = range(10, 16)
_REGISTERS = 32  # PTX has no register allocation. This many never limit a block or the occupancy.

_SharedForBlock = ctypes.CFUNCTYPE(c_size_t, c_int)


def function_in(caller: Caller, handle: int, context: Context | None = None) -> Function:
    """A kernel's handle is accepted too, and means its function in `context`, or else in the current context."""
    code = caller.driver.code
    if handle in code.kernels:
        return code.function_of(code.kernels[handle], context or caller.current())
    return look_up(code.functions, "function", handle)


FunctionOrKernel = Annotated[Function, function_in]


def raise_unsupported(kernel: Kernel, feature: str) -> NoReturn:
    explain(f"The kernel {kernel.name} needs a real GPU: the simulator lacks {feature}.")
    raise DriverError(Status.NOT_SUPPORTED)


def max_threads(kernel: Kernel) -> int:
    body = kernel.body
    x, y, z = body.required_block or (body.max_threads or limits.BLOCK_THREADS, 1, 1)
    return min(x * y * z, limits.BLOCK_THREADS)


def max_dynamic_shared(kernel: Kernel, attributes: Attributes) -> int:
    return attributes.get(_MAX_DYNAMIC_SHARED, max(limits.BLOCK_SHARED - kernel.body.shared_size, 0))


def _attribute(kernel: Kernel, attributes: Attributes, which: int) -> int:
    image = kernel.library.image
    values = (
        max_threads(kernel),
        kernel.body.shared_size,
        sum(variable.size for variable in image.variables.values() if variable.space == "const"),
        kernel.body.local_size,
        _REGISTERS,
        image.target,
        ARCHITECTURE,
        0,  # CACHE_MODE_CA
        max_dynamic_shared(kernel, attributes),
        attributes.get(_CARVEOUT, -1),
        *(0 for _ in _CLUSTER_ATTRIBUTES),
    )
    require(0 <= which < len(values))
    return values[which]


def _set_attribute(kernel: Kernel, attributes: Attributes, which: int, value: int) -> None:
    if which in _CLUSTER_ATTRIBUTES:
        raise_unsupported(kernel, "clusters of blocks")
    if which == _MAX_DYNAMIC_SHARED:
        require(0 <= value <= limits.BLOCK_SHARED_OPT_IN - kernel.body.shared_size)
    else:
        require(which == _CARVEOUT and -1 <= value <= 100)
    attributes[which] = value


@entry("cuKernelGetAttribute")
def get_kernel_attribute(caller: Caller, value: c_int, which: Int, kernel: KernelHandle, device: Device) -> None:
    value.value = _attribute(kernel, kernel.attributes[device], which)


@entry("cuKernelSetAttribute")
def set_kernel_attribute(caller: Caller, which: Int, value: Int, kernel: KernelHandle, device: Device) -> None:
    _set_attribute(kernel, kernel.attributes[device], which, value)


@entry("cuFuncGetAttribute")
def get_attribute(caller: Caller, value: c_int, which: Int, function: FunctionOrKernel) -> None:
    value.value = _attribute(function.kernel, function.attributes, which)


@entry("cuFuncSetAttribute")
def set_attribute(caller: Caller, function: FunctionOrKernel, which: Int, value: Int) -> None:
    _set_attribute(function.kernel, function.own_attributes, which, value)


@entry("cuKernelSetCacheConfig")
def set_kernel_cache_config(caller: Caller, kernel: KernelHandle, config: Int, device: Device) -> None:
    require(config in CACHE_CONFIGS)


@entry("cuFuncSetCacheConfig")
def set_cache_config(caller: Caller, function: FunctionOrKernel, config: Int) -> None:
    require(config in CACHE_CONFIGS)


@entry("cuKernelGetParamInfo")
def get_kernel_parameter(
    caller: Caller, context: Current, kernel: KernelHandle, index: int, offset: c_size_t, size: c_size_t | None
) -> None:
    require(index < len(kernel.body.parameters))
    parameter = kernel.body.parameters[index]
    offset.value = parameter.offset
    if size is not None:
        size.value = parameter.size


@entry("cuFuncGetParamInfo")
def get_parameter(
    caller: Caller, function: FunctionHandle, index: int, offset: c_size_t, size: c_size_t | None
) -> None:
    get_kernel_parameter(caller, function.module.context, function.kernel, index, offset, size)


def resident_blocks(function: Function, threads: int, dynamic_shared: int) -> int:
    kernel = function.kernel
    if threads > max_threads(kernel) or dynamic_shared > max_dynamic_shared(kernel, function.attributes):
        return 0
    return min(
        limits.PROCESSOR_BLOCKS,
        limits.PROCESSOR_THREADS // round_up(threads, limits.WARP),
        limits.PROCESSOR_SHARED // (kernel.body.shared_size + dynamic_shared + limits.BLOCK_SHARED_RESERVED),
    )


@entry("cuOccupancyMaxActiveBlocksPerMultiprocessor")
def get_occupancy(caller: Caller, blocks: c_int, function: FunctionOrKernel, threads: Int, shared: int) -> None:
    require(threads > 0)
    blocks.value = resident_blocks(function, threads, shared)


@entry("cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")
def get_occupancy_with_flags(
    caller: Caller, blocks: c_int, function: FunctionOrKernel, threads: Int, shared: int, flags: UInt
) -> None:
    require(flags <= 1)  # whether global caching may be turned off
    get_occupancy(caller, blocks, function, threads, shared)


@entry("cuOccupancyMaxPotentialBlockSize")
def suggest_block(
    caller: Caller, grid: c_int, block: c_int, function: FunctionOrKernel, callback: int, shared: int, limit: Int
) -> None:
    require(limit >= 0)
    shared_for: Callable[[int], int] = _SharedForBlock(callback) if callback else lambda threads: shared
    maximum = min(limit or limits.BLOCK_THREADS, max_threads(function.kernel))
    sizes = (*range(limits.WARP, maximum, limits.WARP), maximum)
    resident, threads = max((resident_blocks(function, size, shared_for(size)) * size, size) for size in sizes)
    grid.value = resident // threads * limits.PROCESSORS
    block.value = threads if resident else 0


@entry("cuOccupancyMaxPotentialBlockSizeWithFlags")
def suggest_block_with_flags(
    caller: Caller,
    grid: c_int,
    block: c_int,
    function: FunctionOrKernel,
    callback: int,
    shared: int,
    limit: Int,
    flags: UInt,
) -> None:
    require(flags <= 1)
    suggest_block(caller, grid, block, function, callback, shared, limit)


@entry("cuOccupancyAvailableDynamicSMemPerBlock")
def get_available_shared(
    caller: Caller, shared: c_size_t, function: FunctionOrKernel, blocks: Int, threads: Int
) -> None:
    require(threads > 0 and 0 < blocks <= resident_blocks(function, threads, 0))
    share = limits.PROCESSOR_SHARED // blocks - limits.BLOCK_SHARED_RESERVED - function.kernel.body.shared_size
    shared.value = min(share, max_dynamic_shared(function.kernel, function.attributes))
