"""What is known about the order of work, as vector clocks.

Each tracked operation takes a tick from one global counter, just after it has been queued. So a wait that begins when
the counter reads `n` covers every operation on its stream, or its device, with a tick of `n` or less. An event carries
a `VectorTime`: a tick of its own stream, and the ticks of other streams that come before it. When a wait or a query on
the host finds the event complete, all those ticks are marked as finished, with no call on the other streams.

A stream's wait for another context also ends if that context faults. So another context's ticks count as finished only
once the driver has confirmed that it has not faulted.
"""

from collections.abc import Callable

from cudaly._core.contexts.context import Context, ContextGuard
from cudaly._core.contexts.handle import Handle
from cudaly._driver import calls, interrupts
from cudaly.errors import FatalDeviceError

listeners: dict["Clock", Callable[[], None]] = {}
"""What to call when the host learns that more of a clock's ticks have finished."""

faults: dict[Context, tuple[int, FatalDeviceError]] = {}
"""The contexts that `has_faulted` has found faulted, each with the tick of that moment and the driver's error."""

_supplies: dict[Context, dict[Context, tuple["Clock", int]]] = {}  # by reader, then writer: the last write needed
_ticks = 0


class Clock:
    """How much of one stream's work the host knows to have finished."""

    __slots__ = ("context", "finished", "owed", "event")

    def __init__(self, context: Context) -> None:
        self.context = context
        self.finished = 0
        self.owed = 0  # the tick of its latest write that another context depends on
        # A default stream is never closed, so the event that others wait for is kept only until the host next waits.
        self.event: Handle | None = None

    def has_finished(self, tick: int) -> bool:
        return tick <= self.finished or tick <= self.context.finished

    def owe(self, tick: int, user: Context) -> None:
        """Note that work in the context `user` depends on the write with this tick."""
        self.owed = max(self.owed, tick)
        _supplies.setdefault(user, {})[self.context] = self, tick

    def finish(self, tick: int) -> None:
        if tick > self.finished:
            self.finished, self.event = tick, None
            listener = listeners.get(self)
            if listener is not None:
                listener()


class Dependency:
    """A known order: `tick` of `clock` comes before another stream's work, from that stream's tick `since` on."""

    __slots__ = ("clock", "tick", "since")

    def __init__(self, clock: Clock, tick: int, since: int) -> None:
        self.clock = clock
        self.tick = tick
        self.since = since


class VectorTime:
    """A point in one stream's work, with the points of other streams that are known to come before it."""

    __slots__ = ("clock", "tick", "dependencies", "count")

    def __init__(self, clock: Clock, tick: int, dependencies: list[Dependency]) -> None:
        self.clock = clock
        self.tick = tick
        self.dependencies = dependencies  # the stream goes on appending to these, so only the first `count` are ours
        self.count = len(dependencies)

    def dependencies_since(self, tick: int) -> list[Dependency]:
        """The dependencies that were added after `tick`. Passing on only these keeps a repeated wait cheap."""
        first = self.count
        while first and self.dependencies[first - 1].since > tick:
            first -= 1
        return self.dependencies[first : self.count]

    def finish(self) -> None:
        """Mark this point and all before it as finished. Raises if that work may have used data that a fault lost."""
        if self.tick > self.clock.finished:
            unseen = self.dependencies_since(self.clock.finished)
            if unseen and not _can_trust(self, unseen):
                unseen = []
            self.clock.finish(self.tick)
            for dependency in unseen:
                dependency.clock.finish(dependency.tick)


def next_tick() -> int:
    global _ticks
    _ticks += 1
    return _ticks


def has_faulted(context: Context) -> bool:
    """Whether a context has faulted. It asks with calls that touch no stream, and so invalidate no capture."""
    if context not in faults:
        try:
            with ContextGuard(context):
                event = calls.event_create(context, 0)
                try:
                    calls.event_query(context, event)
                finally:
                    _destroy_probe(context, event)
        except FatalDeviceError as error:
            faults.setdefault(
                context, (next_tick(), FatalDeviceError(str(error), error.code, error.name, error.device))
            )
    return context in faults


def _destroy_probe(context: Context, event: int) -> None:
    calls.event_destroy(context, event)


def lost_data(context: Context) -> FatalDeviceError:
    fault = faults[context][1]
    message = f"This needs data that {context} may never have written. {fault}"
    return FatalDeviceError(message, fault.code, fault.name, fault.device)


def supplies_of(context: Context) -> list[tuple[Clock, int]]:
    """The writes by other contexts that this context's work so far depends on."""
    return list(_supplies.get(context, {}).values())


def confirm_supplies(context: Context, supplies: list[tuple[Clock, int]]) -> None:
    """After a wait for `context`, mark its supplies as finished. Raises, once, if a fault may have lost one."""
    for clock, tick in supplies:
        if not clock.has_finished(tick):
            if has_faulted(clock.context):
                _supplies[context].pop(clock.context, None)
                raise lost_data(clock.context)
            clock.finish(tick)


def finish_context(context: Context, tick: int) -> None:
    """The host has waited for all that was queued in `context` before `tick`."""
    context.finished = max(context.finished, tick)
    for clock in list(listeners) if listeners else ():
        if clock.context is context:
            clock.finish(tick)


def _can_trust(vector_time: VectorTime, unseen: list[Dependency]) -> bool:
    """Whether the dependencies have really finished. A wait for a context that has faulted ends regardless."""
    sound = vector_time.clock.context
    can_trust = True
    for dependency in unseen:
        clock = dependency.clock
        if clock.context is vector_time.clock.context or clock.context is sound or clock.has_finished(dependency.tick):
            continue
        if not has_faulted(clock.context):
            sound = clock.context
        elif clock.has_finished(clock.owed) or vector_time.tick > faults[clock.context][0]:
            can_trust = False  # but no data was lost: work queued after a known fault is refused such data
        else:
            raise lost_data(clock.context)
    return can_trust


interrupts.protect(globals(), interrupts.finished, "_destroy_probe")
