"""Capturing streams, and launching the captured graphs."""

from ctypes import Structure, addressof, c_int, c_size_t, c_uint64, c_void_p

from cudaly.sim._api.entry import Current, UInt, entry, read_stream
from cudaly.sim._base.status import DriverError, Status, require
from cudaly.sim._state.captures import Capture, invalidate
from cudaly.sim._state.driver import Caller
from cudaly.sim._state.graphs import Graph, GraphExec
from cudaly.sim._streams.objects import CaptureMode, Stream

_NOT_CAPTURING, _ACTIVE, _INVALIDATED = range(3)
_AUTO_FREE_ON_LAUNCH, _UPLOAD, _DEVICE_LAUNCH, _USE_NODE_PRIORITY = 1, 2, 4, 8
_INSTANTIATED, _NOT_INSTANTIATED = 0, 1


class _Instantiation(Structure):
    _fields_ = (("flags", c_uint64), ("upload_stream", c_uint64), ("bad_node", c_uint64), ("result", c_int))


@entry("cuThreadExchangeStreamCaptureMode")
def exchange_mode(caller: Caller, mode: c_int) -> None:
    require(mode.value in list(CaptureMode))
    mode.value, caller.capture_mode = caller.capture_mode, CaptureMode(mode.value)


@entry("cuStreamBeginCapture_v2")
def begin(caller: Caller, stream: Stream, mode: UInt) -> None:
    require(mode in list(CaptureMode))
    require(stream is not stream.context.legacy_stream, Status.STREAM_CAPTURE_UNSUPPORTED)
    require(caller.driver.captures.of(stream) is None, Status.ILLEGAL_STATE)
    caller.driver.captures.open.append(Capture(stream, CaptureMode(mode), caller))


@entry("cuStreamEndCapture", survives_fault=True)
def end(caller: Caller, stream: Stream, handle: c_void_p | None) -> None:
    """Called on the right stream and thread, it ends the capture whatever it returns."""
    if handle is not None:
        handle.value = None
    if (capture := caller.driver.captures.of(stream)) is None:
        raise DriverError(stream.context.fault or Status.ILLEGAL_STATE)
    if stream is not capture.origin:
        invalidate([capture], Status.STREAM_CAPTURE_UNMATCHED)
    if capture.mode != CaptureMode.RELAXED and capture.owner is not caller:
        invalidate([capture], Status.STREAM_CAPTURE_WRONG_THREAD)
    caller.driver.captures.close(capture)
    try:
        if stream.context.fault:
            raise DriverError(stream.context.fault)
        require(not capture.invalidated, Status.STREAM_CAPTURE_INVALIDATED)
        require(capture.is_joined(), Status.STREAM_CAPTURE_UNJOINED)
    except DriverError:
        caller.driver.user_objects.release(capture.graph.references)
        raise
    if handle is not None:
        caller.driver.graphs[capture.graph.handle] = capture.graph
        handle.value = capture.graph.handle


@entry("cuStreamIsCapturing")
def is_capturing(caller: Caller, stream: Stream, state: c_int) -> None:
    require(not caller.driver.captures.blocking(stream), Status.STREAM_CAPTURE_IMPLICIT)
    capture = caller.driver.captures.of(stream)
    state.value = _NOT_CAPTURING if capture is None else _INVALIDATED if capture.invalidated else _ACTIVE


@entry("cuStreamGetCaptureInfo_v3")
def get_capture_info(
    caller: Caller,
    stream: Stream,
    state: c_int,
    identifier: c_uint64 | None,
    graph: c_uint64 | None,
    nodes: c_uint64 | None,
    edges: c_uint64 | None,
    count: c_size_t | None,
) -> None:
    """The other outputs have a meaning only during a capture."""
    require(edges is None or nodes is not None)
    is_capturing(caller, stream, state)
    if (capture := caller.driver.captures.of(stream)) is None or capture.invalidated:
        return
    dependencies = [node.handle for node in capture.dependencies[stream]]
    array = (c_uint64 * (2 * len(dependencies)))(*dependencies)  # the zeros in its second half describe plain edges
    capture.returned_arrays[stream, *dependencies] = array = capture.returned_arrays.get((stream, *dependencies), array)
    outputs = identifier, graph, nodes, edges, count
    values = (
        capture.identifier,
        capture.graph.handle,
        addressof(array),
        addressof(array) + 8 * len(dependencies),
        len(dependencies),
    )
    for output, value in zip(outputs, values, strict=True):
        if output is not None:
            output.value = value


@entry("cuStreamGetCaptureInfo_v2")
def get_capture_info_v2(
    caller: Caller,
    stream: Stream,
    state: c_int,
    identifier: c_uint64 | None,
    graph: c_uint64 | None,
    nodes: c_uint64 | None,
    count: c_size_t | None,
) -> None:
    get_capture_info(caller, stream, state, identifier, graph, nodes, None, count)


@entry("cuGraphGetNodes")
def get_nodes(caller: Caller, graph: Graph, nodes: int, count: c_size_t) -> None:
    if nodes:
        (c_uint64 * count.value).from_address(nodes)[:] = [
            graph.nodes[index].handle if index < len(graph.nodes) else 0 for index in range(count.value)
        ]
    count.value = min(count.value, len(graph.nodes)) if nodes else len(graph.nodes)


@entry("cuGraphDestroy")
def destroy(caller: Caller, graph: Graph) -> None:
    require(caller.driver.graphs.pop(graph.handle, None), Status.ILLEGAL_STATE)  # it is still being captured
    caller.driver.user_objects.release(graph.references)


@entry("cuGraphInstantiateWithFlags")
def instantiate(caller: Caller, context: Current, handle: c_void_p, graph: Graph, flags: int) -> None:
    require(not flags & ~(_AUTO_FREE_ON_LAUNCH | _DEVICE_LAUNCH | _USE_NODE_PRIORITY))
    require(not flags & _DEVICE_LAUNCH, Status.NOT_SUPPORTED)
    require(graph.handle in caller.driver.graphs, Status.ILLEGAL_STATE)
    if graph.allocates or graph.frees:
        require(all(other.graph is not graph for other in caller.driver.executables.values()), Status.NOT_SUPPORTED)
    executable = GraphExec(graph, bool(flags & _AUTO_FREE_ON_LAUNCH), caller.driver.user_objects)
    caller.driver.executables[executable.handle] = executable
    handle.value = executable.handle


@entry("cuGraphInstantiateWithParams")
def instantiate_with(caller: Caller, context: Current, handle: c_void_p, graph: Graph, asked: _Instantiation) -> None:
    asked.bad_node, asked.result = 0, _NOT_INSTANTIATED
    if asked.flags & _UPLOAD:
        read_stream(caller, asked.upload_stream)
    instantiate(caller, context, handle, graph, asked.flags & ~_UPLOAD)
    asked.result = _INSTANTIATED


@entry("cuGraphUpload")
def upload(caller: Caller, executable: GraphExec, stream: Stream) -> None:
    """There is nothing to prepare."""


@entry("cuGraphLaunch")
def launch(caller: Caller, executable: GraphExec, stream: Stream) -> None:
    require(all(context.active for context in executable.contexts), Status.CONTEXT_IS_DESTROYED)
    executable.launch(caller.driver.work_graph, stream)


@entry("cuGraphExecDestroy")
def destroy_executable(caller: Caller, executable: GraphExec) -> None:
    """Launches in flight still complete."""
    del caller.driver.executables[executable.handle]
    if executable.references and executable.last_launch:  # the program may wait for a destructor alone
        caller.driver.host_threads.expect(executable.last_launch[0])
    caller.driver.user_objects.release(executable.references)
