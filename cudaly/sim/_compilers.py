"""Has Triton and numba-cuda build cubins that the simulator can run: those with line information, which keep PTX."""

import functools
import os
from types import ModuleType

from cudaly.sim._base.imports import after_import
from cudaly.sim._native import shim


def prepare_compilers() -> None:
    _prepare_triton()
    after_import("numba.cuda.cudadrv.driver", _prepare_numba)


def _prepare_triton() -> None:
    """Triton adds line information unasked. Child processes, which compile for it, need these variables too."""
    # Triton only links against this folder. What it builds asks for the driver by name, so it suits a real one too.
    os.environ.setdefault("TRITON_LIBCUDA_PATH", os.path.dirname(shim.PATH))
    # Autotuners keep their choices in these caches, and a real GPU must not get choices made by simulated times.
    caches = os.path.join(os.environ.get("TRITON_HOME") or os.path.expanduser("~"), ".triton", "simulated")
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(caches, "cache"))
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", os.path.join(caches, "inductor"))
    os.environ.setdefault("TORCHINDUCTOR_USE_EXPERIMENTAL_BENCHMARKER", "0")  # so that it times with do_bench too
    after_import("triton.testing", _shorten_benchmarks)


def _shorten_benchmarks(testing: ModuleType) -> None:
    """Autotuners repeat a kernel for 125 ms of the device's time, which would take the simulator minutes."""
    if do_bench := vars(testing).get("do_bench"):

        @functools.wraps(do_bench)
        def briefly(fn: object, warmup: object = 0, rep: object = 0, *more: object, **options: object) -> object:
            return do_bench(fn, 0, 0, *more, **options)

        vars(testing)["do_bench"] = briefly


def _prepare_numba(driver: ModuleType) -> None:
    """Adds cuda.core's option `lineinfo` to each link, which changes no instruction.

    numba-cuda's one setting that keeps the PTX is NUMBA_CUDA_DEBUGINFO. That will not do: it changes what kernels
    compute, and waits after each launch, which hides every race.
    """
    names = vars(driver)
    if make_options := names.get("LinkerOptions"):
        names["LinkerOptions"] = lambda **options: make_options(**options | {"lineinfo": True})
