# Lengths and strides stay Python's integers here, which cannot overflow.
cimport cython

cpdef tuple as_integers(value, name)
cpdef tuple as_shape(value, itemsize)
@cython.locals(axis=Py_ssize_t, strides=list)
cpdef tuple c_strides(tuple shape, itemsize)
@cython.locals(parts=tuple, consumed=Py_ssize_t, ellipses=Py_ssize_t, axis=Py_ssize_t, lengths=list, steps=list)
cpdef tuple index(tuple shape, tuple strides, key)
cpdef tuple as_permutation(value, ndim)
@cython.locals(unknown=Py_ssize_t)
cpdef tuple resolve_shape(value, tuple old, size, itemsize)
cdef _position(part, Py_ssize_t axis, length)
