# The hottest driver calls, through function pointers that calls.pyx fills in. A plain build uses calls.py instead:
# keep the two alike. The bodies stand here so that every compiled module inlines them.
#
# A call that can take a driver lock releases the GIL, which a host function may be waiting for.

ctypedef Py_ssize_t Handle

# Left to guess, the compiler lays out the failures as the straight path.
cdef extern from *:
    bint likely(bint condition)
    bint unlikely(bint condition)

cdef enum:
    NOT_READY = 600
    RELAXED = 2
    MEMORY_TYPE = 2
    UNIFIED = 4
    UNCHANGED = -1
    MAX_PARAMETERS = 512

cdef struct CopySide:  # CUDA_MEMCPY2D has these fields for the source, and again for the target
    size_t x, y
    int memory_type
    void* host
    unsigned long long device
    void* array
    size_t pitch

cdef struct Copy2D:
    CopySide source, target
    size_t width, height

cdef struct Driver:
    int (*cuCtxGetCurrent)(Handle*) noexcept nogil
    int (*cuCtxSetCurrent)(Handle) noexcept nogil
    int (*cuCtxGetDevice)(int*) noexcept nogil
    int (*cuStreamCreateWithPriority)(Handle*, unsigned, int) noexcept nogil
    int (*cuStreamDestroy)(Handle) noexcept nogil
    int (*cuStreamQuery)(Handle) noexcept nogil
    int (*cuStreamIsCapturing)(Handle, int*) noexcept nogil
    int (*cuStreamWaitEvent)(Handle, Handle, unsigned) noexcept nogil
    int (*cuEventCreate)(Handle*, unsigned) noexcept nogil
    int (*cuEventDestroy)(Handle) noexcept nogil
    int (*cuEventRecord)(Handle, Handle) noexcept nogil
    int (*cuEventQuery)(Handle) noexcept nogil
    int (*cuEventSynchronize)(Handle) noexcept nogil
    int (*cuEventElapsedTime)(float*, Handle, Handle) noexcept nogil
    int (*cuCtxRecordEvent)(Handle, Handle) noexcept nogil
    int (*cuPointerGetAttributes)(unsigned, int*, void**, size_t) noexcept nogil
    int (*cuMemAllocFromPoolAsync)(Handle*, size_t, Handle, Handle) noexcept nogil
    int (*cuMemFreeAsync)(Handle, Handle) noexcept nogil
    int (*cuMemFree)(Handle) noexcept nogil
    int (*cuMemcpyAsync)(Handle, Handle, size_t, Handle) noexcept nogil
    int (*cuMemcpyPeerAsync)(Handle, Handle, Handle, Handle, size_t, Handle) noexcept nogil
    int (*cuMemcpy2DAsync)(Copy2D*, Handle) noexcept nogil
    int (*cuMemsetD8Async)(Handle, unsigned char, size_t, Handle) noexcept nogil
    int (*cuMemsetD16Async)(Handle, unsigned short, size_t, Handle) noexcept nogil
    int (*cuMemsetD32Async)(Handle, unsigned, size_t, Handle) noexcept nogil
    int (*cuLaunchKernel)(
        Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, char**, void*
    ) noexcept nogil
    int (*cuGraphLaunch)(Handle, Handle) noexcept nogil
    int (*cuThreadExchangeStreamCaptureMode)(int*) noexcept nogil

cdef Driver driver

cdef int fail(int code, const char* entry_point, subject) except -1
cdef int retry_restore(int code, Handle context) except -1
cdef int retry_unrelax(int code, int mode) except -1
cdef bint means_capturing(int code, subject) except -1


cdef inline int check(int code, const char* entry_point, subject) except -1:
    return fail(code, entry_point, subject) if unlikely(code) else 0


cdef inline bint is_ready(int code, const char* entry_point, subject) except -1:
    if likely(not code):
        return True
    if code != NOT_READY:
        fail(code, entry_point, subject)
    return False


# These two go around each call that could invalidate another thread's capture: see `_UNSAFE` in loader.py.
cdef inline int relax(subject) except -1:
    cdef int mode = RELAXED
    check(driver.cuThreadExchangeStreamCaptureMode(&mode), "cuThreadExchangeStreamCaptureMode", subject)
    return mode


cdef inline int unrelax(int mode) except -1:
    cdef int exchanged = mode
    cdef int code = driver.cuThreadExchangeStreamCaptureMode(&exchanged) if likely(mode != RELAXED) else 0
    return retry_unrelax(code, mode) if unlikely(code) else 0


