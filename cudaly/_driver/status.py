"""Turns a driver status into an exception that says what failed, on which object, and what to do."""

import sys
from collections.abc import Callable

from cudaly.errors import (
    CaptureError,
    CudaError,
    CudaUnavailableError,
    FatalDeviceError,
    ForkError,
    InvalidDeviceError,
    OutOfMemoryError,
)

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NOT_INITIALIZED = 3
DEINITIALIZED = 4
STUB_LIBRARY = 34
INSUFFICIENT_DRIVER = 35
NO_DEVICE = 100
INVALID_DEVICE = 101
INVALID_CONTEXT = 201
PEER_ACCESS_UNSUPPORTED = 217
INVALID_PTX = 218
NOT_FOUND = 500
NOT_READY = 600
PEER_ACCESS_ALREADY_ENABLED = 704
CONTEXT_IS_DESTROYED = 709
TOO_MANY_PEERS = 711
HOST_MEMORY_ALREADY_REGISTERED = 712
NOT_PERMITTED = 800
NOT_SUPPORTED = 801
SYSTEM_DRIVER_MISMATCH = 803
COMPAT_NOT_SUPPORTED_ON_DEVICE = 804
_STREAM_CAPTURE_IMPLICIT = 906

CURRENT_CONTEXT = "the current context"
FORK_FIX = (
    "CUDA does not survive a fork. Start workers with the 'spawn' method, as in "
    "multiprocessing.get_context('spawn'), or fork before the first CUDA call."
)
SIMULATOR_HINT = "To run without a GPU, ask for the simulator: set CUDALY_SIM=2, or call cudaly.sim.start() first."

# The driver repeats these for all later work. It does not say so of 214 and 220 (memory and link faults that
# cannot be corrected), but no result can be trusted after one.
_STICKY = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})

# Why there is no GPU to be had. Most of these come while the driver starts, but any call may return them.
_UNAVAILABLE = {
    STUB_LIBRARY: "The CUDA toolkit's stub was loaded. Take its 'stubs' folder off the library path.",
    INSUFFICIENT_DRIVER: "Install a newer NVIDIA driver.",
    46: "The GPU is in exclusive or prohibited mode. See `nvidia-smi -q -d COMPUTE`.",
    NO_DEVICE: f"No GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES. {SIMULATOR_HINT}",
    802: "The system is not ready. Check that NVIDIA's services, such as Fabric Manager, run.",
    SYSTEM_DRIVER_MISMATCH: "The driver's library and kernel module do not match. Reboot, or reinstall the "
    "NVIDIA driver.",
    COMPAT_NOT_SUPPORTED_ON_DEVICE: "Remove the CUDA forward-compatibility package, which this GPU cannot use.",
}
_STARTING = frozenset({"cuDriverGetVersion", "cuInit", "cuDeviceGetCount"})
START_FIXES = {
    **_UNAVAILABLE,
    OUT_OF_MEMORY: "The driver could not reserve its address space. Lift any limit on virtual memory (`ulimit -v`).",
    INVALID_DEVICE: "The driver refuses the list of GPUs, as when CUDA_VISIBLE_DEVICES names one twice. Unset that "
    "variable, or list GPUs that `nvidia-smi -L` shows, once each.",
}
"""What a status means when the driver does not start. There is no device or work yet for other advice to be about."""

_KINDS: dict[int, tuple[type[CudaError], str]] = {
    OUT_OF_MEMORY: (OutOfMemoryError, "Free some memory on the device, or use another one."),
    DEINITIALIZED: (CudaError, "The driver is shutting down. Finish GPU work before the process exits."),
    INVALID_DEVICE: (InvalidDeviceError, "Choose one of cudaly.devices()."),
    INVALID_CONTEXT: (CudaError, "The context is not valid here. Another library may have destroyed it."),
    PEER_ACCESS_UNSUPPORTED: (CudaError, "Check Device.can_access_peer() first."),
    400: (CudaError, "Another library may have destroyed the object or its context. Create a new one."),
    701: (CudaError, "The kernel needs too many registers for this block. Use fewer threads in a block."),
    CONTEXT_IS_DESTROYED: (CudaError, "Another library has reset the device. Restart the process."),
    TOO_MANY_PEERS: (CudaError, "The device has as many peers as it can have. Enable fewer."),
    NOT_PERMITTED: (CudaError, "A driver callback may not call CUDA. Use Stream.when_done() instead."),
    NOT_SUPPORTED: (CudaError, "This driver or GPU lacks the feature. Try a newer driver."),
    **{code: (CudaUnavailableError, fix) for code, fix in _UNAVAILABLE.items()},
    **dict.fromkeys(
        range(900, 909), (CaptureError, "This call, or an earlier one by another library, cannot be captured.")
    ),
}
_OTHER = (CudaError, "Earlier work on the device may be the cause. Run `cudaly check` to test the installation.")

