from cudaly._array.views.layout cimport c_strides
from cudaly._array.views.view cimport View
from cudaly._core.contexts cimport scope
from cudaly._core.contexts.context cimport Context
from cudaly._core.sync.stream_handle cimport StreamHandle

cpdef to_dlpack(View view, stream, max_version, dl_device, copy)
cdef _export_in_place(View view, element, version, StreamHandle consumer, flags)
cpdef tuple plain_strides(View view)
cpdef hand_over(View view, StreamHandle stream)
