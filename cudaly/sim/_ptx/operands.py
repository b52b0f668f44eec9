"""Decodes operands into functions that read and write them for a group of lanes."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from cudaly.sim._ptx.errors import Invalid, Lacking, Unsupported
from cudaly.sim._ptx.lanes import Group
from cudaly.sim._ptx.special import special_register
from cudaly.sim._ptx.syntax import TYPES, DType, Instruction, Operand, Routine, Symbol, Values, enclosed, literal, split
from cudaly.sim._ptx.tokens import is_name
from cudaly.sim._ptx.usage import Usage
from cudaly.sim._ptx.vocabulary import is_special_register

Reader: TypeAlias = Callable[[Group], Values]
Writer: TypeAlias = Callable[[Group, Values], None]
Action: TypeAlias = Callable[[Group], None]

BOOL, U32, U64, I64 = TYPES["pred"], TYPES["u32"], TYPES["u64"], TYPES["s64"]


def nothing(group: Group) -> None:
    """The action of a hint, or of a wait for what is already done."""


def unsigned(dtype: DType) -> DType:
    return dtype if dtype.kind == "b" else TYPES[f"u{8 * dtype.itemsize}"]


def _malformed(operand: Operand) -> Unsupported:
    return Unsupported(f"the simulator lacks the operand {''.join(operand)[:60]!r} in this place")


class Registers:
    """Numbers a function's registers as they come up, and notes which outlive a basic block."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[Symbol, str], int] = {}
        self.dtypes: list[DType] = []
        self.lasting: set[int] = set()
        self.written: set[int] = set()  # so far in the current basic block

    def number(self, symbol: Symbol, name: str) -> int:
        if (symbol, name) not in self.numbers:
            if symbol.type not in TYPES or symbol.size != TYPES[symbol.type].itemsize:
                raise Unsupported(f"the simulator lacks registers of this type, such as {name}")
            self.numbers[symbol, name] = len(self.dtypes)
            self.dtypes.append(unsigned(TYPES[symbol.type]))
        return self.numbers[symbol, name]


