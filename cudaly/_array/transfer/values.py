"""Python values as elements of any dtype. Only rounding to a float may change a value."""

import dataclasses
import datetime
import struct

import numpy as np

from cudaly._array.views.dtypes import (
    BOOL,
    COMPLEX,
    INTEGER,
    REAL,
    HostArray,
    from_python,
    is_numeric,
    native,
    number_kind,
    require_range,
)
from cudaly._array.views.records import field_of, part_of
from cudaly._core.support.arguments import short_repr

_PYTHON_TYPES = (bool, int, float, complex)  # by kind
_TIMES: dict[str, tuple[type, ...]] = {
    "M": (np.datetime64, datetime.date, str),
    "m": (np.timedelta64, datetime.timedelta, str),
}
_WANTED = {"S": "bytes", "U": "a string", "V": "bytes", "M": "a date", "m": "a duration"}
_PACKERS = {np.dtype(code): struct.Struct(f"={code}") for code in "bBhHiIqQefd"}  # each refuses what does not fit
_EXACT = 2**53  # `struct` takes an integer to a float type by way of a double


def as_elements(values: object, dtype: np.dtype[np.generic]) -> HostArray:
    """A value, or nested lists of them, as an array of `dtype`. A tuple is a record."""
    if is_numeric(dtype):
        return from_python(values, dtype)
    try:
        given = np.array(_with_tuples(values, dtype), _with_objects(dtype))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{short_repr(values)} does not fit {dtype}: {error}.") from None
    result = np.zeros(given.shape, dtype)
    _convert(given, result)
    return result


def is_scalar(value: object, dtype: np.dtype[np.generic]) -> bool:
    """Whether `value` stands for one element, rather than for an array of them."""
    if dtype.names is not None and (isinstance(value, tuple) or _is_struct(value)):
        return True
    if isinstance(value, np.generic):
        return dtype.names is None or value.dtype == dtype
    return isinstance(value, int | float | complex | str | bytes | datetime.date | datetime.timedelta | None)


def convert_list(values: object, dtype: np.dtype[np.generic]) -> HostArray:
    """`as_elements`, except that any number fits where it would alone: 2.0 is an integer, and 1 is a bool."""
    try:
        return as_elements(values, dtype)
    except TypeError:
        if not is_numeric(dtype):
            raise
    given = np.array(values, object)
    result = np.empty(given.shape, dtype)
    _convert(given, result)
    return result


def convert_array(array: HostArray, dtype: np.dtype[np.generic]) -> HostArray:
    """`array` as `dtype`, if each element fits. As in NumPy, the fields of two records pair up by position."""
    if native(array.dtype) == dtype:
        return array
    if is_numeric(dtype) and is_numeric(array.dtype) and not array.dtype.hasobject:
        return _convert_numbers(array, dtype)
    result = np.zeros(array.shape, dtype)
    if dtype.names is None:
        _convert(array, result)
    elif array.dtype.names is None:
        return as_elements(array.tolist(), dtype)
    elif [part_of(array.dtype, name).shape for name in array.dtype.names] != [
        part_of(dtype, name).shape for name in dtype.names
    ]:
        raise TypeError(f"Records of {array.dtype} do not fit {dtype}: the fields differ. Assign a field at a time.")
    else:
        for own, theirs in zip(dtype.names, array.dtype.names, strict=True):
            field_of(result, own)[...] = convert_array(field_of(array, theirs), part_of(dtype, own).base)
    return result


def _convert_numbers(array: HostArray, dtype: np.dtype[np.generic]) -> HostArray:
    given, wanted = number_kind(array.dtype), number_kind(dtype)
    if not (array.size and given in (INTEGER, REAL) and wanted in (BOOL, INTEGER)):
        return from_python(array, dtype)
    if given == REAL:
        array = array.astype(np.float64)
        misfits = ~np.isfinite(array) | (np.trunc(array) != array)
        if misfits.any():
            raise ValueError(f"{array[misfits][0]} does not fit {dtype}, which holds whole numbers. Round it first.")
    require_range(array, dtype)
    return array.astype(dtype)


