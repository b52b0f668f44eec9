# Methods of the classes that are not in the .pxd need it.
# cython: binding=True
"""Other libraries' host arrays, such as torch's CPU tensors, as NumPy arrays over the same memory."""

import contextlib
from typing import TypeGuard

import numpy as np

from cudaly._array.interop import dlpack_abi, importing
from cudaly._array.interop.descriptor import ArrayDescriptor, from_tensor
from cudaly._array.views.dtypes import HostArray
from cudaly._core.support import dlpack_codes
from cudaly.protocols import SupportsDLPack, supports_dlpack

_ndarray = np.ndarray


class _Bytes:
    """Becomes the `base` of a NumPy array, and so keeps `owner` alive for it."""

    def __init__(self, start: int, end: int, readonly: bool, owner: object) -> None:
        self.__array_interface__ = {"version": 3, "shape": (end - start,), "typestr": "|u1", "data": (start, readonly)}
        self.owner = owner


def is_foreign(obj: object) -> TypeGuard[SupportsDLPack]:
    """Whether `obj` is a host array that offers DLPack, and is not NumPy's."""
    return not isinstance(obj, _ndarray) and supports_dlpack(obj) and obj.__dlpack_device__()[0] in dlpack_codes.HOST


def for_reading(obj: object) -> object:
    """A NumPy array for another library's host array. Anything else is returned as it is."""
    if not is_foreign(obj):
        return obj
    converted = _converted(obj)
    return _by_dlpack(obj) if converted is None else converted


def for_writing(obj: object) -> object:
    """Like `for_reading`, but never a copy, which `__array__` is free to return."""
    if not is_foreign(obj):
        return obj
    converted, array = _converted(obj), _by_dlpack(obj)
    if converted is not None and not converted.flags.writeable:  # JAX marks an immutable array only there
        array.flags.writeable = False
    return array


def array_at(descriptor: ArrayDescriptor, owner: object) -> HostArray:
    """A NumPy array over host memory, which keeps `owner` alive."""
    ptr, shape, strides, dtype, readonly, start, end = descriptor
    if not ptr:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, np.asarray(_Bytes(start, end, readonly, owner)), ptr - start, strides)


def _converted(obj: object) -> HostArray | None:
    if hasattr(obj, "__array__"):
        with contextlib.suppress(TypeError):  # torch's answer for a type that NumPy lacks, such as bfloat16
            return np.asarray(obj)
    return None


def _by_dlpack(obj: SupportsDLPack) -> HostArray:
    importing.refuse_negated(obj)
    owner = dlpack_abi.DLPackOwner(importing.ask_for_capsule(obj.__dlpack__, None), obj)
    tensor = owner.read()
    if tensor.device[0] not in dlpack_codes.HOST:
        raise BufferError(
            f"Could not use this {type(obj).__name__}: it says that it is on the host, "
            f"but its capsule names DLPack's device {tensor.device}."
        )
    return array_at(from_tensor(tensor), owner)
