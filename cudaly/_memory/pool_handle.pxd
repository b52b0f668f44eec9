cimport cython

from cudaly._core.support cimport cpython
from cudaly._core.contexts.handle cimport Handle

cdef list _defaults


@cython.final
cdef class PoolUsage:
    cdef public Py_ssize_t allocated, peak, pending, peak_reserved


cdef class PoolHandle(Handle):
    cdef readonly Py_ssize_t limit
    cdef readonly PoolUsage usage, device_usage
    cdef readonly set granted
    cdef readonly object cache
    cdef object __weakref__

    cpdef destroy(self)
    cpdef Py_ssize_t room(self) noexcept
    @cython.final
    @cython.locals(own=PoolUsage, total=PoolUsage)
    cdef void count(self, Py_ssize_t allocated, Py_ssize_t pending) noexcept


cpdef PoolHandle default_pool(Py_ssize_t index)
cpdef PoolHandle own_pool(Py_ssize_t index)
cdef PoolHandle _make_default(Py_ssize_t index)
