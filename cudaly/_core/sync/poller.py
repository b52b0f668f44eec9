"""Waits that do not block: one thread polls for every `await` and `when_done`, and a second runs the callbacks.

The driver's host functions will not do. They stall the stream while they wait for the GIL, and after a fault they
are never called, so whatever awaits one would hang. Where Python starts no more threads, as at exit, each
caller polls for itself.
"""

import asyncio
import contextlib
import logging
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from cudaly._core.contexts import scope
from cudaly._core.support import cpython, exiting
from cudaly._core.sync import waiting
from cudaly._core.sync.capture import refuse_in_capture
from cudaly._core.sync.event_handle import UNTIMED, EventHandle
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._driver import interrupts

T = TypeVar("T")
Listener = Callable[[BaseException | None], None]

_IDLE_PER_BUSY = 10  # however many lanes there are, polling takes about a tenth of a core at most
_LONGEST_TURN = 0.001


class _Turn(threading.local):
    ends = 0.0


_turn = _Turn()


class _Poller:
    """Polls only the oldest event of each lane (one stream, or one awaited event), since the others finish later."""

    def __init__(self) -> None:
        # Ctrl-C can leave a `Condition` or an `Event` locked, since those are written in Python.
        self._lock = threading.RLock()
        self._polling = threading.Lock()
        self._news: SimpleQueue[None] = SimpleQueue()
        self._lanes: dict[object, OrderedDict[Listener, EventHandle]] = {}
        self._last_added = 0.0
        self._thread: threading.Thread | None = None

    def start(self) -> bool:
        if sys.is_finalizing():  # the thread has been stopped, and may have taken the lock with it
            return False
        with self._lock:
            if self._thread is None:
                self._thread = waiting.start_thread("cudaly-poller", self._run)
            return self._thread is not None

    def add(self, lane: object, record: Callable[[], EventHandle], listener: Listener) -> None:
        """Call `listener`, with `None` or the error, once the event that `record` returns has been reached."""
        with self._lock:  # recording under the lock keeps each lane in the stream's order
            event = record()
            self._news.put(None)
            self._last_added = time.monotonic()
            if lane not in self._lanes:
                self._lanes[lane] = OrderedDict({listener: event})
            else:
                self._lanes[lane][listener] = event

    def remove(self, lane: object, listener: Listener) -> None:
        with self._lock:
            pending = self._lanes.get(lane)
            if pending is not None:
                pending.pop(listener, None)
                if not pending:
                    del self._lanes[lane]

    def _run(self) -> None:
        while True:
            started, busy_before = time.monotonic(), time.thread_time()
            with self._lock:
                while not self._news.empty():
                    self._news.get()
                lanes = list(self._lanes)
            with self._polling:
                for lane in lanes:
                    while self._settle_oldest(lane):
                        busy_before = time.thread_time()  # only polls that find nothing count as waste
            rest = (time.thread_time() - busy_before) * _IDLE_PER_BUSY
            pause = max(waiting.pause_after(started - self._last_added), waiting.SHORTEST_SLEEP, rest)
            with contextlib.suppress(Empty):
                self._news.get(timeout=pause if self._lanes else None)

    def _settle_oldest(self, lane: object) -> bool:
        with self._lock:
            if lane not in self._lanes:
                return False
            listener, event = next(iter(self._lanes[lane].items()))
        outcome = None
        try:
            if not event.is_reached():
                return False
        except Exception as error:
            outcome = error.with_traceback(None)  # which would keep the event alive
        self.remove(lane, listener)
        del event  # freed before anyone is told that the wait is over
        listener(outcome)
        return True

    def give_up(self) -> None:
        """No poll may be under way when the driver shuts down."""
        if self._thread is not None and self._thread.is_alive():  # a forked child may have the lock without the thread
            with self._lock:
                abandoned, self._lanes = self._lanes, {}
            abandoned.clear()
            if self._polling.acquire(timeout=1):
                self._polling.release()


