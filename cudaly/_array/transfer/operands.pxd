from cudaly._array.views.view cimport element_type
from cudaly._core.contexts.context cimport Context
from cudaly._core.streams.streamlike cimport resolve_stream_on
from cudaly._core.sync.stream_handle cimport StreamHandle

cpdef StreamHandle choose_stream(stream, Context own, Context other=*)
cpdef require_copyable(target, source)
cpdef as_array(obj)
