# no cycles
cimport cython

from cudaly._array.interop cimport host_arrays, importing
from cudaly._array.transfer cimport device_copy, host_copy
from cudaly._array.transfer.contiguous cimport copy as copy_run
from cudaly._array.views.view cimport View
from cudaly._core.support cimport cpython
from cudaly._core.contexts cimport scope
from cudaly._core.contexts.context cimport DeviceBound
from cudaly._core.devices.device cimport device_at, named_device
from cudaly._core.streams.stream cimport current_stream_of
from cudaly._core.streams.streamlike cimport handle_of, resolve_stream_on
from cudaly._memory cimport ordering

cdef list _open_captures


cdef class ArrayBase(DeviceBound):
    cdef readonly View _view

    cdef inline View _open(self)


@cython.locals(array=ArrayBase)
cpdef ArrayBase wrap(kind, View view)
cpdef View view_of(ArrayBase array)
cpdef assign_view(View target, View source, stream)
cpdef copy_view(View target, View source, stream)
