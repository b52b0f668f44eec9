from cudaly._core.support cimport cpython

cdef object _MAX


cdef class LaunchConfig:
    cdef readonly long long grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_memory
    cdef public object attributes

    cpdef measure(self, grid, block, long long shared_memory)


cpdef tuple dimensions(value, name, lowest)