class Statement:
    """One instruction while it is being decoded."""

    def __init__(self, instruction: Instruction, routine: Routine, registers: Registers, usage: Usage) -> None:
        self.instruction = instruction
        self.routine = routine
        self.usage = usage
        self.opcode, *self.modifiers = instruction.mnemonic.split(".")
        self.operands = split(instruction.tokens)
        self.writes: set[int] = set()
        self._registers = registers

    def lacking(self) -> Unsupported:
        return Unsupported("the simulator lacks this instruction")

    def option(self, *choices: str) -> str | None:
        """Takes the first modifier that is one of these."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def choice(self, *choices: str) -> str:
        if (found := self.option(*choices)) is None:
            raise self.lacking()
        return found

    def require(self, *modifiers: str) -> None:
        for modifier in modifiers:
            self.choice(modifier)

    def constant(self, operand: Operand) -> int:
        value = literal(operand[-1], I64, len(operand) == 2) if operand and operand[:-1] in ([], ["-"]) else None
        if value is None:
            raise _malformed(operand)
        return int(value[0])

    def ignore(self, choices: frozenset[str]) -> None:
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in choices]

    def finish(self, *counts: int) -> list[Operand]:
        """The operands, once all modifiers have been understood."""
        if self.modifiers:
            raise self.lacking()
        if len(self.operands) not in counts:
            raise Invalid(f"expected {' or '.join(map(str, counts))} operands, found {len(self.operands)}")
        return self.operands

    def symbol(self, operand: Operand, *spaces: str) -> Symbol:
        if len(operand) != 1:
            raise _malformed(operand)
        name, scope = operand[0], self.instruction.scope
        if (symbol := scope.find(name)) is None:
            if not is_name(name) or name == "_" or is_special_register(name) or scope.find(name.partition(".")[0]):
                raise _malformed(operand)
            raise Invalid(f"{name[:60]} is not declared")
        if symbol.lack:
            raise Unsupported(f"it needs {name} ({Lacking(*symbol.lack)})")
        if spaces and symbol.space not in spaces:
            raise _malformed(operand)
        return symbol

    def _register(self, operand: Operand, dtype: DType) -> tuple[int, DType]:
        number = self._registers.number(self.symbol(operand, "reg"), operand[0])
        held = self._registers.dtypes[number]
        if (held.kind == "b") != (dtype.kind == "b"):
            raise _malformed(operand)
        if held.itemsize < dtype.itemsize:
            raise Invalid(f"the register {operand[0]} has the wrong type")
        return number, held

    def guard(self) -> Reader | None:
        name = self.instruction.guard
        return None if name is None else self.reader(["!", name] if self.instruction.negated else [name], BOOL)

    def reader(self, operand: Operand, dtype: DType) -> Reader:
        if not operand:
            raise _malformed(operand)
        if len(operand) == 2 and operand[0] == "!" and dtype.kind == "b":
            predicate = self.reader(operand[1:], dtype)
            return lambda group: ~predicate(group)
        if operand[:-1] in ([], ["-"]) and (constant := literal(operand[-1], dtype, len(operand) == 2)) is not None:
            return lambda group: constant
        if len(operand) == 1 and (special := special_register(operand[0])):
            return lambda group: special(group).astype(unsigned(dtype), copy=False).view(dtype)
        if not is_name(operand[0]):
            raise _malformed(operand)
        if self.symbol(operand[:1]).space != "reg":
            if dtype.kind not in "iu":
                raise _malformed(operand)
            address = self._sum(operand)
            return lambda group: address(group).astype(dtype)
        number, held = self._register(operand, dtype)
        if number not in self._registers.written:
            self._registers.lasting.add(number)
        if held == dtype:
            return lambda group: group[number]
        if held.itemsize == dtype.itemsize:
            return lambda group: group[number].view(dtype)
        narrow = unsigned(dtype)
        return lambda group: group[number].astype(narrow).view(dtype)

    def writer(self, operand: Operand, dtype: DType) -> Writer:
        if operand == ["_"]:
            return lambda group, values: None
        number, held = self._register(operand, dtype)
        self.writes.add(number)
        if self.instruction.guard and number not in self._registers.written:
            self._registers.lasting.add(number)  # the lanes that fail the guard keep the old value
        if held == dtype:
            return lambda group, values: group.__setitem__(number, values)
        if held.itemsize == dtype.itemsize:
            return lambda group, values: group.__setitem__(number, values.view(held))
        extended = dtype if dtype.kind == "i" else unsigned(dtype)
        return lambda group, values: group.__setitem__(number, values.view(extended).astype(held))

    def elements(self, operand: Operand, count: int) -> list[Operand]:
        found = enclosed(operand, "{}") or [operand]
        if len(found) != count:
            raise _malformed(operand)
        return found

    def readers(self, operand: Operand, count: int, dtype: DType) -> list[Reader]:
        return [self.reader(each, dtype) for each in self.elements(operand, count)]

    def writers(self, operand: Operand, count: int, dtype: DType) -> list[Writer]:
        return [self.writer(each, dtype) for each in self.elements(operand, count)]

    def destinations(self, operand: Operand) -> list[Operand]:
        """One register, or the two of `d|p`."""
        return [operand[:1], operand[2:]] if operand[1:2] == ["|"] else [operand]

    def address(self, operand: Operand, space: str) -> tuple[str, Reader]:
        """The space in which the memory really lies, and the addresses in it."""
        inner = enclosed(operand, "[]")
        if inner is None or len(inner) != 1 or not inner[0]:
            raise _malformed(operand)
        symbol = self.instruction.scope.find(inner[0][0]) and self.symbol(inner[0][:1])
        named = symbol.space if symbol and symbol.space != "reg" else None
        if named and space not in ("generic", "param" if named == "argument" else named):
            raise _malformed(operand)
        if named is None and space == "param" and self.routine.is_kernel:
            named = "argument"
        space = {"argument": "param", "param": "local", "const": "global"}.get(named or space, named or space)
        if space not in ("generic", "global", "shared", "local", "param"):
            raise _malformed(operand)
        address = self._sum(inner[0])
        if space == "shared" and not named:
            return space, lambda group: address(group) & 0xFFFFFFFF  # these are 32 bits wide, and wrap
        return space, address

    def _sum(self, operand: Operand) -> Reader:
        """A register, variable or number with an optional offset, as 64-bit addresses."""
        base, signs = self._base(operand[0]), operand[1:-1]
        if len(operand) == 1:
            return base
        if signs not in (["+"], ["-"], ["+", "-"]) or (offset := literal(operand[-1], I64, "-" in signs)) is None:
            raise _malformed(operand)
        return (lambda group: base(group) + offset) if offset.any() else base

    def _base(self, name: str) -> Reader:
        if (constant := literal(name, I64)) is not None:
            return lambda group: constant
        symbol = self.symbol([name], "reg", "global", "const", "shared", "local", "param", "argument", "func")
        if symbol.space == "reg":
            if symbol.size == 8:
                return self.reader([name], I64)
            short = self.reader([name], TYPES["u16"] if symbol.size == 2 else U32)
            return lambda group: short(group).astype(I64)
        if symbol.space == "shared":
            return lambda group: np.array([group.batch.shared_offsets[symbol]])
        if symbol.space in ("global", "const"):
            if symbol.external:
                raise Unsupported(f"{name} is defined in another module, and the simulator does not link")
            return lambda group: np.array([group.batch.memory.host.address_of(symbol.name)])
        offset = np.array([symbol.offset])
        if symbol.space in ("local", "param"):
            return lambda group: offset + group.stack.start
        return lambda group: offset

    def carry(self) -> int:
        """The number of the register that stands for the carry flag."""
        number = self._registers.number(_CARRY, "")
        self._registers.lasting.add(number)
        return number


_CARRY = Symbol("carry", "reg", "pred", 1)
