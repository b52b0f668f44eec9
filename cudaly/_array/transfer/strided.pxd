cimport cython

from cudaly._array.transfer.plan cimport Axis, Walk, new_axis, walk_over
from cudaly._array.views.view cimport View
from cudaly._core.contexts.context cimport Context
from cudaly._core.support cimport cpython
from cudaly._core.sync.stream_handle cimport StreamHandle
from cudaly._program.function cimport Function

cdef Py_ssize_t _MAX_AXES, _WORDS_PER_BLOCK, _EDGE, _BEFORE_WALK, _BEFORE_AXES
cdef dict _KINDS

cpdef copy(View target, View source, StreamHandle stream)
cpdef fill(View target, bytes element, StreamHandle stream)
cpdef cast(View target, target_kind, View source, source_kind, StreamHandle stream)
cdef bytes _conjugation(View target, View source)
@cython.locals(run=Py_ssize_t, bits=Py_ssize_t, size=Py_ssize_t, rest=list, axis=Axis)
cdef _move_bits(View target, View source, bytes flips, StreamHandle stream)
@cython.locals(tiles=Py_ssize_t, position=Py_ssize_t, axis=Axis)
cdef _move_words(Walk walk, Py_ssize_t size, bytes flips, list regions, StreamHandle stream)
@cython.locals(count=Py_ssize_t, position=Py_ssize_t, axis=Axis)
cdef _move(Walk walk, tuple types, bytes flips, list regions, StreamHandle stream)
@cython.locals(read=Py_ssize_t, least=Py_ssize_t, position=Py_ssize_t, axis=Axis)
cdef list _axes_for_tiles(list axes)
@cython.locals(axes=list, axis=Axis, slots=bytearray)
cdef bytearray _slots_for(Walk walk, bytes flips, Py_ssize_t at)
cdef Function _function(name, Context context)
