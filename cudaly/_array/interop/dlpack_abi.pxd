cimport cython

from cudaly._core.support cimport cpython

cdef bint _FIELDS_START_SET
cdef object _TENSOR, _MANAGER, _HEAD, _is_finalizing


@cython.final
cdef class Tensor:
    cdef readonly object ptr, flags
    cdef readonly tuple device, element, shape, strides


@cython.final
cdef class DLPackOwner:
    cdef size_t _address, _deleter
    cdef bint _is_versioned
    cdef object _producer

    cpdef Tensor read(self)
    cpdef release(self)


cpdef pack(Tensor tensor, owner, version)
cdef tuple _numbers_at(size_t address, Py_ssize_t count)
