"""DLPack's C structures, and the capsules that carry them. Nothing here calls CUDA.

The deleter of an export may run on any thread, without the GIL, with an exception pending, or after the interpreter
has gone. A ctypes callback is unsafe in the last two, and cudaly must work without a C compiler. NumPy's deleter
is C and survives all four, so each export is NumPy's export of a small stand-in array, with the description replaced.
"""

import ctypes
import struct
import sys

import numpy as np

from cudaly._array.views.layout import MAX_AXES
from cudaly._core.support import cpython
from cudaly._core.support.arguments import short_repr
from cudaly._driver import interrupts

VERSION = (1, 1)  # 1.1 added the float8 types

NO_WAIT = -1  # in place of a stream

# Flags.
READ_ONLY = 1
COPIED = 2

NUMPY_MAKES_VERSIONED = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


DLDataType = tuple[int, int, int]  # code, bits, lanes


class Tensor:
    """What a capsule says. Strides count elements, and `None` means C order."""

    __slots__ = ("ptr", "device", "element", "shape", "strides", "flags")

    def __init__(
        self,
        ptr: int,
        device: tuple[int, int],
        element: DLDataType,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
        flags: int,
    ) -> None:
        self.ptr, self.device, self.element = ptr, device, element
        self.shape, self.strides, self.flags = shape, strides, flags


# DLTensor: data, device type and index, ndim, type code, bits and lanes, shape, strides, byte offset.
_TENSOR = struct.Struct("=QiiiBBHQQQ")
# DLManagedTensor is a tensor, a manager and a deleter. DLManagedTensorVersioned has these, and then a tensor.
_MANAGER = struct.Struct("=QQ")
_HEAD = struct.Struct("=IIQQQ")  # major and minor version, manager, deleter, flags

_UNVERSIONED, _USED_UNVERSIONED = b"dltensor", b"used_dltensor"
_VERSIONED, _USED_VERSIONED = b"dltensor_versioned", b"used_dltensor_versioned"
_FIELDS_START_SET = cpython.fields_start_as_none()
_is_finalizing = sys.is_finalizing  # the last owners outlive `sys`


class _StandIn(np.ndarray[tuple[int, ...], np.dtype[np.int64]]):
    """Holds an export's shape and strides, and keeps the owner of its memory alive."""

    __slots__ = ("owner",)

    owner: object


def pack(tensor: Tensor, owner: object, version: tuple[int, int] | None) -> object:
    """A capsule that keeps `owner` alive until its deleter runs. Without a version, it is a pre-1.0 capsule."""
    numbers = tensor.shape + (tensor.strides or ())
    stand_in = _StandIn((len(numbers) + 1,), np.int64)  # never empty, so that it has an address
    stand_in[:-1] = numbers
    stand_in.owner = owner
    if version is None:
        capsule = stand_in.__dlpack__()
        address, head = cpython.capsule_pointer(capsule, _UNVERSIONED), b""
    else:
        capsule = stand_in.__dlpack__(max_version=(1, 0))
        address = cpython.capsule_pointer(capsule, _VERSIONED)
        _, _, manager, deleter, _ = _HEAD.unpack(cpython.bytes_at(address, _HEAD.size))
        head = _HEAD.pack(*version, manager, deleter, tensor.flags)
    ndim, shape = len(tensor.shape), cpython.address_of(stand_in)
    strides = 0 if tensor.strides is None else shape + stand_in.itemsize * ndim
    description = head + _TENSOR.pack(tensor.ptr, *tensor.device, ndim, *tensor.element, shape, strides, 0)
    ctypes.memmove(address, description, len(description))
    return capsule


class DLPackOwner:
    """Takes the tensor out of a producer's capsule, and calls its deleter once: on `release`, or when dropped."""

    __slots__ = ("_address", "_is_versioned", "_producer", "_deleter")

    def __init__(self, capsule: object, producer: object) -> None:
        self._deleter = 0
        self._producer = producer  # with a null deleter, nothing else holds the memory
        self._address = cpython.capsule_pointer(capsule, _VERSIONED)
        self._is_versioned = self._address != 0
        if self._is_versioned:  # every version keeps the deleter in the same place
            deleter = _HEAD.unpack(cpython.bytes_at(self._address, _HEAD.size))[3]
        else:
            self._address = cpython.capsule_pointer(capsule, _UNVERSIONED)
            if not self._address:
                raise TypeError(
                    f"{type(producer).__name__}.__dlpack__() must return an unused DLPack capsule, "
                    f"not {short_repr(capsule)}."
                )
            deleter = _MANAGER.unpack(cpython.bytes_at(self._address + _TENSOR.size, _MANAGER.size))[1]
        cpython.rename_capsule(capsule, _USED_VERSIONED if self._is_versioned else _USED_UNVERSIONED)
        self._deleter = deleter

    def read(self) -> Tensor:
        address, flags = self._address, 0
        if self._is_versioned:
            major, minor, _, _, flags = _HEAD.unpack(cpython.bytes_at(address, _HEAD.size))
            if major != VERSION[0]:
                raise BufferError(f"Could not import an array of DLPack {major}.{minor}: only 1.x is known.")
            address += _HEAD.size
        fields = _TENSOR.unpack(cpython.bytes_at(address, _TENSOR.size))
        data, device_type, device_id, ndim, code, bits, lanes, shape, strides, offset = fields
        if not 0 <= ndim <= MAX_AXES:
            raise BufferError(f"Could not import an array of {ndim} dimensions: the maximum is {MAX_AXES}.")
        if ndim and not shape:
            raise BufferError(f"Could not import an array of {ndim} dimensions: its producer set no shape.")
        return Tensor(
            data and data + offset,
            (device_type, device_id),
            (code, bits, lanes),
            _numbers_at(shape, ndim),
            _numbers_at(strides, ndim) if strides else None,
            flags,
        )

    def release(self) -> None:
        deleter, self._deleter = self._deleter, 0
        if deleter:
            cpython.call_with_gil(deleter, self._address)  # not every producer's deleter takes it

    def __del__(self) -> None:
        # At shutdown the producer's library may be gone already, and the process frees the memory anyway.
        if _is_finalizing is not None and not _is_finalizing() and (_FIELDS_START_SET or hasattr(self, "_deleter")):
            self.release()


def _numbers_at(address: int, count: int) -> tuple[int, ...]:
    return struct.unpack(f"={count}q", cpython.bytes_at(address, 8 * count)) if count else ()


interrupts.protect(DLPackOwner, interrupts.finalizer, "__del__")
