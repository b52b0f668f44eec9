"""The hottest driver calls, through the bindings. Compiled code inlines calls.pxd instead: keep the two alike.

`subject` is the object that an error will name.
"""

import ctypes
from collections.abc import Callable

from cudaly._driver import interrupts, kernels, memory, status
from cudaly._driver.loader import call, commit, create, cuda
from cudaly.errors import CudaError

_UNCHANGED = -1


def get_context() -> int:
    return int(call(status.CURRENT_CONTEXT, cuda.cuCtxGetCurrent)[0])


def set_context(context: int) -> None:
    call(status.CURRENT_CONTEXT, cuda.cuCtxSetCurrent, context)


@interrupts.finished
def restore(context: int) -> None:
    """Make `context` current again, or none for 0."""
    error = _try_restore(context)
    if error is not None:
        _try_restore(context)  # most calls can report a fault that is not their own, so this may yet work
        status.raise_unless_second(error)


def enter(context: int) -> int:
    """Make `context` current for the length of a call, and return what `leave` needs to undo that."""
    previous = get_context()
    if previous == context:
        return _UNCHANGED
    try:
        set_context(context)
    except BaseException:
        _try_restore(previous)
        raise
    return previous


@interrupts.begun
def leave(previous: int) -> None:
    if previous != _UNCHANGED:
        restore(previous)


def context_device() -> int:
    return int(call(status.CURRENT_CONTEXT, cuda.cuCtxGetDevice)[0])


def stream_create(subject: object, flags: int, priority: int) -> int:
    return create(subject, cuda.cuStreamCreateWithPriority, flags, priority)


def stream_destroy(subject: object, stream: int) -> None:
    commit(subject, cuda.cuStreamDestroy, stream)


def stream_query(subject: object, stream: int) -> bool:
    return _is_ready(subject, cuda.cuStreamQuery, stream)


def stream_is_capturing(subject: object, stream: int) -> bool:
    """Also true of the legacy stream while a blocking one is captured."""
    code, is_capturing = cuda.cuStreamIsCapturing(stream)
    return status.means_capturing(code, subject) if code else is_capturing != 0


def stream_wait_event(subject: object, stream: int, event: int) -> None:
    call(subject, cuda.cuStreamWaitEvent, stream, event, 0)


def event_create(subject: object, flags: int) -> int:
    return create(subject, cuda.cuEventCreate, flags)


def event_destroy(subject: object, event: int) -> None:
    commit(subject, cuda.cuEventDestroy, event)


def event_record(subject: object, event: int, stream: int) -> None:
    call(subject, cuda.cuEventRecord, event, stream)


def event_create_recorded(subject: object, flags: int, stream: int) -> int:
    """Both calls in one, so that compiled code releases the GIL only once."""
    event = event_create(subject, flags)
    try:
        event_record(subject, event, stream)
    except BaseException:
        cuda.cuEventDestroy(event)
        raise
    return event


def event_query(subject: object, event: int) -> bool:
    return _is_ready(subject, cuda.cuEventQuery, event)


def event_synchronize(subject: object, event: int) -> None:
    call(subject, cuda.cuEventSynchronize, event)


def event_elapsed_time(subject: object, start: int, end: int) -> float:
    return call(subject, cuda.cuEventElapsedTime, start, end)[0]


def context_record_event(subject: object, context: int, event: int) -> None:
    """Only where `devices.can_record_context`."""
    call(subject, cuda.cuCtxRecordEvent, context, event)


def pointer_attribute(subject: object, pointer: int, attribute: int) -> tuple[int, int]:
    """A pointer's kind of memory, and an attribute that is an integer."""
    wanted = [cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, cuda.CUpointer_attribute(attribute)]
    ((kind, value),) = call(subject, cuda.cuPointerGetAttributes, len(wanted), wanted, pointer)
    return int(kind), int(value)


def pool_allocate(subject: object, nbytes: int, pool: int, stream: int) -> int:
    return create(subject, cuda.cuMemAllocFromPoolAsync, nbytes, pool, stream)


def pool_free(subject: object, pointer: int, stream: int) -> None:
    commit(subject, cuda.cuMemFreeAsync, pointer, stream)


def memcpy_peer(
    subject: object, target: int, target_context: int, source: int, source_context: int, nbytes: int, stream: int
) -> None:
    call(subject, cuda.cuMemcpyPeerAsync, target, target_context, source, source_context, nbytes, stream)


def memcpy_2d(
    subject: object, target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int, stream: int
) -> None:
    """Copy `rows` runs of `width` bytes. The driver tells host from device memory by the addresses."""
    copy = cuda.CUDA_MEMCPY2D()
    copy.srcMemoryType = copy.dstMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_UNIFIED
    copy.dstDevice, copy.dstPitch = target, target_pitch
    copy.srcDevice, copy.srcPitch = source, source_pitch
    copy.WidthInBytes, copy.Height = width, rows
    call(subject, cuda.cuMemcpy2DAsync, copy, stream)


# Code that is never compiled needs these too, and cannot call into calls.pxd.
free = memory.free
memcpy = memory.copy
memset = memory.memset


def launch(
    subject: object, kernel: int, grid_x: int, grid_y: int, grid_z: int, block_x: int, block_y: int, block_z: int,
    shared_memory: int, stream: int, slots: bytearray, starts: bytes,
) -> None:  # fmt: skip
    """`starts` has an unsigned short for each parameter: the first of its 8-byte slots."""
    pointers = kernels.parameter_table(slots, starts)
    sizes = grid_x, grid_y, grid_z, block_x, block_y, block_z
    call(subject, cuda.cuLaunchKernel, kernel, *sizes, shared_memory, stream, ctypes.addressof(pointers), 0)


def graph_launch(subject: object, executable: int, stream: int) -> None:
    call(subject, cuda.cuGraphLaunch, executable, stream)


def _try_restore(context: int) -> CudaError | None:
    try:
        set_context(context)
        # Setting no context only pops the driver's stack, on which another library may have left more.
        while not context and get_context():
            set_context(0)
    except CudaError as error:
        return error
    return None


def _is_ready(subject: object, query: Callable[[int], tuple[int]], handle: int) -> bool:
    try:
        call(subject, query, handle)
    except CudaError as error:
        if error.code != status.NOT_READY:
            raise
        return False
    return True
