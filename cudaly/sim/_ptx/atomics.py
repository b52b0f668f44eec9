"""`atom` and `red`. Lanes that hit the same address take their turns in the order of their numbers."""

from collections.abc import Callable
from itertools import accumulate
from math import isqrt
from typing import NamedTuple

import numpy as np

from cudaly.sim._base.status import Status
from cudaly.sim._ptx.arithmetic import find
from cudaly.sim._ptx.errors import LaneFault
from cudaly.sim._ptx.lanes import Group, spread
from cudaly.sim._ptx.moves import ORDERS, SCOPES, note_poll, state_space
from cudaly.sim._ptx.operands import Action, Statement
from cudaly.sim._ptx.syntax import TYPES, VECTORS, Values

_STEPS = 16  # an atomic takes about as long as this many other instructions
_INTEGERS = "u32", "s32", "u64", "s64"
_BITS = "b32", "b64"
_HALVES = "f16", "f16x2", "bf16", "bf16x2"
_TYPES_OF = {
    "add": (*_INTEGERS, *_HALVES, "f32", "f64"),
    "min": (*_INTEGERS, *_HALVES),
    "max": (*_INTEGERS, *_HALVES),
    "and": _BITS,
    "or": _BITS,
    "xor": _BITS,
    "exch": _BITS,
    "cas": ("b16", *_BITS),
    "inc": ("u32",),
    "dec": ("u32",),
}


class Update(NamedTuple):
    step: Callable[..., Values]  # (old, *operands) -> new, for lanes at different addresses
    # (first, *operands) -> all the values that one address holds in turn; None where only `step` will do
    history: Callable[..., Values | None] = lambda *_: None


def _by_ufunc(ufunc: np.ufunc) -> Update:
    return Update(ufunc, lambda first, values: ufunc.accumulate(np.concatenate((first, values)), dtype=values.dtype))


def by_integers(step: Callable[[Values, Values], Values], scalar: Callable[[int, int], int]) -> Update:
    def history(first: Values, limits: Values) -> Values:
        return np.array(list(accumulate(limits.tolist(), scalar, initial=first.item())), limits.dtype)

    return Update(step, history)


def _swap(old: Values, expected: Values, new: Values) -> Values:
    return np.where(old == expected, new, old)


def _swaps(first: Values, expected: Values, new: Values) -> Values:
    history = first.repeat(len(new) + 1)
    changes, start = expected != new, 0
    while (hits := changes[start:] & (expected[start:] == history[start])).any():
        start += int(hits.argmax()) + 1
        history[start:] = new[start - 1]
    return history


def _subnormal(values: Values) -> Values:
    found: Values = (np.abs(values) < np.finfo(np.float32).tiny) & (values != 0)
    return found


def _flush(values: Values) -> Values:
    return np.where(_subnormal(values), values * np.float32(0), values)


def _flushed_sums(first: Values, values: Values) -> Values | None:
    sums = np.add.accumulate(np.concatenate((first, _flush(values))))
    return None if _subnormal(sums).any() else sums


# In global memory, and only there, adding floats flushes subnormal numbers to zero.
_FLUSHING_ADD = Update(lambda old, values: _flush(_flush(old) + _flush(values)), _flushed_sums)
_UPDATES = {
    "add": _by_ufunc(np.add),
    "min": _by_ufunc(np.fmin),
    "max": _by_ufunc(np.fmax),
    "and": _by_ufunc(np.bitwise_and),
    "or": _by_ufunc(np.bitwise_or),
    "xor": _by_ufunc(np.bitwise_xor),
    "exch": Update(lambda old, new: new, lambda first, new: np.concatenate((first, new))),
    "cas": Update(_swap, _swaps),
    "inc": by_integers(
        lambda old, limit: (old + 1) * (old < limit),
        lambda old, limit: old + 1 if old < limit else 0,
    ),
    "dec": by_integers(
        lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
        lambda old, limit: limit if old == 0 or old > limit else old - 1,
    ),
}


