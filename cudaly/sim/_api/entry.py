"""Declares the function that answers an entry point. Its annotations say how to read each C argument.

    int                     a 64-bit word: a size, an address, or a handle that is not looked up
    Int, UInt               a C int or unsigned int
    Device, Context, ...    a handle, which must be valid
    c_int, c_void_p, ...    an output of that type; with `| None` the pointer may be null
    Current                 the current context, which takes up no C argument
    DefaultStream           stream 0 of the current context, likewise

The first parameter is the `Caller`. The function raises `DriverError` to fail, and returns a `Wait` if it must block.
"""

import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, NoReturn, TypeVar, get_args, get_origin

from cudaly.sim._base.status import BadHandle, DriverError, Status, require
from cudaly.sim._memory.pools import Pool
from cudaly.sim._state.driver import Caller
from cudaly.sim._state.graphs import Graph, GraphExec
from cudaly.sim._state.waiting import Wait
from cudaly.sim._streams.objects import PER_THREAD_STREAM, Context, Device, Event, Stream

Reader = Callable[[Caller, int], object]
F = TypeVar("F", bound=Callable[..., Wait | None])


def _int(caller: Caller, word: int) -> int:
    return (word + 0x8000_0000 & 0xFFFF_FFFF) - 0x8000_0000


def _device(caller: Caller, word: int) -> Device:
    ordinal = word & 0xFFFF_FFFF
    if ordinal >= len(caller.driver.devices):
        raise DriverError(Status.INVALID_DEVICE)
    return caller.driver.devices[ordinal]


def _any_context(caller: Caller, handle: int) -> Context:
    """A primary context's handle is good even while the context is not active."""
    context = caller.driver.contexts.get(handle)
    if context is None:
        raise BadHandle(Status.INVALID_CONTEXT, "context", handle)
    return context


def _context(caller: Caller, handle: int) -> Context:
    context = _any_context(caller, handle)
    if not context.active:
        raise DriverError(Status.CONTEXT_IS_DESTROYED)
    return context


def _current(caller: Caller, word: int) -> Context:
    return caller.current()


def read_stream(caller: Caller, handle: int) -> Stream:
    if handle <= PER_THREAD_STREAM:
        return caller.default_stream(caller.current(), handle)
    return caller.driver.streams.get(handle) or _refuse(Status.INVALID_HANDLE, "stream", handle)


def _event(caller: Caller, handle: int) -> Event:
    return caller.driver.events.get(handle) or _refuse(Status.INVALID_HANDLE, "event", handle)


def _default_stream(caller: Caller, word: int) -> Stream:
    return read_stream(caller, 0)


def _pool(caller: Caller, handle: int) -> Pool:
    return caller.driver.memory.pools.get(handle) or _refuse(Status.INVALID_VALUE, "pool", handle)


def _graph(caller: Caller, handle: int) -> Graph:
    unfinished = (capture.graph for capture in caller.driver.captures.open if capture.graph.handle == handle)
    graph = caller.driver.graphs.get(handle) or next(unfinished, None)
    return graph or _refuse(Status.INVALID_VALUE, "graph", handle)


def _executable(caller: Caller, handle: int) -> GraphExec:
    return caller.driver.executables.get(handle) or _refuse(Status.INVALID_VALUE, "executable graph", handle)


def _refuse(status: Status, kind: str, handle: int) -> NoReturn:
    raise BadHandle(status, kind, handle)


def read_struct(layout: struct.Struct, address: int) -> tuple[int, ...]:
    require(address)
    return layout.unpack(ctypes.string_at(address, layout.size))


Int = Annotated[int, _int]
UInt = Annotated[int, lambda caller, word: word & 0xFFFF_FFFF]
Current = Annotated[Context, _current]
DefaultStream = Annotated[Stream, _default_stream]
ContextOrNone = Annotated[Context | None, lambda caller, word: _any_context(caller, word) if word else None]
ContextOrCurrent = Annotated[Context, lambda caller, word: _context(caller, word) if word else caller.current()]

_READERS: dict[object, Reader] = {
    Device: _device,
    Context: _context,
    Stream: read_stream,
    Event: _event,
    Pool: _pool,
    Graph: _graph,
    GraphExec: _executable,
}


def _reader(annotation: object) -> Reader:
    if get_origin(annotation) is Annotated:
        reader: Reader = get_args(annotation)[1]
        return reader
    if annotation in _READERS:
        return _READERS[annotation]
    optional = isinstance(annotation, UnionType)
    at: Callable[[int], object] = (get_args(annotation) or (annotation,))[0].from_address

    def output(caller: Caller, address: int) -> object:
        if address:
            return at(address)
        if optional:
            return None
        raise DriverError(Status.INVALID_VALUE)

    return output


@dataclass(slots=True)
class Handler:
    function: Callable[..., Wait | None]
    readers: list[tuple[int, Reader]]  # by position, for the parameters that are not plain words
    implicit: list[int]  # the positions of those that take up no C argument
    words: int
    needs_init: bool
    survives_fault: bool

    def spread(self, words: tuple[int, ...]) -> list[int]:
        """A word for each parameter."""
        spread = list(words)
        for position in self.implicit:
            spread.insert(position, 0)
        return spread


HANDLERS: dict[str, Handler] = {}


def entry(*symbols: str, needs_init: bool = True, survives_fault: bool = False) -> Callable[[F], F]:
    """Make a function answer these symbols of `entry_points.h`.

    Unless it `survives_fault`, a call on a faulted context, or on a stream or event of one, returns that fault.
    """

    def register(function: F) -> F:
        annotations = [value for name, value in function.__annotations__.items() if name != "return"][1:]
        readers = [(position, _reader(each)) for position, each in enumerate(annotations) if each is not int]
        implicit = [position for position, reader in readers if reader in (_current, _default_stream)]
        handler = Handler(function, readers, implicit, len(annotations) - len(implicit), needs_init, survives_fault)
        HANDLERS.update(dict.fromkeys(symbols, handler))
        return function

    return register
