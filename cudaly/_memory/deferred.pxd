cimport cython

from cudaly._core.sync.event_handle cimport EventHandle
from cudaly._core.sync.timeline cimport Timeline

cdef bint is_due
cdef Py_ssize_t _MAX_BYTES, _MIN_BYTES, _piled_up
cdef dict _keepers


@cython.final
cdef class _Keeper:
    cdef Timeline timeline
    cdef object kept
    cdef long long last_tick
    cdef Py_ssize_t nbytes
    cdef EventHandle checkpoint

    @cython.locals(timeline=Timeline)
    cpdef release(self)
    cdef give_up(self)
    @cython.locals(timeline=Timeline)
    cdef poll(self)


@cython.locals(keeper=_Keeper)
cpdef keep(Timeline timeline, long long tick, thing, Py_ssize_t nbytes)
@cython.locals(keeper=_Keeper)
cpdef collect()
