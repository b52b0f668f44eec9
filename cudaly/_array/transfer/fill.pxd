cimport cython

from cudaly._array.transfer cimport contiguous, strided
from cudaly._array.transfer.operands cimport choose_stream
from cudaly._array.transfer.plan cimport Plan, plan_copy
from cudaly._array.views.view cimport View
from cudaly._core.sync.stream_handle cimport StreamHandle
from cudaly._memory.footprint cimport footprint_over

cdef Py_ssize_t _WIDEST_WORD

cpdef fill(View target, value, stream)
cpdef repeat(View target, bytes element, stream)
cdef _fill(View target, bytes pattern, StreamHandle stream)
@cython.locals(size=Py_ssize_t)
cdef list _words_of(bytes pattern, View target)
cdef _set(Plan plan, offset, bytes word, StreamHandle stream)
