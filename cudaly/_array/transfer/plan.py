"""Splits a strided copy into the driver's 1D and 2D copies, which move rows of bytes at a fixed pitch."""

import itertools
import operator
from collections.abc import Iterator, Sequence

from cudaly._array.transfer import contiguous
from cudaly._core.support import cpython
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._driver import calls
from cudaly._memory import ordering
from cudaly._memory.footprint import Footprint
from cudaly._memory.region import Region

# The driver's MAX_PITCH, which every GPU reports as this. Rows that lie further apart are moved one by one.
_LONGEST_PITCH = 2**31 - 1

# A launch costs about as much as a few calls, and copy engines are slow to step from one narrow row to the next.
_MAX_CALLS = 4
_NARROW = 64
_MAX_NARROW_ROWS = 1024

_target_stride = operator.attrgetter("target")

Index = tuple[slice, ...]


class Axis:
    """A length, and the stride on each side of a copy, in bytes."""

    __slots__ = ("length", "target", "source")

    length: int
    target: int
    source: int


class Walk:
    """The pairs of elements in a copy, along the fewest axes. The target's strides are positive, smallest first."""

    __slots__ = ("target", "source", "axes")

    def __init__(self, target: int, source: int, axes: list[Axis]) -> None:
        self.target = target
        self.source = source
        self.axes = axes

    def split_run(self, itemsize: int) -> tuple[int, list[Axis]]:
        """The size in bytes of each run that is contiguous on both sides, and the axes along which the runs lie."""
        if self.axes:
            inner = self.axes[0]
            if inner.target == inner.source == itemsize:
                return itemsize * inner.length, self.axes[1:]
        return itemsize, self.axes[:]


class Plan:
    """One driver call for each point of `loops`, which moves `rows` of `width` bytes."""

    __slots__ = ("target", "source", "width", "rows", "loops", "reorders")

    def __init__(self, target: int, source: int, width: int, rows: Axis, loops: list[Axis], reorders: bool) -> None:
        self.target = target
        self.source = source
        self.width = width
        self.rows = rows
        self.loops = loops
        self.reorders = reorders  # it transposes or reverses, which rows can do only an element at a time

    def is_one_run(self) -> bool:
        return self.rows.length == 1 and not self.loops

    def is_quick(self, passes: int = 1) -> bool:
        """Whether the driver does this, `passes` times over, about as well as a kernel would."""
        count = passes
        for axis in self.loops:
            count *= axis.length
        if self.reorders or count > _MAX_CALLS:
            return False
        return self.width >= _NARROW or count * self.rows.length <= _MAX_NARROW_ROWS

    def corners(self) -> Iterator[tuple[int, int]]:
        """The target and source address of each call."""
        return _corners(self.target, self.source, self.loops) if self.loops else iter([(self.target, self.source)])

    def run(self, stream: StreamHandle, written: Region, read: Region) -> None:
        """Queue the copy, as an operation on the regions that hold its two sides."""
        if self.is_one_run():
            contiguous.copy(stream, written, self.target, read, self.source, self.width)
            return
        rows, regions = self.rows, [read, written]
        previous = ordering.begin(stream, regions, 1)
        try:
            for target, source in self.corners():
                if rows.length == 1:
                    calls.memcpy(stream, target, source, self.width, stream.value)
                else:
                    calls.memcpy_2d(
                        stream, target, rows.target, source, rows.source, self.width, rows.length, stream.value
                    )
                cpython.check_signals()  # there may be millions
        finally:
            ordering.end(stream, regions, 1, previous)


def new_axis(length: int, target: int, source: int) -> Axis:
    axis = Axis.__new__(Axis)
    axis.length, axis.target, axis.source = length, target, source
    return axis


_ONE_ROW = new_axis(1, 0, 0)


def walk_over(target: Footprint, source: Footprint) -> Walk:
    """For two footprints of one shape, which is not empty."""
    target_ptr, source_ptr = target.ptr, source.ptr
    axes, widest, is_sorted = [], 0, True
    for position in range(len(target.shape) - 1, -1, -1):
        axis = new_axis(target.shape[position], target.strides[position], source.strides[position])
        if axis.length == 1 or axis.target == axis.source == 0:
            continue
        if axis.target < 0:  # walk both from their other ends
            target_ptr += (axis.length - 1) * axis.target
            source_ptr += (axis.length - 1) * axis.source
            axis.target, axis.source = -axis.target, -axis.source
        axes.append(axis)
        widest, is_sorted = axis.target, is_sorted and axis.target >= widest
    if not is_sorted:
        axes.sort(key=_target_stride)
    return Walk(target_ptr, source_ptr, _merged(axes))


def plan_copy(target: Footprint, source: Footprint) -> Plan:
    """The fewest calls that copy between two footprints of one shape, which is not empty."""
    if target.contiguous and source.contiguous:
        return Plan(target.ptr, source.ptr, target.nbytes, _ONE_ROW, [], False)
    walk = walk_over(target, source)
    reorders, inner = False, 0
    for axis in walk.axes:
        if axis.source and axis.target:
            reorders, inner = reorders or inner > axis.source, axis.source
    width, axes = walk.split_run(target.itemsize)
    rows = _ONE_ROW
    for axis in axes:
        is_pitched = width <= axis.target <= _LONGEST_PITCH and width <= axis.source <= _LONGEST_PITCH
        if is_pitched and axis.length > rows.length:
            rows = axis
    return Plan(walk.target, walk.source, width, rows, [axis for axis in reversed(axes) if axis is not rows], reorders)


def _merged(inner_first: list[Axis]) -> list[Axis]:
    """Join each axis to the one inside it where, on both sides, it simply carries on from there."""
    axes = inner_first[:1]
    for outer in inner_first[1:]:
        inner = axes[-1]
        if outer.target == inner.length * inner.target and outer.source == inner.length * inner.source:
            inner.length *= outer.length
        else:
            axes.append(outer)
    return axes


def _corners(first_target: int, first_source: int, loops: list[Axis]) -> Iterator[tuple[int, int]]:
    for point in itertools.product(*[range(axis.length) for axis in loops]):
        target, source = first_target, first_source
        for position, axis in zip(point, loops, strict=True):
            target += position * axis.target
            source += position * axis.source
        yield target, source


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The axes from the outermost in memory to the innermost. Broadcast axes and those of length 1 stay in place."""
    order = list(range(len(shape)))
    places = [axis for axis in order if shape[axis] > 1 and strides[axis]]
    for place, axis in zip(places, sorted(places, key=lambda axis: -abs(strides[axis])), strict=True):
        order[place] = axis
    return order


def pieces(shape: tuple[int, ...], itemsize: int, limit: int) -> Iterator[Index]:
    """Indices that cover a shape in C order, each with at most `limit` bytes or one element. `()` stands for all."""
    whole = slice(None)
    inner = itemsize
    for axis in reversed(range(len(shape))):
        if inner * shape[axis] > limit:
            step = max(1, limit // inner)
            rest = (whole,) * (len(shape) - axis - 1)
            for point in itertools.product(*map(range, shape[:axis])):
                outer = [slice(position, position + 1) for position in point]
                for start in range(0, shape[axis], step):
                    yield (*outer, slice(start, start + step), *rest)
            return
        inner *= shape[axis]
    yield ()
