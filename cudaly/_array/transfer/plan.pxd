# no cycles
cimport cython

from cudaly._array.transfer cimport contiguous
from cudaly._core.support cimport cpython
from cudaly._core.sync.stream_handle cimport StreamHandle
from cudaly._driver cimport calls
from cudaly._memory cimport ordering
from cudaly._memory.footprint cimport Footprint
from cudaly._memory.region cimport Region

cdef Py_ssize_t _LONGEST_PITCH, _MAX_CALLS, _NARROW, _MAX_NARROW_ROWS


@cython.final
cdef class Axis:
    cdef readonly Py_ssize_t length, target, source


@cython.final
cdef class Walk:
    cdef Py_ssize_t target, source
    cdef list axes

    @cython.locals(inner=Axis)
    cdef tuple split_run(self, Py_ssize_t itemsize)


@cython.final
cdef class Plan:
    cdef readonly Py_ssize_t target, source, width
    cdef readonly Axis rows
    cdef list loops
    cdef bint reorders

    cpdef bint is_one_run(self) except -1
    @cython.locals(axis=Axis)
    cpdef bint is_quick(self, passes=*) except -1
    cpdef corners(self)
    @cython.locals(rows=Axis, regions=list)
    cpdef run(self, StreamHandle stream, Region written, Region read)


cdef Axis _ONE_ROW

@cython.locals(axis=Axis)
cpdef Axis new_axis(Py_ssize_t length, Py_ssize_t target, Py_ssize_t source)
@cython.locals(
    target_ptr=Py_ssize_t, source_ptr=Py_ssize_t, position=Py_ssize_t, axis=Axis, axes=list, widest=Py_ssize_t,
    is_sorted=bint,
)
cpdef Walk walk_over(Footprint target, Footprint source)
@cython.locals(reorders=bint, inner=Py_ssize_t, width=Py_ssize_t, axis=Axis, rows=Axis, axes=list, is_pitched=bint)
cpdef Plan plan_copy(Footprint target, Footprint source)
@cython.locals(inner=Axis, outer=Axis, axes=list)
cdef list _merged(list inner_first)
