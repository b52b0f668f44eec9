"""Graphs, and their launches. A launch queues each node afresh, so it runs and is checked like any other work."""

from collections.abc import Callable, Iterable

from cudaly.sim._base.sites import user_site
from cudaly.sim._base.status import Status, require
from cudaly.sim._memory.graph_memory import Reservation
from cudaly.sim._state.user_objects import References, UserObjects
from cudaly.sim._streams.objects import Context, Operation, Stream, new_handle
from cudaly.sim._streams.work_graph import WorkGraph

Work = Callable[[Stream, list[Operation]], Operation]
"""Queues one run of a node on a stream, after some other operations."""


class Node:
    __slots__ = ("handle", "work", "context", "branch", "after", "site")

    def __init__(self, work: Work, context: Context, branch: int, after: "Iterable[Node]") -> None:
        self.handle = new_handle()
        self.work = work
        self.context = context
        self.branch = branch  # which of the capture's streams it was queued on; 0 is the origin
        self.after = tuple(after)
        self.site = user_site()


class Graph:
    def __init__(self) -> None:
        self.handle = new_handle()
        self.nodes: list[Node] = []  # each stands after those that it depends on
        self.allocates: list[Reservation] = []
        self.frees: list[Reservation] = []
        self.references = References()
        self.site = user_site()


class _LaunchEnd(Operation):
    """A launch keeps its graph's user objects until it has run."""

    __slots__ = ("_user_objects", "_references")

    def __init__(self, user_objects: UserObjects, references: References) -> None:
        super().__init__()
        self._user_objects = user_objects
        self._references = user_objects.retain(references)

    def run(self) -> bool:
        self._user_objects.release(self._references)
        return True


class GraphExec:
    def __init__(self, graph: Graph, frees_on_launch: bool, user_objects: UserObjects) -> None:
        self.handle = new_handle()
        self.graph = graph
        self.frees_on_launch = frees_on_launch
        self.contexts = {node.context for node in graph.nodes}
        self.references = user_objects.retain(graph.references)
        self._user_objects = user_objects
        self.last_launch: list[Operation] = []
        self.site = graph.site

    def launch(self, work_graph: WorkGraph, stream: Stream) -> None:
        for reservation in self._leftovers():
            reservation.free(stream, self.last_launch)
        start = Operation()
        work_graph.enqueue(stream, start, self.last_launch)
        submitted = start.start
        runs: dict[Node, Operation] = {}
        tails: dict[Stream, Operation] = {stream: start}
        for node in self.graph.nodes:
            work_graph.clock, work_graph.captured_at = (
                submitted,
                node.site,
            )  # the host pays for one call, not for each node
            branch = stream.branch(node.context, node.branch)
            try:
                runs[node] = tails[branch] = node.work(branch, [runs[each] for each in node.after] or [start])
            finally:
                work_graph.captured_at = None
        end = tails.pop(stream)
        if tails or self.references:
            work_graph.enqueue(stream, end := _LaunchEnd(self._user_objects, self.references), tails.values())
        self.last_launch = [end]

    def _leftovers(self) -> list[Reservation]:
        """What a launch must free first. It refuses a launch whose allocations or frees would fail."""
        graph = self.graph
        leftovers = [reservation for reservation in graph.allocates if reservation.is_live]
        require(self.frees_on_launch or not leftovers)
        require(all(reservation.is_live or reservation in graph.allocates for reservation in graph.frees))
        for device in {reservation.context.device for reservation in graph.allocates}:
            needed = (each.size for each in graph.allocates if each.context.device is device and not each.is_live)
            require(sum(needed) <= device.free_memory, Status.OUT_OF_MEMORY)
        return leftovers
