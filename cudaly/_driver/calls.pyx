"""Fills in the function pointers of calls.pxd, and holds its failure paths.

The pointers come from cuda-python's cuGetProcAddress, so the build needs no CUDA headers and is tied to no version
of the bindings.
"""

from cudaly._driver import loader, status

cdef enum:
    SIGNATURES = 12000  # the CUDA version whose signatures calls.pxd declares
    CONTEXT_EVENTS = 12050


cdef bind(void* pointer, str name, int version=SIGNATURES):
    (<size_t*>pointer)[0] = loader.address_of(name, version)


def _bind_all():
    bind(&driver.cuCtxGetCurrent, "cuCtxGetCurrent")
    bind(&driver.cuCtxSetCurrent, "cuCtxSetCurrent")
    bind(&driver.cuCtxGetDevice, "cuCtxGetDevice")
    bind(&driver.cuStreamCreateWithPriority, "cuStreamCreateWithPriority")
    bind(&driver.cuStreamDestroy, "cuStreamDestroy")
    bind(&driver.cuStreamQuery, "cuStreamQuery")
    bind(&driver.cuStreamIsCapturing, "cuStreamIsCapturing")
    bind(&driver.cuStreamWaitEvent, "cuStreamWaitEvent")
    bind(&driver.cuEventCreate, "cuEventCreate")
    bind(&driver.cuEventDestroy, "cuEventDestroy")
    bind(&driver.cuEventRecord, "cuEventRecord")
    bind(&driver.cuEventQuery, "cuEventQuery")
    bind(&driver.cuEventSynchronize, "cuEventSynchronize")
    bind(&driver.cuEventElapsedTime, "cuEventElapsedTime")
    if loader.version() >= loader.INTRODUCED["cuCtxRecordEvent"]:
        bind(&driver.cuCtxRecordEvent, "cuCtxRecordEvent", CONTEXT_EVENTS)
    bind(&driver.cuPointerGetAttributes, "cuPointerGetAttributes")
    bind(&driver.cuMemAllocFromPoolAsync, "cuMemAllocFromPoolAsync")
    bind(&driver.cuMemFreeAsync, "cuMemFreeAsync")
    bind(&driver.cuMemFree, "cuMemFree")
    bind(&driver.cuMemcpyAsync, "cuMemcpyAsync")
    bind(&driver.cuMemcpyPeerAsync, "cuMemcpyPeerAsync")
    bind(&driver.cuMemcpy2DAsync, "cuMemcpy2DAsync")
    bind(&driver.cuMemsetD8Async, "cuMemsetD8Async")
    bind(&driver.cuMemsetD16Async, "cuMemsetD16Async")
    bind(&driver.cuMemsetD32Async, "cuMemsetD32Async")
    bind(&driver.cuLaunchKernel, "cuLaunchKernel")
    bind(&driver.cuGraphLaunch, "cuGraphLaunch")
    bind(&driver.cuThreadExchangeStreamCaptureMode, "cuThreadExchangeStreamCaptureMode")


loader.after_start.append(_bind_all)


cdef int fail(int code, const char* entry_point, subject) except -1:
    raise status.failure(code, entry_point.decode("ascii"), status.CURRENT_CONTEXT if subject is None else subject)


cdef int retry_restore(int code, Handle context) except -1:
    try_restore(context)
    status.raise_unless_second(status.failure(code, "cuCtxSetCurrent", status.CURRENT_CONTEXT))
    return 0


cdef int retry_unrelax(int code, int mode) except -1:
    loader.retry_unrelax(code, mode)
    return 0


cdef bint means_capturing(int code, subject) except -1:
    return status.means_capturing(code, subject)
