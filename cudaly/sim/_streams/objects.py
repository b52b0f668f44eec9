"""What a driver's handles stand for: devices, contexts, streams and events."""

import itertools
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import ClassVar

from cudaly.sim._base.clocks import Clock
from cudaly.sim._base.costs import EVENT_SECONDS
from cudaly.sim._base.sites import Site, user_site

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2

# Handles look like pointers, so that a client that cuts one to 32 bits fails. None is ever used twice, so that a stale
# one is always refused.
new_handle = itertools.count(0x5100_0000_0000, 0x40).__next__
_new_number = itertools.count().__next__


class Device:
    """A visible GPU. `ordinal` is its number in this process, and `slot` its place in the machine."""

    def __init__(self, ordinal: int, slot: int, memory: int) -> None:
        self.ordinal = ordinal
        self.uuid = uuid_of(slot)
        self.pci_bus = pci_bus_of(slot)
        self.total_memory = self.free_memory = memory
        self.primary = Context(self, flags=0)
        self.retains = 0


def pci_bus_of(slot: int) -> int:
    return 0x18 + 0x0B * slot


def uuid_of(slot: int) -> bytes:
    """The same in every process. The first hex digit already tells two GPUs apart."""
    return bytes((byte + 0x10 * slot + index * slot) % 256 for index, byte in enumerate(_FIRST_UUID))


_FIRST_UUID = bytes.fromhex("5c1d7a1e93b44f08a6e2c70d51f3b829")


class Context:
    def __init__(self, device: Device, flags: int) -> None:
        self.handle = new_handle()
        self.identifier = 0  # new each time that it becomes active
        self.device = device
        self.flags = flags
        self.active = False
        self.fault = 0  # the sticky status, once there is one
        self.peers: set[Context] = set()
        self.limits: dict[int, int] = {}  # those that the program has set
        self.cache_config = 0
        self.legacy_stream = Stream(self, blocking=False)
        self.legacy_stream.public_handle = LEGACY_STREAM
        self.join_stream = Stream(self, blocking=False)  # carries what follows all the work of the context
        self.join_stream.public_handle = None
        self.tails: dict[Stream, Operation] = {}  # of the streams whose work the host has not seen to be done
        self.blocking_tails: dict[Stream, Operation] = {}  # those that the legacy stream has yet to wait for
        self.prune_threshold = 0
        self.barrier: Operation | None = None  # what all later work follows: a synchronous copy between devices

    def activate(self) -> None:
        if not self.active:
            self.active = True
            self.identifier = new_handle()
            self.limits, self.cache_config = {}, 0


class Stream:
    __slots__ = (
        "handle",
        "public_handle",
        "number",
        "context",
        "blocking",
        "priority",
        "tail",
        "length",
        "site",
        "_branches",
    )

    def __init__(self, context: Context, blocking: bool, priority: int = 0) -> None:
        self.handle = new_handle()
        self.public_handle: int | None = self.handle  # what a program calls it
        self.number = _new_number()  # its key in clocks
        self.context = context
        self.blocking = blocking  # whether it is ordered against the legacy stream, which is itself not "blocking"
        self.priority = priority
        self.tail: Operation | None = None
        self.site = user_site()
        self.length = 0  # of all that was ever queued
        self._branches: dict[tuple[Context, int], Stream] = {}

    def branch(self, context: Context, index: int) -> "Stream":
        """The stream that carries one branch of the graphs that are launched on this one."""
        if index == 0 and context is self.context:
            return self
        if (context, index) not in self._branches:
            self._branches[context, index] = Stream(context, blocking=False)
            self._branches[context, index].public_handle = self.public_handle
        return self._branches[context, index]


class Operation:
    """A step on a stream. This base does nothing but take its place in the order, as an event record or wait does."""

    __slots__ = (
        "name",
        "site",
        "captured_at",
        "stream",
        "position",
        "after",
        "past",
        "known",
        "milestones",
        "start",
        "end",
        "duration",
        "demanded",
        "done",
        "rank",
        "unmet",
    )

    touches_memory: ClassVar[bool] = False  # whether the race detector must see it
    declares_late: ClassVar[bool] = False  # whether it learns what it touches only as it runs
    kernel: str | None = None  # the name of the one that it runs

    name: str  # the entry point that queued it, or "hold"
    site: Site
    captured_at: Site | None  # if it is a node of a graph
    stream: Stream
    position: int  # on its stream, from 1
    after: Sequence["Operation"]  # its direct predecessors; dropped once it is done
    past: Clock  # the work of other streams that it follows on the devices
    known: Clock  # the work that the host knew to be done when it was queued
    milestones: "Milestones"  # those that it follows, or is; dropped once it is done
    start: float
    end: float
    rank: int  # once done, how many operations were done before it
    unmet: int  # once demanded, the number of unfinished predecessors

    def __init__(self, duration: float = EVENT_SECONDS) -> None:
        self.duration = duration
        self.demanded = self.done = False

    @property
    def nbytes(self) -> int:
        """How many bytes it writes."""
        return 0

    @property
    def is_cancelled(self) -> bool:
        """Whether it was cancelled, so that no problem is reported for it."""
        return bool(self.stream.context.fault)

    def follows(self, earlier: "Operation") -> bool:
        """Whether the program has ordered it after an operation that was queued before it."""
        stream, position = earlier.stream, earlier.position
        return stream is self.stream or position <= self.known[stream.number] or position <= self.past[stream.number]

    def run(self) -> bool:
        """Do the work, now that the predecessors are done. False if it runs on until `WorkGraph.finish` is called."""
        return True


Milestones = Mapping[Stream, Operation]  # the latest on each stream; shared between operations, so never changed


class Event:
    __slots__ = ("handle", "context", "flags", "record", "site", "__weakref__")

    def __init__(self, context: Context, flags: int) -> None:
        self.handle = new_handle()
        self.context = context
        self.flags = flags
        self.record: Operation | None = None
        self.site = user_site()

    def work(self) -> list[Operation]:
        """What must be done for it to be complete: nothing, if it was never recorded."""
        return [] if self.record is None else [self.record]


class CaptureMode(IntEnum):
    GLOBAL = 0
    THREAD_LOCAL = 1
    RELAXED = 2


class ThreadState:
    """What host functions and captures need to know of a thread that calls the driver."""

    def __init__(self) -> None:
        self.in_host_function = False
        self.capture_mode = CaptureMode.GLOBAL
