# no cycles
cimport cython

from cudaly._core.contexts.context cimport Context, ContextGuard
from cudaly._driver cimport calls, pointers
from cudaly._memory cimport aliases, pinned_cache
from cudaly._memory.footprint cimport Footprint, footprint_of
from cudaly._memory.memory cimport Memory, borrow_memory
from cudaly._memory.region cimport Region, region_over

cdef object _ndarray, _BYTE


@cython.final
cdef class HostOwner:
    cdef object held


@cython.final
cdef class Pinned:
    cdef readonly Region region
    cdef readonly bint is_one_buffer


cpdef new_array(shape, dtype, nbytes, Context context)
cpdef Pinned find_contiguous(array, Py_ssize_t start, Py_ssize_t nbytes, Context context)
cpdef Pinned find_pinned(array, Context context)
cdef Memory _memory_of(lent, pinned_cache.Loan loan, Context context)
cdef Region _borrow(Footprint footprint, owner, Context context)
