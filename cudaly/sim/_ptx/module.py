"""A parsed module, as the driver sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from cudaly.sim._ptx.errors import Lacking
from cudaly.sim._ptx.program import Program, SharedLayout
from cudaly.sim._ptx.syntax import Routine


class Parameter(NamedTuple):
    name: str
    offset: int
    size: int


class Variable(NamedTuple):
    name: str
    space: str  # "global" or "const"
    size: int
    alignment: int
    initial: bytes  # may be shorter than `size`: the rest is zero
    pointers: tuple[tuple[int, str, int], ...]  # (offset, variable, addend): addresses among the initial bytes
    is_managed: bool = False

    def image(self, address_of: Callable[[str], int]) -> bytes:
        """The first bytes of the variable, with the addresses of other variables filled in. The rest is zero."""
        data = bytearray(self.initial)
        for offset, name, addend in self.pointers:
            data[offset : offset + 8] = ((address_of(name) + addend) % (1 << 64)).to_bytes(8, "little")
        return bytes(data)


class Kernel:
    def __init__(self, routine: Routine, program: Program) -> None:
        self.routine = routine
        self.program = program
        self.name = routine.name
        self.parameters = tuple(Parameter(each.name, each.offset, each.size) for each in routine.parameters)
        self.parameter_size = routine.argument_size
        self.local_size = routine.frame_size
        self.max_threads = prod(routine.bounds[".maxntid"]) if ".maxntid" in routine.bounds else None
        self.required_block = routine.bounds.get(".reqntid")

    @cached_property
    def _routines(self) -> list[Routine]:
        return self.program.reachable(self.routine)

    @cached_property
    def shared_layout(self) -> SharedLayout:
        return self.program.lay_out_shared(self._routines)

    @property
    def shared_size(self) -> int:
        """Bytes of static shared memory."""
        return self.shared_layout.static_size

    @cached_property
    def bytes_per_thread(self) -> int:
        """About what a thread's registers and stack take while the kernel runs."""
        return self.program.weigh(self._routines)

    def prepare(self) -> None:
        """Decodes the kernel, once. Raises `PtxError` if it is invalid, and `Lacking` if it cannot run here."""
        if lack := self.program.unit.scope.names[self.name].lack:
            raise Lacking(*lack)
        _ = self.bytes_per_thread


@dataclass(eq=False)
class Module:
    version: tuple[int, int]
    target: int  # 75 for sm_75
    kernels: dict[str, Kernel]
    variables: dict[str, Variable]
