# no cycles
cimport cython

from cudaly._core.support cimport cpython


cdef class Footprint:
    cdef readonly Py_ssize_t ptr, itemsize, size, nbytes, start, end
    cdef readonly tuple shape, strides
    cdef readonly bint dense, contiguous

    @cython.locals(axis=Py_ssize_t, length=Py_ssize_t, stride=Py_ssize_t)
    cpdef lay_out(self, Py_ssize_t ptr, tuple shape, tuple strides, Py_ssize_t itemsize)
    @cython.final
    cdef void lay_out_in_c_order(
        self, Py_ssize_t ptr, tuple shape, tuple strides, Py_ssize_t itemsize, Py_ssize_t size
    ) noexcept
    @cython.locals(axis=Py_ssize_t, length=Py_ssize_t, stride=Py_ssize_t, expected=Py_ssize_t)
    cdef lay_out_like(self, Footprint other, tuple shape, tuple strides)
    @cython.locals(bits=Py_ssize_t, stride=Py_ssize_t)
    cpdef Py_ssize_t alignment(self) except -1
    cdef bint is_same(self, Footprint other) except -1
    cpdef bint covers(self, Footprint other) except -1


cpdef bint overlap(Footprint first, Footprint second) except -1
@cython.locals(whole=Footprint)
cpdef Footprint extent(Py_ssize_t start, Py_ssize_t end)
@cython.locals(footprint=Footprint)
cpdef Footprint footprint_over(Py_ssize_t ptr, tuple shape, tuple strides, Py_ssize_t itemsize)
cpdef Footprint footprint_of(array)
cpdef Footprint detached(Footprint footprint)
cdef bint _tiles(tuple shape, tuple strides, Py_ssize_t itemsize) except -1
