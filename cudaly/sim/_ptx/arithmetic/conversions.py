"""`cvt`, between all integer and floating-point types."""

from functools import partial

import numpy as np

from . import exact
from .formats import ROUNDINGS, TO_INTEGER, format_of, relu, saturate
from .forms import (
    DTYPES,
    INTEGERS,
    U32,
    Array,
    Builders,
    Computation,
    Form,
    Function,
    UnknownForm,
    pack,
    unpack,
)
from .integers import clamp

_INTEGERS = ("s8", "u8", *INTEGERS)
_FLOATS = ("f16", "bf16", "f32", "f64")
_BYTE_PAIRS = ("e4m3x2", "e5m2x2")
_PAIRS = ("f16x2", "bf16x2", *_BYTE_PAIRS)
_TO_WHOLE = {f"{mode}i": TO_INTEGER[mode] for mode in ROUNDINGS}


def _chain(steps: list[Function]) -> Function:
    def run(values: Array) -> Array:
        for step in steps:
            values = step(values)
        return values

    return run


def _to_integer(target: str, source: str) -> Function:
    """Whole numbers saturate. A NaN becomes zero, or the top bit alone if either type has 64 bits."""
    dtype, limits = DTYPES[target], np.iinfo(DTYPES[target])
    lowest, too_high = float(limits.min), float(limits.max + 1)
    for_nan = (limits.min or 1 << limits.bits - 1) if source == "f64" or limits.bits == 64 else 0

    def convert(values: Array) -> Array:
        wide = values.astype(np.float64, copy=False)
        result = wide.astype(dtype)
        result[wide < lowest] = limits.min
        result[wide >= too_high] = limits.max
        result[np.isnan(wide)] = for_nan
        return result

    return convert


def _from_integer(target: str, mode: str) -> Function:
    if mode == "rn" and target in ("f32", "f64"):
        return lambda a: a.astype(DTYPES[target])

    def convert(a: Array) -> Array:
        low = a & 0x7F if a.dtype.itemsize < 8 else a & 0xFFFFFFFF
        nearest, error = exact.two_sum((a - low).astype(np.float64), low.astype(np.float64))
        if target == "f64":
            return exact.directed(nearest, error, mode)
        return format_of(target).encode(exact.to_odd(nearest, error), mode)

    return convert


def _between_floats(form: Form, target: str, source: str) -> list[Function]:
    """The steps from decoded values to the bits of the target."""
    to, origin = format_of(target), format_of(source)
    if to is origin:
        whole = form.option(*_TO_WHOLE)
        return [to.encode] if whole is None else [_TO_WHOLE[whole], to.encode]
    steps: list[Function] = []
    if target not in ("f32", "f64") and form.has("relu"):
        steps.append(relu)
    if to.dtype.itemsize >= origin.dtype.itemsize and target != "tf32":
        mode = form.option(*ROUNDINGS) or "rn"  # matters only between the two 16-bit formats
        return [*steps, to.encode if target in ("f32", "f64") else partial(to.encode, mode=mode)]
    if target != "f32" and form.has("satfinite"):
        steps.append(lambda values: np.clip(values.astype(np.float64), -to.largest, to.largest))
    elif target in _BYTE_PAIRS:
        raise UnknownForm
    modes = ("rna", "rn", "rz") if target == "tf32" else ("rn",) if target in _BYTE_PAIRS else ROUNDINGS
    return [*steps, partial(to.encode, mode=form.choice(*modes))]


def _scalar(form: Form, target: str, source: str) -> Function:
    """Converts one value, or one element of a pair."""
    dtype = DTYPES[target]
    if source in _INTEGERS and target in _INTEGERS:
        return partial(clamp, dtype=dtype) if form.has("sat") else lambda a: a.astype(dtype)

    flushes = "f32" in (source, target) and form.has("ftz")
    steps: list[Function] = [format_of(source).flush] if flushes and source == "f32" else []
    if source in _INTEGERS:
        steps.append(_from_integer(target, form.choice(*ROUNDINGS)))
    elif target in _INTEGERS:
        form.has("sat")  # allowed, but these saturate anyway
        steps += [format_of(source).decode, _TO_WHOLE[form.choice(*_TO_WHOLE)], _to_integer(target, source)]
    else:
        steps += [format_of(source).decode, *_between_floats(form, target, source)]
    if flushes and target == "f32":
        steps.append(format_of(target).flush)
    if target in ("f16", "f32", "f64") and form.has("sat"):
        steps.append(saturate)
    return _chain(steps)


def _saturate_and_pack(form: Form) -> Computation:
    """Two integers go into the low end of a word, and push up a third operand if they leave room for it."""
    form.choice("sat")
    name = form.option("s2", "u2", "s4", "u4") or form.type(("s8", "u8", "s16", "u16"))
    bits = int(name[1:])
    lowest, mask = -(1 << bits - 1) * (name[0] == "s"), (1 << bits) - 1
    sources = (form.dtype(("s32",)),) * 2 + ((form.dtype(("b32",)),) if bits < 16 else ())

    def compute(*operands: Array) -> Array:
        high, low = (np.clip(each, lowest, lowest + mask).view(U32) & mask for each in operands[:2])
        packed: Array = high << bits | low
        return packed | operands[2] << 2 * bits if bits < 16 else packed

    return Computation(sources, (U32,), compute)


def _convert(form: Form) -> Computation:
    if form.has("pack"):
        return _saturate_and_pack(form)
    target = form.type((*_INTEGERS, *_FLOATS, *_PAIRS, "tf32"))
    if target == "tf32":
        source = form.type(("f32",))
    elif target in _PAIRS:
        source = form.type(("f32", "f16x2") if target in _BYTE_PAIRS else ("f32", *_BYTE_PAIRS))
    else:
        source = form.type(_INTEGERS + _FLOATS)
    convert, operand, result = _scalar(form, target, source), DTYPES[source], DTYPES[target]
    if source in _PAIRS:
        element = format_of(source).dtype
        return Computation((operand,), (result,), lambda pair: pack([convert(half) for half in unpack(pair, element)]))
    if target in _PAIRS:
        return Computation((operand, operand), (result,), lambda high, low: pack([convert(low), convert(high)]))
    return Computation((operand,), (result,), convert)


BUILDERS: Builders = {"cvt": _convert}
