"""`cp.async`, in its plain and bulk forms. A copy is made at once, so waiting for it does nothing."""

import numpy as np

from cudaly.sim._base.status import Status
from cudaly.sim._ptx import mbarriers, tensor_copies
from cudaly.sim._ptx.errors import LaneFault, Unsupported
from cudaly.sim._ptx.lanes import Group, spread
from cudaly.sim._ptx.moves import CACHING, state_space
from cudaly.sim._ptx.operands import BOOL, I64, U32, Action, Reader, Statement, nothing
from cudaly.sim._ptx.syntax import TYPES, Operand, Values

_BYTE = TYPES["u8"]
_BULK_UNIT = 16
_LARGEST_BULK = 1 << 20  # more than a block has of shared memory


def copy_async(statement: Statement) -> Action:
    statement.require("async")
    is_bulk = statement.option("bulk")
    if waits := statement.option("commit_group", "wait_all", "wait_group"):
        statement.option("read")
        statement.finish(int(waits == "wait_group"))
        return nothing
    if statement.option("mbarrier"):
        return mbarriers.arrive_after_copies(statement)
    statement.ignore(CACHING)
    hints = int(statement.option("L2::cache_hint") is not None)
    if is_bulk and statement.option("tensor"):
        return tensor_copies.copy_box(statement, hints)
    return _bulk(statement, hints) if is_bulk else _plain(statement, hints)


def _plain(statement: Statement, hints: int) -> Action:
    statement.choice("shared", "shared::cta")
    statement.require("global")
    operands = statement.finish(3 + hints, 4 + hints)
    if (size := statement.constant(operands[2])) not in (4, 8, 16):
        raise Unsupported("it copies 4, 8 or 16 bytes")
    target, source = statement.address(operands[0], "shared")[1], statement.address(operands[1], "global")[1]
    length = _source_length(statement, operands[-1 - hints], size)

    def run(group: Group) -> None:
        addresses, lengths = spread(source(group), group.size), spread(length(group), group.size)
        rows = np.zeros((group.size, size), _BYTE)  # what is not read is filled with zeros
        if len(whole := np.flatnonzero(lengths >= size)):
            with group.at(whole) as readers:
                rows[whole] = readers.load("global", addresses[whole], _BYTE, size)
        if len(short := np.flatnonzero((lengths > 0) & (lengths < size))):
            owners, offsets = _runs(short, lengths[short])
            with group.at(owners) as readers:
                rows[owners, offsets] = readers.load("global", addresses[owners] + offsets, _BYTE, 1)
        group.store("shared", target(group), rows)

    return run


def _source_length(statement: Statement, operand: Operand, size: int) -> Reader:
    """The operand is that length, or a predicate that says to ignore the source."""
    symbol = statement.instruction.scope.find(operand[-1]) if operand else None
    if symbol is None or symbol.type != "pred":
        return statement.reader(operand, U32)
    ignores = statement.reader(operand, BOOL)
    return lambda group: ~ignores(group) * size


def _runs(owners: Values, lengths: Values) -> tuple[Values, Values]:
    """Each owner as often as its length says, and beside it a count from zero."""
    lengths = lengths.astype(I64)
    return owners.repeat(lengths), np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)


def _bulk(statement: Statement, hints: int) -> Action:
    if statement.option("prefetch"):
        statement.require("L2", "global")
        statement.finish(2 + hints)
        return nothing
    spaces = state_space(statement), state_space(statement)
    if spaces not in (("shared", "global"), ("global", "shared"), ("shared", "shared")):
        raise statement.lacking()
    signals = spaces[0] == "shared"
    statement.require("mbarrier::complete_tx::bytes" if signals else "bulk_group")
    operands = statement.finish(3 + signals + hints)
    target, source = (statement.address(*pair)[1] for pair in zip(operands, spaces, strict=False))
    size = statement.reader(operands[2], U32)
    signal = mbarriers.bytes_completer(statement, operands[3]) if signals else None

    def run(group: Group) -> None:
        targets, sources, sizes = (spread(read(group), group.size) for read in (target, source, size))
        if (bad := (sizes % _BULK_UNIT != 0) | (sizes > _LARGEST_BULK)).any():
            reason = f"{sizes[bad][0]} bytes is no multiple of {_BULK_UNIT} that fits in shared memory"
            raise LaneFault(Status.ILLEGAL_INSTRUCTION, int(bad.argmax()), reason)
        owners, units = _runs(np.arange(group.size), sizes // _BULK_UNIT)
        if len(owners):
            with group.at(owners) as movers:
                rows = movers.load(spaces[1], sources[owners] + units * _BULK_UNIT, _BYTE, _BULK_UNIT)
                movers.store(spaces[0], targets[owners] + units * _BULK_UNIT, rows)
        if signal:
            signal(group, sizes)

    return run
