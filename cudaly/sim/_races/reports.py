"""Reports each problem once: a race, a use after a free, an overrun, a bad handle or a deadlock."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from cudaly.sim._base.ranges import ALIGNMENT
from cudaly.sim._base.sites import Site, user_site
from cudaly.sim._problems import Call, Kind, LaunchCall, Problem, stream_name
from cudaly.sim._races.allocation import Allocation
from cudaly.sim._races.footprints import Footprint, Run
from cudaly.sim._streams.objects import Operation, Stream

_MAX_REMEMBERED = 4096


class Use(NamedTuple):
    operation: Operation
    action: str
    footprint: Footprint

    def call(self) -> Call:
        operation, footprint = self.operation, self.footprint
        addresses = range(footprint.address, footprint.end)
        return make_call(operation.name, self.action, operation.stream, addresses, operation.site, operation.kernel)


def make_call(
    name: str,
    action: str,
    stream: Stream | None = None,
    addresses: range = range(0),
    site: Site | None = None,
    kernel: str | None = None,
) -> Call:
    """With no `site`, it is the call in progress."""
    handle = None if stream is None else stream.public_handle
    device = None if stream is None or handle is None else stream.context.device.ordinal
    fields = name, action, handle, device, addresses, *(site or user_site())
    return Call(*fields) if kernel is None else LaunchCall(*fields, kernel)


def allocating_call(allocation: Allocation) -> Call:
    return make_call(allocation.origin, "allocates", None, range(allocation.address, allocation.end), allocation.site)


class Reports:
    """Two problems are the same if they have one kind, and involve the same entry points called from the same lines."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.listeners: list[Callable[[Problem], None]] = []
        self.advise: Callable[[Call, Call, str], str] = lambda first, second, fix: fix  # may reword the fix of a race
        self._seen: set[object] = set()
        self._freed: OrderedDict[int, Use] = OrderedDict()
        self._destroyed: OrderedDict[int, tuple[str, Site]] = OrderedDict()

    def forget_repeats(self) -> None:
        """Count what comes next as new, so that two tests which share a faulty line are both told of it."""
        self._seen.clear()

    def add(self, kind: Kind, summary: str, calls: tuple[Call, ...], fix: str) -> None:
        key = kind, frozenset((call.name, call.file, call.line) for call in calls)
        if key not in self._seen:
            self._seen.add(key)
            self.problems.append(problem := Problem(kind, summary, calls, fix))
            for listener in self.listeners:
                listener(problem)

    def note_free(self, free: Use) -> None:
        self._freed.pop(free.footprint.address, None)
        self._freed[free.footprint.address] = free
        if len(self._freed) > _MAX_REMEMBERED:
            self._freed.popitem(last=False)

    def note_destroyed(self, handle: int, name: str) -> None:
        self._destroyed[handle] = name, user_site()
        if len(self._destroyed) > _MAX_REMEMBERED:
            self._destroyed.popitem(last=False)

    def race(self, first: Use, second: Use, offset: int) -> None:
        summary = f"nothing orders two accesses that share bytes, from offset {offset} of their allocation"
        self._unordered("race", summary, first, second)

    def freed_in_use(self, use: Use, free: Use) -> None:
        self._unordered("use-after-free", "memory is freed while work may still use it", use, free)

    def used_before_allocation(self, allocated: Use, use: Use) -> None:
        summary = "nothing orders a use of pool memory after its allocation, so it may still be free or another's"
        self._unordered("use-after-free", summary, allocated, use)

    def _unordered(self, kind: Kind, summary: str, first: Use, second: Use) -> None:
        earlier, later = first.operation, second.operation
        if earlier is later or earlier.is_cancelled or later.is_cancelled:
            return
        if (kind, frozenset((each.name, *each.site) for each in (earlier, later))) in self._seen:
            return  # a loop that races need not format the report each time
        one, other = first.call(), second.call()
        source = stream_name(one.stream or 0)
        fix = f"Before {other.name}, wait for {source} with cuStreamSynchronize"
        if earlier.captured_at and later.captured_at and (one.stream, one.device) == (other.stream, other.device):
            places = " and ".join(f"{file}:{line}" for file, line in (earlier.captured_at, later.captured_at))
            fix = f"They are on two branches of one graph, captured at {places}. Order them there with an event"
        elif other.stream is not None:
            fix = (
                f"Record an event on {source} after {one.name}, and make {stream_name(other.stream)} wait for it "
                f"before {other.name} (cuStreamWaitEvent, or wait_stream in cudaly)"
            )
            fix = self.advise(one, other, fix) if kind == "race" else fix
        self.add(kind, summary, (one, other), fix + ".")

    def used_after_free(self, free: Use, use: Use | Call) -> None:
        call = use.call() if isinstance(use, Use) else use
        self.add("use-after-free", "memory is used after it was freed", (free.call(), call), "Free it after this use.")

    def overrun(self, use: Use | Call, allocation: Allocation) -> None:
        call = use.call() if isinstance(use, Use) else use
        low, high = call.addresses.start - allocation.address, call.addresses.stop - allocation.address
        summary = f"bytes [{low}, {high}) do not lie within an allocation of {allocation.size} bytes"
        self.add(
            "out-of-bounds", summary, (allocating_call(allocation), call), "Check the offset, the size and the pitch."
        )

    def bad_address(self, call: Call, below: Allocation | None) -> None:
        """A call named bytes that no single allocation holds. `below` is the last one that begins at or before them."""
        address = call.addresses.start
        if (below is None or address >= below.end) and (free := self._free_of(address)):
            self.used_after_free(free, call)
        elif below is not None and address < below.end + below.size:
            self.overrun(call, below)
        else:
            self.add("out-of-bounds", "no allocation holds this address", (call,), "Check the pointer.")

    def bad_kernel_address(self, summary: str, call: Call, below: Allocation | None = None) -> None:
        """As `bad_address`, but the summary is the kernel's own, which names the thread."""
        address = call.addresses.start
        if below is not None and address < below.end + max(below.size, ALIGNMENT):
            self.add("out-of-bounds", summary, (allocating_call(below), call), "Check the index against the size.")
        elif free := self._free_of(address):
            self.add("use-after-free", summary, (free.call(), call), "Free it after this use.")
        else:
            self.add("out-of-bounds", summary, (call,), "Check the pointer and the index.")

    def bad_free(self, call: Call, address: int) -> None:
        if free := self._free_of(address):
            self.add("use-after-free", "memory is freed twice", (free.call(), call), "Free it once.")

    def _free_of(self, address: int) -> Use | None:
        frees = reversed(self._freed.values())
        return next((free for free in frees if free.footprint.address <= address < free.footprint.end), None)

    def uninitialized(self, read: Use, of: Allocation, gap: Run) -> None:
        if not read.operation.is_cancelled:
            summary = (
                f"bytes [{gap[0] - of.address}, {gap[1] - of.address}) of an allocation are copied to the host, but "
                "were never written, or were copied from bytes that never were"
            )
            self.add(
                "uninitialized", summary, (allocating_call(of), read.call()), "Write them first, or leave them out."
            )

    def invalid_handle(self, call: Call, noun: str, handle: int) -> None:
        if handle in self._destroyed:
            name, site = self._destroyed[handle]
            calls = make_call(name, f"destroys {noun} {handle:#x}", site=site), call
            self.add("invalid-handle", f"the {noun} was destroyed", calls, "Destroy it after its last use.")
        else:
            self.add("invalid-handle", f"{handle:#x} is no live {noun}", (call,), "Check where the handle came from.")

    def deadlock(self, gate: Operation, wait: Call) -> None:
        calls = make_call(gate.name, "keeps it busy", gate.stream, site=gate.site), wait
        fix = "Wait after the hold has ended, or on another thread."
        self.add("deadlock", "a thread waits for a stream that it holds itself", calls, fix)
