from cudaly._core.contexts.context cimport Context
from cudaly._core.sync cimport clock
from cudaly._core.sync.event_handle cimport EventHandle, create_event
from cudaly._core.sync.stream_handle cimport default_handle
from cudaly._driver cimport calls

cpdef wait_for_context(Context context, timeout)
cdef EventHandle _record_context(Context context)
