"""What the parser makes of a function: declarations in nested scopes, and instructions not yet decoded."""

import re
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

# An instruction's type decides what its operands hold, so no narrower element type can be stated.
Values: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Operand: TypeAlias = list[str]

TYPES: dict[str, DType] = {
    "pred": np.dtype(bool),
    **{f"{kind}{8 * size}": np.dtype(f"{code}{size}") for kind, code in ("bu", "uu", "si") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype("u2"),
    "f16x2": np.dtype("u4"),
    "bf16x2": np.dtype("u4"),
}
VECTORS = {"v2": 2, "v4": 4, "v8": 8}

# The top byte of a generic address tells its space. Global addresses have zero there.
WINDOW_SHIFT = 56
WINDOWS = {"global": 0, "shared": 1 << 56, "local": 2 << 56, "param": 3 << 56}
FUNCTIONS = 4 << 56

_INTEGER = re.compile(r"(?:(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|[1-9][0-9]{0,19})|(0[0-7]{0,22}))U?")
_HEX_FLOAT = re.compile(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}")
_DECIMAL = re.compile(r"[0-9]+\.?[0-9]*(?:[eE][-+]?[0-9]+)?")


def integer(token: str) -> int | None:
    match = _INTEGER.fullmatch(token)
    if match is None:
        return None
    return int(match[1], 0) if match[1] else int(match[2], 8)


def literal(token: str, dtype: DType, negative: bool = False) -> Values | None:
    """A constant as one element of `dtype`, or None if the token is no constant of that type."""
    if (whole := integer(token)) is not None:
        whole = -whole if negative else whole
        if dtype.kind in "bf":
            with np.errstate(all="ignore"):
                return np.array([float(whole)]).astype(dtype)
        return np.array([whole % (1 << 64)], np.uint64).astype(dtype)
    if _HEX_FLOAT.fullmatch(token):
        real = np.frombuffer(bytes.fromhex(token[2:])[::-1], f"f{len(token) // 2 - 1}")
    elif _DECIMAL.fullmatch(token):
        real = np.frombuffer(struct.pack("d", float(token)), np.float64)
    else:
        return None
    real = -real if negative else real
    if dtype.kind == "f":
        with np.errstate(all="ignore"):
            return real.astype(dtype)
    return real.view(dtype) if real.itemsize == dtype.itemsize else None


def split(tokens: list[str]) -> list[Operand]:
    """Splits at the commas outside brackets."""
    operands: list[Operand] = [[]]
    depth = 0
    for token in tokens:
        if token == "," and not depth:
            operands.append([])
        else:
            depth += (token in ("{", "[", "(")) - (token in ("}", "]", ")"))
            operands[-1].append(token)
    return operands if tokens else []


def enclosed(operand: Operand, brackets: str) -> list[Operand] | None:
    return split(operand[1:-1]) if operand[:1] == [brackets[0]] and operand[-1] == brackets[1] else None


@dataclass(eq=False)
class Symbol:
    """A declared name. Its `space` is a state space, or "argument" (of a kernel), "label", "targets" or "func"."""

    name: str
    space: str
    type: str = "b8"
    size: int = 0
    alignment: int = 1
    offset: int = 0  # in the frame or among the arguments; a label's instruction; a function's address
    count: int = 0  # of the registers that `%r<count>` declares
    external: bool = False
    lack: tuple[int, str] | None = None  # on which line the parser could not read its declaration, and why
    refers: tuple[str, ...] = ()  # the labels in a list of targets
    parameters: "list[Symbol]" = field(default_factory=list)  # of a function
    element: "Symbol | None" = None  # of a vector register

    @property
    def selectors(self) -> list[str]:
        return list("xyzw"[: self.size // self.element.size]) if self.element else []


@dataclass(eq=False)
class Scope:
    outer: "Scope | None" = None
    names: dict[str, Symbol] = field(default_factory=dict)
    numbered: dict[str, Symbol] = field(default_factory=dict)

    def find(self, name: str) -> Symbol | None:
        stem = name.rstrip("0123456789")
        digits = name[len(stem) :]
        scope: Scope | None = self
        while scope is not None:
            if name in scope.names:
                return scope.names[name]
            if 0 < len(digits) < 10 and (family := scope.numbered.get(stem)) and int(digits) < family.count:
                return family
            scope = scope.outer
        name, _, selector = name.partition(".")
        vector = self.find(name) if selector else None
        return vector.element if vector and selector in vector.selectors else None


class Instruction(NamedTuple):
    mnemonic: str
    tokens: list[str]  # of the operands
    guard: str | None
    negated: bool
    scope: Scope
    line: int
    source: tuple[int, int] | None  # the file's number and the line in it, from .loc


@dataclass(eq=False)
class Routine:
    """The body of a kernel or of a device function."""

    name: str
    line: int
    is_kernel: bool
    scope: Scope
    parameters: list[Symbol] = field(default_factory=list)
    results: list[Symbol] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    shared: list[Symbol] = field(default_factory=list)
    bounds: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    mentions: set[str] = field(default_factory=set)
    opcodes: set[str] = field(default_factory=set)
    calls_indirectly: bool = False
    frame_size: int = 0  # local variables, and the parameters of calls
    frame_alignment: int = 1
    argument_size: int = 0


@dataclass(eq=False)
class Unit:
    """What the functions of one module have in common."""

    scope: Scope = field(default_factory=Scope)
    routines: dict[str, Routine] = field(default_factory=dict)
    addressed: set[str] = field(default_factory=set)  # names whose address is taken, among others
    files: dict[int, str] = field(default_factory=dict)
    sources: dict[int, str] = field(default_factory=dict)  # `file:line` by PTX line, where there is no .loc
