from cudaly._driver cimport calls

cdef int _HOST_MEMORY, _BUFFER_ID, _DEVICE_ORDINAL

cpdef device_of_pointer(pointer)
cpdef pinned_buffer(pointer)
cdef tuple _ask_about(pointer, int attribute)
cdef tuple _ask_started_driver(pointer, int attribute)
