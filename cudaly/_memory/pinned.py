"""Pinned host memory. The driver reads and writes it after the call, so it is ordered by address and kept alive."""

import weakref
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from cudaly._core.context import Context, Under
from cudaly._core.lifetime import Handle
from cudaly._core.marker import Marker
from cudaly._driver import memory, pointers
from cudaly._memory.footprint import Footprint, footprint_of, overlap
from cudaly._memory.memory import borrow_memory
from cudaly._memory.region import Region, region_over
from cudaly.errors import CudaError

_ALREADY_REGISTERED = 712

_registrations: weakref.WeakValueDictionary[int, "Registration"] = weakref.WeakValueDictionary()


class Block(Handle):
    """Memory from the driver. It is the base of the arrays over it, and each queued copy holds one of those."""

    __slots__ = ("nbytes",)

    def __init__(self, context: Context, nbytes: int) -> None:
        self.prepare(context)
        self.nbytes = nbytes
        with Under(context):
            self.own(memory.host_allocate(self, nbytes))

    def __str__(self) -> str:
        return f"{self.nbytes} bytes of pinned memory"

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {"version": 3, "data": (self.value, False), "typestr": "|u1", "shape": (self.nbytes,)}

    def destroy(self) -> None:
        memory.host_free(self, self.value)


class Registration(Handle):
    """Pins the memory of an array in place, until the last `pin` block and the last queued copy let go."""

    __slots__ = ("nbytes", "array", "__weakref__")

    def __init__(self, context: Context, array: npt.NDArray[np.generic], start: int, end: int) -> None:
        self.prepare(context)
        self.nbytes = end - start
        self.array = array
        with Under(context):
            try:
                memory.host_register(self, start, end - start)
            except CudaError as error:
                if array.flags.writeable or error.code == _ALREADY_REGISTERED:
                    raise
                # Only now, since this flag would also bar copies into a writable array over the same memory.
                memory.host_register(self, start, end - start, memory.PORTABLE | memory.READ_ONLY)
            self.own(start)
        _registrations[start] = self

    def __str__(self) -> str:
        return f"{self.nbytes} bytes of a host array"

    def destroy(self) -> None:
        memory.host_unregister(self, self.value)


class Pinned(NamedTuple):
    """A NumPy array, some or all of which is pinned. `region` keeps it alive, and pinned."""

    region: Region
    is_one_buffer: bool  # only then can the driver copy it as it is

    def pending(self, writes: bool) -> list[Marker]:
        """What the host must wait for before it reads the array, or writes it."""
        region = self.region
        markers = [
            use.timeline.marker_after(use.tick)
            for use in region.memory.history().unfinished(region.start, region.end)
            if (writes or use.writes) and overlap(use.footprint, region)
        ]
        return [marker for marker in dict.fromkeys(markers) if marker is not None]


def find_pinned(array: npt.NDArray[np.generic], context: Context) -> Pinned | None:
    """Ask the driver about an array that is not empty. `None` if it is pageable."""
    footprint = footprint_of(array)
    ours = _registrations_under(footprint) if _registrations else []
    with Under(context):
        first, last = pointers.pinned_buffer(footprint.start), pointers.pinned_buffer(footprint.end - 1)
    if first is None and last is None and not ours:
        return None
    return Pinned(_borrow(footprint, (array, ours), context), first is not None and first == last)


def pin_in_place(array: npt.NDArray[np.generic], context: Context) -> Pinned:
    """Pin an array that is not empty, unless it is pinned already, for as long as the result lives."""
    pinned = find_pinned(array, context)
    if pinned is None:
        footprint = footprint_of(array)
        try:
            registration = Registration(context, array, footprint.start, footprint.end)
        except CudaError as error:
            if error.code != _ALREADY_REGISTERED:
                raise
        else:
            return Pinned(_borrow(footprint, registration, context), True)
        pinned = find_pinned(array, context)  # another thread may have come first
    if pinned is not None and pinned.is_one_buffer:
        return pinned
    del pinned  # or the traceback would keep that part pinned
    raise CudaError(
        f"Could not pin the {array.dtype} array of shape {array.shape}: a part of its memory is pinned already. "
        "Pin the whole array first, which covers all its views.",
        _ALREADY_REGISTERED,
        "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED",
    )


def _borrow(footprint: Footprint, owner: object, context: Context) -> Region:
    borrowed = borrow_memory(context, footprint.start, footprint.end, owner, shared=True)
    return region_over(borrowed, footprint.ptr, footprint.shape, footprint.strides, footprint.itemsize)


def _registrations_under(footprint: Footprint) -> list[Registration]:
    known = [one for reference in _registrations.valuerefs() if (one := reference()) and one.owned]
    return [one for one in known if footprint.start - one.nbytes < one.value < footprint.end]
