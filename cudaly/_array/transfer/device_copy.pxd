cimport cython

from cudaly._array.transfer cimport strided
from cudaly._array.transfer.operands cimport choose_stream, require_copyable
from cudaly._array.transfer.plan cimport Plan, plan_copy
from cudaly._array.views.view cimport View, new_view
from cudaly._core.contexts.context cimport Context
from cudaly._core.sync.stream_handle cimport StreamHandle
from cudaly._memory cimport peers
from cudaly._memory.footprint cimport overlap

cpdef copy(View target, View source, stream)
cpdef assign(View target, View source, stream)
cpdef View to(View source, Context context, stream)
cpdef View clone(View source, Context context, StreamHandle stream)
cpdef bint is_plain(View view) except -1
cpdef copy_on(StreamHandle stream, View target, View source)
cdef bint _are_apart(View target, View source) except -1
cdef Context _worker(StreamHandle stream, View target, View source)
cdef _within_device(StreamHandle stream, View target, View source)
cdef _between_devices(StreamHandle stream, View target, View source)
cpdef View contiguous(View view, stream)
cpdef View astype(View view, dtype, stream)
