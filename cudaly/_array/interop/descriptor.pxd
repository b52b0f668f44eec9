cimport cython

from cudaly._array.interop cimport dlpack_abi
from cudaly._array.views.layout cimport as_shape, c_strides

cpdef from_tensor(dlpack_abi.Tensor tensor)
@cython.locals(steps=list, axis=Py_ssize_t)
cpdef checked(ptr, tuple shape, tuple strides, dtype, readonly)
