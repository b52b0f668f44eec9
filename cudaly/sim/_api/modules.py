"""Loading libraries and modules, and finding what is in them."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Annotated, TypeVar

from cudaly.sim._api.entry import Current, UInt, entry
from cudaly.sim._base.console import explain
from cudaly.sim._base.status import BadHandle, DriverError, Status, require
from cudaly.sim._state.code import Function, Kernel, Library, Module
from cudaly.sim._state.driver import Caller
from cudaly.sim._state.images import BadImage, Image, read_image

T = TypeVar("T")

_LAZY_LOADING = 2
_WALL_TIME, _INFO_LOG, _ERROR_LOG = 2, 3, 5  # JIT options. The one after each log is its size.
_JIT_OPTIONS = range(64)
_LIBRARY_OPTIONS = range(2)


def look_up(table: Mapping[int, T], noun: str, handle: int) -> T:
    if handle not in table:
        raise BadHandle(Status.INVALID_HANDLE, noun, handle)
    return table[handle]


LibraryHandle = Annotated[Library, lambda caller, word: look_up(caller.driver.code.libraries, "library", word)]
KernelHandle = Annotated[Kernel, lambda caller, word: look_up(caller.driver.code.kernels, "kernel", word)]
ModuleHandle = Annotated[Module, lambda caller, word: look_up(caller.driver.code.modules, "module", word)]
FunctionHandle = Annotated[Function, lambda caller, word: look_up(caller.driver.code.functions, "function", word)]


def _named(table: Mapping[str, T], name: int) -> T:
    require(name)
    key = ctypes.string_at(name).decode(errors="replace")
    require(key in table, Status.NOT_FOUND)
    return table[key]


def _options(count: int, keys: int, values: int, known: range) -> dict[int, c_uint64]:
    """Each option's value, in place, since some are outputs."""
    require(not count or (keys and values))
    options = {c_int.from_address(keys + 4 * i).value: c_uint64.from_address(values + 8 * i) for i in range(count)}
    require(all(key in known for key in options))
    return options


def _write_log(options: dict[int, c_uint64], which: int, text: str) -> bool:
    """False if the caller left no room for it."""
    buffer, size = options.get(which), options.get(which + 1)
    if buffer is None or size is None or not buffer.value or not (room := size.value & 0xFFFF_FFFF):
        return False
    data = text.encode(errors="replace")[: room - 1]
    ctypes.memmove(buffer.value, data + b"\0", len(data) + 1)
    size.value = len(data)
    return True


def _compile(caller: Caller, address: int, options: dict[int, c_uint64], *, lazily: bool) -> Image:
    require(address)
    _write_log(options, _INFO_LOG, "")
    if _WALL_TIME in options:
        options[_WALL_TIME].value = 0
    try:
        image = read_image(caller.driver.memory.address_space, address)
        if image.error and not lazily:
            raise BadImage(Status.INVALID_PTX, image.error)
    except BadImage as error:
        if not _write_log(options, _ERROR_LOG, str(error)):
            explain(str(error))
        raise DriverError(error.status) from None
    _write_log(options, _ERROR_LOG, "\n".join(image.lacks.values()))
    return image


def _contents(path: int) -> ctypes.Array[ctypes.c_char]:
    require(path)
    try:
        with open(ctypes.string_at(path), "rb") as file:
            return ctypes.create_string_buffer(file.read())
    except OSError:
        raise DriverError(Status.FILE_NOT_FOUND) from None


def _list_handles(address: int, room: int, things: Sequence[Kernel | Function]) -> None:
    require(address)
    for index, thing in enumerate(things[:room]):
        c_uint64.from_address(address + 8 * index).value = thing.handle


@entry("cuLibraryLoadData")
def load_library(
    caller: Caller,
    handle: c_void_p,
    image: int,
    jit_keys: int,
    jit_values: int,
    jit_count: UInt,
    keys: int,
    values: int,
    count: UInt,
) -> None:
    _options(count, keys, values, _LIBRARY_OPTIONS)
    module = _compile(caller, image, _options(jit_count, jit_keys, jit_values, _JIT_OPTIONS), lazily=True)
    handle.value = caller.driver.code.load_library(module).handle


@entry("cuLibraryLoadFromFile")
def load_library_file(
    caller: Caller,
    handle: c_void_p,
    path: int,
    jit_keys: int,
    jit_values: int,
    jit_count: UInt,
    keys: int,
    values: int,
    count: UInt,
) -> None:
    image = _contents(path)
    load_library(caller, handle, ctypes.addressof(image), jit_keys, jit_values, jit_count, keys, values, count)


@entry("cuLibraryUnload")
def unload_library(caller: Caller, library: LibraryHandle) -> None:
    caller.driver.code.unload_library(library)


