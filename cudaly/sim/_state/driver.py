"""The state of the simulated driver: what the process shares, and what each thread has for itself."""

from collections import Counter
from typing import NamedTuple

from cudaly.sim._base.status import DriverError, Status
from cudaly.sim._memory.graph_memory import Reservations
from cudaly.sim._memory.memory import Memory
from cudaly.sim._memory.virtual import VirtualMemory
from cudaly.sim._native.shim import Shim
from cudaly.sim._races.reports import Reports
from cudaly.sim._state.captures import Captures
from cudaly.sim._state.code import Code
from cudaly.sim._state.graphs import Graph, GraphExec
from cudaly.sim._state.user_objects import UserObjects
from cudaly.sim._streams.host_functions import HostThreads
from cudaly.sim._streams.objects import LEGACY_STREAM, PER_THREAD_STREAM, Context, Device, Event, Stream, ThreadState
from cudaly.sim._streams.stalls import Stalls
from cudaly.sim._streams.work_graph import Gate, WorkGraph


class Settings(NamedTuple):
    devices: int
    memory: int
    version: int  # as cuDriverGetVersion returns it
    peer_access: bool
    memory_pools: bool
    mig: bool
    virtual_memory: bool


class Driver:
    def __init__(self, shim: "Shim[Caller]", settings: Settings, step_limit: int | None = None) -> None:
        self.shim = shim
        self.settings = settings
        self.work_graph = WorkGraph()
        self.reports = Reports()
        self.memory = Memory(shim, self.work_graph, self.reports)
        self.virtual = VirtualMemory(self.memory)
        self.code = Code(self.memory)
        self.step_limit = step_limit  # if not the default
        self.host_threads = HostThreads(shim, self.work_graph)
        self.stalls = Stalls(shim, self.work_graph, self.run_all)
        self.calls: Counter[str] = Counter()
        self.unknown_names: list[str] = []  # what each of the shim's spare functions stands for
        self.init_called = False
        self.init_failure = Status.NO_DEVICE  # what cuInit returns if there are no devices
        self.inherited = False  # by a fork that followed cuInit
        self.devices: list[Device] = []  # empty until cuInit succeeds
        self.contexts: dict[int, Context] = {}
        self.streams: dict[int, Stream] = {}
        self.events: dict[int, Event] = {}
        self.captures = Captures(self.work_graph)
        self.reservations = Reservations(self.memory, self.work_graph)
        self.user_objects = UserObjects()
        self.graphs: dict[int, Graph] = {}
        self.executables: dict[int, GraphExec] = {}

    def note_fork(self) -> None:
        self.inherited = self.init_called

    def run_all(self) -> None:
        """Demand all queued work. The host does not learn that it is done."""
        if not self.inherited:  # a child must not run its parent's work
            self.work_graph.demand([tail for context in self.contexts.values() for tail in context.tails.values()])

    def deactivate(self, context: Context) -> None:
        """End a context and all that belongs to it."""
        context.active = False
        for capture in [each for each in self.captures.open if each.origin.context is context]:
            self.captures.close(capture)
            self.user_objects.release(capture.graph.references)
        self.code.end_context(context)
        self.memory.end_context(context)
        context.peers.clear()
        for other in self.contexts.values():
            other.peers.discard(context)
        for handles in (self.streams, self.events):
            for handle in [handle for handle, owner in handles.items() if owner.context is context]:
                self.reports.note_destroyed(handle, self.work_graph.call_name)
        self.streams = {handle: stream for handle, stream in self.streams.items() if stream.context is not context}
        self.events = {handle: event for handle, event in self.events.items() if event.context is not context}
        self.captures.forget_events(context)


class Caller(ThreadState):
    """An OS thread that calls the driver."""

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self.driver = driver
        self.stack: list[Context] = []
        self.gates: set[Gate] = set()  # of the holds that it has entered
        self.words: tuple[int, ...] = ()  # the arguments of the call in progress, as C passed them
        self.default_is_per_thread = False  # what stream 0 means in that call
        self._streams: dict[Context, Stream] = {}

    def current(self) -> Context:
        if not self.stack:
            raise DriverError(Status.INVALID_CONTEXT)
        if not self.stack[-1].active:
            raise DriverError(Status.CONTEXT_IS_DESTROYED)
        return self.stack[-1]

    def default_stream(self, context: Context, handle: int) -> Stream:
        """What the handle 0, 1 or 2 means in a context."""
        if handle == LEGACY_STREAM or not (handle == PER_THREAD_STREAM or self.default_is_per_thread):
            return context.legacy_stream
        if context not in self._streams:
            self._streams[context] = Stream(context, blocking=True)
            self._streams[context].public_handle = PER_THREAD_STREAM
        return self._streams[context]
