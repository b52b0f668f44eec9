"""The work graph: all queued operations, the order between them, and when each one runs.

If work ran as soon as it was queued, a program that lacks a wait would still get the right results. So work runs as
late as the driver's rules allow. `enqueue` only links an operation to its predecessors: the tail of its stream, the
events that it waits for, and what the legacy stream's rules add. It runs when something demands it, such as a wait or
a poll on the host, and its predecessors run first. Work that is never demanded never runs.

Invariants:

- Predecessors are always queued earlier, so the graph has no cycle. An operation runs once it is demanded and they are
  all done, except that a sticky fault cuts its context's links to other contexts.
- Having run orders nothing. An operation's `past` holds what it follows on the devices, and its `known` what the host
  had seen to be done when it was queued. The race detector reads these clocks, and neither changes afterwards.
- A finished operation drops its links, so the graph holds little more than the unfinished work.
- Nothing here locks or blocks: it runs inside one driver call at a time. A thread that must wait sleeps outside the
  simulator, and `progress` wakes it.
"""

import _thread
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from time import monotonic

from cudaly.sim._base.clocks import NOTHING
from cudaly.sim._base.costs import SUBMIT_SECONDS
from cudaly.sim._base.sites import Site, user_site
from cudaly.sim._streams.objects import LEGACY_STREAM, Context, Milestones, Operation, Stream
from cudaly.sim._timeline import Entry, Recorder

BACKLOG = 1 << 14
"""A stream's work is demanded whenever this much has been added, so that a program that never waits stays small."""


class Milestone(Operation):
    """An operation for which `milestones_before` can say, without a search, whether a stream's work follows it."""

    __slots__ = ()


_NO_MILESTONES: Milestones = {}
_MAX_MILESTONES = 32  # or joining n streams would take n * n steps


class Gate(Operation):
    """Holds back what is queued after it until it is opened."""

    __slots__ = ("closed_at", "is_open", "reached")

    def __init__(self) -> None:
        super().__init__()
        self.closed_at = monotonic()
        self.is_open = self.reached = False

    def run(self) -> bool:
        self.reached = True
        return self.is_open or bool(self.stream.context.fault)


class Notifier:
    """Wakes threads that sleep outside the simulator. Each sleeps by acquiring the lock that `listen` returned."""

    def __init__(self) -> None:
        self._listeners: dict[int, _thread.LockType] = {}

    def listen(self) -> _thread.LockType:
        self._listeners[_thread.get_ident()] = lock = _thread.allocate_lock()
        lock.acquire()
        return lock

    def notify(self) -> None:
        while self._listeners:
            self._listeners.popitem()[1].release()