@entry("cuLibraryGetKernel")
def get_kernel(caller: Caller, handle: c_void_p, library: LibraryHandle, name: int) -> None:
    kernel = _named(library.kernels, name)
    library.compile(kernel.body.name)
    handle.value = kernel.handle


@entry("cuLibraryGetKernelCount")
def count_kernels(caller: Caller, count: c_uint, library: LibraryHandle) -> None:
    count.value = len(library.kernels)


@entry("cuLibraryEnumerateKernels")
def list_kernels(caller: Caller, handles: int, room: UInt, library: LibraryHandle) -> None:
    _list_handles(handles, room, list(library.kernels.values()))


@entry("cuLibraryGetModule")
def get_module(caller: Caller, context: Current, handle: c_void_p, library: LibraryHandle) -> None:
    handle.value = caller.driver.code.module_of(library, context).handle


@entry("cuLibraryGetGlobal")
def get_library_global(
    caller: Caller, context: Current, address: c_uint64 | None, size: c_size_t | None, library: LibraryHandle, name: int
) -> None:
    get_global(caller, address, size, caller.driver.code.module_of(library, context), name)


@entry("cuLibraryGetManaged")
def get_managed(
    caller: Caller, context: Current, address: c_uint64 | None, size: c_size_t | None, library: LibraryHandle, name: int
) -> None:
    require(_named(library.image.variables, name).is_managed, Status.NOT_FOUND)
    get_library_global(caller, context, address, size, library, name)


@entry("cuKernelGetFunction")
def get_kernel_function(caller: Caller, context: Current, handle: c_void_p, kernel: KernelHandle) -> None:
    handle.value = caller.driver.code.function_of(kernel, context).handle


@entry("cuKernelGetLibrary")
def get_kernel_library(caller: Caller, handle: c_void_p, kernel: KernelHandle) -> None:
    handle.value = kernel.library.handle


@entry("cuKernelGetName")
def get_kernel_name(caller: Caller, name: c_char_p, handle: int) -> None:
    require(handle)
    name.value = look_up(caller.driver.code.kernels, "kernel", handle).symbol


@entry("cuModuleLoadDataEx")
def load_module_with_options(
    caller: Caller, context: Current, handle: c_void_p, image: int, count: UInt, keys: int, values: int
) -> None:
    library = Library(_compile(caller, image, _options(count, keys, values, _JIT_OPTIONS), lazily=False))
    handle.value = caller.driver.code.module_of(library, context).handle


@entry("cuModuleLoadData", "cuModuleLoadFatBinary")
def load_module(caller: Caller, context: Current, handle: c_void_p, image: int) -> None:
    load_module_with_options(caller, context, handle, image, 0, 0, 0)


@entry("cuModuleLoad")
def load_module_file(caller: Caller, context: Current, handle: c_void_p, path: int) -> None:
    image = _contents(path)
    load_module(caller, context, handle, ctypes.addressof(image))


@entry("cuModuleUnload")
def unload_module(caller: Caller, module: ModuleHandle) -> None:
    require(module.library.handle not in caller.driver.code.libraries, Status.NOT_PERMITTED)
    caller.driver.code.unload_module(module)


@entry("cuModuleGetLoadingMode")
def get_loading_mode(caller: Caller, mode: c_int) -> None:
    mode.value = _LAZY_LOADING


@entry("cuModuleGetFunction")
def get_function(caller: Caller, handle: c_void_p, module: ModuleHandle, name: int) -> None:
    function = _named(module.functions, name)
    module.library.compile(function.kernel.body.name)
    handle.value = function.handle


@entry("cuModuleGetFunctionCount")
def count_functions(caller: Caller, count: c_uint, module: ModuleHandle) -> None:
    count.value = len(module.functions)


@entry("cuModuleEnumerateFunctions")
def list_functions(caller: Caller, handles: int, room: UInt, module: ModuleHandle) -> None:
    _list_handles(handles, room, list(module.functions.values()))


@entry("cuModuleGetGlobal_v2")
def get_global(
    caller: Caller, address: c_uint64 | None, size: c_size_t | None, module: ModuleHandle, name: int
) -> None:
    require(address is not None or size is not None)
    variable = _named(module.variables, name)
    if address is not None:
        address.value = variable.address
    if size is not None:
        size.value = variable.size


@entry("cuFuncGetModule")
def get_function_module(caller: Caller, handle: c_void_p, function: FunctionHandle) -> None:
    handle.value = function.module.handle


@entry("cuFuncGetName")
def get_function_name(caller: Caller, name: c_char_p, handle: int) -> None:
    require(handle)
    name.value = look_up(caller.driver.code.functions, "function", handle).kernel.symbol
