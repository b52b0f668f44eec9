cimport cython

from cudaly._core.support cimport cpython
from cudaly._core.contexts cimport scope
from cudaly._core.contexts.context cimport Context
from cudaly._core.devices.device cimport as_device, device_at, driver_device, named_device
from cudaly._core.streams.event cimport Event, as_event, recorded_event
from cudaly._core.sync.stream_handle cimport StreamHandle, default_handle, create_stream
from cudaly._core.streams.streamlike cimport StreamBase, resolve_stream, handle_of

cdef object _NORMAL
cdef dict _default_streams


cdef class Stream(StreamBase):
    cdef inline StreamHandle _begin(self)


cpdef Stream as_stream(stream)
cpdef enter_stream(owner, Stream stream)
cpdef Stream current_stream_of(Context primary)
cdef inline Stream _chosen_stream(Context primary)
cdef Stream _default_stream(Context primary)
@cython.locals(stream=Stream)
cpdef Stream stream_over(StreamHandle handle)
cdef bint _share_a_handle(Stream first, Stream second) except -1
