"""A cache of pinned allocations, since freeing one waits for all work on every device.

Each is lent as a `Loan`, and comes back when that is dropped. There is no lock: no call comes between a test and the
change that depends on it, so neither another thread nor Ctrl-C can. Each block is always either idle or lent.
"""

import contextlib
import ctypes
import gc
from collections.abc import Callable

from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.devices import device
from cudaly._core.support import cpython
from cudaly._core.sync import backlog
from cudaly._driver import interrupts, memory, status
from cudaly._memory import deferred
from cudaly.errors import OutOfMemoryError

MAX_IDLE = 256 << 20
"""The cache is trimmed to this many idle bytes when a pinned array is created, and by `Device.synchronize`."""

before_trimming: list[Callable[[], None]] = []
"""What to call so that loans which are kept only for reuse come back."""

_SMALLEST = 4096
_SIZES_PER_DOUBLING = 8
_OUT_OF_MEMORY_TIMEOUT = 5.0
_FIELDS_START_SET = cpython.fields_start_as_none()  # otherwise Ctrl-C can leave a loan with none

_idle: dict[int, "Block"] = {}  # by size: the last to come back, which leads to the others
_idle_bytes = 0
_lent_bytes: dict[object, int] = {}  # by borrower


class Block:
    """One pinned allocation."""

    __slots__ = ("context", "pointer", "nbytes", "buffer", "next_idle")

    def __init__(self, context: Context, pointer: int, nbytes: int) -> None:
        self.context = context
        self.pointer = pointer
        self.nbytes = nbytes
        self.buffer = memoryview((ctypes.c_char * nbytes).from_address(pointer))
        self.next_idle: Block | None = None

    def __str__(self) -> str:
        return f"{self.nbytes} bytes of pinned memory"

    def free(self) -> None:
        backlog.make(self.context, memory.host_free, self, self.pointer)


class Loan:
    """The use of a block. Whoever queues a copy of it keeps this alive until the copy has finished."""

    __slots__ = ("block", "_borrower", "_is_open")

    block: Block
    _borrower: object
    _is_open: bool

    def __del__(self) -> None:
        global _idle_bytes
        if _lent_bytes and (_FIELDS_START_SET or hasattr(self, "_is_open")) and self._is_open:  # not at shutdown
            block, borrower = self.block, self._borrower
            nbytes = block.nbytes
            self._is_open = False
            block.next_idle = _idle[nbytes] if nbytes in _idle else None  # noqa: SIM401, since `get` is a call
            _idle[nbytes] = block
            _idle_bytes += nbytes
            if _lent_bytes[borrower] == nbytes:
                del _lent_bytes[borrower]
            else:
                _lent_bytes[borrower] -= nbytes


def for_array(nbytes: int, context: Context) -> Loan:
    """An idle block of up to twice the size, or a new one up to an eighth larger."""
    step = max(_SMALLEST, (1 << nbytes.bit_length()) // (2 * _SIZES_PER_DOUBLING))
    size = nbytes + -nbytes % step
    loan = _lend(size, 2 * size, nbytes, context, None)
    if _idle_bytes > MAX_IDLE:
        _retire_beyond(MAX_IDLE)
        backlog.everywhere.work_off()
    return loan


def for_staging(smallest: int, largest: int, context: Context, borrower: object) -> Loan:
    """A block within these sizes. It never waits for a free, unless pinned memory has run out."""
    return _lend(smallest, largest, smallest, context, borrower)


def lent_to(borrower: object) -> int:
    return _lent_bytes.get(borrower, 0)


def free_idle(timeout: float = 0.0) -> None:
    _retire_beyond(0)
    backlog.everywhere.work_off(timeout)


def _trim() -> None:
    _retire_beyond(MAX_IDLE)


def _retire_beyond(limit: int) -> None:
    """Move the largest idle blocks to the backlog until `limit` bytes are left."""
    for release in before_trimming:
        release()
    while _idle_bytes > limit:
        loan = _blank_loan(None)
        if _lend_idle(loan, max(_idle, default=0)):
            _retire(loan)


def _retire(loan: Loan) -> None:
    block = loan.block
    backlog.everywhere.add(block, block.free)
    if loan._is_open:
        loan._is_open = False
        _lent_bytes[None] -= block.nbytes


def _lend(smallest: int, largest: int, nbytes: int, context: Context, borrower: object) -> Loan:
    loan = _blank_loan(borrower)
    if not _lend_idle(loan, smallest):
        fitting = min([size for size in list(_idle) if smallest <= size <= largest], default=0)
        if not _lend_idle(loan, fitting):
            _lend_new(loan, smallest, nbytes, context)
    return loan


def _blank_loan(borrower: object) -> Loan:
    loan = Loan.__new__(Loan)
    loan._borrower, loan._is_open = borrower, False
    cpython.hide_from_collector(loan)  # which would finalize it with a cycle, whatever work is pending
    return loan


def _lend_idle(loan: Loan, size: int) -> bool:
    global _idle_bytes
    if size not in _idle:
        return False
    block, borrower = _idle[size], loan._borrower
    if block.next_idle is None:
        del _idle[size]
    else:
        _idle[size], block.next_idle = block.next_idle, None
    _idle_bytes -= size
    _lent_bytes[borrower] = size + _lent_bytes[borrower] if borrower in _lent_bytes else size
    loan.block, loan._is_open = block, True
    return True


def _note_new(loan: Loan, context: Context, pointer: int, size: int) -> None:
    block, borrower = Block(context, pointer, size), loan._borrower
    if not loan._is_open:
        _lent_bytes[borrower] = size + _lent_bytes[borrower] if borrower in _lent_bytes else size
        loan.block, loan._is_open = block, True


def _lend_new(loan: Loan, size: int, nbytes: int, context: Context) -> None:
    """When pinned memory runs out, free what can be freed and try once more."""
    subject = f"{nbytes} bytes of pinned memory"
    with ContextGuard(context):
        with contextlib.suppress(OutOfMemoryError):
            return _note_new(loan, context, memory.host_allocate(subject, size), size)
        gc.collect()
        deferred.collect()
        free_idle(_OUT_OF_MEMORY_TIMEOUT)
        try:
            return _note_new(loan, context, memory.host_allocate(subject, size), size)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"Out of pinned host memory: asked for {nbytes} bytes, with {sum(_lent_bytes.values())} bytes "
                "held by pinned arrays and by copies in flight. Drop pinned arrays that are no longer needed, or "
                "synchronize.",
                status.OUT_OF_MEMORY,
                error.name,
            ) from None


interrupts.protect(Loan, interrupts.finalizer, "__del__")
interrupts.protect(globals(), interrupts.finished, "_note_new", "_retire")
device.after_synchronize.append(_trim)
