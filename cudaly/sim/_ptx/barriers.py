"""Instructions at which threads wait for each other: barriers, and what the lanes of a warp do together."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cudaly.sim._base.status import Status
from cudaly.sim._ptx.errors import LaneFault
from cudaly.sim._ptx.lanes import BARRIERS, WARP, Batch, Group, junk, spread
from cudaly.sim._ptx.operands import BOOL, U32, Action, Reader, Statement, Writer
from cudaly.sim._ptx.syntax import TYPES, Values


class Barrier(NamedTuple):
    """Both functions take the batch, the lanes and the sources' values. Lanes of one `kind` meet, wherever they are.

    `complete` gets the lanes in ascending order.
    """

    kind: str
    ready: Callable[..., Values]  # which of the lanes wait for nobody else
    complete: Callable[..., Sequence[Values]]  # the results
    sources: list[Reader]
    results: list[Writer]


def _require(valid: Values, reason: str) -> None:
    if not valid.all():
        raise LaneFault(Status.ILLEGAL_INSTRUCTION, int(valid.argmin()), reason)


def _barriers(batch: Batch, lanes: Values, number: Values) -> Values:
    _require(number < BARRIERS, f"a block has only {BARRIERS} barriers")
    barriers: Values = batch.lane_map.block[lanes] * BARRIERS + number
    return barriers


def _all_arrived(batch: Batch, lanes: Values, number: Values, expected: Values, *_: Values) -> Values:
    if len(lanes) == batch.living and len(number) == len(expected) == 1 and number[0] < BARRIERS and not expected[0]:
        return np.ones(1, bool)
    barriers = _barriers(batch, lanes, number)
    waiting = np.bincount(barriers)[barriers]
    living = batch.alive.reshape(batch.lane_map.blocks, -1).sum(axis=1)[barriers // BARRIERS]
    ready: Values = (waiting >= living) | ((expected > 0) & (waiting + batch.arrivals[barriers] >= expected))
    return ready


def _pass_barrier(batch: Batch, lanes: Values, number: Values, expected: Values) -> list[Values]:
    if expected.any():
        barriers = _barriers(batch, lanes, number)
        owed = expected.astype(np.int64) - np.bincount(barriers)[barriers]
        batch.arrivals[barriers] = np.maximum(batch.arrivals[barriers] - np.maximum(owed, 0), 0)
    return []


def _count_at_barrier(
    operation: str, batch: Batch, lanes: Values, number: Values, expected: Values, votes: Values
) -> list[Values]:
    _pass_barrier(batch, lanes, number, expected)
    barriers, votes = _barriers(batch, lanes, number), spread(votes, len(lanes))
    counts = np.bincount(barriers, ~votes if operation == "and" else votes)[barriers]
    return [counts.astype(U32) if operation == "popc" else (counts == 0) == (operation == "and")]


def barrier(statement: Statement) -> Barrier | Action:
    if statement.option("warp"):
        statement.choice("sync")
        return Barrier("bar.warp", _warp_arrived, lambda *_: [], [statement.reader(statement.finish(1)[0], U32)], [])
    statement.ignore(frozenset({"cta", "aligned"}))
    mode = statement.choice("sync", "arrive", "red")
    if mode == "red":
        operation = statement.choice("popc", "and", "or")
        dtype = TYPES[statement.choice("u32" if operation == "popc" else "pred")]
        target, *operands, vote = statement.finish(3, 4)
    else:
        operands = statement.finish(2) if mode == "arrive" else statement.finish(1, 2)
    sources = [statement.reader(operand, U32) for operand in [*operands, ["0"]][:2]]
    if mode == "sync":
        return Barrier("bar", _all_arrived, _pass_barrier, sources, [])
    if mode == "red":
        sources.append(statement.reader(vote, BOOL))
        count = partial(_count_at_barrier, operation)
        return Barrier(f"bar.{operation}", _all_arrived, count, sources, [statement.writer(target, dtype)])
    return lambda group: np.add.at(group.batch.arrivals, _barriers(group.batch, group.lanes, sources[0](group)), 1)


def _table(batch: Batch, slots: Values, values: Values, default: Values | int = 0) -> Values:
    """The values by warp and place in it."""
    table = np.full(batch.lane_map.warps * WARP, default, values.dtype)
    table[slots] = values
    return table.reshape(-1, WARP)


def _bits(flags: Values) -> Values:
    """Each row of 32 flags as one word."""
    return np.packbits(flags.reshape(-1), bitorder="little").view(U32)


def _ballot(batch: Batch, lanes: Values, votes: Values) -> Values:
    slots = batch.lane_map.slot[lanes]
    return np.asarray(_bits(_table(batch, slots, votes))[slots // WARP])


_YES = np.ones(1, bool)


def _warp_arrived(batch: Batch, lanes: Values, mask: Values, *_: Values) -> Values:
    if len(lanes) == batch.living and len(mask) == 1 and mask[0] == 0xFFFFFFFF:
        return _YES
    slots = batch.lane_map.slot[lanes]
    _require(mask >> (slots % WARP) & 1 == 1, "the thread is not in its own member mask")
    absent = _table(batch, batch.lane_map.slot, batch.alive)
    absent.reshape(-1)[slots] = False
    ready: Values = _bits(absent)[slots // WARP] & mask == 0
    return ready


def _shuffle(
    mode: str, batch: Batch, lanes: Values, mask: Values, values: Values, operand: Values, packed: Values
) -> list[Values]:
    slots = batch.lane_map.slot[lanes]
    own = slots & 31
    operand, packed = operand.astype(np.int64) & 31, packed.astype(np.int64)
    segment = packed >> 8 & 31
    first = own & segment
    last = first | (packed & 31 & ~segment)
    if mode == "idx":
        source = first | (operand & ~segment)
    else:
        source = own - operand if mode == "up" else own + operand if mode == "down" else own ^ operand
    valid = source >= last if mode == "up" else source <= last
    # What comes from a lane that does not take part is undefined.
    table = _table(batch, slots, values, junk(U32)).reshape(-1)
    return [table[slots + (source - own) * valid], valid]


def _vote(mode: str, batch: Batch, lanes: Values, mask: Values, votes: Values) -> list[Values]:
    in_favour = _ballot(batch, lanes, votes) & mask
    if mode in ("ballot", "any"):
        return [in_favour if mode == "ballot" else in_favour != 0]
    unanimous = _ballot(batch, lanes, ~votes) & mask == 0
    return [unanimous if mode == "all" else unanimous | (in_favour == 0)]


def _match(mode: str, batch: Batch, lanes: Values, mask: Values, values: Values) -> list[Values]:
    slots, members = batch.lane_map.slot[lanes], _ballot(batch, lanes, _YES) & mask
    equal = _bits(_table(batch, slots, values)[slots // WARP] == values[:, None]) & members
    return [equal] if mode == "any" else [members * (equal == members), equal == members]


_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _reduce(mode: str, batch: Batch, lanes: Values, mask: Values, values: Values) -> list[Values]:
    slots, members = batch.lane_map.slot[lanes], _ballot(batch, lanes, _YES) & mask
    included = np.unpackbits(members.view(np.uint8), bitorder="little").reshape(-1, WARP)
    neutral = np.zeros(1, values.dtype) if mode in ("add", "xor") else values[:, None]
    rows = np.where(included, _table(batch, slots, values)[slots // WARP], neutral)
    return [_REDUCTIONS[mode].reduce(rows, axis=1, dtype=values.dtype)]


def collective(statement: Statement) -> Barrier:
    statement.choice("sync")
    complete: Callable[..., list[Values]]
    if statement.opcode == "shfl":
        mode, kind = statement.choice("up", "down", "bfly", "idx"), statement.choice("b32")
        complete, sources, results = _shuffle, [U32] * 3, [U32, BOOL]
    elif statement.opcode == "vote":
        mode = statement.choice("all", "any", "uni", "ballot")
        kind = statement.choice("b32" if mode == "ballot" else "pred")
        complete, sources, results = _vote, [BOOL], [TYPES[kind]]
    elif statement.opcode == "match":
        mode, kind = statement.choice("any", "all"), statement.choice("b32", "b64")
        complete, sources, results = _match, [TYPES[kind]], [U32] if mode == "any" else [U32, BOOL]
    else:
        mode, kind = statement.choice(*_REDUCTIONS), statement.choice("u32", "s32", "b32")
        complete, sources, results = _reduce, [TYPES[kind]], [TYPES[kind]]
    target, *operands, mask = statement.finish(len(sources) + 2)
    targets = statement.destinations(target)
    if len(targets) > len(results):
        raise statement.lacking()
    return Barrier(
        f"{statement.opcode}.{mode}.{kind}",
        _warp_arrived,
        partial(complete, mode),
        [statement.reader(*pair) for pair in zip([mask, *operands], [U32, *sources], strict=True)],
        [statement.writer(*pair) for pair in zip(targets, results, strict=False)],
    )


def _elect(batch: Batch, lanes: Values, mask: Values) -> list[Values]:
    members: Values = _ballot(batch, lanes, _YES) & mask
    leader = np.log2(members & -members).astype(U32)
    return [leader, batch.lane_map.slot[lanes] % WARP == leader]


def elect(statement: Statement) -> Barrier:
    statement.require("sync")
    target, mask = statement.finish(2)
    if len(targets := statement.destinations(target)) != 2:
        raise statement.lacking()
    results = [statement.writer(*pair) for pair in zip(targets, (U32, BOOL), strict=True)]
    return Barrier("elect", _warp_arrived, _elect, [statement.reader(mask, U32)], results)


def active_mask(statement: Statement) -> Action:
    statement.choice("b32")
    write = statement.writer(statement.finish(1)[0], U32)

    def run(group: Group) -> None:
        write(group, _ballot(group.batch, group.lanes, _YES))

    return run
