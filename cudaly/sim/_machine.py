"""The controls of the simulated machine."""

import operator
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, SupportsIndex

from cudaly.protocols import SupportsCudaStream
from cudaly.sim._api.dispatch import Dispatcher, Failure
from cudaly.sim._base.sites import Site
from cudaly.sim._problems import Problem
from cudaly.sim._state.driver import Caller, Driver
from cudaly.sim._state.launches import default_step_limit
from cudaly.sim._streams.objects import LEGACY_STREAM, PER_THREAD_STREAM, Stream
from cudaly.sim._streams.work_graph import Gate
from cudaly.sim._timeline import Entry, Span


class Live(NamedTuple):
    """How many things have been created and not yet destroyed.

    `allocations` are those of device memory, and `nbytes` is their size as asked for. Both drop when a free is queued.
    `pinned` counts allocations and registrations of host memory, and `modules` loaded modules and libraries.
    `graphs` counts graphs and their executables, each as one.
    """

    streams: int = 0
    events: int = 0
    allocations: int = 0
    nbytes: int = 0
    pinned: int = 0
    modules: int = 0
    graphs: int = 0


class Made(NamedTuple):
    """One thing that `Live` counts."""

    kind: str  # the field that counts it
    nbytes: int  # of device memory
    site: Site


class Machine:
    """The simulated machine of this process. Get it from `start` or `current`."""

    def _attach(self, driver: Driver) -> None:
        self._driver = driver
        self._dispatcher = Dispatcher(driver)
        self._caches: list[Callable[[], Live]] = []  # each says what another library keeps only for reuse
        self._exclusively = driver.shim.exclusively
        driver.shim.attach(self._dispatcher.dispatch, lambda: Caller(driver), driver.note_fork)

    def __repr__(self) -> str:
        settings = self._driver.settings
        major, minor = divmod(settings.version // 10, 100)
        return f"<Machine of {settings.devices} simulated devices, driver {major}.{minor}>"

    @property
    def calls(self) -> Counter[str]:
        """How often each entry point was called, failures included, by its name without a version suffix."""
        return self._driver.calls

    @property
    def step_limit(self) -> int:
        """How long a kernel may run before it counts as endless, and fails with `CUDA_ERROR_LAUNCH_TIMEOUT`.

        A step is one instruction over up to 1024 threads, and each batch of blocks has the whole limit. A launch keeps
        the limit that applied when it was queued.
        """
        return self._driver.step_limit or default_step_limit()

    @step_limit.setter
    def step_limit(self, steps: int) -> None:
        self._driver.step_limit = integer("step_limit", steps, 1)

    def contexts(self) -> frozenset[int]:
        """The devices that have a context, primary or not."""
        contexts = self._driver.contexts
        return self._exclusively(lambda _: frozenset(each.device.ordinal for each in contexts.values() if each.active))

    def live(self) -> Live:
        """What exists now. Compare two of these to find a leak."""
        driver, memory = self._driver, self._driver.memory
        return self._exclusively(
            lambda _: Live(
                len(driver.streams),
                len(driver.events),
                memory.device_allocations,
                memory.device_bytes,
                memory.pinned,
                driver.code.count(),
                len(driver.graphs) + len(driver.executables),
            )
        )

    def problems(self) -> list[Problem]:
        """The problems found so far, in the order found. Each appears once, however often a loop repeats it.

        They are found from the driver calls alone, whatever order the work ran in. Work is ordered by its stream, by
        events, by the rules of the legacy stream, and by what the host has seen: after a wait, a successful poll or the
        start of a host function, all that is queued follows the work that was seen to be done. That holds whichever
        thread saw it, since the simulator cannot see Python's locks.

        It does not see what the CPU itself does with pinned memory, nor races on pageable memory. Work in a context
        with a sticky fault is not checked.
        """

        def collect(_: Caller) -> list[Problem]:
            if not self._driver.inherited:
                self._driver.memory.detector.catch_up()
            return list(self._driver.reports.problems)

        self._exclusively(collect)
        self._finish_long_kernels()
        return self._exclusively(collect)

    def timeline(self) -> list[Span]:
        """Run all the work that can run, and return what has run. Unlike a wait, this orders nothing."""
        self._exclusively(lambda _: self._driver.run_all())
        self._finish_long_kernels()
        return self._exclusively(lambda _: self._driver.work_graph.recorder.spans())

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the `timeline` as Chrome trace JSON, which Perfetto opens."""
        from cudaly.sim._streams.trace import save_trace

        save_trace(self.timeline(), path)

    def fail(
        self,
        entry_point: str,
        code: SupportsIndex,
        *,
        after: int = 0,
        times: int = 1,
        device: SupportsIndex | str | None = None,
    ) -> None:
        """Let `after` calls of an entry point through, then make `times` calls return `code` and do nothing.

        A sticky code, such as 700, also faults the call's context permanently, as a bad kernel would. NVML's
        functions, such as `nvmlDeviceGetPowerUsage`, can fail too, with NVML's codes.

        With `device`, only the calls on that device count: those that name it or one of its contexts, streams, events
        or pools, and otherwise those that are made while it is current.
        """
        failure = Failure(
            integer("code", code, 1, 2**31 - 1),
            integer("after", after, 0),
            integer("times", times, 1),
            None if device is None else _ordinal_of(device, self._driver.settings.devices),
        )
        name = self._plain_name(entry_point)
        self._exclusively(lambda _: self._dispatcher.add_failure(name, failure))

    @contextmanager
    def hold(self, stream: SupportsCudaStream | int) -> Iterator[None]:
        """Keep a stream busy during a `with` statement. Work that is queued on it meanwhile waits.

        Any thread may end the hold, and a blocking driver wait for the held work lasts until then. On the thread that
        began the hold, such a wait fails with `CUDA_ERROR_TIMEOUT` rather than hang.
        """
        handle, ordinal = _locate(stream)
        gate = Gate()
        holders: list[Caller] = []

        def close_gate(caller: Caller) -> None:
            self._driver.work_graph.call_name = "hold"
            self._driver.work_graph.enqueue(self._find_stream(caller, handle, ordinal), gate)
            caller.gates.add(gate)
            holders.append(caller)

        def open_gate(_: Caller) -> None:
            if holders and not self._driver.inherited:  # a child must not run its parent's work
                holders.pop().gates.remove(gate)
                self._driver.work_graph.open(gate)

        try:
            self._exclusively(close_gate)
            yield
        finally:
            self._exclusively(open_gate)

    # For the command line and the pytest plugin, which use no other private name of a machine.

    def _device_count(self) -> int:
        """The number of GPUs, including those that `CUDA_VISIBLE_DEVICES` hides."""
        return self._driver.settings.devices

    def _in_use(self) -> Live:
        """What `live` counts, less the caches of other libraries."""
        columns = zip(self.live(), *(cached() for cached in self._caches), strict=True)
        return Live(*(live - sum(cached) for live, *cached in columns))

    def _made(self) -> dict[int, Made]:
        """What exists now, by numbers that are never used again."""
        driver = self._driver

        def collect(_: Caller) -> dict[int, Made]:
            made = {key: Made("streams", 0, each.site) for key, each in driver.streams.items()}
            made |= {key: Made("events", 0, each.site) for key, each in driver.events.items()}
            made |= {key: Made("graphs", 0, each.site) for key, each in (driver.graphs | driver.executables).items()}
            made |= {key: Made("allocations", each.size, each.site) for key, each in driver.virtual.physical.items()}
            for each in driver.memory.counted():
                kind, nbytes = ("pinned", 0) if each.on_host else ("allocations", each.size)
                made[each.identifier] = Made(kind, nbytes, each.site)
            return made

        return self._exclusively(collect)

    def _on_problem(self, listener: Callable[[Problem], None]) -> None:
        """Call `listener` with each new problem. It runs inside a driver call, so it must not make one."""
        self._driver.reports.listeners.append(listener)

    def _on_span(self, listener: Callable[[Entry], None]) -> None:
        """Call `listener` as each operation ends. It runs inside a driver call, so it must not make one."""
        self._driver.work_graph.recorder.listeners.append(listener)

    def _forget_repeats(self) -> None:
        """Report a problem again even if the same lines have caused it before."""
        self._exclusively(lambda _: self._driver.reports.forget_repeats())

    def _clear_failures(self) -> None:
        """Cancel the failures that `fail` has set up and no call has met."""
        self._exclusively(lambda _: self._dispatcher.clear_failures())

    def _faulted_devices(self) -> list[int]:
        """The devices with a sticky error. A destroyed context does not count, unless it is a primary one."""
        faulted = self._exclusively(lambda _: [each for each in self._driver.contexts.values() if each.fault])
        return sorted({each.device.ordinal for each in faulted if each.active or each is each.device.primary})

    def _finish_long_kernels(self) -> None:
        while not self._driver.inherited and self._exclusively(lambda _: self._driver.stalls.resume_yielded()):
            pass

    def _find_stream(self, caller: Caller, handle: int, ordinal: int | None) -> Stream:
        driver = self._driver
        if handle > PER_THREAD_STREAM:
            if handle not in driver.streams:
                raise ValueError(f"Cannot hold {handle:#x}: it is not a stream, or the stream was destroyed.")
            return driver.streams[handle]
        if ordinal is None:
            if not caller.stack:
                raise ValueError(
                    f"Cannot hold stream {handle}: it means a default stream of the current context, and none is "
                    "current. Make one current, or pass a stream object that has get_device()."
                )
            context = caller.stack[-1]
        elif ordinal < len(driver.devices):
            context = driver.devices[ordinal].primary
        else:
            raise ValueError(f"Cannot hold a stream of device {ordinal}: the driver has {len(driver.devices)} devices.")
        return caller.default_stream(context, handle or LEGACY_STREAM)

    def _plain_name(self, entry_point: object) -> str:
        if not isinstance(entry_point, str):
            raise TypeError(f"entry_point must be a name such as 'cuStreamCreate', not {entry_point!r}.")
        from cudaly.sim._api.nvml import NAMES

        names = {row.name for row in self._driver.shim.rows} | NAMES
        name = re.sub(r"(_v\d+)?(_ptsz|_ptds)?$", "", entry_point)
        if name not in names:
            import difflib

            hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, names, n=1))
            raise ValueError(f"{entry_point!r} is not an entry point of the simulated driver.{hint}")
        return name


def _ordinal_of(device: object, count: int) -> int:
    if isinstance(device, str) and (found := re.fullmatch(r"cuda:(\d+)", device)):
        device = int(found[1])
    return integer("device", device, 0, count - 1)


def _locate(stream: object) -> tuple[int, int | None]:
    """A stream's handle, and its device if the handle alone does not say."""
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is None:
        if isinstance(stream, bool) or not isinstance(stream, SupportsIndex):
            raise TypeError(f"hold takes an object with __cuda_stream__ or an int handle, not {stream!r}.")
        return integer("A stream handle", stream, 0), None
    handle = integer("A stream handle", (protocol() if callable(protocol) else protocol)[1], 0)
    get_device = getattr(stream, "get_device", None)
    if handle > PER_THREAD_STREAM or get_device is None:
        return handle, None
    return handle, integer("A stream's device", get_device(), 0)


def integer(what: str, value: object, minimum: int, maximum: int | None = None) -> int:
    allowed = f"an integer of at least {minimum}" if maximum is None else f"an integer from {minimum} to {maximum}"
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{what} must be {allowed}, not {value!r}.")
    number = operator.index(value)
    if number < minimum or (maximum is not None and number > maximum):
        raise ValueError(f"{what} must be {allowed}, not {number}.")
    return number
