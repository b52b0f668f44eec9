from cudaly._driver cimport calls

cdef tuple _ask_about(pointer, int attribute)
