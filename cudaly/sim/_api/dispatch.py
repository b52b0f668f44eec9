"""What every driver call goes through: counting, the common checks, failures on demand, and its handler."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from cudaly.errors import CudaUnavailableError
from cudaly.sim._api import HANDLERS
from cudaly.sim._api.entry import Handler
from cudaly.sim._base.status import STICKY, BadHandle, DriverError, Status
from cudaly.sim._memory.memory import BadAddress
from cudaly.sim._memory.pools import Pool
from cudaly.sim._races.reports import make_call
from cudaly.sim._state.driver import Caller, Driver
from cudaly.sim._state.graphs import Graph, GraphExec
from cudaly.sim._state.implicit_sync import CODE_CALLS, delay_for_code
from cudaly.sim._state.waiting import Wait
from cudaly.sim._streams.objects import Context, Device, Event, Stream

if TYPE_CHECKING:
    from cudaly.sim._api.nvml import Nvml

_NVML_ROW = -1
_DESTROYERS = frozenset(
    {"cuStreamDestroy", "cuEventDestroy", "cuCtxDestroy", "cuMemPoolDestroy", "cuLibraryUnload", "cuModuleUnload"}
    | {"cuGraphDestroy", "cuGraphExecDestroy"}
)
_FREES = frozenset({"cuMemFree", "cuMemFreeAsync", "cuMemFreeHost"})


class Failure:
    """A request to fail `times` calls, after letting `after` of them through. It may be for one device alone."""

    def __init__(self, status: int, after: int, times: int, ordinal: int | None) -> None:
        self.status = status
        self.after = after
        self.times = times
        self.ordinal = ordinal


class Dispatcher:
    def __init__(self, driver: Driver) -> None:
        rows = driver.shim.rows
        if {row.symbol: row.words for row in rows} != {symbol: handler.words for symbol, handler in HANDLERS.items()}:
            raise CudaUnavailableError(
                "The simulated driver's C library does not match its Python code. Build or install cudaly again."
            )
        self._driver = driver
        self._rows = [(row.name, row.version <= driver.settings.version, HANDLERS[row.symbol]) for row in rows]
        self._failures: dict[str, list[Failure]] = {}
        self._nvml: Nvml | None = None  # made on first use
        self.libraries: dict[int, Callable[..., int]] = {_NVML_ROW: self._dispatch_nvml}  # by row, which is negative

    def add_failure(self, name: str, failure: Failure) -> None:
        self._failures.setdefault(name, []).append(failure)

    def clear_failures(self) -> None:
        self._failures.clear()

    def dispatch(self, caller: Caller, slot: int, words: tuple[int, ...]) -> int | Wait:
        """Answer a call. `slot` is twice the row, plus one in the per-thread form."""
        driver, row = self._driver, slot >> 1
        if row < 0:
            return self.libraries[row](caller, *words)
        if row >= len(self._rows):
            driver.calls[driver.unknown_names[row - len(self._rows)]] += 1
            return Status.NOT_INITIALIZED if driver.inherited else Status.NOT_SUPPORTED
        name, exists, handler = self._rows[row]
        driver.calls[name] += 1
        if not exists:
            return Status.NOT_SUPPORTED
        if handler.needs_init:
            if driver.inherited or not driver.devices:
                return Status.NOT_INITIALIZED
            if caller.in_host_function:
                return Status.NOT_PERMITTED
        driver.work_graph.call_name = name
        caller.default_is_per_thread = slot & 1 == 1
        caller.words = words
        if name in self._failures:
            context = _context_acted_on(caller, handler)
            if status := self._next_failure(name, context.device.ordinal if context else None):
                if status in STICKY and context:
                    driver.work_graph.poison(context, status)
                return status
        spread = handler.spread(words) if handler.implicit else words
        arguments: list[object] = list(spread)
        objects: list[object] = []  # the arguments that are more than a word
        try:
            for position, read in handler.readers:
                arguments[position] = found = read(caller, spread[position])
                objects.append(found)
            if not handler.survives_fault and (context := _context_of(objects)) and context.fault:
                return context.fault
            if driver.captures.open:
                driver.captures.check(caller, name, objects)
            answer = handler.function(caller, *arguments) or 0
        except DriverError as error:
            self._report(error, name, objects, words)
            return error.status
        if name in _DESTROYERS and isinstance(arguments[0], (Stream, Event, Context, Pool, Graph, GraphExec)):
            driver.reports.note_destroyed(arguments[0].handle, name)
        return (delay_for_code(caller) or answer) if name in CODE_CALLS else answer

    def _dispatch_nvml(self, caller: Caller, name_at: int, *words: int) -> int:
        from cudaly.sim._api.nvml import Nvml

        name = ctypes.string_at(name_at).decode()
        self._driver.calls[name] += 1
        self._nvml = self._nvml or Nvml(self._driver)
        if name in self._failures and (status := self._next_failure(name, self._nvml.ordinal_of(words[0]))):
            return status
        return self._nvml.answer(name, *words)

    def _report(self, error: DriverError, name: str, arguments: list[object], words: tuple[int, ...]) -> None:
        """Report the few errors that a correct program never gets."""
        reports, memory = self._driver.reports, self._driver.memory
        stream = next((argument for argument in arguments if isinstance(argument, Stream)), None)
        if isinstance(error, BadHandle):
            call = make_call(name, f"uses {error.noun} {error.handle:#x}")
            reports.invalid_handle(call, error.noun, error.handle)
        elif isinstance(error, BadAddress):
            start, end = error.box.address, error.box.end
            reports.bad_address(make_call(name, "uses", stream, range(start, end)), memory.last_below(start))
        elif name in _FREES and error.status == Status.INVALID_VALUE and memory.find(words[0]) is None:
            reports.bad_free(make_call(name, "frees it again", stream), words[0])

    def _next_failure(self, name: str, ordinal: int | None) -> int:
        status, failures = 0, self._failures[name]
        for failure in (each for each in failures if each.ordinal in (None, ordinal)):
            if failure.after:
                failure.after -= 1
            elif not status:
                status = failure.status
                failure.times -= 1
        failures[:] = [failure for failure in failures if failure.times]
        if not failures:
            del self._failures[name]
        return status


def _context_of(arguments: list[object]) -> Context | None:
    """The context that a call acts on: that of its first argument that has one."""
    for argument in arguments:
        if isinstance(argument, (Stream, Event)):
            return argument.context
        if isinstance(argument, Context):
            return argument
    return None


def _context_acted_on(caller: Caller, handler: Handler) -> Context | None:
    arguments: list[object] = []
    for position, read in handler.readers:
        with suppress(DriverError):
            argument = read(caller, handler.spread(caller.words)[position])
            arguments.append(argument.primary if isinstance(argument, Device) else argument)
    pools = [each.device.primary for each in arguments if isinstance(each, Pool)]
    streams = [each for each in arguments if isinstance(each, Stream)]  # a peer copy names its stream last
    return _context_of([*streams, *arguments, *pools, *caller.stack[-1:]])
