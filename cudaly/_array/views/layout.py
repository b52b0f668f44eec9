"""Layout arithmetic with NumPy's results. Strides and offsets are in bytes, and Python's integers never overflow."""

from collections.abc import Collection, Sequence
from typing import TypeGuard

import numpy as np

from cudaly._core.support.arguments import as_integer, short_repr

Axes = tuple[int, ...]

MAX_AXES = 64
MAX_BYTES = 2**62


def as_integers(value: object, name: str) -> Axes:
    """One integer, or a sequence of them."""
    if type(value) is tuple:
        for each in value:
            if type(each) is not int:
                break
        else:
            return value
    single = value if type(value) is int else as_integer(value)
    if single is not None:
        return (single,)
    if _is_sequence(value):
        numbers = tuple([number for number in map(as_integer, value) if number is not None])
        if len(numbers) == len(value):
            return numbers
    raise TypeError(f"{name} must be an integer or a sequence of integers, not {short_repr(value)}.")


def as_shape(value: object, itemsize: int) -> Axes:
    shape = as_integers(value, "shape")
    if len(shape) > MAX_AXES:
        raise ValueError(f"An array has at most {MAX_AXES} dimensions, not {len(shape)}.")
    nbytes = itemsize
    for length in shape:
        if length < 0:
            raise ValueError(f"shape must have no negative length, and {shape} has.")
        nbytes *= length or 1
    if nbytes > MAX_BYTES:
        raise ValueError(f"An array of shape {shape} is too big: it would pass {MAX_BYTES} bytes.")
    return shape


def c_strides(shape: Axes, itemsize: int) -> Axes:
    strides = [itemsize] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * (shape[axis] or 1)
    return tuple(strides)


def index(shape: Axes, strides: Axes, key: object) -> tuple[int, Axes, Axes]:
    """The offset, shape and strides of `array[key]`."""
    parts = tuple(key) if isinstance(key, tuple) else (key,)
    consumed = ellipses = 0
    for part in parts:
        ellipses += part is Ellipsis
        consumed += part is not None and part is not Ellipsis
    if ellipses > 1:
        raise IndexError("An index can have only one ellipsis ('...').")
    if consumed > len(shape):
        raise IndexError(f"Too many indices: the array has {len(shape)} dimensions, and {consumed} were indexed.")

    offset, axis = 0, 0
    lengths: list[int] = []
    steps: list[int] = []
    for part in parts if ellipses else (*parts, Ellipsis):
        if part is None:
            lengths.append(1)
            steps.append(0)
            continue
        if part is Ellipsis:
            for _ in range(len(shape) - consumed):
                lengths.append(shape[axis])
                steps.append(strides[axis])
                axis += 1
            continue
        if isinstance(part, slice):
            start, stop, step = part.indices(shape[axis])
            length = len(range(start, stop, step))
            offset += start * strides[axis] if length else 0
            lengths.append(length)
            steps.append(strides[axis] * step if length and abs(strides[axis] * step) < MAX_BYTES else strides[axis])
        else:
            offset += _position(part, axis, shape[axis]) * strides[axis]
        axis += 1
    if len(lengths) > MAX_AXES:
        raise IndexError(f"An array has at most {MAX_AXES} dimensions, and this index would make {len(lengths)}.")
    return offset, tuple(lengths), tuple(steps)


def as_permutation(value: object, ndim: int) -> Axes:
    given = as_integers(value, "axes")
    axes = tuple([axis + ndim if axis < 0 else axis for axis in given])
    if sorted(axes) != list(range(ndim)):
        raise ValueError(f"axes must name each of the array's {ndim} dimensions once, and {given} does not.")
    return axes


def resolve_shape(value: object, old: Axes, size: int, itemsize: int) -> Axes:
    """The shape that `reshape` was asked for, with its one -1 worked out."""
    shape = given = as_integers(value, "shape")
    known, unknown = 1, 0
    for length in given:
        known *= 1 if length == -1 else max(length, 0)
        unknown += length < 0
    if unknown == 1 and known:
        shape = tuple([size // known if length == -1 else length for length in given])
        known, unknown = size - size % known, 0
    if unknown or known != size:
        raise ValueError(f"Cannot reshape an array of shape {old}, with {size} elements, into shape {given}.")
    return as_shape(shape, itemsize)


def restride(shape: Axes, strides: Axes, new_shape: Axes, itemsize: int) -> Axes | None:
    """Strides that show the same elements, in C order, in `new_shape`; or `None` if there are none."""
    # Neighbouring axes that step evenly act as one run, which the new axes may divide but not straddle.
    runs: list[tuple[int, int]] = []
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * length, runs[-1][1])
        elif length != 1:
            runs.append((length, stride))
    runs.reverse()
    new_strides = []
    left, stride = 1, itemsize
    for length in reversed(new_shape):
        if left == 1 and runs:
            left, stride = runs.pop()
        if left % length:
            return None
        new_strides.append(stride)
        left, stride = left // length, stride * length
    return tuple(reversed(new_strides))


def resize_items(shape: Axes, strides: Axes, itemsize: int, new_itemsize: int) -> tuple[Axes, Axes]:
    """The layout of the same bytes as elements of another size."""
    problem = f"Cannot view elements of {itemsize} bytes as elements of {new_itemsize}"
    if not shape:
        raise ValueError(f"{problem} in a 0-d array. Give it an axis first, with reshape(1).")
    if shape[-1] != 1 and strides[-1] != itemsize and 0 not in shape:
        raise ValueError(f"{problem}: the last axis is not contiguous. Call contiguous() first.")
    length, spare = divmod(shape[-1] * itemsize, new_itemsize)
    if spare:
        raise ValueError(f"{problem}: the last axis has {shape[-1] * itemsize} bytes, which is not a multiple.")
    return (*shape[:-1], length), (*strides[:-1], new_itemsize)


def _is_sequence(value: object) -> TypeGuard[Collection[object]]:
    if isinstance(value, Sequence):
        return not isinstance(value, str | bytes)
    return isinstance(value, np.ndarray) and value.ndim == 1


def _position(part: object, axis: int, length: int) -> int:
    position = part if type(part) is int else as_integer(part)
    if position is None:
        raise IndexError(
            f"Only integers, slices, None and ... make a view, not {short_repr(part)}. "
            "For other indices use to_numpy()."
        )
    if not -length <= position < length:
        raise IndexError(f"Index {position} is out of bounds for axis {axis}, which has length {length}.")
    return position % length
