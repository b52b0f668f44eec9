"""`share_stream`: one stream made current in cudaly, torch and CuPy.

torch and CuPy keep their current streams per thread, where tasks and generators can end their scopes out of order. So
each thread lists its open scopes, and the newest one wins: no library is left on a stream whose scope has ended.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType, TracebackType

from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.devices.device import device_at
from cudaly._core.streams import context_managers
from cudaly._core.streams.stream import Stream, stream_over
from cudaly._core.streams.streamlike import handle_of
from cudaly._core.sync.capture import current_capture
from cudaly._core.sync.timeline import LEGACY
from cudaly.errors import CaptureError
from cudaly.protocols import StreamLike


class SharedStreamScope:
    """What `share_stream` returns. It can be nested, reused and shared between threads."""

    __slots__ = ("_given", "_scope")

    def __init__(self, stream: StreamLike) -> None:
        self._given = stream
        self._scope = context_managers.stream(stream)

    def __enter__(self, /) -> Stream:
        # cudaly goes first, so that whatever the others set up lands on the stream's device and no other.
        stream = self._scope.__enter__()
        try:
            if stream is None:
                raise TypeError("share_stream needs a stream, not None. For the default, pass cudaly.default_stream().")
            lend(self, stream, self._given)
        except BaseException as error:
            self._scope.__exit__(type(error), error, None)
            raise
        return stream

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None:
        try:
            end_loan(self)
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"Leaving the scope failed too: {failure}")
        finally:
            self._scope.__exit__(kind, error, traceback)


def share_stream(stream: StreamLike) -> SharedStreamScope:
    """Make `stream` and its device current in cudaly, torch and CuPy, for the length of a `with` statement.

    It affects torch and CuPy only if they are already imported on entry. It adds no wait for work that was queued
    earlier. Their current streams belong to the thread, so other tasks see them if the body awaits.
    """
    return SharedStreamScope(stream)


class _Loan:
    """One entry into a scope, as torch and CuPy see it."""

    __slots__ = ("owner", "_handle", "_given", "_undo")

    def __init__(self, owner: object, stream: Stream, given: object) -> None:
        self.owner = owner
        self._handle = handle_of(stream)  # so that `close()` leaves them a live stream
        self._given = given
        self._undo: list[Callable[[], object]] = []

    def begin(self) -> None:
        with ContextGuard(self._primary()):
            torch, cupy = _cuda_torch(), sys.modules.get("cupy")
            try:
                if torch is not None:
                    self._lend_to_torch(torch.cuda)
                if cupy is not None:
                    self._lend_to_cupy(cupy.cuda)
            except BaseException:
                _run_backwards(self._undo)
                raise

    def end(self) -> None:
        if not sys.is_finalizing():
            with ContextGuard(self._primary()):  # the body may have moved to another device
                _run_backwards(self._undo)

    def _primary(self) -> Context:
        return device_at(self._handle.context.index)._context

    def _lend_to_torch(self, cuda: ModuleType) -> None:
        # Not `torch.cuda.stream()`: it also sets the stream of the previous device, which creates a context there.
        index = self._handle.context.index
        self._enter(cuda.device(index))  # torch may have put off a switch, and then ignores the driver's device
        self._undo.append(partial(cuda.set_stream, cuda.current_stream(index)))
        if isinstance(self._given, cuda.Stream):
            cuda.set_stream(self._given)  # a new wrapper would not compare equal to it
        elif self._handle.value == LEGACY:
            cuda.set_stream(cuda.default_stream(index))
        else:
            cuda.set_stream(cuda.ExternalStream(self._handle.expose(), index))

    def _lend_to_cupy(self, cuda: ModuleType) -> None:
        # CuPy's `with` restores the enclosing `with`'s stream, and forgets one that was chosen by `use()`.
        self._undo.append(cuda.get_current_stream().use)
        if self._handle.value == LEGACY:
            self._enter(cuda.Stream.null)
        elif hasattr(cuda.Stream, "from_external"):
            self._enter(cuda.Stream.from_external(stream_over(self._handle)))
        else:  # before CuPy 14
            self._enter(cuda.ExternalStream(self._handle.expose(), self._handle.context.index))

    def _enter(self, manager: AbstractContextManager[object]) -> None:
        manager.__enter__()
        self._undo.append(partial(manager.__exit__, None, None, None))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.loans: list[_Loan] = []


_thread = _Thread()


def lend(owner: object, stream: Stream, given: object) -> None:
    """Make `stream` current in torch and CuPy until `end_loan(owner)`. `given` is that stream as the user named it."""
    loan = _Loan(owner, stream, given)
    loan.begin()
    _thread.loans.append(loan)


def refuse_in_their_capture() -> None:
    """Raise if a loan would take the work of torch or CuPy out of a graph that it is capturing."""
    if current_capture() is not None:
        return
    torch, cupy = _cuda_torch(), sys.modules.get("cupy")
    if (torch and torch.cuda.is_current_stream_capturing()) or (cupy and cupy.cuda.get_current_stream().is_capturing()):
        raise CaptureError(
            "Cannot enter cudaly.using() while torch or CuPy is capturing its current stream: cudaly could not order "
            "that graph's replays. Put using() around the replay, or capture with cudaly.capture()."
        )


def _cuda_torch() -> ModuleType | None:
    torch = sys.modules.get("torch")
    return None if torch is None or torch.version.cuda is None else torch  # not a build for the CPU or for ROCm


def end_loan(owner: object) -> None:
    """End the newest loan of `owner`. Later loans are undone with it, and then begun again."""
    loans = _thread.loans
    position = len(loans) - 1
    while position >= 0 and loans[position].owner is not owner:
        position -= 1
    if position < 0:
        return  # the scope was entered on another thread
    ending = loans.pop(position)
    if position == len(loans):
        ending.end()
    else:
        later = loans[position:]
        _run_backwards([*[loan.begin for loan in reversed(later)], *[loan.end for loan in (ending, *later)]])


def _run_backwards(steps: list[Callable[[], object]]) -> None:
    """Run and remove them all, whatever raises."""
    try:
        while steps:
            steps.pop()()
    finally:
        if steps:
            _run_backwards(steps)
