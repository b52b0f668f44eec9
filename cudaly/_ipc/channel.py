"""`channel`: a few arrays that go round between senders and receivers."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Coroutine, Sequence
from functools import partial
from types import TracebackType
from typing import Generic, SupportsIndex, overload

import numpy as np

from cudaly._array.array import DeviceArray, ScalarT, ScalarT_co
from cudaly._array.base import wrap
from cudaly._array.views.dtypes import as_dtype
from cudaly._array.views.layout import as_shape
from cudaly._core.contexts import scope
from cudaly._core.contexts.context import Context
from cudaly._core.devices.device import as_device
from cudaly._core.support import arguments
from cudaly._core.sync import backlog, poller
from cudaly._core.sync.capture import capture_error, current_capture
from cudaly._core.sync.event_handle import EventHandle
from cudaly._core.sync.timeline import WHOLE_CONTEXT
from cudaly._driver import interrupts
from cudaly._ipc import link, memory
from cudaly._ipc.link import Claim, Link
from cudaly._ipc.memory import Layout
from cudaly._ipc.roster import SENDER
from cudaly._ipc.shared import Holder
from cudaly._memory.history import Use
from cudaly._memory.memory import Memory
from cudaly.errors import ClosedError, CudaError
from cudaly.protocols import DeviceLike

_CLOSE_TIMEOUT = 0.25


class End(Holder[ScalarT_co]):
    _link: Link

    def close(self) -> None:
        """Close this copy. Slots whose `with` has ended are still passed on, and it waits briefly for that."""
        scope.activate()
        self._link.close(_CLOSE_TIMEOUT)
        super().close()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None:
        """After an error the other side gets `ProcessLostError`, so that it cannot take what it has for the whole."""
        self._link.close(0, is_well=error is None or isinstance(error, EOFError | BrokenPipeError | GeneratorExit))
        self.close()


class Sender(End[ScalarT_co]):
    """The end of a `channel` that fills its slots. Each child that gets it as an argument has a copy of its own."""

    __module__ = "cudaly.ipc"

    def slot(self, timeout: float | None = None) -> Slot[ScalarT_co]:
        """A `with` or `async with` statement that waits for a free slot, and gives its array to fill on any stream.

        The slot is sent when that work has finished, unless the statement raises. It raises `TimeoutError` after
        `timeout` seconds, `BrokenPipeError` if every receiver has been closed, and `ProcessLostError` if one died.
        """
        return Slot(self, timeout)


class Receiver(End[ScalarT_co]):
    """The end of a `channel` that takes what was sent. Each slot goes to just one of its copies."""

    __module__ = "cudaly.ipc"

    def take(self, timeout: float | None = None) -> Slot[ScalarT_co]:
        """A `with` or `async with` statement that waits for the next array. Copy what must outlast the statement.

        The slot is free again when the work queued on it has finished. It raises `TimeoutError` after `timeout`
        seconds. Once all is taken, it raises `EOFError` if every sender has been closed, and `ProcessLostError` if one
        died.
        """
        return Slot(self, timeout)


class Slot(Generic[ScalarT_co]):
    """The context manager that `Sender.slot` and `Receiver.take` return."""

    def __init__(self, end: End[ScalarT_co], timeout: float | None) -> None:
        end._open()
        self._end = end
        self._timeout = math.inf if timeout is None else arguments.seconds(timeout)
        self._claim: Claim | None = None
        self._array: DeviceArray[ScalarT_co] | None = None
        self._memory: Memory | None = None
        self._uses: list[Use] | None = None

    def __enter__(self) -> DeviceArray[ScalarT_co]:
        deadline = self._prepare()
        try:
            while (array := self._try_to_claim()) is None:
                self._end._link.wait(self._rest(deadline))
            return array
        except BaseException:
            self._release(False)
            raise

    def __aenter__(self) -> Coroutine[object, None, DeviceArray[ScalarT_co]]:
        return self._enter_async()

    @interrupts.begun
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None:
        connection = self._end._link
        is_filled, is_late = kind is None and connection.side == SENDER, connection.is_closed
        self._release(is_filled and not is_late)
        if is_filled and is_late:
            raise ClosedError(f"The slot was not sent: {self._end!r} was closed first. Close it after the `with`.")
        if kind is None and connection.failure is not None:
            raise copy.copy(connection.failure)

    def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> Coroutine[object, None, None]:
        self.__exit__(kind, error, traceback)
        return _nothing()

    async def _enter_async(self) -> DeviceArray[ScalarT_co]:
        deadline = self._prepare()
        try:
            while (array := self._try_to_claim()) is None:
                await self._end._link.wait_async(self._rest(deadline))
            return array
        except BaseException:
            self._release(False)
            raise

    def _prepare(self) -> float:
        """Returns the deadline."""
        if self._claim is not None:
            raise RuntimeError("This slot is already in use. Call slot() or take() once for each `with`.")
        if current_capture() is not None:
            raise capture_error("A channel", "Replay the graph inside the slot's `with` statement.")
        return time.monotonic() + self._timeout

    def _try_to_claim(self) -> DeviceArray[ScalarT_co] | None:
        end = self._end
        end._mapped(readonly=False)
        if end._link.failure is not None:
            raise copy.copy(end._link.failure)
        if end._link.is_closed:
            raise arguments.closed_error(end, "channel")
        claim = self._claim = self._claim or Claim()
        if not end._link.try_claim(claim) or claim.slot is None:
            return None
        view = end._mapped(readonly=False)[claim.slot]
        self._memory, self._array = view.memory, wrap(DeviceArray, view)
        view.memory.is_withdrawn = False
        return self._array

    def _rest(self, deadline: float) -> float:
        if (rest := deadline - time.monotonic()) <= 0:
            wanted = "a free slot" if self._end._link.side == SENDER else "an array"
            raise TimeoutError(f"Waited {self._timeout:g} s for {wanted} of {self._end!r}. You can wait again.")
        return rest

    @interrupts.finished
    def _release(self, sends: bool) -> None:
        claim, connection, held = self._claim, self._end._link, self._memory
        if claim is None:
            return
        claim.sends = sends
        if held is not None and self._array is not None:
            self._array.close()
            try:
                scope.activate()
                self._uses = held.last_uses() if self._uses is None else self._uses
                held.withdraw()
                _watch(connection, claim, self._uses, held)
            except CudaError as error:
                connection.finish(claim, None, error.with_traceback(None))
        connection.release(claim)
        self._claim = self._array = self._memory = self._uses = None


async def _nothing() -> None:
    pass


def _watch(connection: Link, claim: Claim, uses: list[Use], held: Memory) -> None:
    """Have a claim wait for `uses`, and keep its memory mapped until then."""
    waits: set[EventHandle | Context] = set()
    for timeline, tick in {use.timeline: use.tick for use in sorted(uses, key=lambda use: use.tick)}.items():
        if timeline.value == WHOLE_CONTEXT:
            waits.add(timeline.context)
        elif (event := timeline.held_event_after(tick)) is not None and not event.is_reached():
            waits.add(event)
    claim.waits, claim.keeps = set(waits), held
    for wait in waits:
        finish = partial(connection.finish, claim, wait)
        if isinstance(wait, Context):
            backlog.call_after_barrier(wait, finish)
        else:
            poller.call_when_reached(id(connection), wait, finish)


@overload
def channel(
    shape: SupportsIndex | Sequence[SupportsIndex],
    dtype: type[ScalarT] | np.dtype[ScalarT],
    *,
    device: DeviceLike | None = None,
    slots: SupportsIndex = 2,
) -> tuple[Sender[ScalarT], Receiver[ScalarT]]: ...
@overload
def channel(
    shape: SupportsIndex | Sequence[SupportsIndex],
    dtype: type | str,
    *,
    device: DeviceLike | None = None,
    slots: SupportsIndex = 2,
) -> tuple[Sender[np.generic], Receiver[np.generic]]: ...
def channel(
    shape: SupportsIndex | Sequence[SupportsIndex],
    dtype: object,
    *,
    device: DeviceLike | None = None,
    slots: SupportsIndex = 2,
) -> tuple[Sender[np.generic], Receiver[np.generic]]:
    """The two ends of a queue of `slots` arrays on `device`, by default the current one. Nothing is copied.

    Pass either end to children as an argument of `multiprocessing`, and close your own copy of the one you do not use.
    """
    element = as_dtype(dtype)
    lengths, count = as_shape(shape, element.itemsize), arguments.integer(slots, "slots", 1, link.MAX_SLOTS)
    chosen = as_device(device)
    layout = Layout(lengths, element, math.prod(lengths) * element.itemsize, count, chosen.uuid)
    shared = memory.allocate(chosen, count * layout.pitch)
    sender, receiver = Sender[np.generic]._of(layout, shared), Receiver[np.generic]._of(layout, shared)
    sender._link, receiver._link = link.connect(count)
    return sender, receiver
