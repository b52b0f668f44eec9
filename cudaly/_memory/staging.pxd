# no cycles
cimport cython

from cudaly._core.contexts.context cimport Context
from cudaly._core.sync.stream_handle cimport StreamHandle
from cudaly._core.sync.timeline cimport Timeline
from cudaly._memory cimport deferred, pinned_cache
from cudaly._memory.memory cimport borrow_memory
from cudaly._memory.region cimport Region, region_over

cdef dict _in_use
cdef Py_ssize_t _SMALLEST, _ALIGNMENT


@cython.final
cdef class Buffer:
    cdef readonly Region region
    cdef readonly object bytes
    cdef Py_ssize_t used
    cdef object reference
    cdef object __weakref__

    cpdef require_written(self)
    cpdef reuse(self)


cdef Buffer _spare

@cython.locals(buffer=Buffer)
cpdef Buffer for_download(Py_ssize_t nbytes, Context context)
cpdef bint has_room_to_download(Py_ssize_t nbytes) except -1
@cython.locals(buffer=Buffer)
cpdef tuple take_room(Py_ssize_t nbytes, Context context, StreamHandle stream)
@cython.locals(timeline=Timeline)
cpdef share_rest(Buffer buffer, Py_ssize_t offset, StreamHandle stream)
@cython.locals(size=Py_ssize_t, start=Py_ssize_t, buffer=Buffer)
cdef Buffer _new_buffer(Py_ssize_t nbytes, Context context, borrower)
cdef Buffer _next_buffer(Py_ssize_t nbytes, Context context, StreamHandle stream)
