"""`capture`: a `with` statement whose GPU work is recorded as a graph instead of run."""

from __future__ import annotations

from types import TracebackType

from cudaly._core.devices.device import device_at
from cudaly._core.streams import context_managers
from cudaly._core.streams.stream import Stream, as_stream, current_stream
from cudaly._core.streams.streamlike import resolve_stream
from cudaly._core.sync.stream_handle import default_handle
from cudaly._core.sync.timeline import LEGACY
from cudaly._driver import interrupts
from cudaly._graphs.finalizers import Outside
from cudaly._graphs.graph import Graph, GraphExecHandle, finish_graph, unfinished_graph
from cudaly._memory.capture import MemoryCapture
from cudaly._memory.pools import MemoryPool, open_pool
from cudaly._memory.scratch import Tenant
from cudaly._memory.tracing import Holder
from cudaly.errors import CaptureError, CudaError, InvalidDeviceError
from cudaly.protocols import StreamLike


class CaptureScope:
    """The context manager that `capture` returns."""

    def __init__(self, stream: Stream | None, pool: MemoryPool | None) -> None:
        self._chosen = stream
        self._pool = pool
        self._open: tuple[context_managers.StreamScope, MemoryCapture, Graph, Outside] | None = None

    def __enter__(self) -> Graph:
        if self._open is not None:
            raise CaptureError("This capture is already under way. Call cudaly.capture() once for each `with`.")
        pool = None if self._pool is None else open_pool(self._pool)
        stream = self._chosen or current_stream(None if pool is None else pool.context.index)
        if pool is not None and pool.context.index != stream.device.index:
            raise InvalidDeviceError(f"Cannot capture {stream} with {pool}. Pass a pool of the stream's device.")
        if resolve_stream(stream).value == LEGACY:
            stream = Stream(stream.device, name="capture")
        handle = resolve_stream(stream)
        primary = device_at(handle.context.index)._context
        tenant = None if self._pool is None else Tenant(self._pool._scratch)
        capture = MemoryCapture(handle.timeline(), default_handle(primary).timeline(), pool, tenant)
        graph, outside = unfinished_graph(primary), Outside(stream.device)
        stream_scope = context_managers.stream(stream)  # a new one, whose exit does nothing unless it was entered
        self._open = stream_scope, capture, graph, outside
        try:
            stream_scope.__enter__()
            outside.take_finalizers()
            capture.start(handle)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return graph

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None, /
    ) -> None:
        if self._open is None:
            return
        (stream_scope, capture, graph, outside), self._open = self._open, None
        try:
            _finish(capture, graph, error is None)
        except CudaError as failure:
            if error is None:
                raise
            error.add_note(f"Ending the capture failed too: {failure}")
        finally:
            try:
                outside.close()
            finally:
                stream_scope.__exit__(kind, error, traceback)


interrupts.protect(CaptureScope, interrupts.begun, "__exit__")


def capture(stream: StreamLike | None = None, *, pool: MemoryPool | None = None) -> CaptureScope:
    """Record the kernels, copies, fills and allocations of a `with` statement as a `Graph`, without running them.

    `stream`, by default the current one, is current inside the statement. The default stream cannot be captured, so a
    new stream takes its place. Any other stream of that device that is used inside joins the capture.

    With `pool`, arrays that name no pool come from that one. Graphs that share a pool share the memory of the arrays
    that they drop, and their replays take turns.
    """
    if pool is not None:
        open_pool(pool)
    return CaptureScope(None if stream is None else as_stream(stream), pool)


@interrupts.begun
def _finish(capture: MemoryCapture, graph: Graph, keep: bool) -> None:
    try:
        captured = capture.finish()
    finally:
        finish_graph(graph, None)
        blocks = capture.take_blocks()
        reads, writes = capture.take_regions()
        held, capture.held = list(capture.held), {}
    if keep and captured is not None:
        if records := [region.memory.record for region in reads + writes if region.memory.record is not None]:
            held.append(Holder(None, "graph", records))
        finish_graph(graph, GraphExecHandle(captured, reads, writes, held, capture.tenant, blocks))
