"""Reads and checks what another library says about its array. Nothing here calls CUDA."""

from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np

from cudaly._array.interop import dlpack_abi, dlpack_dtypes, exporting
from cudaly._array.views.dtypes import as_dtype, is_numeric
from cudaly._array.views.layout import MAX_AXES, MAX_BYTES, as_shape, c_strides
from cudaly._core.support.arguments import as_integer, integer, short_repr

_LARGEST = 2**63 - 1


class ArrayDescriptor(NamedTuple):
    """A validated description of an array. It lies in the bytes from `start` up to `end`, and strides are in bytes."""

    ptr: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[np.generic]
    readonly: bool
    start: int
    end: int


def from_tensor(tensor: dlpack_abi.Tensor) -> ArrayDescriptor:
    if tensor.flags & dlpack_abi.COPIED:
        raise BufferError("Could not import an array without a copy: its producer made one, against copy=False.")
    dtype = dlpack_dtypes.dtype_of(tensor.element)
    strides = None if tensor.strides is None else tuple([step * dtype.itemsize for step in tensor.strides])
    return checked(tensor.ptr, tensor.shape, strides, dtype, bool(tensor.flags & dlpack_abi.READ_ONLY))


def from_interface(entries: object) -> tuple[ArrayDescriptor, int | None]:
    """The array that a `__cuda_array_interface__` describes, and the stream that it names, as an integer."""
    if not isinstance(entries, Mapping):
        raise TypeError(f"__cuda_array_interface__ must be a dict, not {short_repr(entries)}.")
    missing = [key for key in ("version", "shape", "typestr", "data") if key not in entries]
    if missing:
        raise TypeError(f"__cuda_array_interface__ lacks {', '.join(map(repr, missing))}.")
    version = integer(entries["version"], _entry("version"), 0, _LARGEST)
    if version > exporting.INTERFACE_VERSION:
        raise BufferError(
            f"Could not import an array of CUDA Array Interface {version}: "
            f"the last known is {exporting.INTERFACE_VERSION}."
        )
    if entries.get("mask") is not None:
        raise BufferError("Could not import an array that has a mask. Import its data and its mask one by one.")
    data = entries["data"]
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"{_entry('data')} must be (pointer, read-only), not {short_repr(data)}.")
    ptr = 0 if data[0] is None else integer(data[0], f"The pointer in {_entry('data')}", 0, _LARGEST)
    shape = _integers(entries["shape"], "shape")
    strides = None if entries.get("strides") is None else _integers(entries["strides"], "strides")
    stream = None if entries.get("stream") is None else integer(entries["stream"], _entry("stream"), 1, _LARGEST)
    dtype = _dtype_named(entries["typestr"])
    if not is_numeric(dtype):
        dtype = _described(dtype, entries.get("descr"))
    return checked(ptr, shape, strides, dtype, bool(data[1])), stream


def _entry(key: str) -> str:
    return f"__cuda_array_interface__[{key!r}]"


def _integers(value: object, key: str) -> tuple[int, ...]:
    if isinstance(value, tuple | list):
        numbers = tuple(number for number in map(as_integer, value) if number is not None)
        if len(numbers) == len(value):
            return numbers
    raise TypeError(f"{_entry(key)} must be a tuple of integers, not {short_repr(value)}.")


def _dtype_named(typestr: object) -> np.dtype[np.generic]:
    if not isinstance(typestr, str):
        raise TypeError(f"{_entry('typestr')} must be a string such as '<f4', not {short_repr(typestr)}.")
    try:
        dtype: np.dtype[np.generic] = np.dtype(typestr)
    except (TypeError, ValueError, SyntaxError):
        raise dlpack_dtypes.lacking(repr(typestr)) from None
    if not dtype.isnative:
        raise BufferError(
            f"Could not import an array of {typestr!r}: its byte order is not the GPU's. "
            "Swap the bytes in the library that made it."
        )
    if is_numeric(dtype) and not dlpack_dtypes.is_standard(dtype):
        raise dlpack_dtypes.lacking(f"{typestr!r} ({dtype.name})")
    return dtype


def _described(named: np.dtype[np.generic], descr: object) -> np.dtype[np.generic]:
    """The record that `descr` makes of plain bytes. CuPy writes one for every type, and some producers never do."""
    dtype = named
    if named.kind == "V" and descr is not None:
        try:
            record = np.lib.format.descr_to_dtype(cast("list[tuple[str, str]]", descr))  # it drops unnamed padding
        except (TypeError, ValueError, SyntaxError):
            raise TypeError(f"{_entry('descr')} must be a list of (name, type), not {short_repr(descr)}.") from None
        if record.itemsize != named.itemsize:
            raise BufferError(
                f"Could not import an array of {named.str!r}: its descr adds up to {record.itemsize} bytes."
            )
        dtype = record if record.names else named
    try:
        return as_dtype(dtype)
    except TypeError as error:
        raise BufferError(f"Could not import an array of {dtype}. {error}") from None


def checked(
    ptr: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: np.dtype[np.generic], readonly: bool
) -> ArrayDescriptor:
    if len(shape) > MAX_AXES:
        raise _refusal(f"it has more than {MAX_AXES} dimensions", ptr, shape, strides, dtype)
    if strides is not None and len(strides) != len(shape):
        raise _refusal("there must be one stride for each dimension", ptr, shape, strides, dtype)
    try:
        usual = c_strides(as_shape(shape, dtype.itemsize), dtype.itemsize)
    except ValueError:
        reason = "a length is negative" if min(shape) < 0 else "its size overflows"
        raise _refusal(reason, ptr, shape, strides, dtype) from None
    if 0 in shape:  # producers put anything in the pointer and strides of an empty array
        return ArrayDescriptor(0, shape, usual, dtype, readonly, 0, 0)
    if not ptr:
        raise _refusal("its pointer is null, though it is not empty", ptr, shape, strides, dtype)

    steps, alignment = list(strides or usual), dtype.alignment
    start, end, misfit = ptr, ptr + dtype.itemsize, ptr % alignment
    for axis, length in enumerate(shape):
        step = steps[axis]
        if length == 1 and (abs(step) >= MAX_BYTES or step % alignment):  # it is never stepped along
            steps[axis] = usual[axis]
            continue
        misfit |= step % alignment
        if step < 0:
            start += (length - 1) * step
        else:
            end += (length - 1) * step
    if misfit:
        reason = f"its elements are not aligned to {alignment} bytes. Copy it in the library that made it"
        raise _refusal(reason, ptr, shape, strides, dtype)
    if start <= 0 or end > MAX_BYTES:
        raise _refusal("it reaches outside the address space", ptr, shape, strides, dtype)
    return ArrayDescriptor(ptr, shape, tuple(steps), dtype, readonly, start, end)


def _refusal(reason: str, ptr: int, shape: object, strides: object, dtype: object) -> BufferError:
    layout = f"shape {shape}" if strides is None else f"shape {shape} and byte strides {strides}"
    return BufferError(f"Could not import an array of {dtype} at {ptr:#x} with {layout}: {reason}.")
