"""Decodes a function into basic blocks, each a list of actions and a way to leave."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from cudaly.sim._ptx import atomics, barriers, copies, matrices, mbarriers, moves, tensor_copies
from cudaly.sim._ptx.barriers import Barrier
from cudaly.sim._ptx.block_order import Position, order
from cudaly.sim._ptx.errors import Invalid, Lacking, LaneFault, PtxError, Unparsable, Unsupported
from cudaly.sim._ptx.lanes import Group, Subgroup
from cudaly.sim._ptx.library import LIBRARY
from cudaly.sim._ptx.operands import I64, U32, Action, Reader, Registers, Statement
from cudaly.sim._ptx.syntax import DType, Instruction, Routine, Symbol, Unit, enclosed
from cudaly.sim._ptx.tokens import is_name
from cudaly.sim._ptx.usage import Usage
from cudaly.sim._ptx.vocabulary import is_system_function


class Jump(NamedTuple):
    targets: list[int]
    selector: Reader | None = None


class Call(NamedTuple):
    address: Reader
    arguments: list[Symbol]
    results: list[Symbol]


class Return(NamedTuple):
    exits: bool


Transfer: TypeAlias = Jump | Call | Return | Barrier


@dataclass
class Block:
    last: Instruction  # to blame for what goes wrong in leaving
    actions: list[tuple[Action, Instruction]] = field(default_factory=list)
    transfer: Transfer | None = None
    guard: Reader | None = None  # of the transfer
    following: int = 0  # where lanes go on unless they jump or return
    is_latch: bool = False


class Code(NamedTuple):
    blocks: list[Block]
    dtypes: list[DType]
    lasting: set[int]
    register_bytes: int


def _sizes(symbols: list[Symbol]) -> list[int]:
    return [each.size for each in symbols]


def fits(passed: list[Symbol], declared: list[Symbol]) -> bool:
    return _sizes(passed) == _sizes(declared)


def _branch(statement: Statement) -> Jump:
    statement.option("uni")
    if statement.opcode == "bra":
        return Jump([statement.symbol(statement.finish(1)[0], "label").offset])
    statement.choice("idx")
    selector, table = statement.finish(2)
    labels = statement.symbol(table, "targets").refers
    return Jump([statement.symbol([label], "label").offset for label in labels], statement.reader(selector, U32))


def _leave(statement: Statement) -> Return:
    statement.option("uni")
    statement.finish(0)
    return Return(statement.opcode == "exit" or statement.routine.is_kernel)


def _call(statement: Statement, unit: Unit) -> Call | Action | Barrier:
    statement.option("uni")
    operands = list(statement.finish(1, 2, 3, 4))

    def parameters() -> list[Symbol]:
        names = enclosed(operands[0], "()") if operands else None
        if names is not None:
            del operands[0]
        return [statement.symbol(name, "param") for name in names or []]

    results = parameters()
    target = operands.pop(0) if operands else []
    callee, arguments = statement.symbol(target, "func", "reg"), parameters()
    if len(operands) != (callee.space == "reg") or (operands and not statement.routine.calls_indirectly):
        raise Unsupported("a call through a register needs a prototype, and no other call takes one")
    if callee.space == "func":
        routine = unit.routines.get(callee.name)
        if routine is None and (function := LIBRARY.get(callee.name)):
            if (_sizes(arguments), _sizes(results)) == (function.parameter_sizes, function.result_sizes):
                return function.bind(arguments, results)
        elif routine is None and is_system_function(callee.name):
            raise Unsupported(f"the simulator lacks the function {callee.name}")
        elif routine is None or routine.is_kernel:
            raise Invalid(f"the module does not define the function {callee.name}")
        if routine is None or not (fits(arguments, routine.parameters) and fits(results, routine.results)):
            raise Unsupported(f"the parameters are not those of {callee.name}")
    return Call(statement.reader(target, I64), arguments, results)


_DECODERS: dict[str, Callable[[Statement], Action | Transfer]] = {
    "mov": moves.move,
    "cvta": moves.convert_address,
    "isspacep": moves.is_in_space,
    "st": moves.store,
    "cp": copies.copy_async,
    "mbarrier": mbarriers.mbarrier,
    "tensormap": tensor_copies.tensormap,
    "nanosleep": moves.sleep,
    "trap": moves.trap,
    "createpolicy": moves.create_policy,
    "elect": barriers.elect,
    "activemask": barriers.active_mask,
    **dict.fromkeys(("ld", "ldu"), moves.load),
    **dict.fromkeys(("fence", "membar"), moves.fence),
    **dict.fromkeys(moves.HINTS, moves.hint),
    **dict.fromkeys(("atom", "red"), atomics.atomic),
    **dict.fromkeys(("bar", "barrier"), barriers.barrier),
    **dict.fromkeys(("shfl", "vote", "match", "redux"), barriers.collective),
    **dict.fromkeys(("bra", "brx"), _branch),
    **dict.fromkeys(("ret", "exit"), _leave),
    **matrices.DECODERS,
}


def _guarded(action: Action, guard: Reader) -> Action:
    def run(group: Group) -> None:
        passes = guard(group)
        count = np.count_nonzero(passes)
        if count == len(passes):
            action(group)
        elif count:
            positions = np.flatnonzero(passes)
            subgroup = Subgroup(group, positions)
            with LaneFault.among(positions):
                action(subgroup)
            subgroup.save()

    return run


def decode(routine: Routine, unit: Unit) -> Code:
    instructions = [*routine.instructions, Instruction("ret", [], None, False, routine.scope, routine.line, None)]
    registers, usage = Registers(), Usage(routine)
    targets = _targets(instructions)
    blocks: list[Block] = []
    starting_at: dict[int, int] = {}
    for index, instruction in enumerate(instructions):
        if not blocks or blocks[-1].transfer is not None or index in targets:
            starting_at[index] = len(blocks)
            blocks.append(Block(instruction, following=len(blocks) + 1))
            registers.written.clear()
        statement, block = Statement(instruction, routine, registers, usage), blocks[-1]
        try:
            guard = statement.guard()
            opcode = statement.opcode
            decoded = _call(statement, unit) if opcode == "call" else _DECODERS.get(opcode, moves.compute)(statement)
        except Unsupported as error:
            raise _explained(error, instruction, routine) from None
        registers.written |= statement.writes
        block.last = instruction
        if isinstance(decoded, Transfer):
            block.transfer, block.guard = decoded, guard
        else:
            block.actions.append((_guarded(decoded, guard) if guard else decoded, instruction))
    for block in blocks:
        if isinstance(block.transfer, Jump):
            block.transfer.targets[:] = [starting_at[target] for target in block.transfer.targets]
    return Code(_arrange(blocks), registers.dtypes, registers.lasting, sum(each.itemsize for each in registers.dtypes))


def _explained(error: Unsupported, instruction: Instruction, routine: Routine) -> PtxError:
    for before, word in pairwise(instruction.tokens):
        if is_name(word) and (is_name(before) or before[0].isdigit() or before == "]"):
            return Unparsable(instruction.line, f"expected ',' or ';', found {word[:40]!r}")
    kind = PtxError if isinstance(error, Invalid) else Lacking
    return kind(instruction.line, f"cannot run `{instruction.mnemonic[:80]}` in {routine.name}: {error}")


def _targets(instructions: list[Instruction]) -> set[int]:
    """The instructions that some branch leads to. Debugging information has many labels that none does."""
    found = set()
    for instruction in instructions:
        if instruction.mnemonic.startswith(("bra", "brx")) and instruction.tokens:
            named = instruction.scope.find(instruction.tokens[-1])
            labels = [named, *map(instruction.scope.find, named.refers)] if named else []
            found |= {label.offset for label in labels if label and label.space == "label"}
    return found


def _arrange(blocks: list[Block]) -> list[Block]:
    def goes_on(block: Block) -> bool:
        return block.guard is not None or not isinstance(block.transfer, Jump | Return)

    def jumps(block: Block) -> list[int]:
        return block.transfer.targets if isinstance(block.transfer, Jump) else []

    positions = order([jumps(block) + [block.following] * goes_on(block) for block in blocks])
    ranks = {position: rank for rank, position in enumerate(positions)}

    def destination(target: int, origin: int) -> int:
        rank = ranks[Position(target, False)]
        return rank if rank > origin else ranks[Position(target, True)]

    arranged = []
    for rank, (index, is_latch) in enumerate(positions):
        block = blocks[index]
        if is_latch:
            block = Block(block.last, following=ranks[Position(index, False)], is_latch=True)
        else:
            jumps(block)[:] = [destination(target, rank) for target in jumps(block)]
            if goes_on(block):
                block.following = destination(block.following, rank)
        arranged.append(block)
    return arranged
