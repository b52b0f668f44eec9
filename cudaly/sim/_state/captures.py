"""Stream captures: what they record, and which calls invalidate them."""

from collections.abc import Callable, Iterable, Sequence
from ctypes import Array, c_uint64
from typing import NamedTuple, NoReturn

from cudaly.sim._base.status import DriverError, Status, require
from cudaly.sim._state.graphs import Graph, Node, Work
from cudaly.sim._streams.objects import CaptureMode, Context, Event, Operation, Stream, ThreadState, new_handle
from cudaly.sim._streams.work_graph import WorkGraph

_ON_CONTEXT = frozenset({"cuCtxSynchronize", "cuCtxRecordEvent"})
_ON_EVENT = frozenset({"cuEventQuery", "cuEventSynchronize", "cuEventElapsedTime"})
_POOL_WORK = frozenset({"cuMemAllocAsync", "cuMemAllocFromPoolAsync", "cuMemFreeAsync"})
# NVIDIA publishes no list of the "potentially unsafe" calls, so this one errs on the strict side.
_UNSAFE = frozenset(
    {"cuMemAlloc", "cuMemAllocPitch", "cuMemFree", "cuMemPoolGetAttribute", "cuMemPoolSetAttribute", "cuMemPoolTrimTo"}
    | {
        "cuMemAllocHost",
        "cuMemHostAlloc",
        "cuMemFreeHost",
        "cuMemHostRegister",
        "cuMemHostUnregister",
        "cuMemAllocManaged",
    }
    | {"cuStreamQuery", "cuStreamSynchronize", "cuEventQuery", "cuEventSynchronize", "cuCtxSynchronize"}
    | _POOL_WORK
)
_NO_WORK = ("cuStreamGet", "cuStreamIsCapturing", "cuStreamBeginCapture", "cuStreamEndCapture", "cuStreamDestroy")
_CAPTURABLE = ("cuLaunchKernel", "cuLaunchHostFunc", "cuEventRecord", "cuStreamWait", "cuStreamWriteValue")
_NEVER_CAPTURED = frozenset(
    {"cuMemcpyBatchAsync", "cuMemcpyPeerAsync", "cuMemcpy3DPeerAsync", "cuMemPrefetchAsync", "cuStreamAttachMemAsync"}
)


class Capture:
    def __init__(self, origin: Stream, mode: CaptureMode, owner: ThreadState) -> None:
        self.identifier = new_handle()
        self.origin = origin
        self.mode = mode
        self.owner = owner
        self.graph = Graph()
        self.invalidated = False
        self.dependencies: dict[Stream, tuple[Node, ...]] = {}  # what the next node of each of its streams will follow
        self.returned_arrays: dict[
            object, Array[c_uint64]
        ] = {}  # cuStreamGetCaptureInfo's callers keep pointers into these
        self._branches: dict[Stream, int] = {}
        self.add_stream(origin, ())

    def add_stream(self, stream: Stream, after: Iterable[Node]) -> None:
        self._branches.setdefault(stream, len(self._branches))
        self.dependencies[stream] = tuple(dict.fromkeys((*self.dependencies.get(stream, ()), *after)))

    def add(self, stream: Stream, work: Work) -> None:
        node = Node(work, stream.context, self._branches[stream], self.dependencies[stream])
        self.graph.nodes.append(node)
        self.dependencies[stream] = (node,)

    def is_joined(self) -> bool:
        """Whether the origin stream follows every node."""
        followed = {each for node in self.graph.nodes for each in node.after}.union(self.dependencies[self.origin])
        return len(followed) == len(self.graph.nodes)

    def forbids_unsafe_calls(self, caller: ThreadState) -> bool:
        """Whether it keeps a thread from making unsafe calls."""
        if CaptureMode.RELAXED in (self.mode, caller.capture_mode):
            return False
        return self.owner is caller or self.mode == caller.capture_mode == CaptureMode.GLOBAL


