"""Starts the one machine that a process can have."""

import os
import threading

from cudaly.errors import CudaError, CudaUnavailableError
from cudaly.sim import _torch
from cudaly.sim._compilers import prepare_compilers
from cudaly.sim._machine import Machine, integer
from cudaly.sim._native.shim import Shim
from cudaly.sim._state.driver import Driver, Settings

MAX_DEVICES = 16
OLDEST_MAJOR = 12  # cuda-python cannot load an older driver

_machine: Machine | None = None
_starting = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release)


def start(
    devices: int = 2,
    memory: int = 16 << 30,
    driver_version: tuple[int, int] = (13, 0),
    peer_access: bool = True,
    memory_pools: bool = True,
    step_limit: int | None = None,
    mig: bool = False,
    virtual_memory: bool = True,
) -> Machine:
    """Make the simulator this process's driver. Call it once, before the first driver call and before importing torch.

    Args:
        devices: The number of GPUs, from 1 to 16. `CUDA_VISIBLE_DEVICES` chooses among them as usual.
        memory: The bytes of memory on each.
        driver_version: The CUDA version, 12.0 or later. Entry points that came after it are missing.
        peer_access: Whether the GPUs can reach each other's memory.
        memory_pools: Whether the GPUs have stream-ordered allocation.
        step_limit: The first value of `Machine.step_limit`, if not the default.
        mig: Whether each device is a MIG instance: half of a GPU, with a UUID of its own.
        virtual_memory: Whether the GPUs have virtual memory management, which `cudaly.ipc` needs.
    """
    global _machine
    switches = {"peer_access": peer_access, "memory_pools": memory_pools, "mig": mig, "virtual_memory": virtual_memory}
    for name, switch in switches.items():
        if not isinstance(switch, bool):
            raise TypeError(f"{name} must be True or False, not {switch!r}.")
    settings = Settings(
        integer("devices", devices, 1, MAX_DEVICES),
        integer("memory", memory, 1, 1 << 48),
        _version_number(driver_version),
        **switches,
    )
    if step_limit is not None:
        step_limit = integer("step_limit", step_limit, 1)
    with _starting:
        if _machine is not None:
            raise CudaError(
                "The simulator is already running, and cannot restart because libraries keep its handles. "
                "Use sim.current(), or a fresh process for other settings."
            )
        # A program that only names CUDALY_SIM may use torch for its CPU. It is told when torch asks for a GPU.
        if _torch.is_imported() and "CUDALY_SIM" not in os.environ:
            raise CudaUnavailableError(_torch.IMPORTED_TOO_EARLY)
        machine = Machine()
        machine._attach(Driver(Shim(), settings, step_limit))
        _machine = machine
        prepare_compilers()
        _torch.prepare(machine)
        return _machine


def current() -> Machine | None:
    """The running machine, or `None`. If `CUDALY_SIM=N` is set and none is running, this starts one of N devices."""
    if _machine is not None or not (setting := os.environ.get("CUDALY_SIM", "").strip()):
        return _machine
    if not (setting.isdecimal() and 1 <= int(setting) <= MAX_DEVICES):
        raise CudaUnavailableError(
            f"CUDALY_SIM is {setting!r}. Set it to a number of simulated devices from 1 to {MAX_DEVICES}, "
            "or unset it to use the real driver."
        )
    with _starting:
        return _machine or start(int(setting))


def _version_number(version: object) -> int:
    if not isinstance(version, (tuple, list)) or len(version) != 2:
        raise TypeError(f"driver_version must be a pair such as (12, 8), not {version!r}.")
    major = integer("The major driver_version", version[0], OLDEST_MAJOR, 99)
    return 1000 * major + 10 * integer("The minor driver_version", version[1], 0, 99)
