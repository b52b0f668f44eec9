"""The functions that the driver and the device runtime supply to kernels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cudaly.sim._base.status import Status
from cudaly.sim._ptx import printing, workspace
from cudaly.sim._ptx.barriers import Barrier
from cudaly.sim._ptx.errors import LaneFault
from cudaly.sim._ptx.lanes import Batch, Group
from cudaly.sim._ptx.memory import JUNK
from cudaly.sim._ptx.operands import U32, U64, Action
from cudaly.sim._ptx.syntax import DType, Symbol, Values

_GRID_SCOPE = 1  # cudaCGScopeGrid


def _read(group: Group, parameter: Symbol, dtype: DType) -> Values:
    return group.load("local", np.array([group.stack.start + parameter.offset]), dtype, 1)


def _write(group: Group, result: Symbol, values: Values) -> None:
    group.store("local", np.array([group.stack.start + result.offset]), values)


def _malloc(parameters: list[Symbol], results: list[Symbol]) -> Action:
    def run(group: Group) -> None:
        heap = group.batch.memory.host.heap
        addresses = [heap.allocate(size, JUNK) for size in _read(group, parameters[0], U64).tolist()]
        _write(group, results[0], np.array(addresses, U64))
        group.batch.steps += group.size // 16

    return run


def _free(parameters: list[Symbol], results: list[Symbol]) -> Action:
    def run(group: Group) -> None:
        heap = group.batch.memory.host.heap
        for position, address in enumerate(_read(group, parameters[0], U64).tolist()):
            if address and not heap.free(address):
                reason = f"it frees {address:#x}, which is already free or did not come from malloc"
                raise LaneFault(Status.LAUNCH_FAILED, position, reason)

    return run


def _grid_handle(parameters: list[Symbol], results: list[Symbol]) -> Action:
    def run(group: Group) -> None:
        _write(group, results[0], (_read(group, parameters[0], U32) == _GRID_SCOPE) * np.uint64(workspace.ADDRESS))

    return run


def _grid_sync(parameters: list[Symbol], results: list[Symbol]) -> Barrier:
    def handle(group: Group) -> Values:
        handles, memory = _read(group, parameters[0], U64), group.batch.memory
        memory.missed_workspace = memory.workspace is None
        if memory.missed_workspace or (handles != workspace.ADDRESS).any():
            raise LaneFault(Status.LAUNCH_FAILED, int((handles != workspace.ADDRESS).argmax()), "the kernel trapped")
        return handles

    def arrived(batch: Batch, lanes: Values, handles: Values) -> Values:
        """The first thread of each block arrives for it, after the others that have not ended."""
        return np.array([len(lanes) == batch.living and batch.alive[:: batch.lane_map.threads].all()])

    def succeed(group: Group, statuses: Values) -> None:
        _write(group, results[0], statuses)

    return Barrier("grid", arrived, lambda *_: [np.zeros(1, U32)], [handle], [succeed])


class LibraryFunction(NamedTuple):
    parameter_sizes: list[int]
    result_sizes: list[int]
    bind: Callable[[list[Symbol], list[Symbol]], Action | Barrier]


LIBRARY = {
    "vprintf": LibraryFunction([8, 8], [4], printing.printf),
    "__assertfail": LibraryFunction([8, 8, 4, 8, 8], [], printing.assert_fail),
    "malloc": LibraryFunction([8], [8], _malloc),
    "free": LibraryFunction([8], [], _free),
    "cudaCGGetIntrinsicHandle": LibraryFunction([4], [8], _grid_handle),
    "cudaCGSynchronize": LibraryFunction([8, 4], [4], _grid_sync),
}
