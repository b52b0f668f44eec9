"""`wgmma`, in which four warps multiply matrices in shared memory. That is done at once, so its waits do nothing."""

from math import prod

import numpy as np

from cudaly.sim._base.status import Status
from cudaly.sim._ptx.barriers import Barrier
from cudaly.sim._ptx.errors import Invalid, LaneFault
from cudaly.sim._ptx.lanes import WARP, Lanes
from cudaly.sim._ptx.matrices.elements import Element, multiply_add
from cudaly.sim._ptx.matrices.fragments import Fragment, take_elements, take_shape
from cudaly.sim._ptx.matrices.teams import together
from cudaly.sim._ptx.operands import BOOL, I64, U32, Action, Statement, nothing
from cudaly.sim._ptx.syntax import Values
from cudaly.sim._ptx.tensor_maps import CHUNK, swizzled

_WARPGROUP = 4 * WARP
_M, _K_BITS = 64, 256
_LINE_BYTES = np.array([CHUNK, 128, 64, 32])  # by the mode of swizzling


def wgmma(statement: Statement) -> Action | Barrier:
    statement.require("sync", "aligned")
    operation = statement.choice("mma_async", "fence", "commit_group", "wait_group")
    if operation == "mma_async":
        return _product(statement)
    statement.finish(int(operation == "wait_group"))
    return nothing


def _product(statement: Statement) -> Barrier:
    (m, n, k), elements = take_shape(statement), take_elements(statement)
    if len(elements) != 3 or m != _M or n not in range(8, 257, 8):
        raise statement.lacking()
    total, left, right = elements
    if not all(total.name in each.sums and each.bits * k == _K_BITS for each in (left, right)):
        raise statement.lacking()
    if left.bits == 1:
        statement.require("and", "popc")
    saturates = total.name == "s32" and bool(statement.option("satfinite"))
    in_registers = any(each[:1] == ["{"] for each in statement.operands[1:2])
    scales, transposes = 2 * (total.name != "s32"), (2 - in_registers) * (left.bits == 16)
    target, first, second, accumulates, *options = statement.finish(4 + scales + transposes)
    flags = [statement.constant(each) for each in options]
    if not ({1, -1}.issuperset(flags[:scales]) and {0, 1}.issuperset(flags[scales:])):
        raise Invalid("a scale must be 1 or -1, and a flag for transposing 0 or 1")
    sign = prod(flags[:scales])
    *_, transposes_a, transposes_b = False, False, *map(bool, flags[scales:])
    d, a = Fragment.accumulator(total, _M // 4, n), Fragment.factor(left, _M // 4, k)
    sources = [
        statement.reader(accumulates, BOOL),
        statement.reader(second, I64),
        *(statement.readers(first, a.registers, U32) if in_registers else [statement.reader(first, I64)]),
        *statement.readers(target, d.registers, U32),
    ]

    def work(lanes: Lanes, values: list[Values]) -> list[Values]:
        b = _described(lanes, values[1], right, n, transposes_b)
        rows = a.gather(values[2:]) if in_registers else _described(lanes, values[2], left, _M, transposes_a)
        c = np.where(values[0][::WARP, None, None], d.gather(values[-d.registers :]), 0)
        sums = multiply_add(rows.reshape(-1, _M, k), sign * b, c.reshape(-1, _M, n))
        return d.scatter(sums.reshape(c.shape), saturates)

    return together(statement, work, sources, statement.writers(target, d.registers, U32), _WARPGROUP)


def _described(lanes: Lanes, descriptors: Values, element: Element, rows: int, transposed: bool) -> Values:
    """For each warpgroup, the matrix of `rows` by K elements that a matrix descriptor finds in shared memory."""
    descriptors = descriptors[::_WARPGROUP, None, None]
    start, leading, stride = ((descriptors >> shift & 0x3FFF) * CHUNK for shift in (0, 16, 32))
    line = _LINE_BYTES[descriptors >> 62 & 3]
    if (offsets := descriptors >> 49 & 7).any():
        reason = "the simulator lacks matrix descriptors with a base offset"
        raise LaneFault(Status.ILLEGAL_INSTRUCTION, int(offsets.argmax()) * _WARPGROUP, reason)
    # The matrix is stored as lines, in groups of eight. `along` counts the bytes from the start of a line.
    k = _K_BITS // element.bits
    across, along = np.ogrid[:k, : 2 * rows : CHUNK] if transposed else np.ogrid[:rows, : _K_BITS // 8 : CHUNK]
    if transposed:
        leading, stride = np.where(line == CHUNK, (stride, leading), (leading, stride))
    addresses = start + across // 8 * stride + across % 8 * line + along // line * leading + along % line
    with lanes.at(np.arange(0, lanes.size, _WARPGROUP).repeat(addresses[0].size)) as readers:
        words = readers.load("shared", swizzled(addresses, line).ravel(), U32, 4)
    matrices = element.decode(words.reshape(*addresses.shape[:2], -1))
    return matrices.swapaxes(1, 2) if transposed else matrices