class CapturedEvent(NamedTuple):
    """What an event stands for after it was recorded in a capture."""

    capture: Capture
    nodes: tuple[Node, ...]


def invalidate(captures: Iterable[Capture], status: Status) -> NoReturn:
    for capture in captures:
        capture.invalidated = True
    raise DriverError(status)


class Captures:
    """Those in progress."""

    def __init__(self, work_graph: WorkGraph) -> None:
        self._work_graph = work_graph
        self.open: list[Capture] = []
        self.events: dict[Event, CapturedEvent] = {}  # the live events that were last recorded in a capture

    def of(self, stream: Stream) -> Capture | None:
        for capture in self.open:
            if stream in capture.dependencies:
                return capture
        return None

    def submit(self, stream: Stream, make: Callable[[], Operation]) -> None:
        """Enqueue what `make` returns: now, or at every launch if the stream is capturing."""
        work_graph = self._work_graph
        if (capture := self.of(stream)) is None:
            work_graph.enqueue(stream, make())
            return

        def work(branch: Stream, after: list[Operation]) -> Operation:
            work_graph.enqueue(branch, operation := make(), after)
            return operation

        capture.add(stream, work)

    def close(self, capture: Capture) -> None:
        self.open.remove(capture)
        for reservation in capture.graph.allocates:
            reservation.end_capture()

    def forget_events(self, context: Context) -> None:
        self.events = {event: captured for event, captured in self.events.items() if event.context is not context}

    def blocking(self, stream: Stream) -> list[Capture]:
        """Those that work on a stream would have to follow, which happens only if it is the legacy stream."""
        if stream is not stream.context.legacy_stream:
            return []
        return [
            each for each in self.open if any(s.blocking and s.context is stream.context for s in each.dependencies)
        ]

    def require_usable(self, stream: Stream) -> None:
        """Refuse a stream that can take no work now."""
        if implied := self.blocking(stream):
            invalidate(implied, Status.STREAM_CAPTURE_IMPLICIT)
        capture = self.of(stream)
        require(not (capture and capture.invalidated), Status.STREAM_CAPTURE_INVALIDATED)

    def check(self, caller: ThreadState, name: str, arguments: Sequence[object]) -> None:
        """Refuse a call that the captures in progress forbid, and invalidate those captures."""
        if name.startswith(_NO_WORK):
            return
        for argument in arguments:
            if isinstance(argument, Stream):
                self.require_usable(argument)
                if (capture := self.of(argument)) is not None:
                    if not _is_capturable(name):
                        invalidate([capture], Status.STREAM_CAPTURE_UNSUPPORTED)
                    return
            elif isinstance(argument, Context) and name in _ON_CONTEXT:
                if within := [each for each in self.open if any(s.context is argument for s in each.dependencies)]:
                    invalidate(within, Status.STREAM_CAPTURE_UNSUPPORTED)
            elif isinstance(argument, Event) and name in _ON_EVENT and argument in self.events:
                invalidate([self.events[argument].capture], Status.CAPTURED_EVENT)
        if name in _UNSAFE and (forbidding := [each for each in self.open if each.forbids_unsafe_calls(caller)]):
            invalidate(forbidding, Status.STREAM_CAPTURE_UNSUPPORTED)

    def join(self, stream: Stream, event: CapturedEvent) -> None:
        """Make a stream wait for a captured event."""
        capture, own = event.capture, self.of(stream)
        if capture not in self.open:
            invalidate(filter(None, [own]), Status.CAPTURED_EVENT)
        require(not capture.invalidated, Status.STREAM_CAPTURE_INVALIDATED)
        if stream is stream.context.legacy_stream:
            invalidate([capture], Status.STREAM_CAPTURE_IMPLICIT)
        if own is not None and own is not capture:
            invalidate([capture, own], Status.STREAM_CAPTURE_MERGE)
        capture.add_stream(stream, event.nodes)


def _is_capturable(name: str) -> bool:
    return name.startswith(_CAPTURABLE) or (name.endswith("Async") and name not in _NEVER_CAPTURED)