class WorkGraph:
    """All the work of the machine."""

    def __init__(self) -> None:
        self.clock = 0.0  # the host's simulated time
        self.call_name = ""  # of the driver call in progress
        self.captured_at: Site | None = None  # of the node that a graph launch is queueing
        self.known = NOTHING  # the work that the host, on any thread, has seen to be done
        self.inspect: Callable[[Operation], None] = lambda operation: None  # gets all work that touches memory
        self.retired = 0  # how many operations are done
        self.progress = Notifier()
        self.recorder = Recorder()
        self._ready: deque[Operation] = deque()
        self._dependents: defaultdict[Operation, list[Operation]] = defaultdict(list)  # the demanded work behind each

    def enqueue(self, stream: Stream, operation: Operation, after: Iterable[Operation] = ()) -> None:
        """Put an operation at the tail of a stream. All work comes in here."""
        context = stream.context
        earlier = predecessors(stream)
        earlier += after
        self.stamp(stream, operation)
        if stream.tail is not None:
            operation.past = stream.tail.past
        for other in earlier:
            if other.stream is stream:
                continue
            if operation.follows(other):
                self._forget_if_known(other)
            else:
                operation.past = operation.past.joined(other.past).advanced(other.stream.number, other.position)
        if stream.blocking:
            context.blocking_tails[stream] = operation
        elif stream is context.legacy_stream:
            context.blocking_tails.clear()
        self.clock = operation.start = self.clock + SUBMIT_SECONDS
        stream.length = operation.position = stream.length + 1
        stream.tail = context.tails[stream] = operation
        operation.after = earlier
        operation.milestones = _latest_milestones(earlier)
        if isinstance(operation, Milestone):
            operation.milestones = _newest({**operation.milestones, stream: operation})
        if operation.touches_memory:
            self.inspect(operation)
        if not stream.length % BACKLOG:
            self.demand([operation])

    def stamp(self, stream: Stream, operation: Operation) -> None:
        """Attribute an operation to the call in progress. So far it follows only what the host has seen."""
        operation.name = self.call_name
        operation.site = user_site(depth=4)  # a handler queues through two calls at least, under `dispatch`
        operation.captured_at = self.captured_at
        operation.stream = stream
        operation.position = stream.length
        operation.past = NOTHING
        operation.known = self.known

    def demand(self, operations: Iterable[Operation]) -> None:
        """Run these and all that they depend on. What is held up runs as soon as it can."""
        stack = list(operations)
        while stack:
            operation = stack.pop()
            if operation.demanded:
                continue
            operation.demanded = True
            operation.unmet = 0
            for predecessor in operation.after:
                if not predecessor.done:
                    operation.unmet += 1
                    self._dependents[predecessor].append(operation)
                    stack.append(predecessor)
            if not operation.unmet:
                self._ready.append(operation)
        self._run()

    def finish(self, operation: Operation) -> None:
        """End an operation whose `run` returned False."""
        self._retire(operation)
        self._run()

    def resume(self, operations: Iterable[Operation]) -> None:
        """Call `run` again on operations for which it returned False."""
        self._ready += operations
        self._run()

    def observe(self, operations: Iterable[Operation]) -> None:
        """The host has learnt that these are done, so whatever it does next comes after them."""
        for operation in operations:
            self.clock = max(self.clock, operation.end)
            self.mark_known(operation)

    def mark_known(self, operation: Operation) -> None:
        """Order all that is queued from now on after an operation."""
        stream, context = operation.stream, operation.stream.context
        if operation.position > self.known[stream.number]:
            self.known = self.known.joined(operation.past).advanced(stream.number, operation.position)
        self._forget_if_known(operation)
        if len(context.tails) > context.prune_threshold:  # some may be known by way of other streams
            for tail in list(context.tails.values()):
                self._forget_if_known(tail)
            context.prune_threshold = 2 * len(context.tails) + 16

    def _forget_if_known(self, operation: Operation) -> None:
        """Forget a tail only once the host knows that it is done. Until then a wait for its context must order it."""
        stream = operation.stream
        if stream.tail is operation and operation.done and operation.position <= self.known[stream.number]:
            stream.context.tails.pop(stream, None)
            stream.context.blocking_tails.pop(stream, None)

    def open(self, gate: Gate) -> None:
        gate.is_open = True
        if not gate.done:
            gate.duration = monotonic() - gate.closed_at
            if gate.reached:
                self.finish(gate)

    def poison(self, context: Context, status: int) -> None:
        """Set a context's sticky fault. Its work ends, without waiting for holds or for other contexts."""
        context.fault = context.fault or status
        self.demand(context.tails.values())
        for operation in list(unfinished(context.tails.values())):
            if operation.stream.context is not context:
                continue
            foreign = [other for other in operation.after if other.stream.context is not context and not other.done]
            for other in foreign:
                self._dependents[other].remove(operation)
                self._meet(operation)
            operation.after = [other for other in operation.after if other not in foreign]
            if isinstance(operation, Gate) and operation.reached:
                self._retire(operation)
        self._run()
        self.progress.notify()

    def _run(self) -> None:
        """All work runs here."""
        ready = self._ready
        while ready:
            operation = ready.popleft()
            for predecessor in operation.after:
                if predecessor.end > operation.start:
                    operation.start = predecessor.end
            if operation.run():
                self._retire(operation)

    def _retire(self, operation: Operation) -> None:
        operation.done = True
        operation.rank = self.retired
        self.retired += 1
        operation.end = operation.start + operation.duration
        self.recorder.add(make_entry(operation))
        operation.after = ()
        operation.milestones = _NO_MILESTONES
        for dependent in self._dependents.pop(operation, ()):
            self._meet(dependent)
        self.progress.notify()

    def _meet(self, operation: Operation) -> None:
        operation.unmet -= 1
        if not operation.unmet:
            self._ready.append(operation)


def frontier(stream: Stream) -> list[Operation]:
    """What must be done for a stream to be idle. For the legacy stream, that includes the blocking streams."""
    operations = [] if stream.tail is None else [stream.tail]
    if stream is stream.context.legacy_stream:
        operations += stream.context.blocking_tails.values()
    return operations


def predecessors(stream: Stream) -> list[Operation]:
    """What the next operation on a stream will follow."""
    operations = frontier(stream)
    if stream.blocking and stream.context.legacy_stream.tail is not None:
        operations.append(stream.context.legacy_stream.tail)
    if stream.context.barrier is not None:
        operations.append(stream.context.barrier)
    return operations


def milestones_before(stream: Stream) -> Milestones:
    """The milestones that the next operation on a stream will follow. Old and finished ones may be left out."""
    return _latest_milestones(predecessors(stream))


def _latest_milestones(operations: Iterable[Operation]) -> Milestones:
    latest = _NO_MILESTONES
    for operation in operations:
        if not latest:
            latest = operation.milestones
        elif operation.milestones and operation.milestones is not latest:
            merged = {stream: milestone for stream, milestone in latest.items() if not milestone.done}
            for stream, milestone in operation.milestones.items():
                if not milestone.done and merged.get(stream, milestone).position <= milestone.position:
                    merged[stream] = milestone
            latest = _newest(merged)
    return latest


def _newest(milestones: Milestones) -> Milestones:
    if len(milestones) <= _MAX_MILESTONES:
        return milestones
    return dict(sorted(milestones.items(), key=lambda item: item[1].start)[-_MAX_MILESTONES:])


def unfinished(operations: Iterable[Operation]) -> Iterator[Operation]:
    """Those of `operations`, and of all that they depend on, that are not done."""
    stack = list(operations)
    seen: set[Operation] = set()
    while stack:
        operation = stack.pop()
        if not operation.done and operation not in seen:
            seen.add(operation)
            stack += operation.after
            yield operation


def make_entry(operation: Operation) -> Entry:
    """Call it as the operation ends, while it still knows its predecessors."""
    stream = operation.stream
    waits_for = []
    for other in operation.after:
        if other.stream is not stream:
            waits_for.append((other.stream.handle, other.position))
    return (
        operation.kernel or operation.name,
        stream.context.device.ordinal,
        LEGACY_STREAM if stream is stream.context.legacy_stream else stream.handle,
        (stream.handle, operation.position),
        operation.start,
        operation.end,
        operation.nbytes,
        operation.site.file,
        operation.site.line,
        tuple(waits_for),
    )
