cimport cython

from cudaly._core.contexts.context cimport Context
from cudaly._core.sync.stream_handle cimport StreamHandle
from cudaly._driver cimport calls
from cudaly._memory cimport ordering
from cudaly._memory.allocation cimport Allocation
from cudaly._memory.pool_handle cimport PoolHandle
from cudaly._memory.region cimport Region

cdef dict _paths

@cython.locals(to=Context, origin=Context, remote=Region, has_path=bint, is_captured=bint, is_plain=bint, regions=list)
cpdef copy(StreamHandle stream, Region target, Region source)
cdef bint _open_path(Context user, Context owner) except -1
@cython.locals(allocation=Allocation)
cdef PoolHandle _own_pool_of(Region region)
cdef bint _is_granted(Region region) except -1
cdef bint _reach(Region region, Context user, bint has_path) except -1
