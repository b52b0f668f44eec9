cimport cython

from cudaly._core.support cimport cpython
from cudaly._core.contexts cimport handle
from cudaly._core.sync.clock cimport VectorTime
from cudaly._core.contexts.context cimport Context
from cudaly._core.contexts.handle cimport Handle
from cudaly._core.sync.event_handle cimport EventHandle, adopt_event
from cudaly._core.sync.timeline cimport Timeline
from cudaly._driver cimport calls

cdef unsigned _NON_BLOCKING
cdef list _default_handles
cdef dict _own_timelines


cdef class StreamHandle(Handle):
    cdef readonly object lender
    cdef Timeline _timeline
    cdef unsigned long long _thread

    @cython.locals(is_captured=bint)
    cpdef destroy(self)
    cpdef Timeline timeline(self)
    cpdef bint is_idle(self) except -1
    @cython.locals(timeline=Timeline)
    cpdef EventHandle record_event(self, unsigned flags)
    @cython.locals(timeline=Timeline, event=EventHandle)
    cpdef EventHandle record_for_host(self)
    @cython.final
    @cython.locals(timeline=Timeline)
    cdef int record(self, EventHandle event) except -1
    @cython.locals(timeline=Timeline)
    cpdef int wait(self, EventHandle event) except -1
    @cython.locals(timeline=Timeline, event=EventHandle)
    cpdef wait_stream(self, StreamHandle other)
    cpdef Py_ssize_t expose(self) noexcept
    cdef Timeline _timeline_here(self)
    cdef inline _capture(self, Timeline timeline)
    cdef inline Py_ssize_t enter(self) except -2


cpdef StreamHandle create_stream(Context context, bint is_blocking, int priority, name)
@cython.locals(stream=StreamHandle)
cpdef StreamHandle default_handle(Context primary)
cpdef StreamHandle borrowed_handle(Context context, Py_ssize_t value, lender)
cdef StreamHandle _make_default_handle(Context primary)
cdef inline VectorTime _time_of(Timeline timeline)
cdef inline void _note_record(EventHandle event, VectorTime vector_time, capture) noexcept
@cython.locals(stream=StreamHandle)
cdef StreamHandle _blank_handle(Timeline timeline, lender)
