"""Which bytes of an allocation have been written. The cost follows the number of ranges, not of bytes."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import chain

from cudaly.sim._races.box import Box
from cudaly.sim._races.footprints import Footprint, Run, runs

_MAX_PENDING = 64


class Written:
    def __init__(self) -> None:
        self._edges: list[int] = []  # start, end, start, end, ...
        self._pending: set[Footprint] = set()  # with gaps: their rows seldom need to be listed

    def add(self, footprint: Footprint) -> None:
        if isinstance(footprint, Box) and not footprint.pitch:
            edges, start, end = self._edges, footprint.address, footprint.end
            if not (edges and edges[-2] <= start <= edges[-1]):
                self._mark(start, end, written=True)
            elif end > edges[-1]:  # most writes repeat or continue the last range
                edges[-1] = end
        elif not self._spans(footprint.address, footprint.end):
            self._pending.add(footprint)
            if len(self._pending) > _MAX_PENDING:
                self._settle()

    def first_gap(self, box: Box) -> Run | None:
        """The first run of its bytes that was never written."""
        if self._spans(box.address, box.end) or box in self._pending:
            return None
        self._settle()
        if self._spans(box.address, box.end):
            return None
        return next((gap for run in runs(box) for gap in self._gaps(*run)), None)

    def copy(self, target: Box, source: Box, origin: "Written") -> None:
        """Mark `target` as written wherever `source`, which has the same shape, is written in `origin`."""
        origin._settle()
        junk = [
            (start + to - row[0], end + to - row[0])
            for (to, _), row in zip(runs(target), runs(source), strict=True)
            for start, end in origin._gaps(*row)
        ]
        self._pending.add(target)
        self._settle()
        for start, end in junk:
            self._mark(start, end, written=False)

    def _spans(self, start: int, end: int) -> bool:
        index = bisect_right(self._edges, start)
        return index % 2 == 1 and end <= self._edges[index]

    def _gaps(self, start: int, end: int) -> Iterator[Run]:
        edges = self._edges
        for index in range(bisect_right(edges, start), bisect_left(edges, end) + 1):
            if index % 2 == 0:
                yield max(edges[index - 1], start) if index else start, min([*edges[index : index + 1], end])

    def _mark(self, start: int, end: int, *, written: bool) -> None:
        low, high = bisect_left(self._edges, start), bisect_right(self._edges, end)
        opening = () if low % 2 == written else (start,)
        closing = () if high % 2 == written else (end,)
        self._edges[low:high] = opening + closing

    def _settle(self) -> None:
        if not self._pending:
            return
        edges, new = self._edges, sorted(chain.from_iterable(map(runs, self._pending)))
        low = bisect_left(edges, new[0][0]) & ~1
        high = bisect_right(edges, max(each.end for each in self._pending)) + 1 & ~1
        merged: list[int] = []
        for start, end in sorted(chain(new, zip(edges[low:high:2], edges[low + 1 : high : 2], strict=True))):
            if not merged or start > merged[-1]:
                merged += start, end
            elif end > merged[-1]:
                merged[-1] = end
        edges[low:high] = merged
        self._pending.clear()