class _Runner:
    """Runs callbacks in order, on a thread apart from the poller's, so that a slow one delays no `await`."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> bool:
        with self._starting:
            if self._thread is None:
                self._thread = waiting.start_thread("cudaly-callbacks", self._run)
            return self._thread is not None

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def _run(self) -> None:
        while True:
            with contextlib.suppress(BaseException):  # such as SystemExit from a future's own callback
                self._jobs.get()()


class _Outcome(Future[T]):
    """Logs an error that nobody has asked for, as an asyncio task does."""

    unseen: BaseException | None = None

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.unseen = None
        return error

    if sys.version_info[:2] == (3, 15):

        def _get_snapshot(self) -> object:
            """How `asyncio.wrap_future` asks."""
            self.unseen = None
            return vars(Future)["_get_snapshot"](self)

    @interrupts.finalizer
    def __del__(self) -> None:
        if self.unseen is not None:
            _logger.error("The error of a Stream.when_done() callback was never retrieved", exc_info=self.unseen)


_logger = logging.getLogger("cudaly")
_poller = _Poller()
_runner = _Runner()
exiting.after_exit_handlers(_poller.give_up)


def start() -> None:
    """Start the thread that `watch` needs, which a finalizer could not safely do."""
    _poller.start()


def watch(clock: object, event: EventHandle) -> None:
    """Poll `event` until it is reached, so that what is kept for its work is released with no call from the user."""
    _poller.add((watch, clock), lambda: event, lambda _: None)  # apart from awaits, which may end sooner


def call_when_reached(lane: object, event: EventHandle, listener: Listener) -> None:
    """Call `listener` on the poller's thread, with `None` or the error. It must not wait."""
    if _poller.start():
        _poller.add(lane, lambda: event, listener)
    else:
        waiting.wait(event, None, event)
        listener(None)


async def event_reached(event: EventHandle) -> None:
    await _reached(id(event), lambda: event)


async def event_reached_soon(event: EventHandle) -> None:
    """For an event that may have been reached already. Even then other tasks run, at least once in `_LONGEST_TURN`."""
    running_loop()
    if not event.is_reached():
        await event_reached(event)
    elif time.monotonic() >= _turn.ends:
        try:
            await asyncio.sleep(0)
        finally:
            scope.activate()
        _turn.ends = time.monotonic() + _LONGEST_TURN


async def tail_reached(stream: StreamHandle) -> None:
    recorded: list[EventHandle] = []

    def record() -> EventHandle:
        recorded.append(stream.record_for_host())
        return recorded[0]

    await _reached(stream.timeline().clock, record)
    stream.timeline().keep_spare(recorded.pop())


def running_loop() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError(
            "cudaly can be awaited only under asyncio, and no asyncio event loop is running on this thread. Under "
            "trio or another framework, call synchronize(), to_numpy() or item() on a worker thread, as in "
            "`await trio.to_thread.run_sync(stream.synchronize)`."
        ) from None


async def _reached(lane: object, record: Callable[[], EventHandle]) -> None:
    loop = running_loop()
    if not _poller.start():
        await _poll_in_task(record())
        return
    done: asyncio.Future[BaseException | None] = loop.create_future()

    def wake(outcome: BaseException | None) -> None:
        if not done.done():
            done.set_result(outcome)

    def listener(outcome: BaseException | None) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(wake, outcome)

    _poller.add(lane, record, listener)
    try:
        error = await done
    except asyncio.CancelledError:
        _poller.remove(lane, listener)
        scope.activate()
        raise
    scope.activate()  # other tasks have had the thread meanwhile
    if error is not None:
        raise error


async def _poll_in_task(event: EventHandle) -> None:
    started = time.monotonic()
    try:
        while not event.is_reached():
            await asyncio.sleep(max(waiting.pause_after(time.monotonic() - started), waiting.SHORTEST_SLEEP))
    finally:
        scope.activate()


def call_after(stream: StreamHandle, function: Callable[[], T]) -> Future[T]:
    """Call `function` in the caller's scope once the work that is queued on `stream` now has finished."""
    refuse_in_capture("Stream.when_done()", "Call it after the graph has been replayed.", stream.timeline())
    stream.timeline().refuse_in_foreign_capture()
    future: _Outcome[T] = _Outcome()
    job = partial(cpython.copy_of_context().run, scope.run_in, scope.snapshot(), function)

    # Created here: a free-threaded Python frees an object only when its creator next runs, and the poller may sleep.
    succeed = partial(_settle, future, job, None)

    def listener(outcome: BaseException | None) -> None:
        _runner.submit(succeed if outcome is None else partial(_settle, future, job, outcome))

    if not (_poller.start() and _runner.start()):
        _settle(future, partial(_wait_and_call, stream, job), None)
    elif stream.context.exists():
        _poller.add(stream.timeline().clock, partial(stream.record_event, UNTIMED), listener)
    else:
        listener(None)
    return future


def _wait_and_call(stream: StreamHandle, job: Callable[[], T]) -> T:
    if not stream.is_idle():
        waiting.wait_for_tail(stream, None)
    return job()


def _settle(future: _Outcome[T], job: Callable[[], T], error: BaseException | None) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        if error is not None:
            raise error
        try:
            result = job()
        finally:
            scope.activate()  # drops the caller's scope
    except BaseException as failure:
        future.unseen = failure
        future.set_exception(failure)
        del future  # or the traceback would keep it, and the log would wait for the collector
    else:
        future.set_result(result)
