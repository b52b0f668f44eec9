"""The reused pinned buffers that pageable host memory is copied through.

The driver's own copies of pageable memory may block, and may read it late. Each stream has its own allowance of
buffers, so a stalled one holds up no other.
"""

import contextlib
import gc
import weakref

import numpy as np

from cudaly._core.clock import Clock
from cudaly._core.context import Context
from cudaly._core.queue import Queue
from cudaly._driver import status
from cudaly._memory import keeping, pools
from cudaly._memory.memory import borrow_memory
from cudaly._memory.ordering import wait_for_work
from cudaly._memory.pinned import Block
from cudaly._memory.region import region_over
from cudaly.errors import OutOfMemoryError

PIECE = 2 << 20
"""The most bytes that one buffer holds."""

AT_ONCE = 32 << 20
"""A transfer up to this size is staged whole. A larger one is pipelined."""

DEPTH = 4
"""The pieces that a pipeline has under way."""

_ALLOWANCE = 2 * AT_ONCE  # since a piece may fill little more than half of its buffer
_SMALLEST = 64 << 10
_ALIGNMENT = 64

# Finalizers change these on any thread, so there is no lock: to pop an entry is to claim it.
_idle: dict[Block, None] = {}
_busy: dict[Block, Clock | None] = {}  # with the stream against whose allowance each counts
_part_filled: weakref.WeakValueDictionary[Clock, "Buffer"] = weakref.WeakValueDictionary()


class Buffer:
    """A block on loan. It goes back once this has been dropped and the operations on `region` have passed."""

    __slots__ = ("region", "bytes", "used", "__weakref__")

    def __init__(self, nbytes: int, context: Context, uploader: Clock | None = None) -> None:
        block = _claim_idle(nbytes) or _new_block(nbytes, context)
        loan = _Loan(block, uploader)
        memory = borrow_memory(context, block.value, block.value + block.nbytes, loan, shared=False)
        self.region = region_over(memory, block.value, (block.nbytes,), (1,), 1)
        self.bytes = np.asarray(block)
        self.used = 0


class _Loan:
    __slots__ = ("_block",)

    def __init__(self, block: Block, uploader: Clock | None) -> None:
        self._block = block
        _busy[block] = uploader

    def __del__(self, busy: dict[Block, Clock | None] = _busy, idle: dict[Block, None] = _idle) -> None:
        busy.pop(self._block, None)  # bound as defaults, to outlast the module's names as the interpreter exits
        idle[self._block] = None


def take_room(nbytes: int, context: Context, queue: Queue) -> tuple[Buffer, int]:
    """A buffer and an offset for one piece of an upload.

    The host waits here only if the stream has fallen behind by its whole allowance.
    """
    buffer = _part_filled.pop(queue.timeline().clock, None)
    if buffer is None or buffer.used + nbytes > len(buffer.bytes):
        buffer = None  # so that a wait can give it back
        buffer = _next_buffer(nbytes, context, queue)
    offset = buffer.used
    buffer.used += nbytes + -nbytes % _ALIGNMENT
    return buffer, offset


def share_rest(buffer: Buffer, offset: int, queue: Queue) -> None:
    """Once the piece at `offset` is queued, let the stream's next small uploads use what is left of its buffer."""
    if buffer.used < len(buffer.bytes):
        timeline = queue.timeline()
        _part_filled[timeline.clock] = buffer
        if offset == 0:  # it takes more until the stream is seen to pass its first piece
            keeping.keep(timeline, timeline.worked, buffer, 0)


def allocate_pinned(nbytes: int, context: Context) -> Block:
    """When pinned memory runs out, free what can be freed and try once more."""
    with contextlib.suppress(OutOfMemoryError):
        return Block(context, nbytes)
    gc.collect()
    _free_idle()
    try:
        return Block(context, nbytes)
    except OutOfMemoryError as error:
        held = sum(block.nbytes for block in _busy.copy())
        raise OutOfMemoryError(
            f"Out of pinned host memory: asked for {nbytes} bytes, with {held} bytes held by cudaly's copies "
            "in flight. Drop pinned arrays that are no longer needed, or synchronize.",
            status.OUT_OF_MEMORY,
            error.name,
        ) from None


def _next_buffer(nbytes: int, context: Context, queue: Queue) -> Buffer:
    clock = queue.timeline().clock
    if _busy_bytes(clock) >= _ALLOWANCE:
        keeping.collect()
    if _busy_bytes(clock) >= _ALLOWANCE:
        wait_for_work(queue)
    # Each is as large as all before it, so a long run of small uploads takes few.
    return Buffer(max(nbytes, min(_busy_bytes(clock), PIECE)), context, clock)


def _busy_bytes(uploader: Clock) -> int:
    return sum(block.nbytes for block, clock in _busy.copy().items() if clock is uploader)


def _claim_idle(nbytes: int) -> Block | None:
    for block in sorted(_idle, key=lambda block: block.nbytes):
        if block.nbytes >= nbytes:
            with contextlib.suppress(KeyError):
                del _idle[block]
                return block
    return None


def _new_block(nbytes: int, context: Context) -> Block:
    return allocate_pinned(max(_SMALLEST, 1 << (nbytes - 1).bit_length()), context)


def _free_idle() -> None:
    keeping.collect()
    _idle.clear()


pools.cache_emptiers.append(_free_idle)
