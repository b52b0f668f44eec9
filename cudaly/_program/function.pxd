cimport cython

from cudaly._core.contexts.context cimport Context
from cudaly._core.sync.stream_handle cimport StreamHandle
from cudaly._driver cimport calls
from cudaly._program.launch_config cimport LaunchConfig
from cudaly._memory cimport ordering

cdef list _open_captures


@cython.final
cdef class Function:
    cdef readonly object name, owner
    cdef readonly Py_ssize_t handle
    cdef readonly Context context
    cdef readonly bint prints
    cdef readonly long long max_threads, max_shared, allowed_shared
    cdef readonly LaunchConfig largest
    cdef list reads, writes, mirrors
    cdef dict _best_blocks
    cdef object __weakref__

    @cython.locals(config=LaunchConfig)
    cpdef LaunchConfig config_over(self, threads, shared_memory)
    cpdef active_blocks(self, LaunchConfig config)
    @cython.locals(config=LaunchConfig)
    cpdef run(self, StreamHandle stream, grid, block, bytearray slots, list regions)
    cpdef launch(
        self, StreamHandle stream, LaunchConfig config, bytearray slots, bytes starts, list regions, Py_ssize_t reads
    )
    cdef inline bint _fits(self, LaunchConfig config) noexcept
    cdef _make_fit(self, LaunchConfig config)
    cdef _check_attributes(self, LaunchConfig config)
