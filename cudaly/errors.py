"""The exceptions that cudaly raises. Each says what was being done, to which object, and what to do next."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cudaly._later import Device

__all__ = [
    "CudaError",
    "CudaUnavailableError",
    "InvalidDeviceError",
    "OutOfMemoryError",
    "FatalDeviceError",
    "ForkError",
    "ClosedError",
    "CaptureError",
    "CompileError",
    "ProcessLostError",
]


class CudaError(RuntimeError):
    """The base of cudaly's errors."""

    code: int | None
    """The driver's status, or `None` if cudaly detected the error itself."""

    name: str
    """The driver's name for the status, such as `CUDA_ERROR_INVALID_VALUE`. With no status, the name of the class."""

    _device: Device | tuple[type[Device], str] | None = None  # after pickling, the class and a UUID

    def __init__(
        self, message: str = "", code: int | None = None, name: str | None = None, device: Device | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.name = name or type(self).__name__
        self._device = device

    @property
    def device(self) -> Device | None:
        """The GPU on which it went wrong, or `None` if it concerns no one GPU that this process can see."""
        if not isinstance(self._device, tuple):
            return self._device
        look_up, uuid = self._device
        try:
            return look_up(uuid)
        except CudaError:
            return None

    def __reduce__(self) -> tuple[object, ...]:
        """A `Device` could be loaded only where it is visible, and would start the driver there."""
        device = self._device
        lookup = device if device is None or isinstance(device, tuple) else (type(device), device.uuid)
        return type(self), self.args, vars(self) | {"_device": lookup}


class CudaUnavailableError(CudaError):
    """There is no driver or no GPU, or the driver is too old."""


class InvalidDeviceError(CudaError, ValueError):
    """The device does not exist, or is not the one that the operation needs."""


class OutOfMemoryError(CudaError, MemoryError):
    """Device or pinned memory ran out. The program can go on."""


class FatalDeviceError(CudaError):
    """Work on the GPU faulted. The driver cannot recover, so the process must be restarted."""


class ForkError(CudaError):
    """CUDA was used in a process that was forked after the driver had started."""


class ClosedError(CudaError):
    """An object was used after its `close()`."""


class CaptureError(CudaError):
    """A call is not allowed while a graph is being captured, or the capture failed."""


class CompileError(CudaError):
    """A kernel did not compile or load, or differs from its declaration."""


class ProcessLostError(CudaError):
    """A process at one end of a channel of `cudaly.ipc` ended without closing it."""
