# no cycles
cimport cython

from cudaly._core.support cimport cpython
from cudaly._core.sync.stream_handle cimport StreamHandle
from cudaly._core.sync.timeline cimport Timeline
from cudaly._memory.footprint cimport Footprint, detached, extent, overlap

cdef Py_ssize_t _MAX_USES, _MANY_READERS


@cython.final
cdef class Use:
    cdef readonly Footprint footprint
    cdef readonly bint writes
    cdef readonly Timeline timeline
    cdef readonly long long tick
    cdef readonly bint is_superseded

    cpdef bint has_finished(self) except -1


@cython.final
cdef class _Index:
    cdef list uses, writes
    cdef dict reads
    cdef Py_ssize_t count

    @cython.locals(use=Use)
    cdef catch_up(self)


@cython.final
cdef class History:
    cdef public list uses
    cdef public Timeline sole
    cdef public unsigned long long claimant
    cdef public History successor
    cdef Py_ssize_t _max_uses
    cdef _Index _index
    cdef object __weakref__

    cpdef History latest(self)
    @cython.locals(use=Use)
    cdef list order(self, Footprint footprint, bint writes, StreamHandle stream, Timeline timeline)
    @cython.locals(use=Use)
    cpdef inherit(self, Footprint footprint, Use source, Timeline timeline)
    @cython.locals(use=Use, same=Use, has_needless=bint, is_crowded=bint)
    cdef note(self, Footprint footprint, bint writes, Timeline timeline)
    @cython.locals(use=Use)
    cpdef list unfinished(self, Py_ssize_t start, Py_ssize_t end)
    @cython.locals(use=Use)
    cpdef require_written(self, Footprint footprint)
    @cython.locals(use=Use)
    cpdef forget(self, Py_ssize_t start, Py_ssize_t end)
    cdef bint _is_crowded(self) except -1
    cdef _Index _indexed(self)


cdef _wait(StreamHandle stream, Use use)
cdef inline bint _is_needless(Use use, Footprint footprint, bint writes, Timeline timeline) except -1
