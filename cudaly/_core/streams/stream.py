"""Streams, and the current one of each device."""

from __future__ import annotations

from collections.abc import Callable, Generator
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn, Self, SupportsIndex, TypeVar

from cudaly._core.contexts import scope
from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.devices.device import Device, as_device, device_at, driver_device, named_device
from cudaly._core.streams import foreign
from cudaly._core.streams.event import Event, as_event, recorded_event
from cudaly._core.streams.streamlike import StreamBase, handle_of, resolve_stream
from cudaly._core.support import arguments, cpython
from cudaly._core.sync import waiting
from cudaly._core.sync.stream_handle import StreamHandle, create_stream, default_handle
from cudaly._core.sync.timeline import LEGACY, PER_THREAD
from cudaly._driver import interrupts, streams
from cudaly.protocols import DeviceLike, StreamLike

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

_NORMAL = 0
_default_streams: dict[int, Stream] = {}


class Stream(StreamBase):
    """A new CUDA stream on `device`, by default the current one. `with stream:` makes it and its device current.

    A lower `priority` is more urgent. Only a `blocking` stream synchronizes implicitly with the default stream. `name`
    appears in the stream's `repr` and in error messages.
    """

    __slots__ = ()

    def __init__(
        self,
        device: DeviceLike | None = None,
        *,
        priority: SupportsIndex = 0,
        blocking: bool = False,
        name: str | None = None,
    ) -> None:
        level = 0 if priority is _NORMAL else arguments.integer(priority, "priority", -(2**31), 2**31 - 1)
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string or None, not {arguments.short_repr(name)}.")
        scope.activate()
        context = (driver_device() if device is None else named_device(device))._context
        self._attach(create_stream(context, blocking, level, name))

    @classmethod
    def from_external(cls, stream: StreamLike | int, device: DeviceLike | None = None) -> Stream:
        """Wrap another library's stream, or a raw handle, without owning it.

        The result keeps a stream object alive. With a raw handle, the caller must keep the stream alive. `device` is
        needed only for the handles 0 to 2, which every device has.
        """
        scope.activate()
        if isinstance(stream, StreamBase):
            handle = handle_of(stream)
            foreign.require_device(handle, None if device is None else named_device(device))
        elif arguments.as_integer(stream) is not None and not isinstance(stream, Device):
            handle = foreign.borrow_handle(stream, device, None)
        else:
            handle = foreign.borrow(stream, device)
        return stream_over(handle)

    @property
    def device(self) -> Device:
        return device_at(self._context.index)

    @property
    def handle(self) -> int:
        """The driver's `CUstream`. It is 1 for the default stream, never 0."""
        return self._open_handle().expose()

    @property
    def priority(self) -> int:
        """The actual priority. The driver clamps the requested one to the device's range."""
        stream = resolve_stream(self)
        if stream.value in (LEGACY, PER_THREAD):
            return 0
        with ContextGuard(stream.context):
            return streams.stream_priority(stream, stream.value)

    @property
    def name(self) -> str | None:
        """The name that was passed to `Stream()`, if any."""
        return self._name

    @property
    def closed(self) -> bool:
        return self._handle is None

    def query(self, /) -> bool:
        """Whether all queued work has finished. This does not wait."""
        return self._begin().is_idle()

    def synchronize(self, *, timeout: float | None = None) -> None:
        """Wait on the host for the work queued so far. Raises `TimeoutError` after `timeout` seconds."""
        limit = None if timeout is None else arguments.seconds(timeout)
        stream = self._begin()
        # A stream that cudaly owns has a context and one timeline, so `StreamHandle.is_idle` would add nothing.
        if not (stream._timeline.is_idle() if stream.owned else stream.is_idle()):
            waiting.wait_for_tail(stream, limit)
        elif stream._timeline.has_printed:
            waiting.flush_printed(stream)

    def wait_event(self, event: Event) -> None:
        """Make later work wait for `event`. The host does not wait."""
        as_event(event)._make_wait(self._begin())

    def wait_stream(self, stream: StreamLike) -> None:
        """Make later work wait for all that `stream` has queued so far. The host does not wait."""
        self._begin().wait_stream(handle_of(stream))

    def record_event(self, event: Event | None = None) -> Event:
        """Record `event`, or a new one, after the work queued so far, and return it."""
        if event is None:
            return recorded_event(self._begin())
        as_event(event)._record_on(self._begin())
        return event

    def when_done(self, fn: Callable[[], T]) -> Future[T]:
        """Call `fn` once the work queued so far has finished, and return a future of its result.

        Later work does not wait for `fn`. Callbacks run one at a time on a background thread, with the caller's device
        and streams current, and may use CUDA. If the device faults, `fn` is not called and the future gets the error.
        """
        from cudaly._core.sync import poller  # which imports asyncio

        if not callable(fn):
            raise TypeError(f"when_done needs a function of no arguments, not {arguments.short_repr(fn)}.")
        return poller.call_after(self._begin(), fn)

    def close(self) -> None:
        """Release the driver's stream. Queued work still runs. A default stream stays open."""
        if self is not _default_streams.get(self._context.index):
            self._handle = None

    def __enter__(self, /) -> Self:
        enter_stream(self, self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None:
        scope.leave(self, error)

    def __await__(self) -> Generator[object, None, None]:
        stream = self._begin()
        if not stream.is_idle():
            from cudaly._core.sync import poller

            yield from poller.tail_reached(stream).__await__()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._open_handle().expose()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stream):
            return NotImplemented
        return self is other or _share_a_handle(self, other)

    def __hash__(self) -> int:
        return hash((self._context.index, self._value))

    def __repr__(self) -> str:
        label = "default" if self._value == LEGACY else hex(self._value) if self._name is None else repr(self._name)
        return f"<Stream {label} on {self._context}{', closed' if self._handle is None else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Stream cannot be pickled or copied. Pass its device, and create a Stream where it is needed."
        )

    def _begin(self) -> StreamHandle:
        scope.activate()
        stream = self._handle
        return self._open_handle() if stream is None else stream


