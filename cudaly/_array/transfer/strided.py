"""Plans and launches the built-in kernels of strided.cu, which do what the driver's copies cannot, or do badly.

Views here have one shape, are not empty, share no byte, and are on the device of the stream.
"""

import functools
import math
from importlib import resources

import numpy as np

from cudaly._array.transfer.plan import Axis, Walk, walk_over
from cudaly._array.views.view import View
from cudaly._core.contexts.context import Context
from cudaly._core.sync import backlog
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._program.function import Function
from cudaly._program.library import Library

# As in strided.cu.
_MAX_AXES = 40
WIDEST_WORD = 16
_THREADS, _WORDS_PER_THREAD = 256, 4
_EDGE, _ROWS = 32, 4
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


def cast(target: View, source: View, stream: StreamHandle) -> None:
    """Convert between aligned views, whose dtypes both have a `kind_of`."""
    walk = walk_over(target, source)
    types = [number for view in (target, source) for number in (kind_of(view.dtype) or 0, view.itemsize)]
    _move(walk, types, _conjugation(target, source), target, [source], stream)


def combine(target: View, source: View, operator: str, stream: StreamHandle) -> None:
    """Replace each element of `target` by its sum, minimum or maximum with `source`. Both are plain and aligned."""
    is_complex = target.dtype.kind == "c"
    count, size = target.size << is_complex, target.itemsize >> is_complex
    kind = _KINDS["f"] if is_complex else kind_of(target.dtype) or 0
    words = [count, OPERATORS.index(operator), kind, size, target.ptr, source.ptr]
    blocks = -(-count // (_THREADS * _WORDS_PER_THREAD))
    _function("combine", stream.context).run(stream, blocks, _THREADS, words, [source], [target])


def load(context: Context) -> None:
    _function("move", context)


def kind_of(dtype: np.dtype[np.generic]) -> int | None:
    """The kernels' code for a type, or `None` if they cannot cast it."""
    if dtype.kind in _KINDS and issubclass(dtype.type, np.number | np.bool_):
        return _KINDS[dtype.kind]
    return _BFLOAT if dtype.name == "bfloat16" else None


def _conjugation(target: View, source: View) -> bytes:
    """The bits to invert in each element of `source`. The last is the sign of its imaginary part."""
    return bytes(source.itemsize - 1) + (b"\0" if target.conjugated == source.conjugated else b"\x80")


def _move_bits(target: View, source: View | None, flips: bytes, stream: StreamHandle) -> None:
    """Write the elements of `source`, or zeros, with `flips` inverted, in the widest words that alignment allows."""
    reads = [] if source is None else [source]
    walk = walk_over(target, target if source is None else source)
    run, rest = walk.split_run(target.itemsize)
    size = math.gcd(WIDEST_WORD, run, walk.target, walk.source, *[stride for axis in rest for stride in axis[1:]])
    if flips.count(flips[0]) == len(flips):
        flips = flips[:1]
    elif size % len(flips):  # no word may straddle two elements
        size = math.gcd(size, len(flips))
    words = [flips[start : start + size] for start in range(0, len(flips), size)]
    if len(set(words)) == 1:
        axes = rest if run == size else [Axis(run // size, size, size), *rest]
        _move_words(Walk(walk.target, walk.source, axes), size, words[0], target, reads, stream)
        return
    for position, word in enumerate(words):  # elements that are wide or not aligned: one pass for each word of them
        offset = position * size
        _move_words(Walk(walk.target + offset, walk.source + offset, walk.axes), size, word, target, reads, stream)


def _move_words(walk: Walk, size: int, flips: bytes, target: View, reads: list[View], stream: StreamHandle) -> None:
    flips *= size // len(flips)
    axes = _axes_for_tiles(walk.axes)
    if axes is None:
        _move(walk, [_KINDS["u"], size, _KINDS["u"], size if reads else 0], flips, target, reads, stream)
        return
    tiles = math.prod([-(-axis.length // _EDGE) for axis in axes[:2]] + [axis.length for axis in axes[2:]])
    words = _as_words(walk._replace(axes=axes), flips)
    _function(f"transpose{size}", stream.context).run(stream, tiles, (_EDGE, _ROWS), words, reads, [target])


def _move(walk: Walk, types: list[int], flips: bytes, target: View, reads: list[View], stream: StreamHandle) -> None:
    count = math.prod([axis.length for axis in walk.axes])
    blocks = -(-count // (_THREADS * _WORDS_PER_THREAD))
    words = [count, *types, *_as_words(walk, flips)]
    _function("move", stream.context).run(stream, blocks, _THREADS, words, reads, [target])


def _axes_for_tiles(axes: list[Axis]) -> list[Axis] | None:
    """The axes for a tiled transpose: the target's innermost, the source's innermost, and then the rest.

    `None` if the first two are the same axis, or if either is shorter than half a tile's edge.
    """
    read = min(range(len(axes)), key=lambda position: abs(axes[position].source) or math.inf, default=0)
    if not read or min(axes[0].length, axes[read].length) < _EDGE // 2:
        return None
    return [axes[0], axes[read], *axes[1:read], *axes[read + 1 :]]


def _as_words(walk: Walk, flips: bytes) -> list[int]:
    """The kernels' `Walk`."""
    axes = walk.axes or [Axis(1, 0, 0)]
    if len(axes) > _MAX_AXES:  # so over 2**40 elements, most of them at the same addresses
        raise ValueError(f"Cannot write a view along {len(axes)} separate axes. It can have at most {_MAX_AXES}.")
    high, low = divmod(int.from_bytes(flips, "little"), 2**64)
    words = [walk.target, walk.source, low, high, len(axes), *[number for axis in axes for number in axis]]
    return words + [0, 0, 0] * (_MAX_AXES - len(axes))


def _function(name: str, context: Context) -> Function:
    return (_functions.get(context) or _load(context))[name]


def _load(context: Context) -> dict[str, Function]:
    """Load all the kernels together and keep them, since each load may wait for the device.

    There is no lock: threads that race may each load the code, and the spare copies are unloaded later.
    """
    library = Library(resources.files("cudaly._array.transfer").joinpath("strided.ptx").read_bytes(), context)
    return _functions.setdefault(context, {name: library.function(name, context) for name in _NAMES})
