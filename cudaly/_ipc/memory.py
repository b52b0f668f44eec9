"""Device memory that a file descriptor keeps alive, and its mappings in this process."""

import functools
from typing import NamedTuple

import numpy as np

from cudaly._array.views.layout import c_strides
from cudaly._array.views.view import View, view_over
from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.contexts.handle import Handle
from cudaly._core.devices.device import Device, devices
from cudaly._core.devices.properties import DeviceAttribute
from cudaly._core.sync import backlog
from cudaly._driver import status, virtual_memory
from cudaly._ipc.inheritance import Descriptor
from cudaly._memory import deferred, pools
from cudaly._memory.memory import borrow_memory
from cudaly._memory.pool_handle import default_pool
from cudaly.errors import CudaError, InvalidDeviceError, OutOfMemoryError

_ALIGNMENT = 512  # of each array, as of the driver's own allocations
_NEEDED = (
    DeviceAttribute.VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
    DeviceAttribute.HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
)


class Layout(NamedTuple):
    """Equal arrays side by side, since the driver allocates in units of megabytes."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    nbytes: int  # of one
    slots: int  # how many there are
    uuid: str  # of the GPU, which each process may number differently

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)} on {self.uuid}"

    @property
    def pitch(self) -> int:
        return self.nbytes + -self.nbytes % _ALIGNMENT

    def device(self) -> Device:
        for device in devices():
            if device.uuid == self.uuid:
                return device
        raise InvalidDeviceError(
            f"The shared memory is on {self.uuid}, which this process cannot see. Add it to CUDA_VISIBLE_DEVICES."
        )


class _Physical(Handle):
    """It is needed only until the memory has been exported or mapped."""

    def __init__(self, context: Context) -> None:
        self.prepare(context)

    def __str__(self) -> str:
        return f"shared memory on {self.context}"

    def destroy(self) -> None:
        virtual_memory.release_physical(self, self.value)


class Mapping(Handle):
    def __init__(self, context: Context, descriptor: Descriptor, nbytes: int, writable: bool) -> None:
        self.prepare(context)
        self._nbytes = nbytes
        self._is_mapped = False
        physical = _Physical(context)
        try:
            with ContextGuard(context):
                physical.own(virtual_memory.import_physical(self, descriptor.number))
                granule = virtual_memory.granularity(self, context.index)
                self.own(virtual_memory.reserve_addresses(self, nbytes, granule))
                virtual_memory.map_physical(self, self.value, nbytes, physical.value)
                self._is_mapped = True
                virtual_memory.set_access(self, self.value, nbytes, context.index, writable)
        finally:
            del physical  # which a traceback would keep

    def __str__(self) -> str:
        return f"shared memory on {self.context}"

    def destroy(self) -> None:
        """Unmapping may wait for the whole device."""
        unmap = functools.partial(_unmap, self.context, self.value, self._nbytes, self._is_mapped)
        backlog.of(self.context).add(self.value, unmap)

    def view(self, layout: Layout, position: int, readonly: bool) -> View:
        """One of the arrays. It keeps the mapping until its last use has finished."""
        start = self.value + position * layout.pitch
        memory = borrow_memory(self.context, start, start + layout.nbytes, self, shared=False)
        strides = c_strides(layout.shape, layout.dtype.itemsize)
        return view_over(memory, start, layout.shape, strides, layout.dtype, readonly)


class SharedMemory:
    """Room for some arrays. It lasts until no process has a copy of this, or an array over it."""

    def __init__(self, descriptor: Descriptor, nbytes: int) -> None:
        self._descriptor = descriptor
        self._nbytes = nbytes

    def map(self, context: Context, writable: bool) -> Mapping:
        return Mapping(context, self._descriptor, self._nbytes, writable)


def allocate(device: Device, nbytes: int) -> SharedMemory:
    if not all(map(device.attribute, _NEEDED)):
        raise _unsupported(device)
    unmap_dropped(device._context)
    try:
        try:
            return _allocate(device._context, nbytes)
        except OutOfMemoryError:
            pools.reclaim(device._context)
            return _allocate(device._context, nbytes)
    except OutOfMemoryError:
        raise pools.out_of_memory(default_pool(device.index), nbytes) from None
    except CudaError as error:
        if error.code == status.NOT_SUPPORTED:
            raise _unsupported(device) from error
        raise


def unmap_dropped(context: Context) -> None:
    """On a busy device it is left to a helper thread."""
    deferred.collect()
    backlog.of(context).work_off()


def _allocate(context: Context, nbytes: int) -> SharedMemory:
    physical = _Physical(context)
    try:
        with ContextGuard(context):
            granule = virtual_memory.granularity(physical, context.index)
            size = max(nbytes + -nbytes % granule, granule)
            physical.own(virtual_memory.create_physical(physical, context.index, size))
            return SharedMemory(Descriptor(virtual_memory.export_physical(physical, physical.value)), size)
    finally:
        del physical


def _unmap(context: Context, pointer: int, nbytes: int, is_mapped: bool) -> None:
    subject = f"shared memory on {context}"
    if is_mapped:
        backlog.make(context, virtual_memory.unmap, subject, pointer, nbytes)
    backlog.make(context, virtual_memory.free_addresses, subject, pointer, nbytes)


def _unsupported(device: Device) -> CudaError:
    return CudaError(
        f"Cannot share memory of {device} with other processes: it lacks virtual memory management with file "
        "descriptors. Use another GPU or driver, or pass host arrays between the processes.",
        status.NOT_SUPPORTED,
        "CUDA_ERROR_NOT_SUPPORTED",
        device,
    )