cpython.publish(Stream, b"cudaly.Stream", "(device=None, *, priority=0, blocking=False, name=None)")


def current_stream(device: DeviceLike | None = None) -> Stream:
    """The current stream of `device`, by default of the current device."""
    scope.activate()
    return _chosen_stream((driver_device() if device is None else named_device(device))._context)


def current_stream_of(primary: Context) -> Stream:
    scope.activate()
    return _chosen_stream(primary)


def _chosen_stream(primary: Context) -> Stream:
    stream = scope.chosen_stream(primary.index)
    return stream if isinstance(stream, Stream) else _default_stream(primary)


def default_stream(device: DeviceLike | None = None) -> Stream:
    """The legacy default stream of `device`, which is also where torch and CuPy start."""
    scope.activate()
    return _default_stream(as_device(device)._context)


def set_stream(stream: StreamLike) -> None:
    """Make `stream` and its device current until the enclosing scope ends. Outside any, set them for the thread."""
    own = as_stream(stream)
    scope.select(own._open_handle().context, own)


def as_stream(stream: object) -> Stream:
    return stream if isinstance(stream, Stream) else stream_over(handle_of(stream))


def enter_stream(owner: object, stream: Stream) -> None:
    scope.enter(owner, stream._open_handle().context, stream)


def _default_stream(primary: Context) -> Stream:
    stream = _default_streams.get(primary.index)
    if stream is None:
        stream = _default_streams.setdefault(primary.index, stream_over(default_handle(primary)))
    return stream


def stream_over(handle: StreamHandle) -> Stream:
    stream = Stream.__new__(Stream)
    stream._attach(handle)
    return stream


def _share_a_handle(first: Stream, second: Stream) -> bool:
    if first._handle is None or second._handle is None:  # the handle of a closed stream may have been used again
        return False
    return first._value == second._value and first._context.index == second._context.index


interrupts.protect(Stream, interrupts.begun, "__exit__")
