# no cycles
cimport cython

from cudaly._array.views cimport layout
from cudaly._core.support cimport cpython
from cudaly._core.contexts.context cimport Context
from cudaly._core.sync.stream_handle cimport StreamHandle
from cudaly._memory.allocation cimport allocate
from cudaly._memory.pool_handle cimport PoolHandle, default_pool
from cudaly._memory.memory cimport Borrowed, Memory
from cudaly._memory.region cimport Region

cdef Py_ssize_t _SMALL, _SMALL_ITEM, _MAX_AXES
cdef dict _element_types


@cython.final
cdef class ElementType:
    cdef readonly object dtype, scalar_type, zero
    cdef readonly Py_ssize_t itemsize
    cdef tuple strides
    cdef bint padded


@cython.final
cdef class View(Region):
    cdef readonly object dtype
    cdef readonly bint conjugated, readonly, mapped, padded

    cpdef View restrided(self, Py_ssize_t ptr, tuple shape, tuple strides)
    cpdef View transposed(self)
    cpdef View matrix_transposed(self)
    cpdef View conjugate(self)
    cpdef View indexed(self, key)
    cpdef View permuted(self, axes)
    cpdef View reshaped(self, shape)
    cpdef View retyped(self, dtype)
    cdef View _reordered(self, tuple shape, tuple strides)
    @cython.locals(view=View)
    cdef inline View _sibling(self)


@cython.locals(element=ElementType)
cpdef ElementType element_type(spec)
cpdef View view_over(Memory memory, Py_ssize_t ptr, tuple shape, tuple strides, dtype, bint readonly)
cpdef View new_view(shape, dtype, Context context, StreamHandle stream)
@cython.locals(size=Py_ssize_t, lengths=tuple, strides=tuple)
cpdef View allocate_view(shape, ElementType element, PoolHandle pool, StreamHandle stream)
@cython.locals(size=Py_ssize_t)
cdef inline Py_ssize_t _simple_size(tuple shape) except -1
@cython.locals(element=ElementType)
cdef ElementType _find_element_type(spec)
@cython.locals(view=View)
cdef inline View _blank_view(Memory memory, dtype, bint readonly)
cdef inline tuple _swap_last(tuple axes)
