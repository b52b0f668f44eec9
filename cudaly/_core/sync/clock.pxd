# no cycles
cimport cython

from cudaly._core.contexts.context cimport Context, ContextGuard
from cudaly._driver cimport calls

cdef long long _ticks
cdef dict _supplies


@cython.final
cdef class Clock:
    cdef readonly Context context
    cdef readonly long long finished, owed
    cdef public object event

    cpdef bint has_finished(self, long long tick) noexcept
    cpdef owe(self, long long tick, Context user)
    cpdef finish(self, long long tick)


@cython.final
cdef class Dependency:
    cdef readonly Clock clock
    cdef readonly long long tick, since


@cython.final
cdef class VectorTime:
    cdef readonly Clock clock
    cdef readonly long long tick
    cdef readonly list dependencies
    cdef readonly Py_ssize_t count

    @cython.locals(first=Py_ssize_t)
    cpdef list dependencies_since(self, long long tick)
    @cython.locals(dependency=Dependency)
    cpdef finish(self)


cpdef long long next_tick() noexcept
cpdef bint has_faulted(Context context) except -1
cpdef list supplies_of(Context context)
@cython.locals(clock=Clock)
cpdef confirm_supplies(Context context, list supplies)
@cython.locals(clock=Clock)
cpdef finish_context(Context context, long long tick)
@cython.locals(dependency=Dependency, clock=Clock, can_trust=bint)
cdef bint _can_trust(VectorTime vector_time, list unseen) except -1
