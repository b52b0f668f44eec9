cimport cython

from cudaly._core.support cimport cpython
from cudaly._core.sync.stream_handle cimport StreamHandle
from cudaly._core.sync.timeline cimport Timeline
from cudaly._driver cimport calls
from cudaly._memory cimport deferred
from cudaly._memory cimport unchecked
from cudaly._memory.history cimport History, Use
from cudaly._memory.region cimport Region

cdef Py_ssize_t _SAME_CONTEXT, _CAPTURED
cdef list _NO_REGIONS, _open_captures, _open_operations
cdef set _catching_up
cdef bint _is_enabled


@cython.final
cdef class Operation:
    cdef StreamHandle _stream
    cdef list _regions
    cdef Py_ssize_t _reads, _previous


cdef class OpenOperation:
    cdef StreamHandle _stream
    cdef Timeline _timeline
    cdef list _regions
    cdef Py_ssize_t _reads

    @cython.final
    cdef int _open(self, StreamHandle stream, list regions, Py_ssize_t reads) except -1
    @cython.final
    @cython.locals(stream=StreamHandle)
    cdef _close(self)
    @cython.final
    @cython.locals(regions=list, timeline=Timeline, thread=cython.ulonglong)
    cdef _count(self, StreamHandle stream)
    @cython.final
    cdef _unlist(self)
    @cython.final
    @cython.locals(stream=StreamHandle, own=list, own_reads=Py_ssize_t)
    cdef _renew(self, Timeline timeline, list regions, Py_ssize_t reads)


@cython.locals(position=Py_ssize_t, region=Region, history=History, timeline=Timeline, thread=cython.ulonglong)
cdef Py_ssize_t begin(StreamHandle stream, list regions, Py_ssize_t reads) except -2
@cython.locals(has_producer=bint, timeline=Timeline)
cdef int end(StreamHandle stream, list regions, Py_ssize_t reads, Py_ssize_t previous) except -1
@cython.locals(operation=OpenOperation)
cdef _catch_up(Timeline timeline, list regions, Py_ssize_t reads)
@cython.locals(position=Py_ssize_t, region=Region, other=Region)
cdef bint _conflict(list first, Py_ssize_t first_reads, list second, Py_ssize_t second_reads) except -1
@cython.locals(timeline=Timeline)
cdef _end_captured(StreamHandle stream)
@cython.locals(position=Py_ssize_t, region=Region, has_producer=bint, timeline=Timeline)
cdef inline bint _note_uses(StreamHandle stream, list regions, Py_ssize_t reads, Py_ssize_t previous) except -1
@cython.locals(region=Region)
cdef _make_producers_wait(StreamHandle stream, list regions)
cdef inline History _history_of(Region region)
@cython.locals(use=Use, position=Py_ssize_t)
cdef inline bint _is_repeat(Region region, bint writes, Timeline timeline) except -1
@cython.locals(region=Region, position=Py_ssize_t, is_alone=bint)
cdef inline _try_claim(list regions, unsigned long long thread, Timeline timeline)
@cython.locals(position=Py_ssize_t, history=History)
cdef inline int _release(list regions, unsigned long long thread) except -1
cpdef wait_for_work(StreamHandle stream)
