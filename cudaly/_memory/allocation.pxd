# no cycles
cimport cython

from cudaly._core.support cimport cpython
from cudaly._core.contexts.handle cimport Handle
from cudaly._core.sync.stream_handle cimport StreamHandle, default_handle
from cudaly._core.sync.timeline cimport Timeline
from cudaly._driver cimport calls
from cudaly._memory cimport deferred
from cudaly._memory.pool_handle cimport PoolHandle, default_pool, own_pool
from cudaly._memory.footprint cimport extent
from cudaly._memory.history cimport History, Use
from cudaly._memory.memory cimport Memory

cdef list _open_captures, _open_traces


cdef class Allocation(Memory):
    cdef readonly PoolHandle pool
    cdef Timeline _origin
    cdef long long _origin_tick

    cdef History first_history(self)
    @cython.locals(is_unused=bint)
    cpdef destroy(self)
    cdef inline int _take_on(self, Timeline timeline, Py_ssize_t pointer) except -1
    @cython.locals(unfreed=_Unfreed)
    cdef _free_after_uses(self)
    cdef inline bint _free_on(self, Timeline timeline) except -1


cdef class _Unfreed(Handle):
    cdef PoolHandle _pool
    cdef Py_ssize_t _nbytes

    cpdef destroy(self)


cpdef _free_plain(PoolHandle pool, Py_ssize_t pointer, Py_ssize_t nbytes)
cpdef Memory allocate(PoolHandle pool, Py_ssize_t nbytes, StreamHandle stream)
@cython.locals(allocation=Allocation)
cpdef Memory try_to_allocate(PoolHandle pool, Py_ssize_t nbytes, StreamHandle stream)
@cython.locals(allocation=Allocation)
cdef inline Allocation _allocate(PoolHandle pool, Py_ssize_t nbytes, StreamHandle stream)
@cython.locals(allocation=Allocation)
cdef inline Allocation _blank_allocation(PoolHandle pool, Py_ssize_t nbytes)
@cython.locals(nbytes=Py_ssize_t, timeline=Timeline)
cdef bint _try_to_take(Allocation allocation, PoolHandle pool, StreamHandle stream) except -1
@cython.locals(timeline=Timeline)
cdef _take_from_cache(Allocation allocation, cache, StreamHandle stream)
@cython.locals(use=Use, timeline=Timeline)
cdef _watch(list uses)
@cython.locals(use=Use)
cdef list _not_before(Timeline timeline, list uses)
cdef _take_after_reclaiming(Allocation allocation, PoolHandle pool, StreamHandle stream)
@cython.locals(candidate=Use, use=Use)
cdef Timeline _after_all(list uses)
