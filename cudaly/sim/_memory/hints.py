"""What a program has said of where the pages of managed memory should lie. It can ask, but no byte ever moves."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from cudaly.sim._base.ranges import round_up

_PAGE = 4096


class Location(NamedTuple):
    """A `CUmemLocation`."""

    kind: int
    number: int


class _Hint(NamedTuple):
    start: int
    end: int
    value: Location | None


class Hints:
    """Those of one allocation, by subject. Ranges are offsets into it, and count as whole pages."""

    def __init__(self) -> None:
        self._hints: defaultdict[Hashable, list[_Hint]] = defaultdict(list)  # no two of a subject overlap

    def give(self, subject: Hashable, start: int, end: int, value: Location | None) -> None:
        """`None` takes a hint back."""
        start, end = start - start % _PAGE, round_up(end, _PAGE)
        parts = [_Hint(start, end, value)]
        for old in self._hints[subject]:
            parts += old._replace(end=min(old.end, start)), old._replace(start=max(old.start, end))
        self._hints[subject] = [part for part in parts if part.start < part.end and part.value is not None]

    def common(self, subject: Hashable, start: int, end: int) -> Location | None:
        """The value that all of a range has, if there is one."""
        within = [hint for hint in self._hints[subject] if hint.start < end and start < hint.end]
        is_covered = sum(min(hint.end, end) - max(hint.start, start) for hint in within) == end - start
        return within[0].value if is_covered and len({hint.value for hint in within}) == 1 else None
