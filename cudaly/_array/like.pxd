cimport cython

from cudaly._array.base cimport view_of
from cudaly._array.views.view cimport View
from cudaly._core.devices.device cimport device_at


@cython.locals(view=View)
cdef tuple _imitate(model, dtype, device)
