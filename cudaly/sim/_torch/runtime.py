"""Loads the library that the C files in this folder make, and wraps it with types."""

import ctypes
import os
import sys
from functools import cache
from types import CodeType

from cudaly.errors import CudaUnavailableError
from cudaly.sim._machine import Live
from cudaly.sim._native.shim import SONAME

PATH = os.path.join(os.path.dirname(__file__), "libcudaly_runtime.so.1")
ROW = -2  # under which it calls Python through the driver's bridge

_TORCH = ("libc10_cuda.so", "libtorch_cuda.so", "libtorch_python.so")
_ReadStacks = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)

Stack = list[tuple[CodeType, int]]  # the code and line of each call, innermost first


@cache
def library() -> ctypes.CDLL:
    driver = ctypes.CDLL(SONAME, mode=os.RTLD_NOLOAD | os.RTLD_GLOBAL)
    try:
        runtime = ctypes.CDLL(PATH, mode=os.RTLD_GLOBAL)
    except OSError as error:
        raise CudaUnavailableError(
            f"The simulator's runtime for torch does not load ({error}). Install cudaly again."
        ) from error
    ctypes.c_int.in_dll(driver, "cudaly_sim_has_runtime").value = True
    return runtime


def stacks() -> dict[int, Stack]:
    """The calls that each thread is in."""
    found: dict[int, Stack] = _ReadStacks(("cudaly_runtime_stacks", library()))(sys._current_frames)
    return found


def release_gil_in_mutexes() -> None:
    """Call it once torch's libraries are loaded."""
    runtime, (allocator, operators, bindings) = library(), (ctypes.CDLL(each, os.RTLD_NOLOAD) for each in _TORCH)
    usual_guard = ctypes.cast(allocator["__cxa_guard_acquire"], ctypes.c_void_p)
    ctypes.c_void_p.in_dll(runtime, "cudaly_runtime_usual_guard").value = usual_guard.value
    for symbol, replacement, importers in (
        (b"pthread_mutex_lock", runtime.cudaly_runtime_lock, (allocator, operators, bindings)),
        (b"__cxa_guard_acquire", runtime.cudaly_runtime_guard, (allocator, operators)),  # these never rely on the GIL
    ):
        for importer in importers:
            if not runtime.cudaly_runtime_redirect(ctypes.c_void_p(importer._handle), symbol, replacement):
                raise OSError(f"{importer._name} does not import {symbol.decode()}, so threads could deadlock")


def live() -> Live:
    """The streams, events and pinned blocks that were made through it."""
    streams, events, pinned = (ctypes.c_long * 3).in_dll(library(), "cudaly_runtime_live")
    return Live(streams=streams, events=events, pinned=pinned)
