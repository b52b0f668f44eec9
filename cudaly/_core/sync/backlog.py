"""Driver calls that wait for a whole device: freeing pinned or non-pool memory, unregistering, and unloading code.

Such a call has no timeout, cannot be interrupted, and may stall other threads' calls meanwhile. So code that needs one,
usually a finalizer, only adds it to a `Backlog`. At a few points, such as `Device.synchronize` and `empty_cache`, a
helper thread is started. It makes the calls once no capture is open and the streams that cudaly knows have finished the
work that was queued before it started. The caller waits for that work only up to a timeout, and then up to `_GRACE` for
each call. Where Python starts no more threads, as at exit, a caller that would have waited makes the calls itself.
"""

import contextlib
import functools
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar, TypeVarTuple

from cudaly._core.contexts import handle
from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.support import exiting
from cudaly._core.sync import clock, waiting
from cudaly._core.sync.capture import open_captures
from cudaly._core.sync.event_handle import EventHandle
from cudaly._core.sync.stream_handle import known_timelines
from cudaly._core.sync.timeline import Timeline
from cudaly._driver import memory
from cudaly.errors import CaptureError, CudaError, FatalDeviceError, OutOfMemoryError

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_GRACE = 0.25  # seconds for one call on a device that looks idle: another library's work may hold it up
_last_thread: list[threading.Thread] = []


class Backlog:
    """The calls that wait for one context, or with `None`, for all."""

    def __init__(self, context: Context | None) -> None:
        self._context = context
        self._calls: dict[object, Callable[[], object]] = {}  # finalizers add to it, so to pop one is to claim it
        self._lock = threading.RLock()
        self._helper: _Helper | None = None

    @property
    def length(self) -> int:
        return len(self._calls)

    def add(self, key: object, call: Callable[[], object]) -> None:
        self._calls[key] = call

    def withdraw(self, key: object) -> bool:
        """Take a call out of the backlog. Returns false if it has already begun."""
        if key not in self._calls:  # `pop` would let Ctrl-C in before the caller has taken over
            return False
        del self._calls[key]
        return True

    def start(self) -> None:
        """Start the helper thread, and do not wait."""
        if self._calls:
            self._helper_after(_tails(self._context, unless_idle=True))

    def work_off(self, timeout: float = 0.0) -> None:
        """Start the helper thread, and wait up to `timeout` seconds for GPU work that is in its way.

        With no timeout this waits for the calls only if the streams are idle. Either way the helper goes on afterwards.
        """
        if not self._calls and self._helper is None:
            return
        tails = _tails(self._context, unless_idle=True)
        helper = self._helper_after(tails)
        deadline = time.monotonic() + timeout
        if helper is None:
            if self._wait_until_clear(tails, lambda: time.monotonic() >= deadline):
                self._make_calls(_Helper())
        elif timeout or not (tails or self._is_capturing()):
            while (left := max(deadline, helper.progressed + _GRACE) - time.monotonic()) > 0:
                if helper.has_ended.wait(min(left, _GRACE)):
                    return

    def _helper_after(self, tails: list[EventHandle]) -> "_Helper | None":
        if sys.is_finalizing():  # a helper has been stopped, and may have taken the lock with it
            return None
        with self._lock:
            helper = self._helper
            if helper is None or not helper.is_running():
                helper = self._helper = _Helper()
                if not helper.start(functools.partial(self._run, helper, tails)):
                    helper = self._helper = None
            elif not tails and not helper.is_calling:  # the streams are idle, so the helper is about to start calling
                helper.progressed = time.monotonic()
            return helper

    def _run(self, helper: "_Helper", tails: list[EventHandle]) -> None:
        self._wait_until_clear(tails, lambda: helper.is_dismissed)
        helper.is_calling = True
        while True:
            with self._lock:
                if helper.is_dismissed or not self._calls:
                    self._helper = None
                    return
            self._make_calls(helper)

    def _wait_until_clear(self, tails: list[EventHandle], gives_up: Callable[[], bool]) -> bool:
        started = time.monotonic()
        while self._is_capturing() or _any_pending(tails):
            if gives_up():
                return False
            time.sleep(max(waiting.pause_after(time.monotonic() - started), waiting.SHORTEST_SLEEP))
        return True

    def _make_calls(self, helper: "_Helper") -> None:
        for key in list(self._calls):
            call = None if helper.is_dismissed else self._calls.pop(key, None)
            if call is not None:
                helper.progressed = time.monotonic()
                with _reporting():
                    call()

    def _is_capturing(self) -> bool:
        return any(self._context in (None, capture.context) for capture in list(open_captures))

    def _dismiss(self) -> None:
        """No call may be under way when the driver shuts down."""
        helper = self._helper
        if helper is not None and helper.is_running():
            helper.is_dismissed = True
            helper.has_ended.wait(1)