def apply_update(update: Update, cells: Values, indices: Values, operands: list[Values]) -> Values:
    """Updates the cells, and returns what each lane found there.

    A crowded address is done in one go, and the others together in rounds. Either way takes at most the square root of
    the number of lanes in passes.
    """
    count = len(indices)
    order = np.argsort(indices, kind="stable")
    indices, operands = indices[order], [operand[order] for operand in operands]
    starts = np.flatnonzero(np.append(True, indices[1:] != indices[:-1]))
    ends = np.append(starts[1:], count)
    found = np.empty(count, cells.dtype)
    for contended in np.flatnonzero(ends - starts > isqrt(count)):
        lanes, cell = slice(starts[contended], ends[contended]), indices[starts[contended]]
        history = update.history(cells[cell : cell + 1], *[operand[lanes] for operand in operands])
        if history is not None:
            found[lanes], cells[cell] = history[:-1], history[-1]
            starts[contended] = ends[contended]
    while (waiting := starts < ends).any():
        starts, ends = starts[waiting], ends[waiting]
        targets = indices[starts]
        found[starts] = old = cells[targets]
        cells[targets] = update.step(old, *[operand[starts] for operand in operands])
        starts += 1
    results = np.empty_like(found)
    results[order] = found
    return results


def atomic(statement: Statement) -> Action:
    statement.ignore(SCOPES | ORDERS | {"noftz"})
    space, operation = state_space(statement), statement.choice(*_TYPES_OF)
    kind = statement.choice(*_TYPES_OF[operation])
    count = VECTORS.get(statement.option(*VECTORS) or "", 1)
    returns, arity = statement.opcode == "atom", 2 if operation == "cas" else 1
    operands = statement.finish(returns + 1 + arity + bool(statement.option("L2::cache_hint")))
    dtype, cell = TYPES[kind], TYPES[kind.removesuffix("x2")]
    size, update = dtype.itemsize * count, _UPDATES[operation]
    if space not in ("generic", "global", "shared") or size > 16:
        raise statement.lacking()
    if kind.startswith("bf16") or (kind in _HALVES and operation != "add"):
        if (computation := find(operation, (kind.removesuffix("x2"),))) is None:
            raise statement.lacking()
        update = Update(lambda old, values: np.asarray(computation.function(old, values)))
    space, address = statement.address(operands[returns], space)
    sources = [statement.readers(operand, count, dtype) for operand in operands[returns + 1 :][:arity]]
    writers = statement.writers(operands[0], count, dtype) if returns else []
    width = size // cell.itemsize
    polls = returns and any(map(statement.usage.bits, statement.elements(operands[0], count)))

    def run(group: Group) -> None:
        memory, lanes = group.batch.memory, group.size
        group.batch.polled |= returns
        group.batch.steps += _STEPS * (1 + lanes // 1024)
        addresses = spread(address(group), lanes)
        rows = [np.stack([spread(read(group), lanes) for read in source], 1).view(cell) for source in sources]
        found = np.empty((lanes, width), cell)
        places = memory.locate(group, space, addresses, size, True)
        memory.locate(group, space, addresses, size, False)
        for place in places:
            which = slice(None) if place.positions is None else place.positions
            if place.space == "local":
                position = 0 if place.positions is None else int(place.positions[0])
                raise LaneFault(Status.INVALID_ADDRESS_SPACE, position, "an atomic cannot work on local memory")
            chosen = _FLUSHING_ADD if kind == "f32" and place.space == "global" else update
            cells = place.region.elements(cell, width).reshape(-1, width)
            for column in range(width):
                values = [each[which, column] for each in rows]
                found[which, column] = apply_update(chosen, cells[:, column], place.indices, values)
        if polls:  # a lock, or a read in all but name, is told from a counter
            note_poll(group, space, addresses, found, operation in ("cas", "exch") or not rows[0][0].any())
        for write, old in zip(writers, found.view(dtype).T.copy(), strict=False):
            write(group, old)

    return run