cdef inline Handle get_context() except -1:
    cdef Handle context = 0
    check(driver.cuCtxGetCurrent(&context), "cuCtxGetCurrent", None)
    return context


cdef inline int set_context(Handle context) except -1:
    return check(driver.cuCtxSetCurrent(context), "cuCtxSetCurrent", None)


cdef inline int try_restore(Handle context) noexcept:
    cdef Handle left = 1
    cdef int code = driver.cuCtxSetCurrent(context)
    while not code and not context:
        code = driver.cuCtxGetCurrent(&left)
        if code or not left:
            break
        code = driver.cuCtxSetCurrent(0)
    return code


cdef inline int restore(Handle context) except -1:
    cdef int code = try_restore(context)
    return retry_restore(code, context) if unlikely(code) else 0


cdef inline Handle enter(Handle context) except -2:
    cdef Handle previous = get_context()
    if likely(previous == context):
        return UNCHANGED
    set_context(context)
    return previous


cdef inline int leave(Handle previous) except -1:
    return 0 if likely(previous == UNCHANGED) else restore(previous)


cdef inline int context_device() except -1:
    cdef int index = 0
    check(driver.cuCtxGetDevice(&index), "cuCtxGetDevice", None)
    return index


cdef inline Handle stream_create(subject, unsigned flags, int priority) except -1:
    cdef Handle stream = 0
    with nogil:
        code = driver.cuStreamCreateWithPriority(&stream, flags, priority)
    check(code, "cuStreamCreateWithPriority", subject)
    return stream


cdef inline int stream_destroy(subject, Handle stream) except -1:
    with nogil:
        code = driver.cuStreamDestroy(stream)
    return check(code, "cuStreamDestroy", subject)


cdef inline bint stream_query(subject, Handle stream) except -1:
    cdef int mode = relax(subject)
    with nogil:
        code = driver.cuStreamQuery(stream)
    unrelax(mode)
    return is_ready(code, "cuStreamQuery", subject)


cdef inline bint stream_is_capturing(subject, Handle stream) except -1:
    cdef int is_capturing = 0
    with nogil:
        code = driver.cuStreamIsCapturing(stream, &is_capturing)
    return means_capturing(code, subject) if unlikely(code) else is_capturing != 0


cdef inline int stream_wait_event(subject, Handle stream, Handle event) except -1:
    with nogil:
        code = driver.cuStreamWaitEvent(stream, event, 0)
    return check(code, "cuStreamWaitEvent", subject)


cdef inline Handle event_create(subject, unsigned flags) except -1:
    cdef Handle event = 0
    with nogil:
        code = driver.cuEventCreate(&event, flags)
    check(code, "cuEventCreate", subject)
    return event


cdef inline int event_destroy(subject, Handle event) except -1:
    with nogil:
        code = driver.cuEventDestroy(event)
    return check(code, "cuEventDestroy", subject)


cdef inline int event_record(subject, Handle event, Handle stream) except -1:
    with nogil:
        code = driver.cuEventRecord(event, stream)
    return check(code, "cuEventRecord", subject)


cdef inline Handle event_create_recorded(subject, unsigned flags, Handle stream) except -1:
    cdef Handle event = 0
    cdef int record_code = 0
    with nogil:
        code = driver.cuEventCreate(&event, flags)
        if not code:
            record_code = driver.cuEventRecord(event, stream)
        if record_code:
            driver.cuEventDestroy(event)
    check(code, "cuEventCreate", subject)
    check(record_code, "cuEventRecord", subject)
    return event


cdef inline bint event_query(subject, Handle event) except -1:
    cdef int mode = relax(subject)
    with nogil:
        code = driver.cuEventQuery(event)
    unrelax(mode)
    return is_ready(code, "cuEventQuery", subject)


cdef inline int event_synchronize(subject, Handle event) except -1:
    cdef int mode = relax(subject)
    with nogil:
        code = driver.cuEventSynchronize(event)
    unrelax(mode)
    return check(code, "cuEventSynchronize", subject)


cdef inline double event_elapsed_time(subject, Handle start, Handle end) except? -1:
    cdef float milliseconds = 0
    cdef int mode = relax(subject)
    with nogil:
        code = driver.cuEventElapsedTime(&milliseconds, start, end)
    unrelax(mode)
    check(code, "cuEventElapsedTime", subject)
    return milliseconds


