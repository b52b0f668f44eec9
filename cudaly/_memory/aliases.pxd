cimport cython

from cudaly._core.support cimport cpython
from cudaly._memory.history cimport History

cdef list _starts, _ranges
cdef Py_ssize_t _changes, _sweep_at
cdef object _lock

cpdef share(History own, start, end)
@cython.locals(at=Py_ssize_t, changes=Py_ssize_t)
cpdef bint may_be_shared(start, end) except -1
@cython.locals(
    thread=cython.ulonglong, first=Py_ssize_t, last=Py_ssize_t, at=Py_ssize_t, history=History, survivor=History,
    other=History,
)
cdef bint _try_to_share(History own, start, end) except -1
cdef _sweep()
