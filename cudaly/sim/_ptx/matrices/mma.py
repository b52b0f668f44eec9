"""`mma`, and the instructions that move its fragments: `ldmatrix`, `stmatrix` and `movmatrix`."""

from functools import partial

import numpy as np

from cudaly.sim._ptx.arithmetic.formats import ROUNDINGS
from cudaly.sim._ptx.barriers import Barrier
from cudaly.sim._ptx.lanes import WARP, Lanes
from cudaly.sim._ptx.matrices.elements import Element, count_differences, fuse_doubles, multiply_add
from cudaly.sim._ptx.matrices.fragments import Fragment, Shape, take_elements, take_shape
from cudaly.sim._ptx.matrices.teams import together
from cudaly.sim._ptx.moves import state_space
from cudaly.sim._ptx.operands import U32, Reader, Statement
from cudaly.sim._ptx.syntax import TYPES, Operand, Values

_HALF = TYPES["b16"]
# By the bits of an element. The shape m8n8k4 for halves is left out: it is four products, with layouts of their own.
_SHAPES = {
    1: ((8, 8, 128), (16, 8, 128), (16, 8, 256)),
    4: ((8, 8, 32), (16, 8, 32), (16, 8, 64)),
    8: ((8, 8, 16), (16, 8, 16), (16, 8, 32)),
    16: ((16, 8, 8), (16, 8, 16)),
    32: ((16, 8, 4), (16, 8, 8)),
    64: ((8, 8, 4), (16, 8, 4), (16, 8, 8), (16, 8, 16)),
}


def mma(statement: Statement) -> Barrier:
    statement.require("sync", "aligned")
    layouts = statement.choice("row", "col"), statement.choice("row", "col")
    shape, elements = take_shape(statement), take_elements(statement)
    if layouts != ("row", "col") or len(elements) != 4 or shape not in _SHAPES[elements[1].bits]:
        raise statement.lacking()
    return product(statement, shape, elements)


def product(statement: Statement, shape: Shape, elements: list[Element], factor_registers: int = 0) -> Barrier:
    """D = A B + C, with the elements and operands in that order. A factor may be repeated to fill more registers."""
    d, c = (Fragment.accumulator(each, shape.m, shape.n) for each in elements[::3])
    a, b = Fragment.factor(elements[1], shape.m, shape.k), Fragment.factor(elements[2], shape.n, shape.k)
    if not all(total.element.name in factor.element.sums for total in (c, d) for factor in (a, b)):
        raise statement.lacking()
    combine = multiply_add
    if a.element.name == "f64":
        combine = partial(fuse_doubles, mode=statement.option(*ROUNDINGS) or "rn")
    elif a.element.name == "b1":
        statement.require("popc")
        combine = count_differences if statement.choice("and", "xor") == "xor" else multiply_add
    saturates = d.element.name == "s32" and bool(statement.option("satfinite"))
    target, *operands = statement.finish(4)
    counts = factor_registers or a.registers, factor_registers or b.registers, c.registers
    sources = [
        read
        for operand, fragment, count in zip(operands, (a, b, c), counts, strict=True)
        for read in statement.readers(operand, count, fragment.element.register)
    ]

    def work(lanes: Lanes, values: list[Values]) -> list[Values]:
        sums = combine(a.gather(values), b.gather(values[counts[0] :]), c.gather(values[-counts[2] :]))
        return d.scatter(sums, saturates)

    return together(statement, work, sources, statement.writers(target, d.registers, d.element.register))


class _Squares:
    """The 8 by 8 matrices that one instruction moves. Each row lies at the address that one lane gives."""

    def __init__(self, statement: Statement) -> None:
        statement.require("sync", "aligned", "m8n8", "b16")
        self.count = int(statement.choice("x1", "x2", "x4")[1])
        self.transposes = bool(statement.option("trans"))
        self.space = state_space(statement)
        if self.space not in ("shared", "generic"):
            raise statement.lacking()

    def address(self, statement: Statement, operand: Operand) -> Reader:
        self.space, read = statement.address(operand, self.space)
        return read

    def givers(self, lanes: Lanes) -> Values:
        return np.arange(lanes.size).reshape(-1, WARP)[:, : 8 * self.count].ravel()


def _transposed(words: Values) -> Values:
    """Each 32 words are a matrix, row by row."""
    return words.view(_HALF).reshape(-1, 8, 8).swapaxes(1, 2).ravel().view(U32)


def load_matrices(statement: Statement) -> Barrier:
    squares = _Squares(statement)
    target, source = statement.finish(2)

    def work(lanes: Lanes, values: list[Values]) -> list[Values]:
        givers = squares.givers(lanes)
        with lanes.at(givers) as readers:
            words = readers.load(squares.space, values[0][givers], U32, 4)
        words = _transposed(words) if squares.transposes else words
        return list(words.reshape(-1, squares.count, WARP).swapaxes(0, 1).reshape(squares.count, -1))

    sources = [squares.address(statement, source)]
    return together(statement, work, sources, statement.writers(target, squares.count, U32))


def store_matrices(statement: Statement) -> Barrier:
    squares = _Squares(statement)
    target, source = statement.finish(2)

    def work(lanes: Lanes, values: list[Values]) -> list[Values]:
        words = np.array(values[1:]).reshape(squares.count, -1, WARP).swapaxes(0, 1).ravel()
        words = _transposed(words) if squares.transposes else words
        givers = squares.givers(lanes)
        with lanes.at(givers) as writers:
            writers.store(squares.space, values[0][givers], words.reshape(-1, 4))
        return []

    sources = [squares.address(statement, target), *statement.readers(source, squares.count, U32)]
    return together(statement, work, sources, [])


def transpose(statement: Statement) -> Barrier:
    statement.require("sync", "aligned", "m8n8", "trans", "b16")
    target, source = statement.finish(2)
    sources, results = [statement.reader(source, U32)], [statement.writer(target, U32)]
    return together(statement, lambda lanes, values: [_transposed(values[0].copy())], sources, results)
