"""Typed CUDA devices, streams, events, arrays, kernels and graphs. Importing this does not start the driver.

Start with `to_device`, `Stream` and `cudaly.kernels.kernel`. With no GPU, run your program under `cudaly sim`.

PYTEST_DONT_REWRITE: the package may be imported before pytest loads its plugin.
"""

import importlib
from typing import TYPE_CHECKING

from cudaly import _gil as _gil  # before any compiled module
from cudaly import protocols
from cudaly._core.devices.device import Device, current_device, devices, set_device, synchronize
from cudaly._core.devices.local_rank import local_device
from cudaly._core.devices.locate import get_device
from cudaly._core.devices.properties import ComputeCapability, DeviceAttribute, DeviceProperties, MemoryInfo
from cudaly._core.devices.system import device_count, driver_version, is_available, is_initialized
from cudaly._core.streams.context_managers import device, device_of, on_own_device, stream
from cudaly._core.streams.event import Event
from cudaly._core.streams.share_stream import share_stream
from cudaly._core.streams.stream import Stream, current_stream, default_stream, set_stream
from cudaly._core.streams.timer import Timer, timer
from cudaly.errors import (
    CaptureError,
    ClosedError,
    CompileError,
    CudaError,
    CudaUnavailableError,
    FatalDeviceError,
    ForkError,
    InvalidDeviceError,
    OutOfMemoryError,
)
from cudaly.protocols import ArrayLike, DeviceLike, StreamLike

if TYPE_CHECKING:
    from cudaly import errors as errors
    from cudaly import guards as guards
    from cudaly import ipc as ipc
    from cudaly import kernels as kernels
    from cudaly import monitor as monitor
    from cudaly import nvtx as nvtx
    from cudaly import sim as sim
    from cudaly._array.all_reduce import all_reduce
    from cudaly._array.array import DeviceArray
    from cudaly._array.creation import asarray, broadcast, empty, full, gather, ones, scatter, to_device, zeros
    from cudaly._array.empty_async import empty_async
    from cudaly._array.from_pointer import from_pointer
    from cudaly._array.like import empty_like, full_like, ones_like, zeros_like
    from cudaly._array.pinned import mapped, pin, pinned_empty
    from cudaly._array.using import using
    from cudaly._graphs.capture import capture
    from cudaly._graphs.graph import Graph
    from cudaly._graphs.graphed.decorator import Graphed, graphed
    from cudaly._memory.pools import MemoryPool, MemoryStats, empty_cache, memory_stats, reset_peak_memory_stats
    from cudaly._memory.sources import set_allocator
    from cudaly._memory.tracing import Allocation, MemoryTrace, trace_memory
else:
    # These need NumPy, which is slow to import, so they load on first use.
    _LAZY = {
        "_array.all_reduce": "all_reduce",
        "_array.array": "DeviceArray",
        "_array.creation": "asarray broadcast empty full gather ones scatter to_device zeros",
        "_array.empty_async": "empty_async",
        "_array.from_pointer": "from_pointer",
        "_array.like": "empty_like full_like ones_like zeros_like",
        "_array.pinned": "mapped pin pinned_empty",
        "_array.using": "using",
        "_graphs.capture": "capture",
        "_graphs.graph": "Graph",
        "_graphs.graphed.decorator": "Graphed graphed",
        "_memory.pools": "MemoryPool MemoryStats empty_cache memory_stats reset_peak_memory_stats",
        "_memory.sources": "set_allocator",
        "_memory.tracing": "Allocation MemoryTrace trace_memory",
    }
    # Not in `__all__`, so that `import *` does not load them.
    _LAZY_MODULES = ("guards", "ipc", "kernels", "monitor", "nvtx", "sim")

    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return importlib.import_module(f"cudaly.{name}")
        for module, names in _LAZY.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"cudaly.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'cudaly' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, *_LAZY_MODULES})


__version__ = "0.1.0"

__all__ = [
    # Devices
    "is_available",
    "is_initialized",
    "device_count",
    "devices",
    "driver_version",
    "current_device",
    "set_device",
    "local_device",
    "device",
    "device_of",
    "get_device",
    "on_own_device",
    "synchronize",
    "Device",
    "DeviceAttribute",
    "DeviceLike",
    "DeviceProperties",
    "ComputeCapability",
    "MemoryInfo",
    # Streams and events
    "current_stream",
    "default_stream",
    "set_stream",
    "stream",
    "share_stream",
    "using",
    "timer",
    "Stream",
    "StreamLike",
    "Event",
    "Timer",
    # Memory and arrays
    "empty",
    "empty_async",
    "zeros",
    "ones",
    "full",
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "to_device",
    "asarray",
    "from_pointer",
    "pinned_empty",
    "pin",
    "mapped",
    "broadcast",
    "scatter",
    "gather",
    "all_reduce",
    "memory_stats",
    "reset_peak_memory_stats",
    "empty_cache",
    "trace_memory",
    "DeviceArray",
    "ArrayLike",
    "set_allocator",
    "MemoryPool",
    "MemoryStats",
    "MemoryTrace",
    "Allocation",
    # Graphs
    "capture",
    "graphed",
    "Graph",
    "Graphed",
    # Errors
    "CudaError",
    "CudaUnavailableError",
    "InvalidDeviceError",
    "OutOfMemoryError",
    "FatalDeviceError",
    "ForkError",
    "ClosedError",
    "CaptureError",
    "CompileError",
    # Modules
    "protocols",
]