_ACTIONS = {
    "cuCtxEnablePeerAccess": "enable peer access for",
    "cuCtxGetCurrent": "read",
    "cuCtxGetDevice": "find the device of",
    "cuCtxRecordEvent": "wait for",
    "cuCtxSetCurrent": "change",
    "cuCtxSynchronize": "wait for",
    "cuDevicePrimaryCtxRetain": "create a context on",
    "cuEventCreate": "create an event on",
    "cuEventDestroy": "free",
    "cuEventElapsedTime": "read the time since",
    "cuEventRecord": "record an event on",
    "cuEventSynchronize": "wait for",
    "cuGraphDestroy": "free",
    "cuGraphExecDestroy": "free",
    "cuGraphInstantiate": "instantiate",
    "cuGraphLaunch": "replay",
    "cuInit": "start",
    "cuIpcGetEventHandle": "export",
    "cuIpcOpenEventHandle": "open another process's event on",
    "cuKernelGetFunction": "load",
    "cuKernelSetAttribute": "allow more shared memory for",
    "cuLaunchKernel": "launch",
    "cuLaunchKernelEx": "launch",
    "cuLibraryGetKernel": "find",
    "cuLibraryLoadData": "load",
    "cuLibraryUnload": "unload",
    **dict.fromkeys(("cuMemAddressReserve", "cuMemImportFromShareableHandle", "cuMemMap", "cuMemSetAccess"), "map"),
    **dict.fromkeys(("cuMemAddressFree", "cuMemRelease", "cuMemUnmap"), "free"),
    "cuMemAlloc": "allocate memory on",
    "cuMemAllocFromPoolAsync": "allocate memory on",
    "cuMemCreate": "allocate",
    "cuMemExportToShareableHandle": "export",
    "cuMemFree": "free",
    "cuMemFreeAsync": "free",
    "cuMemFreeHost": "free",
    "cuMemHostAlloc": "allocate",
    "cuMemHostRegister": "pin",
    "cuMemHostUnregister": "unpin",
    "cuMemPoolCreate": "create a memory pool on",
    "cuMemPoolDestroy": "free",
    "cuMemPoolSetAccess": "give a peer access to",
    "cuMemPoolSetAttribute": "configure",
    "cuMemPoolTrimTo": "trim",
    **dict.fromkeys(("cuMemcpyAsync", "cuMemcpy2DAsync", "cuMemcpyPeerAsync"), "queue a copy on"),
    **{f"cuMemset{form}D{bits}Async": "queue a fill on" for form in ("", "D2") for bits in (8, 16, 32)},
    "cuStreamBeginCapture": "begin a capture on",
    "cuStreamCreateWithPriority": "create a stream on",
    "cuStreamDestroy": "free",
    "cuStreamEndCapture": "finish the capture on",
    "cuStreamSynchronize": "wait for",
    "cuStreamWaitEvent": "queue a wait on",
    "cuThreadExchangeStreamCaptureMode": "set the capture mode for a call on",
}

note_device: list[Callable[[CudaError, object], None]] = []
"""Tells an error the device of its subject, which this layer does not know."""

_first_fault: str | None = None


def failure(code: int, entry_point: str, subject: object) -> CudaError:
    """The exception for a call of `entry_point`, made for `subject`, that returned the status `code`."""
    error = _failure(code, entry_point, subject)
    for note in note_device:
        note(error, subject)
    return error


def _failure(code: int, entry_point: str, subject: object) -> CudaError:
    global _first_fault
    name = _name(code)
    what = describe(code, entry_point, subject)
    if code == NOT_INITIALIZED and entry_point == "cuInit":
        return ForkError(f"{what} That happens when the parent process had started CUDA. {FORK_FIX}", code, name)
    if entry_point in _STARTING:
        if code in START_FIXES:
            return CudaUnavailableError(f"{what} {START_FIXES[code]}", code, name)
        # The machine may well have GPUs, so this must not pass for a count of zero.
        return CudaError(f"{what} Run `cudaly doctor`, which looks for the cause.", code, name)
    if code in _STICKY:
        fix = "Work on the GPU has faulted, and the driver cannot recover: restart the process."
        if _first_fault is None:
            _first_fault = what
            return FatalDeviceError(f"{what} {fix} compute-sanitizer can find the work at fault.", code, name)
        return FatalDeviceError(f"{what} {fix} The first fault: {_first_fault}", code, name)
    kind, fix = _KINDS.get(code, _OTHER)
    return kind(f"{what} {fix}", code, name)


def is_sticky(code: int) -> bool:
    return code in _STICKY


def means_capturing(code: int, subject: object) -> bool:
    """For a failure of `cuStreamIsCapturing`. A fault is left for the next call to report."""
    if code != _STREAM_CAPTURE_IMPLICIT and code not in _STICKY:
        raise failure(code, "cuStreamIsCapturing", subject)
    return code == _STREAM_CAPTURE_IMPLICIT


def raise_unless_second(error: CudaError) -> None:
    """Raise a failure of clean-up, or add it as a note to an exception that cudaly is already handling."""
    first = sys.exception()
    handler = None if first is None or first.__traceback__ is None else first.__traceback__.tb_frame
    if first is None or handler is None or not handler.f_globals.get("__name__", "").startswith("cudaly."):
        raise error
    first.add_note(f"Cleaning up failed too: {error}")


def describe(code: int, entry_point: str, subject: object) -> str:
    return f"{attempt(entry_point, subject)}: {entry_point} returned {_name(code)} ({code})."


def attempt(entry_point: str, subject: object) -> str:
    return f"Could not {_ACTIONS.get(entry_point, 'query')} {subject}"


def _name(code: int) -> str:
    from cuda.bindings.driver import CUresult

    try:
        return CUresult(code).name
    except ValueError:  # the driver is newer than the bindings
        return f"CUDA_ERROR_{code}"
