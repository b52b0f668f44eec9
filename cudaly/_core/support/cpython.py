"""What the hot path needs of the interpreter. Compiled code inlines cpython.pxd instead: keep the two alike."""

import ctypes
import gc
import itertools
import operator
import struct
import sys
import threading
from collections.abc import Callable
from contextvars import Context, ContextVar, Token, copy_context
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

T = TypeVar("T")

_serials = itertools.count(1)

# Prototypes of our own, because the attributes of `ctypes.pythonapi` are shared with every other library.
_CAPSULE_AND_NAME = (ctypes.py_object, ctypes.c_char_p)
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, *_CAPSULE_AND_NAME)(("PyCapsule_IsValid", ctypes.pythonapi))
_rename = ctypes.PYFUNCTYPE(ctypes.c_int, *_CAPSULE_AND_NAME)(("PyCapsule_SetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_size_t, *_CAPSULE_AND_NAME)(("PyCapsule_GetPointer", ctypes.pythonapi))
_keep_for_ever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


class _Identity(threading.local):
    def __init__(self) -> None:
        self.serial = next(_serials)


_identity = _Identity()


def thread_serial() -> int:
    """A number for the running thread. Unlike `threading.get_ident()`, it is never reused."""
    return _identity.serial


def context_version() -> int:
    """A number that changes whenever the thread moves to another `contextvars` context. Here it always does."""
    return next(_serials)


def is_still(serial: int, version: int) -> bool:
    """Whether `thread_serial` and `context_version` would return these."""
    return False


def hide_from_collector(instance: object) -> None:
    """Leave `instance` to reference counting alone. It must be part of no cycle."""
    ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(instance))


def blank(kind: type[T]) -> T:
    """An instance on which no constructor has run."""
    return object.__new__(kind)


def publish(kind: type, name: bytes, signature: str) -> None:
    """Give a class its public name, such as `b"cudaly.Stream"`, and its constructor's signature, such as `"(x=1)"`.

    Compiled, it would have no signature, and its `__module__` could not be assigned.
    """
    kind.__module__ = name.decode().rpartition(".")[0]


def can_skip_exit() -> bool:
    """Whether Ctrl-C during a compiled `__enter__` is raised after it, with no `__exit__` (python/cpython#148874).

    On Python 3.14 it is, so there such a method ends with `check_signals`, and undoes itself if that raises.
    """
    return False


def check_signals() -> None:
    """Run the handlers of signals that have arrived. The interpreter does that by itself as this is called."""


def fields_start_as_none() -> bool:
    """Whether `__new__` leaves `None` in each field that holds an object, as it does when compiled."""
    return False


def item(items: list[T], index: int) -> T | None:
    """`items[index]`, or `None` past the end. The index is not negative."""
    return items[index] if index < len(items) else None


def natural_below(value: object, limit: int) -> int:
    """`value` if it is exactly an `int`, from 0 up to `limit`. Otherwise 0."""
    return value if type(value) is int and 0 <= value < limit else 0


def address_of(array: "npt.NDArray[np.generic]") -> int:
    """The address of the first element."""
    return array.ctypes.data


def address_if_contiguous(array: "npt.NDArray[np.generic]", shape: tuple[int, ...], writable: bool) -> int:
    """`address_of` an array that has this shape, in C order, and can be written if it must. Otherwise 0."""
    fits = array.shape == shape and array.flags.c_contiguous and (array.flags.writeable or not writable)
    return array.ctypes.data if fits else 0


def copy_bytes(target: int, source: int, nbytes: int) -> None:
    """Copy host memory. Other threads run during a long copy."""
    ctypes.memmove(target, source, nbytes)


def bytes_at(address: int, nbytes: int) -> bytes:
    return ctypes.string_at(address, nbytes)


def capsule_pointer(capsule: object, name: bytes) -> int:
    """What a capsule of this name points at. For anything else, 0."""
    return int(_pointer_in(capsule, name)) if _is_named(capsule, name) else 0


def rename_capsule(capsule: object, name: bytes) -> None:
    """A capsule only points at its name, and may outlive any module. So `name` is never freed."""
    _keep_for_ever(name)
    _rename(capsule, name)


def call_with_gil(function: int, argument: int) -> None:
    """Call a C function that takes one pointer."""
    ctypes.PYFUNCTYPE(None, ctypes.c_size_t)(function)(argument)


def store_integer(slots: bytearray, position: int, value: int) -> None:
    """Fill an 8-byte slot. A narrower parameter finds its value in the slot's first bytes."""
    struct.pack_into("<Q", slots, 8 * position, value % 2**64)


def store_pointer(slots: bytearray, position: int, value: int) -> None:
    store_integer(slots, position, value)


def store_float(slots: bytearray, position: int, value: float, size: int) -> None:
    struct.pack_into("<f" if size == 4 else "<d", slots, 8 * position, value)


def store_bytes(slots: bytearray, position: int, value: bytes) -> None:
    """Fill slots from `position` on. There must be room."""
    slots[8 * position : 8 * position + len(value)] = value


def read(variable: ContextVar[T]) -> T:
    return variable.get()


def write(variable: ContextVar[T], value: T) -> Token[T]:
    return _without_collector(partial(variable.set, value))


def written_in(token: Token[T]) -> int:
    """The `id` of the context that a `write` went to. Unlike the token, it does not keep that context alive."""
    for referent in gc.get_referents(token):
        if type(referent) is Context:
            return id(referent)
    return 0


def undo(variable: ContextVar[T], token: Token[T]) -> bool:
    """Undo a `write`. Returns false if the running context is not the one that was written to."""
    try:
        _without_collector(partial(variable.reset, token))
    except ValueError:
        return False
    return True


def copy_of_context() -> Context:
    """`contextvars.copy_context`, for plain modules: cpython.pxd does not have it."""
    return _without_collector(copy_context)


def _without_collector(change: Callable[[], T]) -> T:
    """Python 3.11 can collect garbage while it changes or copies a context, and crashes if a finalizer changes it."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return change()
    try:  # C code makes all three calls, so no other thread finds the collector off
        return cast("T", [*map(operator.call, (gc.disable, change, gc.enable))][1])
    except ValueError:
        gc.enable()
        raise
