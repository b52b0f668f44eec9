"""Loads the library that `runtime.c` and `mutexes.c` make, and wraps it with types."""

import ctypes
import os
from functools import cache

from cudaly.errors import CudaUnavailableError
from cudaly.sim._machine import Live
from cudaly.sim._native.shim import SONAME

PATH = os.path.join(os.path.dirname(__file__), "libcudaly_runtime.so.1")
ROW = -2  # under which it calls Python through the driver's bridge

_CALL_THE_DRIVER = ("libc10_cuda.so", "libtorch_cuda.so", "libtorch_python.so")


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


def release_gil_in_mutexes() -> None:
    """Call it once torch's libraries are loaded."""
    for name in _CALL_THE_DRIVER:
        handle = ctypes.CDLL(name, mode=os.RTLD_NOLOAD)._handle
        if not library().cudaly_runtime_redirect_mutexes(ctypes.c_void_p(handle)):
            raise OSError(f"{name} does not import pthread_mutex_lock, so threads could deadlock")


def live() -> Live:
    """The streams, events and pinned blocks that were made through it."""
    streams, events, pinned = (ctypes.c_long * 3).in_dll(library(), "cudaly_runtime_live")
    return Live(streams=streams, events=events, pinned=pinned)
