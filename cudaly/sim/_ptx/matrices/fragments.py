"""Which lane of a warp holds which element of a matrix.

One rule gives every layout that is simulated. A matrix is cut into tiles of eight rows, which are counted downward
first. Each four lanes share a row of a tile, and a lane holds a run of adjacent elements from every tile in turn.
"""

import re
from typing import NamedTuple

import numpy as np

from cudaly.sim._ptx.lanes import WARP
from cudaly.sim._ptx.matrices.elements import ELEMENTS, Element
from cudaly.sim._ptx.operands import Statement
from cudaly.sim._ptx.syntax import Values

_SHAPE = re.compile(r"m([0-9]{1,2})n([0-9]{1,3})k([0-9]{1,3})")


class Shape(NamedTuple):
    m: int
    n: int
    k: int


def take_shape(statement: Statement) -> Shape:
    name = statement.choice(*filter(_SHAPE.fullmatch, statement.modifiers))
    return Shape(*map(int, re.findall("[0-9]+", name)))


def take_elements(statement: Statement) -> list[Element]:
    return [ELEMENTS[name] for name in iter(lambda: statement.option(*ELEMENTS), None)]


class Fragment(NamedTuple):
    element: Element
    rows: int
    columns: int
    run: int

    @classmethod
    def factor(cls, element: Element, rows: int, k: int) -> "Fragment":
        return cls(element, rows, k, element.per_register)

    @classmethod
    def accumulator(cls, element: Element, m: int, n: int) -> "Fragment":
        return cls(element, m, n, 2)

    @property
    def registers(self) -> int:
        return self.rows * self.columns // WARP // self.element.per_register

    def to_lanes(self, matrices: Values) -> Values:
        """From a matrix for each warp to a row of elements for each lane."""
        tiles = matrices.reshape(len(matrices), self.rows // 8, 8, -1, 4, self.run)
        return tiles.transpose(0, 2, 4, 3, 1, 5).reshape(len(matrices) * WARP, -1)

    def gather(self, registers: list[Values]) -> Values:
        """A matrix of doubles for each warp. Registers that only repeat others are ignored."""
        values = self.element.decode(np.array(registers[: self.registers]).T.copy())
        tiles = values.reshape(len(values) // WARP, 8, 4, -1, self.rows // 8, self.run)
        return tiles.transpose(0, 4, 1, 3, 2, 5).reshape(-1, self.rows, self.columns)

    def scatter(self, matrices: Values, saturates: bool) -> list[Values]:
        return list(self.element.encode(self.to_lanes(matrices), saturates).T.copy())
