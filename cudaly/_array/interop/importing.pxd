from cudaly._array.interop cimport dlpack_abi
from cudaly._array.interop.descriptor cimport from_tensor
from cudaly._array.views.view cimport View, view_over
from cudaly._core.contexts.context cimport Context, ContextGuard
from cudaly._core.devices.device cimport named_device
from cudaly._core.streams.streamlike cimport handle_of, resolve_stream_on
from cudaly._core.sync.stream_handle cimport StreamHandle, default_handle
from cudaly._driver.pointers cimport device_of_pointer
from cudaly._memory cimport ordering
from cudaly._memory.memory cimport borrow_memory

cdef object _ndarray, _HOST

cpdef bint is_device_array(obj) except -1
cpdef View import_view(obj, stream)
cdef tuple _borrow_array(obj, stream, bint in_own_capture)
cdef bint _has_dlpack(obj) except -1
cdef bint _goes_by_dlpack(obj) except -1
cdef _member(obj, name)
cdef tuple _borrow_by_dlpack(obj, stream, bint in_own_capture)
cpdef View borrow(descriptor, Context context, owner)
cdef _follow_producer(View view, StreamHandle ready, StreamHandle stream)
cdef _count_as_write(View view, StreamHandle stream)
cdef _order_only(View view, StreamHandle stream, bint writes)
