# no cycles
cimport cython

from cudaly._core.sync.clock cimport Clock, Dependency, VectorTime, next_tick
from cudaly._core.contexts.context cimport Context, ContextGuard
from cudaly._core.sync.event_handle cimport EventHandle, adopt_event, create_event
from cudaly._driver cimport calls

cdef dict _NOTHING_SEEN
cdef list _NO_DEPENDENCIES
cdef Py_ssize_t _LEGACY, _WHOLE_CONTEXT, _MAX_SEEN


@cython.final
cdef class Timeline:
    cdef readonly Context context
    cdef readonly Py_ssize_t value
    cdef readonly object name
    cdef public object capture, lender
    cdef readonly Clock clock
    cdef readonly bint is_lazy, is_closed
    cdef public bint is_exposed, is_lent, has_printed
    cdef public int users
    cdef readonly long long tick, worked, freed
    cdef dict _seen
    cdef list _dependencies
    cdef VectorTime _vector_time
    cdef EventHandle _event
    cdef public EventHandle spare
    cdef bint _is_paused
    cdef object __weakref__

    cpdef int occupy(self, capture) except -1
    cpdef int advance(self) except -1
    cdef void count_free(self) noexcept
    cpdef bint is_freeing(self) noexcept
    @cython.locals(vector_time=VectorTime)
    cpdef VectorTime vector_time(self)
    cpdef bint comes_after(self, Clock clock, long long tick) except -1
    @cython.locals(dependency=Dependency)
    cpdef note_wait(self, VectorTime vector_time)
    cpdef bint is_in_foreign_capture(self) except -1
    cpdef bint is_captured(self) except -1
    cpdef int refuse_in_foreign_capture(self) except -1
    @cython.locals(vector_time=VectorTime)
    cpdef bint is_idle(self) except -1
    cpdef bint is_open_stream_of(self, Context context) noexcept
    cpdef poll(self)
    cpdef EventHandle event_after(self, long long tick)
    cpdef EventHandle held_event_after(self, long long tick)
    cpdef EventHandle record_tail(self)
    @cython.locals(event=EventHandle, vector_time=VectorTime)
    cpdef EventHandle last_event(self, bint unless_idle)
    cpdef keep_spare(self, EventHandle reached)
    cdef close(self)
    @cython.locals(event=EventHandle, vector_time=VectorTime)
    cdef EventHandle _record_tail(self)
    cdef _record_now(self)
    cdef _remember(self, Clock clock, long long tick, long long now)
    cdef _prune_dependencies(self)
    cdef bint _is_covered(self, VectorTime vector_time) except -1


cdef EventHandle _held(EventHandle event)