cdef inline int context_record_event(subject, Handle context, Handle event) except -1:
    with nogil:
        code = driver.cuCtxRecordEvent(context, event)
    return check(code, "cuCtxRecordEvent", subject)


cdef inline tuple pointer_attribute(subject, size_t pointer, int attribute):
    cdef unsigned kind = 0
    cdef unsigned long long value = 0  # a narrower attribute fills its first bytes
    cdef int wanted[2]
    cdef void* answers[2]
    wanted[0], answers[0] = MEMORY_TYPE, &kind
    wanted[1], answers[1] = attribute, &value
    with nogil:
        code = driver.cuPointerGetAttributes(2, wanted, answers, pointer)
    check(code, "cuPointerGetAttributes", subject)
    return kind, value


cdef inline Handle pool_allocate(subject, size_t nbytes, Handle pool, Handle stream) except -1:
    cdef Handle pointer = 0
    cdef int mode = relax(subject)
    with nogil:
        code = driver.cuMemAllocFromPoolAsync(&pointer, nbytes, pool, stream)
    unrelax(mode)
    check(code, "cuMemAllocFromPoolAsync", subject)
    return pointer


cdef inline int pool_free(subject, Handle pointer, Handle stream) except -1:
    cdef int mode = relax(subject)
    with nogil:
        code = driver.cuMemFreeAsync(pointer, stream)
    unrelax(mode)
    return check(code, "cuMemFreeAsync", subject)


cdef inline int free(subject, Handle pointer) except -1:
    cdef int mode = relax(subject)
    with nogil:
        code = driver.cuMemFree(pointer)
    unrelax(mode)
    return check(code, "cuMemFree", subject)


cdef inline int memcpy(subject, Handle target, Handle source, size_t nbytes, Handle stream) except -1:
    with nogil:
        code = driver.cuMemcpyAsync(target, source, nbytes, stream)
    return check(code, "cuMemcpyAsync", subject)


cdef inline int memcpy_peer(
    subject, Handle target, Handle target_context, Handle source, Handle source_context, size_t nbytes, Handle stream
) except -1:
    with nogil:
        code = driver.cuMemcpyPeerAsync(target, target_context, source, source_context, nbytes, stream)
    return check(code, "cuMemcpyPeerAsync", subject)


cdef inline int memcpy_2d(
    subject, Handle target, size_t target_pitch, Handle source, size_t source_pitch, size_t width, size_t rows,
    Handle stream,
) except -1:
    cdef Copy2D copy
    copy.source = CopySide(0, 0, UNIFIED, NULL, source, NULL, source_pitch)
    copy.target = CopySide(0, 0, UNIFIED, NULL, target, NULL, target_pitch)
    copy.width, copy.height = width, rows
    with nogil:
        code = driver.cuMemcpy2DAsync(&copy, stream)
    return check(code, "cuMemcpy2DAsync", subject)


cdef inline int memset(subject, Handle target, unsigned value, int size, size_t count, Handle stream) except -1:
    cdef const char* entry_point
    with nogil:
        if size == 1:
            code, entry_point = driver.cuMemsetD8Async(target, value, count, stream), "cuMemsetD8Async"
        elif size == 2:
            code, entry_point = driver.cuMemsetD16Async(target, value, count, stream), "cuMemsetD16Async"
        else:
            code, entry_point = driver.cuMemsetD32Async(target, value, count, stream), "cuMemsetD32Async"
    return check(code, entry_point, subject)


cdef inline int launch(
    subject, Handle kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
    unsigned block_z, unsigned shared_memory, Handle stream, bytearray slots, bytes starts,
) except -1:
    cdef char* pointers[MAX_PARAMETERS]
    cdef const unsigned short* start = <const unsigned short*><const char*>starts
    cdef char* first = slots
    cdef Py_ssize_t position
    for position in range(min(len(starts) // 2, <Py_ssize_t>MAX_PARAMETERS)):
        pointers[position] = first + 8 * start[position]
    with nogil:
        code = driver.cuLaunchKernel(
            kernel, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_memory, stream, pointers, NULL
        )
    return check(code, "cuLaunchKernel", subject)


cdef inline int graph_launch(subject, Handle executable, Handle stream) except -1:
    with nogil:
        code = driver.cuGraphLaunch(executable, stream)
    return check(code, "cuGraphLaunch", subject)
