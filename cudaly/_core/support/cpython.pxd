from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_CheckSignals
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE
from cpython.object cimport Py_TYPE, PyObject, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_SetName
from cpython.ref cimport Py_INCREF
from cpython.version cimport PY_VERSION_HEX
from libc.string cimport memcpy

cdef extern from "Python.h":
    ctypedef struct PyThreadState
    PyThreadState* PyThreadState_Get()
    int PyContextVar_Get(object variable, PyObject* default, PyObject** value) except -1
    object PyContextVar_Set(object variable, object value)
    int PyContextVar_Reset(object variable, object token)
    bint PyContext_CheckExact(PyObject* value)
    void PyErr_Clear()
    int PyGC_Enable()
    char* PyByteArray_AS_STRING(object slots)
    unsigned long long PyLong_AsUnsignedLongLongMask(object value)
    long PyLong_AsLongAndOverflow(object value, int* overflow)
    bint PyType_IS_GC(PyTypeObject* kind)
    void PyObject_GC_UnTrack(void* instance)
    object stolen "(PyObject*)" (PyObject* value)

cdef extern from *:
    """
    /* CPython's private parts, on the versions that .ci/full tests. Free-threaded builds take the public way too. */
    #if PY_VERSION_HEX < 0x03100000 && !defined(Py_GIL_DISABLED)
    #define KNOWS_INTERNALS 1
    #define serial_of(state) ((state)->id)
    #define version_of(state) ((state)->context_ver)
    #else
    #define KNOWS_INTERNALS 0
    #define serial_of(state) PyThreadState_GetID(state)
    #define version_of(state) 0
    #endif
    /* Later versions collect garbage only between bytecodes. */
    #define pause_collector() (PY_VERSION_HEX < 0x030C0000 && PyGC_Disable())
    """
    const bint KNOWS_INTERNALS
    unsigned long long serial_of(PyThreadState* state)
    unsigned long long version_of(PyThreadState* state)
    bint pause_collector()
    bint likely(bint condition)


cdef inline unsigned long long thread_serial() noexcept:
    return serial_of(PyThreadState_Get())


cdef inline unsigned long long context_version() noexcept:
    return version_of(PyThreadState_Get())


cdef inline bint is_still(unsigned long long serial, unsigned long long version) noexcept:
    cdef PyThreadState* state = PyThreadState_Get()
    return KNOWS_INTERNALS and likely(serial_of(state) == serial and version_of(state) == version)


cdef inline void hide_from_collector(instance) noexcept:
    if PyType_IS_GC(Py_TYPE(instance)):
        PyObject_GC_UnTrack(<void*>instance)


cdef inline blank(type kind):
    no_arguments = ()
    return (<PyTypeObject*>kind).tp_new(kind, <PyObject*>no_arguments, NULL)


cdef inline publish(type kind, const char* name, str signature):
    cdef bytes doc = f"{kind.__name__}{signature}\n--\n\n{kind.__doc__}".encode()
    Py_INCREF(doc)  # the type points into it from now on
    (<PyTypeObject*>kind).tp_name = name
    (<PyTypeObject*>kind).tp_doc = doc


cdef inline bint can_skip_exit() noexcept:
    return PY_VERSION_HEX >> 16 == 0x030E


cdef inline int check_signals() except -1:
    return PyErr_CheckSignals()


cdef inline bint fields_start_as_none() noexcept:
    return True


cdef inline item(list items, Py_ssize_t index):
    return <object>PyList_GET_ITEM(items, index) if index < PyList_GET_SIZE(items) else None


cdef inline Py_ssize_t natural_below(value, Py_ssize_t limit) noexcept:
    cdef int overflow
    cdef long number = PyLong_AsLongAndOverflow(value, &overflow) if type(value) is int else 0
    return number if 0 <= number < limit else 0


cdef inline Py_ssize_t address_of(array) except? -1:
    cdef Py_buffer buffer
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    address = <Py_ssize_t>buffer.buf
    PyBuffer_Release(&buffer)
    return address


cdef inline Py_ssize_t address_if_contiguous(array, tuple shape, bint writable) except? -1:
    cdef Py_buffer buffer
    cdef Py_ssize_t axis
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    try:
        if buffer.ndim != len(shape) or (writable and buffer.readonly) or not PyBuffer_IsContiguous(&buffer, b"C"):
            return 0
        for axis in range(buffer.ndim):
            if buffer.shape[axis] != <Py_ssize_t>shape[axis]:
                return 0
        return <Py_ssize_t>buffer.buf
    finally:
        PyBuffer_Release(&buffer)


cdef inline void copy_bytes(Py_ssize_t target, Py_ssize_t source, Py_ssize_t nbytes) noexcept:
    if nbytes < 1 << 16:
        memcpy(<void*>target, <void*>source, nbytes)
    else:
        with nogil:
            memcpy(<void*>target, <void*>source, nbytes)


cdef inline bytes bytes_at(size_t address, Py_ssize_t nbytes):
    return (<const char*>address)[:nbytes]


cdef inline Py_ssize_t capsule_pointer(capsule, bytes name) except -1:
    return <Py_ssize_t>PyCapsule_GetPointer(capsule, name) if PyCapsule_IsValid(capsule, name) else 0


cdef inline rename_capsule(capsule, bytes name):
    Py_INCREF(name)
    PyCapsule_SetName(capsule, name)


cdef inline void call_with_gil(size_t function, size_t argument) noexcept:
    (<void (*)(size_t) noexcept>function)(argument)


cdef inline void store_integer(bytearray slots, Py_ssize_t position, value) noexcept:
    (<unsigned long long*>PyByteArray_AS_STRING(slots))[position] = PyLong_AsUnsignedLongLongMask(value)


cdef inline void store_pointer(bytearray slots, Py_ssize_t position, Py_ssize_t value) noexcept:
    (<Py_ssize_t*>PyByteArray_AS_STRING(slots))[position] = value


cdef inline void store_float(bytearray slots, Py_ssize_t position, double value, int size) noexcept:
    if size == 4:
        (<float*>PyByteArray_AS_STRING(slots))[2 * position] = <float>value
    else:
        (<double*>PyByteArray_AS_STRING(slots))[position] = value


cdef inline void store_bytes(bytearray slots, Py_ssize_t position, bytes value) noexcept:
    memcpy(PyByteArray_AS_STRING(slots) + 8 * position, <const char*>value, len(value))


cdef inline read(variable):
    cdef PyObject* value
    PyContextVar_Get(variable, NULL, &value)
    return stolen(value)


cdef inline write(variable, value):
    cdef bint was_collecting = pause_collector()
    try:
        return PyContextVar_Set(variable, value)
    finally:
        if was_collecting:
            PyGC_Enable()


cdef inline int _note_context(PyObject* referent, void* found) except -1:
    if PyContext_CheckExact(referent):
        (<PyObject**>found)[0] = referent
        return 1
    return 0


cdef inline Py_ssize_t written_in(token) noexcept:
    cdef PyObject* found = NULL
    Py_TYPE(token).tp_traverse(<PyObject*>token, _note_context, &found)
    return <Py_ssize_t>found


cdef inline bint undo(variable, token) noexcept:
    cdef bint was_collecting = pause_collector()
    cdef bint is_undone = PyContextVar_Reset(variable, token) == 0
    if was_collecting:
        PyGC_Enable()
    if not is_undone:
        PyErr_Clear()
    return is_undone