def _is_struct(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _with_tuples(values: object, dtype: np.dtype[np.generic]) -> object:
    """Replace each instance of a `@struct`, or of another dataclass, by the tuple of its fields."""
    if isinstance(values, list) and dtype.names is not None:
        return [_with_tuples(value, dtype) for value in values]
    if not dataclasses.is_dataclass(values) or isinstance(values, type):
        return values
    names = tuple(field.name for field in dataclasses.fields(values))
    if names != dtype.names:
        raise TypeError(f"the fields of a {type(values).__name__} are {names}")
    return dataclasses.astuple(values)


def as_bytes(value: object, dtype: np.dtype[np.generic]) -> bytes:
    """The bytes of one element. Those of a record's padding are zero."""
    if (type(value) is float or (type(value) is int and abs(value) <= _EXACT)) and dtype in _PACKERS:
        try:
            return _PACKERS[dtype].pack(value)
        except (struct.error, OverflowError):
            pass
    if is_numeric(dtype):
        return as_element(value, dtype).tobytes()
    element = np.zeros((), dtype)
    if isinstance(value, np.generic | np.ndarray) and value.dtype == dtype and not value.shape:
        np.copyto(element, value)
    elif dtype.names is None:
        element[...] = _as_other(value, dtype)
    elif isinstance(value, tuple | int | float | complex) or _is_struct(value):
        element = as_elements(value, dtype)
    else:
        raise TypeError(f"An element of {dtype} must be a tuple, or an np.void of that type, not {short_repr(value)}.")
    return element.tobytes()


def as_element(value: object, dtype: np.dtype[np.generic]) -> np.generic:
    """`value` as a scalar of `dtype`. Only rounding to a float may change it."""
    if isinstance(value, np.generic) and value.dtype == dtype:
        return value
    if _plainly_fits(value, dtype):
        return dtype.type(value)
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        given = number_kind(value.dtype)
        value = value if given is None else _PYTHON_TYPES[given](value)
    if not isinstance(value, int | float | complex):
        raise TypeError(f"An element of {dtype} must be a number, not {short_repr(value)}.")
    kind = number_kind(dtype)
    if isinstance(value, complex) and kind != COMPLEX:
        raise TypeError(f"{value} does not fit {dtype}, which is not complex. Pass its real part.")
    if isinstance(value, float) and kind in (BOOL, INTEGER):
        if not value.is_integer():
            raise ValueError(f"{value} does not fit {dtype}, which holds whole numbers. Round it first.")
        value = int(value)
    if kind == BOOL:
        if value not in (0, 1):
            raise ValueError(f"{value} does not fit {dtype}, which holds 0 to 1.")
        value = bool(value)
    element: np.generic = from_python(value, dtype).flat[0]
    return element


def _plainly_fits(value: object, dtype: np.dtype[np.generic]) -> bool:
    """A shortcut for common values, which every integer or float type of NumPy can hold."""
    if dtype.isbuiltin != 1:
        return False
    if type(value) is int:
        return 0 <= value <= 127 and dtype.kind != "b"
    return type(value) is float and abs(value) <= 65504 and dtype.kind in "fc"


def _with_objects(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """A type of the same structure, through which NumPy sorts values into fields without converting them."""
    if dtype.subdtype is not None:
        return np.dtype((_with_objects(dtype.base), dtype.shape))
    if dtype.names is None:
        return np.dtype(object)
    return np.dtype([(name, _with_objects(part_of(dtype, name))) for name in dtype.names])


def _convert(given: HostArray, result: HostArray) -> None:
    if result.dtype.names is not None:
        for name in result.dtype.names:
            _convert(field_of(given, name), field_of(result, name))
        return
    convert = as_element if is_numeric(result.dtype) else _as_other
    for index in np.ndindex(given.shape):
        result[index] = convert(given[index], result.dtype)


def _as_other(value: object, dtype: np.dtype[np.generic]) -> HostArray:
    """A string, plain bytes, a date or a duration."""
    value = value[()] if isinstance(value, np.ndarray) and not value.shape else value
    if dtype.kind in "SU" and isinstance(value, str | bytes):
        exact = np.array(value, dtype.kind)
        fits = exact.itemsize <= dtype.itemsize
    elif dtype.kind == "V" and isinstance(value, bytes | np.void):
        exact = np.array(np.void(value if isinstance(value, bytes) else value.tobytes()))
        fits = exact.itemsize == dtype.itemsize
    elif dtype.kind in "Mm" and isinstance(value, _TIMES[dtype.kind]):
        is_missing = isinstance(value, str) and value.lower() in ("", "nat")  # which has no unit of its own
        exact = np.array(value, dtype if is_missing else f"{dtype.kind}8")
        fits = bool(np.isnat(exact) or exact.astype(dtype).astype(exact.dtype) == exact)
    elif dtype.kind in "Mm" and isinstance(value, int | np.integer) and not isinstance(value, np.timedelta64):
        return from_python(int(value), np.dtype(np.int64)).view(dtype)  # a count of the unit
    else:
        raise TypeError(f"An element of {dtype} must be {_WANTED[dtype.kind]}, not {short_repr(value)}.")
    if not fits:
        raise ValueError(f"{short_repr(value)} does not fit {dtype}: it would become {exact.astype(dtype)[()]!r}.")
    return exact.astype(dtype)
