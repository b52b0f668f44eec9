"""Runs the CUDA build of PyTorch on the simulator.

torch's own kernels cannot run here: its binaries hold no PTX, and NVIDIA's runtime needs the driver's private tables.
But races come from streams, events and the reuse of memory, and not from arithmetic. So the two are parted:

- torch's real allocators, streams, events, copies and graphs run over a small runtime of ours (`runtime.c`).
- Each operator gets a Python kernel (`kernel.py`), which queues an operation with the bytes that it reads and writes
  (`operations.py`). When the work graph demands it, torch's CPU kernel computes it on that same memory.

This module only waits for `import torch`, so that a program without it pays nothing.
"""

import os
import sys
from functools import partial
from types import ModuleType

from cudaly.sim._base.imports import after_import
from cudaly.sim._machine import Machine

IMPORTED_TOO_EARLY = (
    "torch was imported before the simulator started, so it cannot use simulated GPUs. Call sim.start() before "
    "`import torch`, or run the program with `cudaly sim` or `pytest --cudaly-sim=N`."
)


def is_imported() -> bool:
    """Whether a CUDA build is."""
    return _is_cuda_build(sys.modules.get("torch"))


def prepare(machine: Machine) -> None:
    if is_imported():
        from cudaly.sim._torch.internals import refuse_cuda

        refuse_cuda(IMPORTED_TOO_EARLY)
    else:
        after_import("torch", partial(_install, machine), before=_load_runtime)


def _is_cuda_build(torch: ModuleType | None) -> bool:
    return any(os.path.exists(os.path.join(each, "lib", "libc10_cuda.so")) for each in getattr(torch, "__path__", ()))


def _load_runtime(torch: ModuleType) -> None:
    """torch's libraries bind to it as they load."""
    if _is_cuda_build(torch):
        from cudaly.sim._torch import runtime

        runtime.library()


def _install(machine: Machine, torch: ModuleType) -> None:
    if _is_cuda_build(torch):
        from cudaly.sim._torch.installing import install

        install(machine)
