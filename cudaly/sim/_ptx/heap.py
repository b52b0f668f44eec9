"""The memory that kernels take with `malloc`. Only kernels can reach it, and it outlives them."""

from bisect import bisect_left

import numpy as np

from cudaly.sim._base.ranges import round_up
from cudaly.sim._ptx.syntax import WINDOW_SHIFT, Values

ADDRESS = 1 << WINDOW_SHIFT - 1  # a global address far from any allocation
END = ADDRESS + (1 << 48)
_ALIGNMENT = 16  # also the gap after each block, in which an overrun is caught
_FIRST_SIZE = 1 << 20


class Heap:
    """The search for room goes on from the latest block, so that freed memory stays unused for as long as it can."""

    def __init__(self, limit: int) -> None:
        self.data: Values = np.empty(0, np.uint8)
        self._is_live: Values = np.empty(0, bool)  # for each byte
        self._available = limit
        self._starts: list[int] = []  # ascending
        self._sizes: dict[int, int] = {}
        self._next = 0

    def allocate(self, size: int, fill: int) -> int:
        """The address, or zero if the limit does not allow it."""
        if (charge := _charge(size)) > self._available:
            return 0
        start = self._find_room(charge + _ALIGNMENT)
        self._available -= charge
        self._starts.insert(bisect_left(self._starts, start), start)
        self._sizes[start], self._next = size, start + charge + _ALIGNMENT
        self.data[start : start + size], self._is_live[start : start + size] = fill, True
        return ADDRESS + start

    def free(self, address: int) -> bool:
        """False if no block starts there."""
        start = address - ADDRESS
        if (size := self._sizes.pop(start, None)) is None:
            return False
        del self._starts[bisect_left(self._starts, start)]
        self._is_live[start : start + size] = False
        self._available += _charge(size)
        return True

    def holds(self, addresses: Values, size: int) -> Values:
        """Whether each aligned access lies within a block."""
        offsets = addresses - ADDRESS
        inside: Values = (offsets >= 0) & (offsets <= len(self.data) - size)
        inside[inside] = self._is_live[offsets[inside]] & self._is_live[offsets[inside] + size - 1]
        return inside

    def _find_room(self, span: int) -> int:
        for start in (self._next, 0):
            for index in range(bisect_left(self._starts, start), len(self._starts)):
                if (block := self._starts[index]) - start >= span:
                    return start
                start = block + _charge(self._sizes[block]) + _ALIGNMENT
            if len(self.data) - start >= span:
                return start
        end = len(self.data)
        more = max(end, span, _FIRST_SIZE)
        self.data, self._is_live = np.pad(self.data, (0, more)), np.pad(self._is_live, (0, more))
        return end


def _charge(size: int) -> int:
    return round_up(size or 1, _ALIGNMENT)
