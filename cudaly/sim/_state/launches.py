"""A kernel launch as queued work."""

import struct
import sys
import traceback
from collections.abc import Callable, Collection, Iterable
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from cudaly.sim._base import console
from cudaly.sim._base.costs import DEVICE_BYTES_PER_SECOND, LAUNCH_SECONDS
from cudaly.sim._base.status import DriverError, Status
from cudaly.sim._memory.memory import PINNED_JUNK_BYTES, Managed, Pinned, rights
from cudaly.sim._memory.pools import READ, READ_WRITE
from cudaly.sim._problems import Call
from cudaly.sim._races.allocation import Allocation, MemoryOperation
from cudaly.sim._races.reports import allocating_call, make_call
from cudaly.sim._state.code import Function
from cudaly.sim._state.driver import Driver
from cudaly.sim._streams.objects import Context

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from cudaly.sim import _ptx as ptx

Extent = tuple[int, int, int]

GRACE_SECONDS = 0.5
"""Ctrl-C lets a kernel run this long, because one that is cut short costs its context."""

STALL_TIMEOUT, PINNED_STALL_TIMEOUT = 5.0, 60.0
"""How long a kernel may wait for device or pinned memory before its steps count. Both scale with the step limit."""

_POINTER = struct.Struct("Q")
_FIXES = {
    Status.ASSERT: "Fix what the assertion found.",
    Status.LAUNCH_TIMEOUT: "Fix the loop or the grid. If the kernel does end, raise machine.step_limit.",
    Status.MISALIGNED_ADDRESS: "Make the address a multiple of the size of the access.",
}


def default_step_limit() -> int:
    from cudaly.sim import _ptx as ptx

    return ptx.DEFAULT_STEP_LIMIT


class Invocation(NamedTuple):
    """What to run. It has been checked and never changes, so any number of launches can share it."""

    function: Function
    grid: Extent
    block: Extent
    shared: int
    arguments: bytes
    cooperative: bool


class Launch(MemoryOperation):
    """One run of an invocation. Its pointers are resolved when it is created, whatever is freed before it runs."""

    __slots__ = ("kernel", "written", "_run")
    declares_late = True

    def __init__(self, driver: Driver, invocation: Invocation, freed: Iterable[Allocation] = ()) -> None:
        super().__init__(LAUNCH_SECONDS)
        self.kernel = invocation.function.kernel.name
        self.written = 0
        self._run: _Run | None = _Run(driver, invocation, self, freed)

    @property
    def nbytes(self) -> int:
        return self.written

    def run(self) -> bool:
        if self._run is not None and not self.stream.context.fault and not self._run.advance():
            return False
        self._run = None  # the race detector may keep a launch for long
        return True


