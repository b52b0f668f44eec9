"""The reused pinned buffers that pageable host memory is copied through, by `_array/transfer/`.

The driver's own copies of pageable memory may block, and may read it late. Each stream has its own allowance of
buffers for uploads, so a stalled one holds up no other.
"""

import functools
import weakref

from cudaly._core.contexts.context import Context
from cudaly._core.sync.clock import Clock
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._memory import deferred, pinned_cache
from cudaly._memory.memory import borrow_memory
from cudaly._memory.ordering import wait_for_work
from cudaly._memory.region import Region, region_over

PIECE = 2 << 20
"""The maximum number of bytes in one buffer."""

AT_ONCE = 32 << 20
"""A transfer up to this size is staged whole. A larger one is pipelined."""

DEPTH = 4
"""The pieces that a pipeline has under way."""

_ALLOWANCE = 2 * AT_ONCE  # since a piece may fill little more than half of its buffer
_DOWNLOADS = object()  # downloads share one allowance, since exceeding it makes none of them wait
_SMALLEST = 64 << 10
_ALIGNMENT = 64

_in_use: dict[Clock, weakref.ref["Buffer"]] = {}  # an upload takes its stream's out, so that no other thread has it
_spare: "Buffer | None" = None  # of the last download. To make a buffer takes as long as a small download


class Buffer:
    """A pinned buffer from the cache. It returns there once it is dropped and the work on `region` has finished."""

    __slots__ = ("region", "bytes", "used", "reference", "__weakref__")

    region: Region
    bytes: memoryview
    used: int
    reference: "weakref.ref[Buffer] | None"

    def require_written(self) -> None:
        """For a download that has finished. Raises if a fault has lost its values."""
        self.region.memory.history().require_written(self.region)

    def reuse(self) -> None:
        """Leave it to the next download, unless that could then be blamed for a fault of another device."""
        global _spare
        if self.region.memory.history().sole is not None:
            _spare = self


def for_download(nbytes: int, context: Context) -> Buffer:
    global _spare
    buffer, _spare = _spare, None
    return buffer if buffer is not None and nbytes <= buffer.region.nbytes else _new_buffer(nbytes, context, _DOWNLOADS)


def has_room_to_download(nbytes: int) -> bool:
    """Whether that much more may be pinned for a stream that might never get to it."""
    if pinned_cache.lent_to(_DOWNLOADS) + nbytes <= _ALLOWANCE:
        return True
    deferred.collect()
    return pinned_cache.lent_to(_DOWNLOADS) + nbytes <= _ALLOWANCE


def take_room(nbytes: int, context: Context, stream: StreamHandle) -> tuple[Buffer, int]:
    """A buffer and an offset for one piece of an upload.

    The host waits here only if the stream has fallen behind by its whole allowance.
    """
    reference = _in_use.pop(stream.timeline().clock, None)
    buffer = None if reference is None else reference()
    if buffer is not None and buffer.used + nbytes > buffer.region.nbytes:
        if nbytes <= buffer.region.nbytes and stream.is_idle():  # start again, in memory that the CPU has cached
            buffer.used = 0
        else:
            buffer.reference = None
            buffer = None  # so that a wait can return it to the cache
    if buffer is None:
        buffer = _next_buffer(nbytes, context, stream)
    offset = buffer.used
    buffer.used += nbytes + -nbytes % _ALIGNMENT
    return buffer, offset


def share_rest(buffer: Buffer, offset: int, stream: StreamHandle) -> None:
    """Once the piece at `offset` is queued, let the stream's next upload go on in its buffer."""
    timeline = stream.timeline()
    if buffer.reference is None:
        buffer.reference = weakref.ref(buffer, functools.partial(_in_use.pop, timeline.clock))
    _in_use[timeline.clock] = buffer.reference
    if offset == 0:  # keep it for more pieces until the host learns that the first has finished
        deferred.keep(timeline, timeline.worked, buffer, 0)


def _next_buffer(nbytes: int, context: Context, stream: StreamHandle) -> Buffer:
    clock = stream.timeline().clock
    if pinned_cache.lent_to(clock) >= _ALLOWANCE:
        deferred.collect()
    if pinned_cache.lent_to(clock) >= _ALLOWANCE:
        wait_for_work(stream)
    # Each is as large as all before it, so a long run of small uploads takes few.
    return _new_buffer(max(nbytes, min(pinned_cache.lent_to(clock), PIECE)), context, clock)


def _new_buffer(nbytes: int, context: Context, borrower: object) -> Buffer:
    """It counts against the allowance of `borrower`."""
    size = _SMALLEST
    while size < nbytes:
        size *= 2
    loan = pinned_cache.for_staging(size, max(size, PIECE), context, borrower)
    start, size = loan.block.pointer, loan.block.nbytes
    buffer = Buffer.__new__(Buffer)
    buffer.region = region_over(borrow_memory(context, start, start + size, loan, False), start, (size,), (1,), 1)
    buffer.bytes, buffer.used, buffer.reference = loan.block.buffer, 0, None
    return buffer


def _drop_spare() -> None:
    global _spare
    _spare = None


pinned_cache.before_trimming.append(_drop_spare)
