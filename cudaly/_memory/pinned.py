# Methods of the classes that are not in the .pxd need it.
# cython: binding=True
"""Pinned host memory. The driver reads and writes it after the call, so it is ordered by address and kept alive."""

import weakref

import numpy as np
import numpy.typing as npt

from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.contexts.handle import Handle
from cudaly._core.sync import backlog
from cudaly._core.sync.capture import current_capture
from cudaly._driver import calls, interrupts, memory, pointers, status
from cudaly._memory import aliases, pinned_cache
from cudaly._memory.footprint import Footprint, footprint_of
from cudaly._memory.memory import Memory, borrow_memory
from cudaly._memory.region import Region, region_over
from cudaly.errors import CudaError

_ndarray, _BYTE = np.ndarray, np.dtype(np.uint8)
_TIMEOUT = 0.25  # seconds for an earlier registration of the same memory to be undone
_MAX_LINGERING = 256 << 20  # bytes that may stay pinned after their `pin` scopes have ended


class _Range:
    """Memory that cudaly has registered. Without a `holder` it is retired: it may be unregistered at any moment."""

    def __init__(self, context: Context, array: npt.NDArray[np.generic], start: int, end: int) -> None:
        self.context = context
        self.array = array  # which keeps the memory alive
        self.start = start
        self.end = end
        self.holder: weakref.ref[_Registration] | None = None
        self.is_read_only = False

    def __str__(self) -> str:
        return f"{self.end - self.start} bytes of a host array"

    def register(self, holder: "_Registration") -> None:
        with ContextGuard(self.context):
            try:
                memory.host_register(self, self.start, self.end - self.start)
            except CudaError as error:
                if self.array.flags.writeable or error.code == status.HOST_MEMORY_ALREADY_REGISTERED:
                    raise
                # Only now, since this flag would also bar copies into a writable array over the same memory.
                memory.host_register(self, self.start, self.end - self.start, memory.EVERYWHERE | memory.READ_ONLY)
                self.is_read_only = True
            holder.hold()

    def unregister(self) -> None:
        try:
            backlog.make(self.context, memory.host_unregister, self, self.start)
        finally:
            _ranges.discard(self)

    def serves(self, array: npt.NDArray[np.generic], footprint: Footprint) -> bool:
        is_within = self.start <= footprint.start and footprint.end <= self.end
        return is_within and self.can_linger() and not (self.is_read_only and array.flags.writeable)

    def can_linger(self) -> bool:
        """Whether a reference to the array keeps its memory valid. Another owner, such as an `mmap`, can be closed."""
        owner = self.array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        return bool(owner.flags.owndata)


class _Registration(Handle):
    """Keeps a range pinned until the last `pin` scope has ended and the last queued copy has finished."""

    __slots__ = ("_range", "__weakref__")

    def __init__(self, registered: _Range) -> None:
        self.prepare(registered.context)
        self._range = registered

    def hold(self) -> None:
        self.own(self._range.start)
        self._range.holder = weakref.ref(self)
        _ranges.add(self._range)

    def destroy(self) -> None:
        self._range.holder = None
        backlog.everywhere.add(self._range, self._range.unregister)


_ranges: set[_Range] = set()


class HostOwner:
    """The owner of borrowed memory that is on the host."""

    __slots__ = ("held",)

    def __init__(self, held: object) -> None:
        self.held = held


class Pinned:
    """A NumPy array, some or all of which is pinned. `region` keeps it alive, and pinned."""

    __slots__ = ("region", "is_one_buffer")

    def __init__(self, region: Region, is_one_buffer: bool) -> None:
        self.region = region
        self.is_one_buffer = is_one_buffer  # only then can the driver copy it as it is


class _Lent(np.ndarray[tuple[int, ...], np.dtype[np.uint8]]):
    """The base of an array from the cache. NumPy keeps it for as long as any view of that array."""

    loan: pinned_cache.Loan | None = None
    memory: Memory | None = None  # from the first copy on. It keeps the loan until the last copy has finished


def new_array(
    shape: tuple[int, ...], dtype: np.dtype[np.generic], nbytes: int, context: Context
) -> npt.NDArray[np.generic]:
    loan = pinned_cache.for_array(nbytes, context)
    lent = _Lent((nbytes,), _BYTE, loan.block.buffer)
    lent.loan = loan
    return _ndarray(shape, dtype, lent)


