cimport cython

from cudaly._array.base cimport ArrayBase, view_of, wrap
from cudaly._array.interop cimport host_arrays, importing
from cudaly._array.transfer cimport fill, host_copy
from cudaly._array.transfer.operands cimport as_array
from cudaly._array.views.view cimport ElementType, View, allocate_view, element_type
from cudaly._core.contexts cimport scope
from cudaly._core.contexts.context cimport Context
from cudaly._core.devices.device cimport named_device
from cudaly._core.streams.stream cimport as_stream
from cudaly._core.sync.stream_handle cimport StreamHandle
from cudaly._core.streams.streamlike cimport resolve_stream, current_handle, handle_of
from cudaly._memory.pool_handle cimport PoolHandle, default_pool


@cython.locals(handle=StreamHandle, source=PoolHandle)
cdef inline View _allocate(shape, dtype, device, stream, pool)
@cython.locals(pool_handle=PoolHandle, handle=StreamHandle, context=Context)
cpdef tuple placement(device, stream, pool)
cdef _filled(shape, bytes element, dtype, device, stream, pool)
