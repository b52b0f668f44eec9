"""Plans and launches the built-in kernels of strided.cu, which do what the driver's copies cannot, or do badly.

Views here have one shape, are not empty, share no byte, and are on the device of the stream.
"""

import functools
import math
import struct
from importlib import resources

import numpy as np

from cudaly._array.transfer.plan import Axis, Walk, new_axis, walk_over
from cudaly._array.views.view import View
from cudaly._core.contexts.context import Context
from cudaly._core.support import cpython
from cudaly._core.sync import backlog
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._memory.region import Region
from cudaly._program.function import Function
from cudaly._program.library import Library

# As in strided.cu.
_MAX_AXES = 40
WIDEST_WORD = 16
_THREADS, _WORDS_PER_BLOCK = 256, 1024
_EDGE, _ROWS = 32, 4
_BEFORE_WALK, _BEFORE_AXES = 5, 5  # the parameters of `move` before its `Walk`, and that one's words before its axes
_KINDS = {"b": 0, "i": 1, "u": 2, "f": 3, "c": 4}
_BFLOAT = 5
OPERATORS = ("sum", "min", "max")
_NAMES = ("move", "combine", *[f"transpose{size}" for size in (1, 2, 4, 8, 16)])

_functions: dict[Context, dict[str, Function]] = {}


def is_ready(context: Context) -> bool:
    """Whether the kernels are loaded. If not, this arranges to load them once the device is idle, and does not wait."""
    if context not in _functions:
        backlog.of(context).add(_load, functools.partial(load, context))
        if not backlog.shared_timelines(context):  # which could be busy
            backlog.of(context).start()
        return False
    return True


def copy(target: View, source: View, stream: StreamHandle) -> None:
    """Copy between views of one dtype."""
    _move_bits(target, source, _conjugation(target, source), stream)


def fill(target: View, element: bytes, stream: StreamHandle) -> None:
    _move_bits(target, None, element, stream)


def cast(target: View, target_kind: int, source: View, source_kind: int, stream: StreamHandle) -> None:
    """Convert between aligned views, given the `kind_of` each."""
    types = target_kind, target.itemsize, source_kind, source.itemsize
    _move(walk_over(target, source), types, _conjugation(target, source), [source, target], stream)