class _Helper:
    def __init__(self) -> None:
        self.progressed = time.monotonic()
        self.is_calling = self.is_dismissed = False
        self.has_ended = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, job: Callable[[], None]) -> bool:
        def run() -> None:
            # Dropping a `Thread` runs a callback that would swallow Ctrl-C, so each helper drops the one before it.
            _last_thread[:] = [threading.current_thread()]
            try:
                job()
            finally:
                self.has_ended.set()

        self._thread = waiting.start_thread("cudaly-backlog", run)
        return self._thread is not None

    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()


everywhere = Backlog(None)
"""Pinned memory and code belong to every context."""

_backlogs: dict[Context | None, Backlog] = {None: everywhere}


def of(context: Context) -> Backlog:
    return _backlogs.get(context) or _backlogs.setdefault(context, Backlog(context))


def settle(context: Context, deadline: float) -> None:
    """Wait until `deadline` for the work that may still use dropped memory, without invalidating any capture."""
    is_idle = True
    for tail in _tails(context, unless_idle=False):
        try:
            waiting.wait(tail, max(deadline - time.monotonic(), 0), context)
        except TimeoutError:
            is_idle = False
    if is_idle:
        if context.unseen > context.finished or any(each.worked for each in shared_timelines(context)):
            of(context).add(barrier, functools.partial(barrier, context))
        of(context).work_off(max(deadline - time.monotonic(), 0))


def shared_timelines(context: Context) -> list[Timeline]:
    """The timelines of cudaly's streams that another library might capture, which a backlog therefore cannot query."""
    return [each for each in known_timelines() if each.context is context and each.is_lazy and each.is_shared()]


def start_barrier(context: Context) -> None:
    of(context).add(barrier, functools.partial(barrier, context))
    of(context).start()


def call_after_barrier(context: Context, listener: Callable[[CudaError | None], None]) -> None:
    """Call `listener`, with `None` or the error, once all the work that a context has now has finished."""

    def wait_and_call() -> None:
        try:
            barrier(context)
        except CudaError as error:
            listener(error.with_traceback(None))
        else:
            listener(None)

    of(context).add(listener, wait_and_call)
    of(context).start()


def barrier(context: Context) -> None:
    """For a helper thread: wait for all work in a context, other libraries' too.

    The driver's calls for that invalidate any capture in the context. `cuMemFree` waits as well, and invalidates none.
    """
    tick = clock.next_tick()
    try:
        pointer, free = make(context, memory.allocate, context, 1), memory.free
    except OutOfMemoryError:
        pointer, free = make(context, memory.host_allocate, context, 1), memory.host_free
    make(context, free, context, pointer)
    clock.finish_context(context, tick)


def make(context: Context, call: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """For a helper thread: make one driver call. As in a finalizer, a failure gets a warning and one more try."""
    with contextlib.ExitStack() as stack:
        _call_with_retry(stack.enter_context, ContextGuard(context))
        return _call_with_retry(call, *arguments)


def _call_with_retry(call: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    try:
        return call(*arguments)
    except CudaError as error:
        if isinstance(error, OutOfMemoryError) or handle.went_with_context(error):
            raise
        _warn(error)
    return call(*arguments)


def _tails(context: Context | None, unless_idle: bool) -> list[EventHandle]:
    tails = []
    for timeline in known_timelines():
        if context in (None, timeline.context):
            with contextlib.suppress(FatalDeviceError, CaptureError):  # either way it runs nothing
                tails.append(timeline.last_event(unless_idle))
    return [tail for tail in tails if tail is not None]


def _any_pending(tails: list[EventHandle]) -> bool:
    while tails:
        with _reporting():
            if not tails[-1].is_reached():
                return True
        tails.pop()
    return False


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except CudaError as error:
        if not handle.went_with_context(error):
            _warn(error)


def _warn(error: CudaError) -> None:
    warnings.warn(str(error), RuntimeWarning, stacklevel=1)


def _dismiss_helpers() -> None:
    for backlog in list(_backlogs.values()):
        backlog._dismiss()


exiting.after_exit_handlers(_dismiss_helpers)
