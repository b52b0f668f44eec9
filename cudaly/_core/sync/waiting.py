"""Waits that block the host.

The driver's own waits have no timeout, cannot be interrupted and spin a core, so cudaly polls. This module is never
compiled, because only the interpreter checks for Ctrl-C between polls.
"""

import contextvars
import math
import sys
import threading
import time
from collections.abc import Callable

from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.sync.event_handle import EventHandle
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._driver import streams

SHORTEST_SLEEP = 60e-6  # what any sleep takes at least, with Linux's default timer slack
LONGEST_SLEEP = 0.01
_LATENESS = 0.008  # as a share of the time waited so far

printing_contexts: set[Context] = set()
"""Those that have loaded a kernel which may call printf."""


def pause_after(waited: float) -> float:
    """How long to sleep before the next poll. It is 0 or less while any sleep would make the wait late."""
    return min(waited * _LATENESS - SHORTEST_SLEEP, LONGEST_SLEEP)


def wait(event: EventHandle, timeout: float | None, subject: object, spin: bool = True) -> None:
    with ContextGuard(event.context):  # once around all the polls, so that Ctrl-C cannot fall in the middle of a switch
        poll(event.is_reached, timeout, subject, spin)
        event.flush_printed()


def wait_for_tail(stream: StreamHandle, timeout: float | None) -> None:
    """Wait for the work that is queued now, and not for what other threads add meanwhile."""
    event = stream.record_for_host()
    wait(event, timeout, stream)
    stream.timeline().keep_spare(event)


def flush_printed(idle: StreamHandle) -> None:
    """Make the driver flush what an idle stream's kernels have printed, which a query does not do."""
    timeline = idle.timeline()
    timeline.occupy(None)
    try:
        timeline.has_printed = False
        with ContextGuard(idle.context):
            streams.stream_synchronize(idle, idle.value)
    finally:
        timeline.users -= 1


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread | None:
    """Start a daemon thread, or return `None`: in exit handlers 3.12 refuses, and after them 3.11 would hang."""
    if sys.is_finalizing():
        return None
    thread = threading.Thread(target=target, name=name, daemon=True)
    try:
        contextvars.Context().run(thread.start)  # or newer Pythons can have it keep the caller's scope for life
    except RuntimeError:
        return None
    return thread


def poll(is_done: Callable[[], bool], timeout: float | None, subject: object, spin: bool) -> None:
    started = time.monotonic()
    limit = math.inf if timeout is None else timeout
    shortest = -math.inf if spin else SHORTEST_SLEEP
    while not is_done():
        waited = time.monotonic() - started
        if waited >= limit:
            raise TimeoutError(f"Waited {limit:g} s for {subject}, whose work is still running. You can wait again.")
        pause = min(max(pause_after(waited), shortest), limit - waited)
        if pause > 0:
            time.sleep(pause)
