"""The wait for all work in a context. It invalidates other libraries' captures, so only the user may ask for it."""

import contextlib
import math
import time

from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.sync import clock, waiting
from cudaly._core.sync.capture import current_capture
from cudaly._core.sync.event_handle import UNTIMED, EventHandle, create_event
from cudaly._core.sync.stream_handle import default_handle
from cudaly._driver import calls, devices
from cudaly.errors import CaptureError

_CAPTURE_TIMEOUT = 1.0


def wait_for_context(context: Context, timeout: float | None) -> None:
    started = time.monotonic()
    while True:
        tick, supplies = clock.next_tick(), clock.supplies_of(context)
        if devices.can_record_context():
            event = _record_context(context)
            if event is not None:
                if event.is_reached():
                    event.flush_printed()
                else:
                    waiting.wait(event, _rest_of(timeout, started), context)
                break
        elif not context.captures:
            _wait_on_a_thread(context, _rest_of(timeout, started))
            break
        _wait_for_captures(context, timeout, started)
    clock.finish_context(context, tick)
    default_handle(context).timeline().clock.finish(tick)
    clock.confirm_supplies(context, supplies)


def _rest_of(timeout: float | None, started: float) -> float | None:
    """What is left of a timeout. It is never zero, since even an idle device takes a moment to answer."""
    return None if timeout is None else max(round(started + timeout - time.monotonic(), 3), waiting.LONGEST_SLEEP)


def _record_context(context: Context) -> EventHandle | None:
    """An event after all work in the context, or `None` during a capture."""
    previous = calls.enter(context.activate())
    context.recorders += 1
    try:
        event = None if context.captures else create_event(context, UNTIMED)
        if event is not None:
            calls.context_record_event(context, context.handle, event.value)
    finally:
        context.recorders -= 1
        calls.leave(previous)
    return event


def _wait_for_captures(context: Context, timeout: float | None, started: float) -> None:
    """Give another thread's capture a moment to end."""
    longest = min(_CAPTURE_TIMEOUT, math.inf if timeout is None else timeout) if current_capture() is None else 0
    if time.monotonic() - started >= longest:
        raise CaptureError(
            f"Cannot synchronize {context} during a graph capture on it, which the wait would invalidate. Wait for "
            "one stream that is not being captured, or do this after the capture."
        )
    with contextlib.suppress(TimeoutError):
        waiting.poll(lambda: not context.captures, started + longest - time.monotonic(), context, spin=False)


def _wait_on_a_thread(context: Context, timeout: float | None) -> None:
    """An older driver has only the blocking call, so a thread makes it, and is left behind after a timeout."""
    errors: list[Exception] = []

    def synchronize() -> None:
        try:
            with ContextGuard(context):
                devices.synchronize_context(context)
        except Exception as error:
            errors.append(error)

    thread = waiting.start_thread("cudaly-synchronize", synchronize)
    if thread is None:
        synchronize()
    else:
        waiting.poll(lambda: not thread.is_alive(), timeout, context, spin=False)
    if errors:
        raise errors.pop()