def find_contiguous(array: npt.NDArray[np.generic], start: int, nbytes: int, context: Context) -> Pinned | None:
    """`find_pinned` for the bytes from `start`. The driver is asked once if they are pageable, and never about ours."""
    base = array.base
    if type(base) is _ndarray:  # NumPy lets a view skip other views, but not the first array
        base = base.base
    if type(base) is _Lent and base.loan is not None:
        return Pinned(region_over(_memory_of(base, base.loan, context), start, (nbytes,), (1,), 1), True)
    previous = calls.enter(context.activate())
    try:
        is_pageable = pointers.pinned_buffer(start) is None
    finally:
        calls.leave(previous)
    # Memory that is pinned only further on matters if copies of it are under way, and then it has a history.
    return None if is_pageable and not aliases.may_be_shared(start, start + nbytes) else find_pinned(array, context)


def find_pinned(array: npt.NDArray[np.generic], context: Context) -> Pinned | None:
    """Ask the driver about an array that is not empty. `None` if it is pageable."""
    footprint = footprint_of(array)
    ours = [_holder_of(each) for each in _ranges_under(footprint)] if _ranges else []
    with ContextGuard(context):
        first, last = pointers.pinned_buffer(footprint.start), pointers.pinned_buffer(footprint.end - 1)
    if first is None and last is None and not ours:
        return None
    return Pinned(_borrow(footprint, (array, ours), context), first is not None and first == last and None not in ours)


def pin_in_place(array: npt.NDArray[np.generic], context: Context) -> Pinned:
    """Pin an array that is not empty, unless it is pinned already, for as long as the result lives."""
    footprint = footprint_of(array)
    for retired in _retired_under(footprint):
        holder = _Registration(retired)
        if retired.serves(array, footprint) and backlog.everywhere.withdraw(retired):
            holder.hold()
            return Pinned(_borrow(footprint, (array, holder), context), True)
        backlog.everywhere.work_off(_TIMEOUT)
    if _retired_under(footprint):  # a busy device holds that up, so the array's copies will be staged
        return Pinned(_borrow(footprint, array, context), False)
    pinned = find_pinned(array, context)
    if pinned is None:
        fresh = _Range(context, array, footprint.start, footprint.end)
        holder = _Registration(fresh)
        try:
            fresh.register(holder)
        except CudaError as error:
            if error.code != status.HOST_MEMORY_ALREADY_REGISTERED:
                raise
        else:
            return Pinned(_borrow(footprint, holder, context), True)
        pinned = find_pinned(array, context)  # another thread may have come first
    if pinned is not None and pinned.is_one_buffer:
        return pinned
    del pinned  # or the traceback would keep that part pinned
    raise CudaError(
        f"Could not pin the {array.dtype} array of shape {array.shape}: a part of its memory is pinned already. "
        "Pin the whole array first, which covers all its views.",
        status.HOST_MEMORY_ALREADY_REGISTERED,
        "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED",
    )


def unpin_retired(array: npt.NDArray[np.generic]) -> None:
    """Unpin after a `pin` scope. Unregistering waits for every device, so if one is busy it is put off where safe."""
    backlog.everywhere.work_off()
    footprint = footprint_of(array)
    while current_capture() is None and (ours := _retired_under(footprint)):
        lingering = sum(each.end - each.start for each in _ranges.copy() if _holder_of(each) is None)
        if lingering <= _MAX_LINGERING and all(each.can_linger() for each in ours):
            return
        backlog.everywhere.work_off(_TIMEOUT)


def _memory_of(lent: _Lent, loan: pinned_cache.Loan, context: Context) -> Memory:
    if lent.memory is None:  # two threads may each make one, and those share a history
        start = loan.block.pointer
        lent.memory = borrow_memory(context, start, start + len(lent), HostOwner(loan), shared=True)
    return lent.memory


def _borrow(footprint: Footprint, owner: object, context: Context) -> Region:
    borrowed = borrow_memory(context, footprint.start, footprint.end, HostOwner(owner), shared=True)
    return region_over(borrowed, footprint.ptr, footprint.shape, footprint.strides, footprint.itemsize)


def _ranges_under(footprint: Footprint) -> list[_Range]:
    return [each for each in _ranges.copy() if each.start < footprint.end and footprint.start < each.end]


def _retired_under(footprint: Footprint) -> list[_Range]:
    return [each for each in _ranges_under(footprint) if _holder_of(each) is None]


def _holder_of(registered: _Range) -> _Registration | None:
    reference = registered.holder
    return None if reference is None else reference()


interrupts.protect(_Registration, interrupts.finished, "hold")
