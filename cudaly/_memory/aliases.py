"""One history for all views of an address range.

Memory that other libraries can reach may come back as another `Memory`, so the histories of such ranges are merged
where they overlap.
"""

import bisect
import threading
import weakref

from cudaly._core.support import cpython
from cudaly._memory.history import History, pause_for_claim

_FEWEST_TO_SWEEP = 64

# Disjoint ranges, in order. A history lasts while any memory in its range, or work on that, does.
_starts: list[int] = []
_ranges: list[tuple[int, weakref.ref[History]]] = []
_changes = 0  # to those two
_sweep_at = _FEWEST_TO_SWEEP
_lock = threading.RLock()


def share(own: History, start: int, end: int) -> None:
    """Merge `own`, the history of a range, with the histories of all shared memory that the range overlaps."""
    while not _try_to_share(own, start, end):
        pause_for_claim()


def may_be_shared(start: int, end: int) -> bool:
    """False only if no memory in a range has a shared history. It takes no lock, since every host copy asks."""
    changes = _changes
    at = bisect.bisect_left(_starts, end)
    return changes != _changes or (at > 0 and _ranges[at - 1][0] > start)


def _try_to_share(own: History, start: int, end: int) -> bool:
    global _changes
    thread = cpython.thread_serial()
    with _lock:
        _sweep()
        first = bisect.bisect_right(_starts, start)
        first -= first > 0 and _ranges[first - 1][0] > start
        last = bisect.bisect_left(_starts, end)
        histories: dict[History, None] = {}
        for at in range(first, last):
            history = _ranges[at][1]()
            if history is not None:
                histories[history.latest()] = None
                start, end = min(start, _starts[at]), max(end, _ranges[at][0])
        histories[own.latest()] = None
        survivor, *others = histories
        for other in others:
            # No call comes between this test and the last line, so no other thread can claim either meanwhile.
            if survivor.claimant not in (0, thread) or other.claimant not in (0, thread):
                return False
            survivor.uses = survivor.uses + other.uses
            survivor.sole = None
            other.uses, other.successor = [], survivor
        _starts[first:last], _ranges[first:last] = [start], [(end, weakref.ref(survivor))]
        _changes += 1
        return True


def _sweep() -> None:
    global _changes, _sweep_at
    if len(_starts) >= _sweep_at:
        alive = [at for at, (_, reference) in enumerate(_ranges) if reference() is not None]
        _starts[:], _ranges[:] = [_starts[at] for at in alive], [_ranges[at] for at in alive]
        _changes += 1
        _sweep_at = max(_FEWEST_TO_SWEEP, 2 * len(alive))
