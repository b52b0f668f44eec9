# no cycles
cimport cython

from cudaly._core.support cimport cpython
from cudaly._core.contexts cimport scope
from cudaly._core.contexts.context cimport Context
from cudaly._core.devices.device cimport current_device, device_at, named_device
from cudaly._core.sync.event_handle cimport EventHandle, adopt_event, create_event
from cudaly._core.sync.stream_handle cimport StreamHandle, create_stream
from cudaly._core.streams.streamlike cimport resolve_stream
from cudaly._driver cimport calls

cdef unsigned _UNTIMED


cdef class Event:
    cdef EventHandle _handle
    cdef Context _context
    cdef unsigned _flags
    cdef bint _closed, _is_exposed
    cdef unsigned _records
    cdef object __weakref__

    cdef inline _prepare(self, unsigned flags)
    cdef inline EventHandle _open_handle(self)
    cdef inline EventHandle _bind(self, EventHandle event)
    @cython.final
    cdef _record_on(self, StreamHandle stream)
    @cython.final
    cdef int _make_wait(self, StreamHandle stream) except -1
    cdef EventHandle _hold(self, EventHandle event)
    @cython.locals(held=EventHandle)
    cdef EventHandle _expose(self, EventHandle event)
    @cython.locals(records=cython.uint, first_value=Py_ssize_t, last_value=Py_ssize_t)
    cdef _time_until(self, Event other)
    cdef EventHandle _timed_handle(self, role)


cpdef Event as_event(event)
cpdef Event recorded_event(StreamHandle stream)
cdef EventHandle _follower(EventHandle event)
@cython.locals(event=Event)
cpdef Event _blank_event(unsigned flags)