def combine(target: View, source: View, operator: str, stream: StreamHandle) -> None:
    """Replace each element of `target` by its sum, minimum or maximum with `source`. Both are plain and aligned."""
    is_complex = target.dtype.kind == "c"
    count, size = target.size << is_complex, target.itemsize >> is_complex
    kind = _KINDS["f"] if is_complex else kind_of(target.dtype) or 0
    slots = bytearray(struct.pack("6Q", count, OPERATORS.index(operator), kind, size, target.ptr, source.ptr))
    _function("combine", stream.context).run(stream, -(-count // _WORDS_PER_BLOCK), _THREADS, slots, [source, target])


def load(context: Context) -> None:
    _function("move", context)


@functools.lru_cache
def kind_of(dtype: np.dtype[np.generic]) -> int | None:
    """The kernels' code for a type, or `None` if they cannot cast it."""
    if dtype.kind in _KINDS and issubclass(dtype.type, np.number | np.bool_):
        return _KINDS[dtype.kind]
    return _BFLOAT if dtype.name == "bfloat16" else None


def _conjugation(target: View, source: View) -> bytes:
    """The bits to invert in each element of `source`. The last is the sign of its imaginary part."""
    return b"\0" if target.conjugated == source.conjugated else bytes(source.itemsize - 1) + b"\x80"


def _move_bits(target: View, source: View | None, flips: bytes, stream: StreamHandle) -> None:
    """Write the elements of `source`, or zeros, with `flips` inverted, in the widest words that alignment allows."""
    regions: list[Region] = [target] if source is None else [source, target]
    walk = walk_over(target, target if source is None else source)
    run, rest = walk.split_run(target.itemsize)
    bits = WIDEST_WORD | run | walk.target | walk.source
    for axis in rest:
        bits |= axis.target | axis.source
    size = bits & -bits
    if flips.count(flips[0]) == len(flips):
        flips = flips[:1]
    elif size % len(flips):  # no word may straddle two elements
        size = math.gcd(size, len(flips))
    if len(flips) <= size or flips == flips[:size] * (len(flips) // size):
        walk.axes = rest if run == size else [new_axis(run // size, size, size), *rest]
        _move_words(walk, size, flips[:size], regions, stream)
        return
    for offset in range(0, len(flips), size):  # elements that are wide or not aligned: one pass for each word of them
        shifted = Walk(walk.target + offset, walk.source + offset, walk.axes)
        _move_words(shifted, size, flips[offset : offset + size], regions, stream)


def _move_words(walk: Walk, size: int, flips: bytes, regions: list[Region], stream: StreamHandle) -> None:
    flips *= size // len(flips)
    axes = _axes_for_tiles(walk.axes)
    if axes is None:
        _move(walk, (_KINDS["u"], size, _KINDS["u"], size if len(regions) > 1 else 0), flips, regions, stream)
        return
    tiles = 1
    for position in range(len(axes)):
        axis = axes[position]
        tiles *= -(-axis.length // _EDGE) if position < 2 else axis.length
    slots = _slots_for(Walk(walk.target, walk.source, axes), flips, 0)
    _function(f"transpose{size}", stream.context).run(stream, tiles, (_EDGE, _ROWS), slots, regions)


def _move(walk: Walk, types: tuple[int, ...], flips: bytes, regions: list[Region], stream: StreamHandle) -> None:
    """`types` has the kind and size of the target's elements, and then of the source's."""
    slots, count = _slots_for(walk, flips, _BEFORE_WALK), 1
    for axis in walk.axes:
        count *= axis.length
    cpython.store_pointer(slots, 0, count)
    for position in range(len(types)):
        cpython.store_pointer(slots, 1 + position, types[position])
    _function("move", stream.context).run(stream, -(-count // _WORDS_PER_BLOCK), _THREADS, slots, regions)


def _axes_for_tiles(axes: list[Axis]) -> list[Axis] | None:
    """The axes for a tiled transpose: the target's innermost, the source's innermost, and then the rest.

    `None` if the first two are the same axis, or if either is shorter than half a tile's edge.
    """
    read = least = 0
    for position in range(len(axes)):
        axis = axes[position]
        if axis.source and (not least or abs(axis.source) < least):
            read, least = position, abs(axis.source)
    if not read or min(axes[0].length, axes[read].length) < _EDGE // 2:
        return None
    return [axes[0], axes[read], *axes[1:read], *axes[read + 1 :]]


def _slots_for(walk: Walk, flips: bytes, at: int) -> bytearray:
    """Parameters that end with the kernels' `Walk`, after `at` slots of zeros."""
    axes = walk.axes or [new_axis(1, 0, 0)]
    if len(axes) > _MAX_AXES:  # so over 2**40 elements, most of them at the same addresses
        raise ValueError(f"Cannot write a view along {len(axes)} separate axes. It can have at most {_MAX_AXES}.")
    slots = bytearray(8 * (at + _BEFORE_AXES + 3 * _MAX_AXES))
    cpython.store_pointer(slots, at, walk.target)
    cpython.store_pointer(slots, at + 1, walk.source)
    cpython.store_bytes(slots, at + 2, flips)
    cpython.store_pointer(slots, at + 4, len(axes))
    at += _BEFORE_AXES
    for axis in axes:
        cpython.store_pointer(slots, at, axis.length)
        cpython.store_pointer(slots, at + 1, axis.target)
        cpython.store_pointer(slots, at + 2, axis.source)
        at += 3
    return slots


def _function(name: str, context: Context) -> Function:
    return (_functions.get(context) or _load(context))[name]


def _load(context: Context) -> dict[str, Function]:
    """Load all the kernels together and keep them, since each load may wait for the device.

    There is no lock: threads that race may each load the code, and the spare copies are unloaded later.
    """
    library = Library(resources.files("cudaly._array.transfer").joinpath("strided.ptx").read_bytes(), context)
    return _functions.setdefault(context, {name: library.function(name, context) for name in _NAMES})
