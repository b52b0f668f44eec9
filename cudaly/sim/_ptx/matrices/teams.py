"""Runs an instruction for whole teams of threads: warps, or warpgroups."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from cudaly.sim._base.status import Status
from cudaly.sim._ptx.barriers import Barrier
from cudaly.sim._ptx.errors import LaneFault
from cudaly.sim._ptx.lanes import WARP, Batch, Lanes, spread
from cudaly.sim._ptx.operands import Reader, Statement, Writer
from cudaly.sim._ptx.syntax import Values

Work: TypeAlias = Callable[[Lanes, list[Values]], Sequence[Values]]
"""From the sources to the results. Each has a value for every lane, and the lanes come team by team."""


def together(
    statement: Statement, work: Work, sources: list[Reader], results: list[Writer], size: int = WARP
) -> Barrier:
    def arrived(batch: Batch, lanes: Values, *_: Values) -> Values:
        lane_map = batch.lane_map
        if len(lanes) == lane_map.size and lane_map.threads % size == 0:
            return np.ones(1, bool)
        teams = lane_map.lanes - lane_map.thread % size
        own = teams[lanes]
        living = np.bincount(teams[batch.alive])[own]
        if (living < size).any():
            reason = f"all {size} threads of its {'warp' if size == WARP else 'warpgroup'} must take part"
            raise LaneFault(Status.ILLEGAL_INSTRUCTION, int(living.argmin()), f"{reason}, and it has {living.min()}")
        ready: Values = np.bincount(own)[own] == size
        return ready

    def complete(batch: Batch, lanes: Values, *values: Values) -> Sequence[Values]:
        return work(Lanes(batch, lanes), [spread(each, len(lanes)) for each in values])

    return Barrier(f"{statement.opcode} {id(statement.instruction)}", arrived, complete, sources, results)
