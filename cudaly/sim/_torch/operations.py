"""torch's operators as work on the simulator's streams."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from cudaly.sim._base import console
from cudaly.sim._base.costs import DEVICE_BYTES_PER_SECOND, LAUNCH_SECONDS
from cudaly.sim._base.status import DriverError, Status, require
from cudaly.sim._memory.memory import BadAddress, rights
from cudaly.sim._memory.pools import READ
from cudaly.sim._races.allocation import Access, MemoryOperation
from cudaly.sim._races.box import Box
from cudaly.sim._races.reports import make_call
from cudaly.sim._state.driver import Caller, Driver
from cudaly.sim._streams.objects import LEGACY_STREAM, PER_THREAD_STREAM, Context, Operation, Stream
from cudaly.sim._streams.work_graph import predecessors
from cudaly.sim._torch import internals
from cudaly.sim._torch.indexing import Selection
from cudaly.sim._torch.randomness import Draw, this_thread
from cudaly.sim._torch.tensors import Region


class Task(NamedTuple):
    """One call of an operator. A graph runs the same task at each replay."""

    name: str
    reads: Sequence[Region] = ()
    writes: Sequence[Region] = ()
    compute: Callable[[int], None] | None = None  # takes the seed of its random numbers
    selection: Selection | None = None  # of a tensor that is in neither `reads` nor `writes`
    draw: Draw | None = None
    seconds: float = LAUNCH_SECONDS

    def regions(self) -> list[Region]:
        return [*self.reads, *self.writes, *([self.selection.region] if self.selection else ())]


class Operator(MemoryOperation):
    __slots__ = ("kernel", "reads", "writes", "_queue", "_task", "_seed")

    def __init__(self, queue: "Queue", task: Task, context: Context) -> None:
        self.kernel = None
        self.reads, self.writes = queue.locate(task.reads, context), queue.locate(task.writes, context)
        super().__init__(
            task.seconds + sum(each.box.nbytes for each in self.reads + self.writes) / DEVICE_BYTES_PER_SECOND
        )
        self._queue = queue
        self._task: Task | None = task
        self._seed = task.draw.seed if task.draw else 0

    @property
    def nbytes(self) -> int:
        return sum(each.box.nbytes for each in self.writes)

    def run(self) -> bool:
        task, self._task = self._task, None  # the race detector may keep an operation for long
        if task is None or task.compute is None or self._queue.has_failed(self.stream.context):
            return True
        self._queue.expose(task.regions())
        try:
            with internals.PlainDispatch():
                task.compute(self._seed)
                self._declare(task)
        except Exception as error:
            self._queue.fail(self, str(error).partition("\n")[0])
            return False
        return True

    def _declare(self, task: Task) -> None:
        """Tell the race detector what was not known when the operation was queued."""


class IndexingOperator(Operator):
    """Its indices say which elements of one tensor it touches."""

    __slots__ = ("_indexed",)
    declares_late = True

    def __init__(self, queue: "Queue", task: Task, context: Context) -> None:
        super().__init__(queue, task, context)
        self._indexed = queue.locate([task.selection.region] if task.selection else (), context)

    def _declare(self, task: Task) -> None:
        if task.selection and self._indexed and (allocation := self._indexed[0].allocation):
            detector = self._queue.driver.memory.detector
            detector.declare(self, allocation, *task.selection.runs(), writes=task.selection.writes)


class Queue:
    """Puts tasks on torch's current stream."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._failing: set[Context] = set()

    def submit(self, task: Task, device: int, *, now: bool = False) -> None:
        """Raises what torch's check after a launch would."""
        if this_thread.is_priming and task.name == "aten::fill_":
            return
        handle = internals.current_stream(device)
        if status := self.driver.shim.exclusively(partial(self._submit, task, device, handle, now)):
            torch.cuda.check_error(status)

    def catch_up(self, task: Task, device: int) -> bool:
        """Run what a task would follow, which orders nothing, and ready its memory. False if that is held up."""
        return self.driver.shim.exclusively(partial(self._catch_up, task, device, internals.current_stream(device)))

    def capture(self, device: int) -> object:
        """What the current stream is capturing into, or `None`."""
        handle = internals.current_stream(device)

        def find(_: Caller) -> object:
            return (stream := self.driver.streams.get(handle)) and self.driver.captures.of(stream)

        return self.driver.shim.exclusively(find)

    def _stream(self, caller: Caller, device: int, handle: int) -> Stream:
        driver = self.driver
        require(not caller.in_host_function, Status.NOT_PERMITTED)
        require(not driver.inherited, Status.NOT_INITIALIZED)
        if handle <= PER_THREAD_STREAM:
            stream = caller.default_stream(driver.devices[device].primary, handle or LEGACY_STREAM)
        elif handle in driver.streams:
            stream = driver.streams[handle]
        else:
            driver.reports.invalid_handle(make_call(driver.work_graph.call_name, "runs on it"), "stream", handle)
            raise DriverError(Status.INVALID_HANDLE)
        if stream.context.fault:
            raise DriverError(stream.context.fault)
        if driver.captures.open:
            driver.captures.require_usable(stream)
        return stream

    def _submit(self, task: Task, device: int, handle: int, now: bool, caller: Caller) -> int:
        work_graph, captures = self.driver.work_graph, self.driver.captures
        work_graph.call_name = task.name
        kind = IndexingOperator if task.selection else Operator
        try:
            stream = self._stream(caller, device, handle)
            if captures.of(stream):
                captures.submit(stream, partial(self._replay, kind, task, stream.context))
                return Status.SUCCESS
            work_graph.enqueue(stream, operation := kind(self, task, stream.context))
        except BadAddress as error:
            self._report(error.box)
            return Status.ILLEGAL_ADDRESS
        except DriverError as error:
            return error.status
        if now:
            work_graph.demand([operation])
        return Status.SUCCESS

    def _replay(self, kind: type[Operator], task: Task, context: Context) -> Operation:
        """A graph keeps addresses, and their memory may have been freed since. Then nothing is computed."""
        try:
            operation = kind(self, task, context)
        except BadAddress as error:
            self._report(error.box, task.name)
            return Operation()
        operation.kernel = task.name
        return operation

    def _catch_up(self, task: Task, device: int, handle: int, caller: Caller) -> bool:
        try:
            stream = self._stream(caller, device, handle)
            self.locate(task.regions(), stream.context)
        except DriverError:
            return False
        if self.driver.captures.of(stream):
            return False
        self.driver.work_graph.demand(earlier := predecessors(stream))
        self.expose(task.regions())
        return all(each.done for each in earlier) and not stream.context.fault

    def locate(self, regions: Sequence[Region], context: Context) -> tuple[Access, ...]:
        accesses = []
        for region in regions:
            if extent := region.extent:
                whole = Box(region.address, extent)
                allocation = self.driver.memory.locate(whole, may_be_pageable=False).allocation
                if allocation is None or rights(context, allocation) < READ:
                    raise BadAddress(whole)
                accesses += [Access(allocation, box) for box in region.boxes]
        return tuple(accesses)

    def _report(self, box: Box, kernel: str | None = None) -> None:
        call = make_call(self.driver.work_graph.call_name, "uses", None, range(box.address, box.end), kernel=kernel)
        self.driver.reports.bad_address(call, self.driver.memory.last_below(box.address))

    def expose(self, regions: Sequence[Region]) -> None:
        address_space = self.driver.memory.address_space
        for region in regions:
            if (extent := region.extent) and address_space.overlaps(region.address, region.address + extent):
                address_space.expose(region.address, extent, junk=extent)

    def has_failed(self, context: Context) -> bool:
        return bool(context.fault) or context in self._failing

    def fail(self, operation: Operator, reason: str) -> None:
        """End an operation as a device-side assert does.

        A race may be why its inputs were bad. Work is no longer checked once its context has the fault, so the race
        detector goes first.
        """
        driver, stream = self.driver, operation.stream
        self._failing.add(stream.context)
        driver.work_graph.finish(operation)
        driver.memory.detector.catch_up()
        call = make_call(operation.name, "runs", stream, site=operation.site, kernel=operation.kernel)
        driver.reports.add("kernel-fault", reason, (call,), "Fix its inputs, or any race that leaves junk in them.")
        console.explain(f"{operation.kernel or operation.name}: {reason} (called at {call.file}:{call.line})")
        driver.work_graph.poison(stream.context, Status.ASSERT)
        self._failing.remove(stream.context)
