# no cycles
cimport cython

from cudaly._core.support cimport cpython
from cudaly._core.sync.clock cimport VectorTime
from cudaly._core.contexts.context cimport Context
from cudaly._core.contexts.handle cimport Handle
from cudaly._driver cimport calls


cdef class EventHandle(Handle):
    cdef readonly VectorTime vector_time
    cdef readonly object capture
    cdef public int holds

    cpdef destroy(self)
    @cython.locals(value=Py_ssize_t)
    cpdef bint is_reached(self) except -1
    cpdef flush_printed(self)


cpdef EventHandle create_event(Context context, unsigned flags)
@cython.locals(event=EventHandle)
cpdef EventHandle adopt_event(Context context, Py_ssize_t value)
