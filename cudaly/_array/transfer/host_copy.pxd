cimport cython

from cudaly._array.transfer cimport contiguous
from cudaly._array.transfer.operands cimport choose_stream
from cudaly._array.views.view cimport View
from cudaly._core.contexts.context cimport Context
from cudaly._core.support cimport cpython
from cudaly._core.sync.stream_handle cimport StreamHandle
from cudaly._memory cimport ordering, staging
from cudaly._memory.pinned cimport Pinned, find_contiguous

cdef object _ndarray, _empty
cdef list _open_captures
cdef dict _UNPACK_ITEM

cpdef upload(View target, source, stream)
cpdef upload_whole(View target, array, stream)
cpdef download(View source, target, stream)
cpdef to_numpy(View source, out, stream)
cpdef to_numpy_async(View source, out, stream)
cpdef item(View source, stream)
cdef bint _is_plain(View view) except -1
cdef bint _is_plain_pair(array, View view) except -1
@cython.locals(address=Py_ssize_t, nbytes=Py_ssize_t, offset=Py_ssize_t, buffer=staging.Buffer)
cdef bint _try_upload(View target, source, stream) except -1
@cython.locals(address=Py_ssize_t, nbytes=Py_ssize_t)
cdef bint _try_download(View source, target, stream, bint always_waits) except -1
@cython.locals(address=Py_ssize_t)
cdef _begin_async(View source, out, stream)
cdef _download_staged(View source, Py_ssize_t address, StreamHandle stream)
cdef staging.Buffer _fetch_and_wait(View source, StreamHandle stream)
cdef staging.Buffer _fetch(View source, StreamHandle stream)
cdef _require_one_element(View source)
