"""A driver event: a point in a stream's work that can be polled and waited for."""

from cudaly._core.contexts.context import Context
from cudaly._core.contexts.handle import Handle
from cudaly._core.support import cpython
from cudaly._core.sync.clock import VectorTime
from cudaly._driver import calls, interrupts
from cudaly.errors import CaptureError

# The driver's event flags.
BLOCKING = 1
UNTIMED = 2
INTERPROCESS = 4

FOREIGN_CAPTURE = object()
"""Stands for any capture that another library makes."""


class EventHandle(Handle):
    __slots__ = ("vector_time", "capture", "holds")

    vector_time: VectorTime | None  # the tracked work that comes before it
    capture: object  # the capture in which it was last recorded, if any
    holds: int  # while it is not 0 the host is polling the event, which must not be recorded again

    def __str__(self) -> str:
        return f"an event of {self.context}"

    def destroy(self) -> None:
        calls.event_destroy(self, self.value)

    def refusal(self) -> CaptureError:
        return CaptureError(
            f"Cannot query, synchronize, time or wait for {self} here: it was recorded in a graph capture, where it "
            "only orders the captured streams. Record it again outside the capture."
        )

    def is_reached(self) -> bool:
        if self.capture is not None:
            raise self.refusal()
        vector_time, value = self.vector_time, self.value
        previous = calls.enter(self.context.handle)
        try:
            is_reached = calls.event_query(self, value) and value == self.value  # `Event._expose` may swap it
        finally:
            calls.leave(previous)
        if is_reached and vector_time is not None:
            vector_time.finish()
        return is_reached

    def flush_printed(self) -> None:
        """For an event that has been reached. Unlike a query, it makes the driver flush what kernels have printed."""
        previous = calls.enter(self.context.handle)
        try:
            calls.event_synchronize(self, self.value)
        finally:
            calls.leave(previous)


def create_event(context: Context, flags: int) -> EventHandle:
    """Create an event in `context`, which is current."""
    return adopt_event(context, calls.event_create(context, flags))


def adopt_event(context: Context, value: int) -> EventHandle:
    event = EventHandle.__new__(EventHandle)
    event.prepare(context)
    event.vector_time = event.capture = None
    event.holds = 0
    cpython.hide_from_collector(event)
    event.value, event.owned = value, True  # last, so that all this can be repeated
    return event


interrupts.protect(globals(), interrupts.finished, "adopt_event")
