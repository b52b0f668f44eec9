# no cycles
cimport cython

from cudaly._core.contexts.context cimport Context
from cudaly._core.support cimport cpython

cdef dict _idle, _lent_bytes
cdef Py_ssize_t _idle_bytes
cdef bint _FIELDS_START_SET


@cython.final
cdef class Block:
    cdef Context context
    cdef readonly Py_ssize_t pointer
    cdef readonly object nbytes, buffer
    cdef Block next_idle


@cython.final
cdef class Loan:
    cdef readonly Block block
    cdef object _borrower
    cdef bint _is_open


cpdef Loan for_array(nbytes, Context context)
cpdef Loan for_staging(smallest, largest, Context context, borrower)
cpdef Py_ssize_t lent_to(borrower) except -1
cdef _retire_beyond(Py_ssize_t limit)
cdef _retire(Loan loan)
cdef Loan _lend(smallest, largest, nbytes, Context context, borrower)
@cython.locals(loan=Loan)
cdef Loan _blank_loan(borrower)
@cython.locals(block=Block)
cdef bint _lend_idle(Loan loan, size) except -1
cdef _note_new(Loan loan, Context context, pointer, size)
