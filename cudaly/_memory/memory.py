"""Memory as ordering sees it: a range of addresses, its history, and what must finish before it is released."""

from collections.abc import Callable

from cudaly._core.contexts.context import Context
from cudaly._core.contexts.handle import Handle
from cudaly._core.support import cpython
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._core.sync.timeline import WHOLE_CONTEXT, Timeline
from cudaly._memory import aliases, deferred
from cudaly._memory.footprint import extent
from cudaly._memory.history import History, Use
from cudaly._memory.tracing import Record

_MAX_CLOSED = 16

_whole_contexts: dict[int, Timeline] = {}


class Memory(Handle):
    """`nbytes` from the address `value`. Each `Region` over it refers to it, so it outlives them all."""

    __slots__ = (
        "nbytes",
        "producer",
        "named_stream",
        "is_revealed",
        "is_withdrawn",
        "record",
        "_history",
        "_borrowers",
    )

    nbytes: int
    producer: StreamHandle | None  # another library's stream, which waits for each of our operations on this memory
    named_stream: StreamHandle | None  # an export has named it, so it must live as long as the memory
    is_revealed: bool  # the user has read an address in it, so its history is shared
    is_withdrawn: bool  # another process has it now, so all use is refused
    record: Record | None  # if it was allocated under `trace_memory`
    _history: History | None
    _borrowers: set[Timeline] | None

    def init(self, context: Context, nbytes: int) -> None:
        self.prepare(context)
        self.nbytes = nbytes
        if not cpython.fields_start_as_none():
            self.producer = self.named_stream = self.record = self._history = self._borrowers = None
            self.is_revealed = self.is_withdrawn = False

    def history(self) -> History:
        if self._history is None:
            first = self.first_history()
            if self._history is None:  # unless another thread came first
                self._history = first
        self._history = self._history.latest()
        return self._history

    def first_history(self) -> History:
        return History()

    def share(self) -> None:
        """Order this memory against all other shared memory that it overlaps."""
        if self.nbytes:
            aliases.share(self.history(), self.value, self.value + self.nbytes)

    def lend(self, stream: StreamHandle | None) -> None:
        """Note that another library uses this memory on `stream`, or with `None`, on any stream of the device.

        It is then freed only after the work that has been queued there by the time that it is dropped.
        """
        if stream is not None and stream.timeline().is_lazy:
            timeline = stream.timeline()
            timeline.is_lent = True
        else:  # the owner of a borrowed stream may have destroyed it by then
            timeline = _whole_context(self.context if stream is None else stream.context)
        if self._borrowers is None:
            self._borrowers = set()
        if timeline not in self._borrowers:
            self._borrowers.add(timeline)
            self._forget_finished_borrowers()

    def _forget_finished_borrowers(self) -> None:
        borrowers = self._borrowers or set()
        closed = [each for each in list(borrowers) if each.is_closed]
        for each in closed:
            if len(closed) > _MAX_CLOSED:
                each.poll_if_alive()
            if each.clock.has_finished(each.worked):
                borrowers.discard(each)

    def last_uses(self) -> list[Use]:
        """What may still touch this memory, now that it has been dropped."""
        start, end = self.value, self.value + self.nbytes
        uses = self.history().unfinished(start, end)
        for timeline in self._borrowers or ():
            if not timeline.is_closed:  # or it was advanced as it closed
                timeline.advance()
            if timeline.value == WHOLE_CONTEXT:
                timeline.context.unseen = timeline.worked
            uses.append(Use(extent(start, end), True, timeline, timeline.worked))
        return uses

    def withdraw(self) -> None:
        """Refuse further work, until `is_withdrawn` is cleared. The caller has its `last_uses`."""
        self.is_withdrawn, self._borrowers = True, None
        self.history().sole = None  # only the slow path of ordering looks

    def keep_through(self, uses: list[Use], thing: object) -> None:
        """Keep `thing` alive until all of `uses` have finished."""
        for use in uses:
            deferred.keep(use.timeline, use.tick, thing, self.nbytes)


class Borrowed(Memory):
    """Memory that `owner` holds: a host array, or another library's."""

    __slots__ = ("owner", "is_shared")

    owner: object
    is_shared: bool

    def __str__(self) -> str:
        return f"{self.nbytes} borrowed bytes"

    def destroy(self) -> None:
        thing = self.owner, self.history()
        for use in self.last_uses():
            kept = deferred.Unwritten(thing) if use.writes and self.is_shared else thing
            deferred.keep(use.timeline, use.tick, kept, self.nbytes)
        self.owner = None


class GraphAllocation(Memory):
    """An array's reference to memory that a graph capture owns. Dropping it lets the capture reuse that memory."""

    __slots__ = ("backing", "_give_back")

    backing: Memory
    _give_back: Callable[[Memory, bool], None]  # also told whether anything but captured work has used it

    def first_history(self) -> History:
        return self.backing.history()

    def lend(self, stream: StreamHandle | None) -> None:
        self.backing.lend(stream)

    def destroy(self) -> None:
        self.value = 0  # first, so that Ctrl-C can at worst keep the memory from being reused
        self._give_back(self.backing, self._history is not None)


def graph_allocation(backing: Memory, give_back: Callable[[Memory, bool], None]) -> Memory:
    held = GraphAllocation.__new__(GraphAllocation)
    held.init(backing.context, backing.nbytes)
    held.backing = backing
    held._give_back = give_back
    held.record = backing.record
    held.own(backing.value)
    return held


def borrow_memory(context: Context, start: int, end: int, owner: object, shared: bool) -> Memory:
    memory = Borrowed.__new__(Borrowed)
    memory.init(context, end - start)
    memory.value = start
    memory.owner = owner
    memory.is_shared = shared
    memory.owned = end > start  # not `own`: the owner may refer back to this, and only the collector sees that
    if shared:
        memory.share()
    context.activate()
    return memory


def _whole_context(context: Context) -> Timeline:
    return _whole_contexts.setdefault(context.activate(), Timeline(context, WHOLE_CONTEXT, True))
