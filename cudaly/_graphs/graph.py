"""A captured graph, and its replay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from cudaly._core.contexts.context import Context, ContextGuard, DeviceBound
from cudaly._core.contexts.handle import Handle
from cudaly._core.devices.device import Device, device_at
from cudaly._core.streams.streamlike import resolve_stream_on
from cudaly._core.support import cpython
from cudaly._core.sync.capture import GraphHandle, capture_error, open_captures, refuse_in_capture
from cudaly._core.sync.stream_handle import StreamHandle
from cudaly._driver import calls, graphs, interrupts
from cudaly._memory import ordering
from cudaly._memory.allocation import allocate
from cudaly._memory.memory import Memory
from cudaly._memory.pool_handle import default_pool
from cudaly._memory.region import Region, region_over
from cudaly._memory.scratch import Block, Tenant
from cudaly._program.function import Function
from cudaly.errors import CaptureError, ClosedError, InvalidDeviceError
from cudaly.protocols import StreamLike

_open_captures = open_captures


class GraphExecHandle(Handle):
    """A `CUgraphExec`. It holds only addresses, so this keeps the memory and the code behind them alive."""

    __slots__ = ("regions", "reads", "held", "prints", "tenant", "blocks")

    def __init__(
        self,
        graph: GraphHandle,
        reads: Sequence[Region],
        writes: Sequence[Region],
        held: Sequence[object],
        tenant: Tenant | None,
        blocks: list[Block],
    ) -> None:
        self.prepare(graph.context)
        self.regions = [*reads, *writes]
        self.reads = len(reads)
        self.held = tuple(held)
        self.tenant, self.blocks = tenant, blocks
        self.prints = any(isinstance(each, Function) and each.prints for each in held)
        with ContextGuard(self.context):
            self.own(graphs.instantiate(graph, graph.value))

    def __str__(self) -> str:
        return f"a graph of {self.context}"

    def destroy(self) -> None:
        graphs.destroy_executable(self, self.value)


class Graph(DeviceBound):
    """The GPU work that `capture` recorded. It keeps alive the arrays and kernels that it uses."""

    __slots__ = ("_executable", "_is_capturing")

    _executable: GraphExecHandle | None
    _is_capturing: bool

    def __init__(self) -> None:
        raise TypeError("Make a Graph with `with cudaly.capture() as graph:`.")

    @property
    def device(self) -> Device:
        return device_at(self._context.index)

    @property
    def closed(self) -> bool:
        return self._executable is None and not self._is_capturing

    def replay(self, stream: StreamLike | None = None) -> None:
        """Queue the captured work on `stream`, by default the current stream of the graph's device.

        cudaly orders the replay with other work on the same arrays, as it does a launch.
        """
        executable = self._executable
        if executable is None or _open_captures:
            executable = self._check_replay(stream)
        handle = resolve_stream_on(stream, self._context)
        if handle.context.index != self._context.index:
            raise InvalidDeviceError(f"Cannot replay {executable} on {handle}. Pass a stream of its own device.")
        if executable.tenant is not None:
            _launch_in_turn(executable, executable.tenant, handle)
        else:
            previous = ordering.begin(handle, executable.regions, executable.reads)
            try:
                calls.graph_launch(executable, executable.value, handle.value)
            finally:
                ordering.end(handle, executable.regions, executable.reads, previous)
        if executable.prints:
            handle.timeline().has_printed = True

    def close(self) -> None:
        """Release the graph and what it keeps alive. Replays that are already queued still run."""
        if self._is_capturing:
            raise capture_error("Graph.close()", "Close the graph after its `with` statement.")
        self._executable = None

    def __repr__(self) -> str:
        state = ", being captured" if self._is_capturing else ", closed" if self._executable is None else ""
        return f"<Graph on {self._context}{state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Graph cannot be pickled or copied. Capture one where it is needed.")

    def _check_replay(self, stream: object) -> GraphExecHandle:
        if self._is_capturing:
            raise CaptureError(
                "Graph.replay() is not allowed while the graph is being captured. Leave its `with` statement first."
            )
        executable = self._executable
        if executable is None:
            raise ClosedError(f"{self!r} has been closed, or its capture failed. Capture a new graph.")
        refuse_in_capture(
            "Graph.replay()", "Queue the work itself.", resolve_stream_on(stream, self._context).timeline()
        )
        return executable


cpython.publish(Graph, b"cudaly.Graph", "()")


def _launch_in_turn(executable: GraphExecHandle, tenant: Tenant, stream: StreamHandle) -> None:
    """For a graph that shares scratch memory. Other graphs' arrays in there are saved, and put back afterwards."""
    with tenant.lock:
        kept = tenant.in_the_way(executable.blocks)
        saved = [allocate(default_pool(stream.context.index), each.nbytes, stream) for each in kept]
        regions = executable.regions + [region_over(each, each.value, (each.nbytes,), (1,), 1) for each in saved]
        previous = ordering.begin(stream, regions, executable.reads)
        try:
            for region, memory in zip(kept, saved, strict=True):
                calls.memcpy(stream, memory.value, region.ptr, memory.nbytes, stream.value)
            try:
                calls.graph_launch(executable, executable.value, stream.value)
            finally:
                _put_back(kept, saved, stream)
        finally:
            ordering.end(stream, regions, executable.reads, previous)


def _put_back(kept: list[Region], saved: list[Memory], stream: StreamHandle) -> None:
    for region, memory in zip(kept, saved, strict=True):
        calls.memcpy(stream, region.ptr, memory.value, memory.nbytes, stream.value)


def unfinished_graph(context: Context) -> Graph:
    graph = Graph.__new__(Graph)
    graph._context = context
    graph._executable = None
    graph._is_capturing = True
    return graph


def finish_graph(graph: Graph, executable: GraphExecHandle | None) -> None:
    graph._executable = executable
    graph._is_capturing = False


interrupts.protect(globals(), interrupts.finished, "_put_back")
