"""`publish`: one finished array for many processes."""

from __future__ import annotations

from types import TracebackType
from typing import Generic, Never, Self, cast, overload

import numpy as np

from cudaly._array.array import DeviceArray, ScalarT, ScalarT_co
from cudaly._array.base import view_of, wrap
from cudaly._array.creation import asarray
from cudaly._array.interop import importing
from cudaly._array.transfer import device_copy
from cudaly._array.transfer.operands import choose_stream
from cudaly._array.views.view import View
from cudaly._core.contexts import scope
from cudaly._core.contexts.context import Context
from cudaly._core.devices.device import Device, device_at
from cudaly._core.support.arguments import closed_error, short_repr
from cudaly._core.sync.capture import refuse_in_capture
from cudaly._ipc import inheritance, memory
from cudaly._ipc.memory import Layout, SharedMemory
from cudaly._memory import ordering
from cudaly.protocols import ArrayLike


class Holder(Generic[ScalarT_co]):
    """One process's copy of something shared. It may be used on any thread."""

    _layout: Layout
    _shared: SharedMemory | None  # None once closed
    _views: list[View]  # mapped at first use, so that to receive a copy starts no driver

    def __init__(self, *unusable: Never, **by_name: Never) -> None:
        raise TypeError(f"Get a {type(self).__name__} from cudaly.ipc.publish() or channel().")

    @classmethod
    def _of(cls, layout: Layout, shared: SharedMemory) -> Self:
        holder = cls.__new__(cls)
        holder._layout, holder._shared, holder._views = layout, shared, []
        return holder

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[ScalarT_co]:
        return cast("np.dtype[ScalarT_co]", self._layout.dtype)

    @property
    def device(self) -> Device:
        """The GPU that holds the memory, as this process numbers it."""
        return self._layout.device()

    @property
    def closed(self) -> bool:
        return self._shared is None

    def get_device(self) -> int:
        """The index of the device."""
        return self.device.index

    def close(self) -> None:
        """Let go of the memory. It is freed when no process has a copy of this, or an array over it."""
        context = self._views[0].context if self._views else None
        self._shared, self._views = None, []
        if context is not None:
            scope.activate()
            memory.unmap_dropped(context)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._layout}{', closed' * self.closed}>"

    def __reduce__(self) -> tuple[object, ...]:
        inheritance.require_starting_child(self)
        self._open()
        return object.__new__, (type(self),), vars(self) | {"_views": []}

    def _open(self) -> SharedMemory:
        if (shared := self._shared) is None:
            raise closed_error(self, "one")
        return shared

    def _mapped(self, readonly: bool) -> list[View]:
        scope.activate()
        shared, views = self._open(), self._views
        if not views:
            mapping = shared.map(self.device._context, not readonly)
            fresh = [mapping.view(self._layout, position, readonly) for position in range(self._layout.slots)]
            views = self._views = self._views or fresh  # another thread may have come first
        return views


class Shared(Holder[ScalarT_co]):
    """An array that `publish` has made. Pass it to children as an argument of `multiprocessing`."""

    __module__ = "cudaly.ipc"

    def open(self) -> DeviceArray[ScalarT_co]:
        """The array, read-only and with no copy. It stays valid after `close`, and after other processes end."""
        return wrap(DeviceArray, self._mapped(readonly=True)[0])


@overload
def publish(array: DeviceArray[ScalarT]) -> Shared[ScalarT]: ...
@overload
def publish(array: ArrayLike) -> Shared[np.generic]: ...
def publish(array: ArrayLike) -> Shared[np.generic]:
    """Copy a device array into memory that other processes can open on the same GPU, and wait for that copy."""
    if not (isinstance(array, DeviceArray) or importing.is_device_array(array)):
        raise TypeError(f"publish needs a device array, not {short_repr(array)}. Upload it with cudaly.to_device().")
    source = view_of(asarray(array))
    stream = choose_stream(None, source.context)
    refuse_in_capture("ipc.publish()", "Call it after a replay.", stream.timeline())
    device = device_at(source.context.index)
    layout = Layout(source.shape, source.dtype, source.nbytes, 1, device.uuid)
    shared = memory.allocate(device, source.nbytes)
    device_copy.copy_on(stream, _writable(shared, layout, device._context), source)
    ordering.wait_for_work(stream)
    memory.unmap_dropped(device._context)
    return Shared._of(layout, shared)


def _writable(shared: SharedMemory, layout: Layout, context: Context) -> View:
    return shared.map(context, writable=True).view(layout, 0, readonly=False)