def _pointees(driver: Driver, invocation: Invocation) -> dict[int, Allocation]:
    """The live allocations that its arguments point into, by pointer."""
    arguments = invocation.arguments
    words = _POINTER.iter_unpack(arguments[: len(arguments) // _POINTER.size * _POINTER.size])
    return {word: allocation for (word,) in words if (allocation := driver.memory.find(word))}


def relauncher(driver: Driver, invocation: Invocation) -> Callable[[], Launch]:
    """Creates the launches of a graph's node. A pointer that has been freed resolves to its last allocation."""
    pointees, function = _pointees(driver, invocation), invocation.function

    def make() -> Launch:
        if function.handle not in driver.code.functions:
            call = make_call(driver.work_graph.call_name, "runs it after it was unloaded", kernel=function.kernel.name)
            driver.reports.invalid_handle(call, "function", function.handle)
        live = _pointees(driver, invocation)
        pointees.update(live)
        return Launch(driver, invocation, [each for pointer, each in pointees.items() if pointer not in live])

    return make


class _Run:
    """The machine as a running kernel sees it: a `ptx.Host`."""

    def __init__(self, driver: Driver, invocation: Invocation, launch: Launch, freed: Iterable[Allocation]) -> None:
        self._driver = driver
        self._invocation = invocation
        self._launch = launch
        self._context: Context = invocation.function.module.context
        self._snapshot = driver.memory.snapshot()
        self._step_limit = driver.step_limit
        self._execution: ptx.Execution | None = None
        self._resumed_at = 0.0
        self._stalled_at: float | None = None
        self.may_wait = True
        self._bad_access: tuple[int, bool, Allocation | None] | None = None
        self._reached: dict[int, Allocation] = {}
        named = [*_pointees(driver, invocation).values(), *freed]
        self._named = {allocation: rights(self._context, allocation) for allocation in named}
        if any(isinstance(allocation, Managed) for allocation in named):  # the CPU may watch it, with no driver call
            driver.host_threads.expect(launch)

    def advance(self) -> bool:
        """False if the kernel has stalled or yielded."""
        from cudaly.sim import _ptx as ptx

        self._resumed_at = monotonic()
        try:
            function, grid, block, shared, arguments, cooperative = self._invocation
            self._execution = self._execution or ptx.Execution(
                function.kernel.body, grid, block, shared, arguments, self, cooperative=cooperative
            )
            if not self._execution.advance():
                if self._execution.has_yielded:
                    self._driver.stalls.add(self._launch, has_yielded=True)
                else:
                    self._stall(self._execution.polling.addresses)
                return False
            self._conclude(self._execution)
        except ptx.Fault as fault:
            self._report(fault.status, str(fault))
        except ptx.PtxError as error:
            self._report(Status.ILLEGAL_INSTRUCTION, str(error))
        except DriverError as interruption:
            self._end(interruption.status, f"Ctrl-C ended the kernel {self._launch.kernel}, and with it its context.")
        except Exception:  # the stream must go on, or every later wait would hang
            reason = f"the simulator failed in the kernel {self._launch.kernel}:\n{traceback.format_exc().rstrip()}"
            self._report(Status.LAUNCH_FAILED, reason)
        self._execution = None  # it refers back to this
        return True

    def _stall(self, addresses: Collection[int]) -> None:
        self._stalled_at = self._stalled_at or monotonic()
        on_host = any(each.cpu_reaches for each in self._holders(addresses))
        seconds = (PINNED_STALL_TIMEOUT if on_host else STALL_TIMEOUT) * self.step_limit / default_step_limit()
        is_due = monotonic() - self._stalled_at > max(seconds, STALL_TIMEOUT)
        stalls = self._driver.stalls
        self.may_wait = bool(stalls.yielded) or not (is_due or self._launch in stalls.stuck)
        stalls.add(self._launch)

    def _conclude(self, execution: "ptx.Execution") -> None:
        self._launch.duration += max(execution.slept, monotonic() - self._stalled_at if self._stalled_at else 0)
        detector, sources = self._driver.memory.detector, self._holders(execution.polling.sources.values())
        if self._stalled_at or any(detector.has_unordered_writes(source, self._launch) for source in sources):
            detector.note_value_wait(self._launch)

    def _holders(self, addresses: Collection[int]) -> list[Allocation]:
        return [each for each in self._reached.values() if any(each.address <= at < each.end for at in addresses)]

    def _call(self, action: str, addresses: range = range(0)) -> Call:
        launch = self._launch
        return make_call(launch.name, action, launch.stream, addresses, launch.site, launch.kernel)

    def _report(self, status: int, reason: str) -> None:
        reports = self._driver.reports
        if status == Status.ILLEGAL_ADDRESS and self._bad_access is not None:
            address, write, allocation = self._bad_access
            call = self._call("writes" if write else "reads", range(address, address + 1))
            if allocation is not None:
                reason += f". That is memory of device {allocation.device.ordinal}, to which it has no such access"
                fix = "Enable peer access, grant access to the pool, or register the memory as writable."
                reports.add("out-of-bounds", reason, (allocating_call(allocation), call), fix)
            else:
                reports.bad_kernel_address(reason, call, self._nearest_below(address))
        elif status == Status.ILLEGAL_ADDRESS:
            reports.bad_kernel_address(reason, self._call("runs"))
        else:
            fix = _FIXES.get(Status(status), "Fix the kernel.")
            reports.add("kernel-fault", reason, (self._call("runs"),), fix)
        self._end(status, f"{reason} (launched at {self._launch.site.file}:{self._launch.site.line})")

    def _nearest_below(self, address: int) -> Allocation | None:
        candidates = filter(None, [*self._named, self._driver.memory.last_below(address)])
        below = [each for each in candidates if each.address <= address]
        return max(below, key=lambda each: each.address, default=None)

    def _end(self, status: int, reason: str) -> None:
        console.explain(reason)
        self._driver.work_graph.poison(self._context, status)

    @property
    def step_limit(self) -> int:
        return self._step_limit or default_step_limit()

    @property
    def heap(self) -> "ptx.Heap":
        return self._driver.code.heap_of(self._context)

    def resolve(self, address: int, write: bool) -> "tuple[int, NDArray[np.uint8]] | None":
        import numpy as np

        memory = self._driver.memory
        allocation = next((each for each in self._named if each.address <= address < each.end), None)
        if allocation is not None:
            allowed = self._named[allocation]
        elif (allocation := memory.find_as_of(self._snapshot, address)) is not None:
            allowed = rights(self._context, allocation)
        if allocation is None or allowed < (READ_WRITE if write else READ):
            self._bad_access = address, write, allocation
            return None
        registered = isinstance(allocation, Pinned) and allocation.registered
        if registered and not memory.address_space.is_mapped(allocation.whole, writable=write):
            self._bad_access = address, write, None
            return None
        self._reached[allocation.address] = allocation
        view = memory.address_space.view(allocation.address, allocation.size, junk=PINNED_JUNK_BYTES)
        return allocation.address, np.frombuffer(view, np.uint8)

    def touched(self, base: int, write: bool, starts: "NDArray[np.int64]", ends: "NDArray[np.int64]") -> None:
        launch, sizes = self._launch, ends - starts
        self._driver.memory.detector.declare(launch, self._reached[base], starts + base, sizes, writes=write)
        nbytes = int(sizes.sum())
        launch.duration += nbytes / DEVICE_BYTES_PER_SECOND
        launch.written += nbytes if write else 0

    def address_of(self, name: str) -> int:
        return self._invocation.function.module.variables[name].address

    def print(self, text: str) -> None:
        console.write(sys.stdout, text)

    def check(self) -> None:
        if monotonic() - self._resumed_at > GRACE_SECONDS and self._driver.shim.is_interrupted():
            raise DriverError(Status.LAUNCH_TIMEOUT)
