# no cycles
cimport cython

from cudaly._core.support cimport cpython
from cudaly._core.contexts.context cimport Context
from cudaly._core.contexts.handle cimport Handle
from cudaly._core.sync.stream_handle cimport StreamHandle
from cudaly._core.sync.timeline cimport Timeline
from cudaly._memory cimport aliases, deferred
from cudaly._memory.history cimport History, Use


cdef class Memory(Handle):
    cdef readonly Py_ssize_t nbytes
    cdef public StreamHandle producer, named_stream
    cdef public bint is_revealed, is_withdrawn
    cdef public object record
    cdef History _history
    cdef set _borrowers

    @cython.final
    cdef void init(self, Context context, Py_ssize_t nbytes) noexcept
    cpdef History history(self)
    cdef History first_history(self)
    cpdef share(self)
    @cython.locals(timeline=Timeline)
    cpdef lend(self, StreamHandle stream)
    @cython.locals(each=Timeline)
    cdef _forget_finished_borrowers(self)
    @cython.locals(timeline=Timeline)
    cpdef list last_uses(self)
    @cython.locals(use=Use)
    cpdef keep_through(self, list uses, thing)


cdef class Borrowed(Memory):
    cdef readonly object owner
    cdef bint is_shared

    @cython.locals(use=Use)
    cpdef destroy(self)


cdef class GraphAllocation(Memory):
    cdef readonly Memory backing
    cdef object _give_back

    cdef History first_history(self)
    cpdef lend(self, StreamHandle stream)
    cpdef destroy(self)


@cython.locals(held=GraphAllocation)
cpdef Memory graph_allocation(Memory backing, give_back)
@cython.locals(memory=Borrowed)
cpdef Memory borrow_memory(Context context, Py_ssize_t start, Py_ssize_t end, owner, bint shared)
