"""`mbarrier`, the barrier in shared memory behind `cuda::barrier` and `cuda::pipeline`.

Its 64 bits are opaque to a kernel. Here they hold the phase's parity, the expected arrivals, the pending ones, and
the bytes that bulk copies still owe. Every operation adds a number to that word. A phase ends once nothing is pending.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from cudaly.sim._base.status import Status
from cudaly.sim._ptx import moves
from cudaly.sim._ptx.atomics import apply_update, by_integers
from cudaly.sim._ptx.errors import LaneFault
from cudaly.sim._ptx.lanes import Group, spread
from cudaly.sim._ptx.operands import BOOL, I64, U32, Action, Reader, Statement, nothing
from cudaly.sim._ptx.syntax import Operand, Values

# The first bit of each; the pending arrivals start at 0. The bytes come last, since their count may be negative.
_EXPECTED, _PHASE, _BYTES = 20, 40, 41
_COUNT = (1 << _EXPECTED) - 1
_PENDING = _COUNT | -1 << _BYTES
_BOTH_COUNTS = 1 + (1 << _EXPECTED)

_State = TypeVar("_State", int, Values)


def _after_change(state: _State, change: _State) -> _State:
    changed = state + change
    completes = (changed & _PENDING) == 0
    after: _State = (changed ^ completes * (1 << _PHASE)) + completes * (changed >> _EXPECTED & _COUNT)
    return after


# Only a word that is no mbarrier can overflow.
_CHANGE = by_integers(_after_change, lambda state, change: (_after_change(state, change) + 2**63) % 2**64 - 2**63)


def _locate(group: Group, space: str, address: Reader) -> tuple[Values, Values]:
    """The words of shared memory, and each lane's index among them."""
    place, *others = group.batch.memory.locate(group, space, spread(address(group), group.size), 8, True)
    if others or place.space != "shared":
        raise LaneFault(Status.INVALID_ADDRESS_SPACE, 0, "an mbarrier must be in shared memory")
    return place.region.elements(I64, 1), place.indices


def _changer(statement: Statement, space: str, location: Operand) -> Callable[[Group, Values], Values]:
    """A function that adds to the word, and returns its former value."""
    space, address = statement.address(location, space)
    return lambda group, changes: apply_update(_CHANGE, *_locate(group, space, address), [spread(changes, group.size)])


def _change(
    statement: Statement, space: str, target: Operand, location: Operand, amount: Operand, weight: int, base: int = 0
) -> Action:
    write, read = statement.writer(target, I64), statement.reader(amount, U32)
    change = _changer(statement, space, location)
    return lambda group: write(group, change(group, read(group).astype(I64) * weight + base))


def bytes_completer(statement: Statement, location: Operand) -> Callable[[Group, Values], object]:
    """A function that tells an mbarrier how many bytes each lane has copied."""
    change = _changer(statement, "shared", location)
    return lambda group, sizes: change(group, -sizes.astype(I64) << _BYTES)


def _test(statement: Statement, space: str) -> Action:
    by_parity = statement.option("parity")
    target, location, phase = statement.finish(3, 4)[:3]  # the fourth is a time limit
    write, read = statement.writer(target, BOOL), statement.reader(phase, U32 if by_parity else I64)
    space, address = statement.address(location, space)

    def run(group: Group) -> None:
        group.batch.polled = True
        words, indices = _locate(group, space, address)
        awaited = read(group) if by_parity else read(group) >> _PHASE
        write(group, (words[indices] >> _PHASE ^ awaited) & 1 == 1)

    return run


def _reset(statement: Statement, space: str, location: Operand, count: Operand) -> Action:
    (space, address), read = statement.address(location, space), statement.reader(count, U32)

    def run(group: Group) -> None:
        words, indices = _locate(group, space, address)
        words[indices] = np.multiply(read(group), _BOTH_COUNTS, dtype=I64)

    return run


def mbarrier(statement: Statement) -> Action:
    statement.ignore(moves.SCOPES | moves.ORDERS | {"noComplete"})
    statement.require("b64")
    space = moves.state_space(statement)
    if arrives := statement.option("arrive", "arrive_drop"):
        arrival, expects = -1 if arrives == "arrive" else -_BOTH_COUNTS, statement.option("expect_tx")
        target, location, count, *_ = *(statement.finish(3) if expects else statement.finish(2, 3)), ["1"]
        weights = (1 << _BYTES, arrival) if expects else (arrival, 0)
        return _change(statement, space, target, location, count, *weights)
    match statement.choice("init", "inval", "test_wait", "try_wait", "expect_tx", "complete_tx", "pending_count"):
        case "init":
            return _reset(statement, space, *statement.finish(2))
        case "inval":
            return _reset(statement, space, statement.finish(1)[0], ["0"])
        case "expect_tx" | "complete_tx" as operation:
            location, size = statement.finish(2)
            weight = (1 if operation == "expect_tx" else -1) << _BYTES
            return _change(statement, space, ["_"], location, size, weight)
        case "pending_count":
            target, state = statement.finish(2)
            write, read = statement.writer(target, U32), statement.reader(state, I64)
            return lambda group: write(group, (read(group) & _COUNT).astype(U32))
    return _test(statement, space)


def arrive_after_copies(statement: Statement) -> Action:
    """Copies are made at once, so one that holds up an mbarrier has already released it."""
    statement.require("arrive", "b64")
    counts, space = statement.option("noinc"), moves.state_space(statement)
    (location,) = statement.finish(1)
    return _change(statement, space, ["_"], location, ["1"], -1) if counts else nothing
