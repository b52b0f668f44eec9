cdef object _ndarray

cpdef bint is_foreign(obj) except -1
cpdef for_reading(obj)
cpdef for_writing(obj)
