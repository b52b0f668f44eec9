cimport cython

from cudaly._core.support cimport cpython
from cudaly._core.contexts.context cimport Context, DeviceBound
from cudaly._core.devices.device cimport device_at
from cudaly._core.contexts.handle cimport Handle
from cudaly._core.streams.streamlike cimport resolve_stream_on
from cudaly._core.sync.stream_handle cimport StreamHandle
from cudaly._driver cimport calls
from cudaly._memory cimport ordering

cdef list _open_captures


cdef class GraphExecHandle(Handle):
    cdef readonly list regions
    cdef readonly tuple held
    cdef readonly Py_ssize_t reads
    cdef readonly bint prints
    cdef readonly object tenant
    cdef readonly list blocks

    cpdef destroy(self)


cdef class Graph(DeviceBound):
    cdef readonly GraphExecHandle _executable
    cdef bint _is_capturing

    @cython.locals(executable=GraphExecHandle)
    cpdef replay(self, stream=*)
    cdef GraphExecHandle _check_replay(self, stream)


cdef _launch_in_turn(GraphExecHandle executable, tenant, StreamHandle stream)
cdef _put_back(list kept, list saved, StreamHandle stream)
@cython.locals(graph=Graph)
cpdef Graph unfinished_graph(Context context)
cpdef finish_graph(Graph graph, GraphExecHandle executable)
