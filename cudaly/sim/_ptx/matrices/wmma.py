"""`wmma`, which `<mma.h>` compiles to. Its fragments are opaque, and here are laid out like those of `mma`."""

import numpy as np

from cudaly.sim._ptx.barriers import Barrier
from cudaly.sim._ptx.lanes import WARP, Lanes
from cudaly.sim._ptx.matrices.elements import ELEMENTS
from cudaly.sim._ptx.matrices.fragments import Fragment, Shape, take_elements, take_shape
from cudaly.sim._ptx.matrices.mma import product
from cudaly.sim._ptx.matrices.teams import together
from cudaly.sim._ptx.moves import state_space
from cudaly.sim._ptx.operands import I64, U32, Statement
from cudaly.sim._ptx.syntax import TYPES, Values

_HALF = ELEMENTS["f16"]
_HALF_REGISTERS = 8  # of a factor, whatever its shape
_USUAL = "f16", "bf16", "s8", "u8", "f32", "s32"
_ELEMENTS_OF = {
    Shape(16, 16, 16): _USUAL,
    Shape(8, 32, 16): _USUAL,
    Shape(32, 8, 16): _USUAL,
    Shape(16, 16, 8): ("tf32", "f32"),
    Shape(8, 8, 4): ("f64",),
    Shape(8, 8, 32): ("s4", "u4", "s32"),
    Shape(8, 8, 128): ("b1", "s32"),
}


def wmma(statement: Statement) -> Barrier:
    statement.require("sync")
    statement.option("aligned")
    operation, shape, elements = (
        statement.choice("load", "store", "mma"),
        take_shape(statement),
        take_elements(statement),
    )
    if not all(each.name in _ELEMENTS_OF.get(shape, ()) for each in elements):
        raise statement.lacking()
    match operation, elements:
        case "load" | "store", [element]:
            matrix = statement.choice(*"abc" if operation == "load" else "d")
            if matrix in "cd" and element.name in ("f16", "f32", "f64", "s32"):
                return _move(statement, matrix, Fragment.accumulator(element, shape.m, shape.n))
            if matrix in "ab" and element.sums:
                return _move(statement, matrix, Fragment.factor(element, shape[matrix == "b"], shape.k))
        case "mma", [_, _] | [_, _, _, _]:
            statement.ignore(frozenset({"row", "col"}))  # loading has undone the difference
            d, a, b, c = elements if len(elements) == 4 else (elements[0], _HALF, _HALF, elements[1])
            return product(statement, shape, [d, a, b, c], _HALF_REGISTERS * (a is _HALF))
    raise statement.lacking()


def _move(statement: Statement, matrix: str, fragment: Fragment) -> Barrier:
    element, space = fragment.element, state_space(statement)
    by_rows = (statement.choice("row", "col") == "row") != (matrix == "b")
    if element.bits < 8 and not by_rows:
        raise statement.lacking()
    # Elements smaller than a byte move a register at a time.
    unit, per_unit = (U32, element.per_register) if element.bits < 8 else (TYPES[f"b{element.bits}"], 1)
    rows, columns = (
        fragment.to_lanes(each[None])[:, ::per_unit] for each in np.indices((fragment.rows, fragment.columns))
    )
    major, minor = (rows, columns) if by_rows else (columns, rows)
    operands = statement.finish(2, 3)
    registers, location = operands[1::-1] if matrix == "d" else operands[:2]
    space, address = statement.address(location, space)
    stride = statement.reader([*operands, [str(minor.max() + per_unit)]][2], U32)
    count = _HALF_REGISTERS if element is _HALF and matrix in "ab" else fragment.registers

    def work(lanes: Lanes, values: list[Values]) -> list[Values]:
        starts, strides = (each.astype(I64).reshape(-1, WARP, 1) for each in values[:2])
        addresses = (starts + (major * strides + minor) * element.bits // 8).reshape(lanes.size, -1)
        if matrix == "d":
            lanes.store_each(space, addresses, np.array(values[2:]).T.ravel().view(unit))
            return []
        loaded = lanes.load_each(space, addresses, unit).view(element.register).reshape(lanes.size, -1)
        return list(loaded.T.copy()) * (count // fragment.registers)

    if matrix == "d":
        return together(statement, work, [address, stride, *statement.readers(registers, count, element.register)], [])
    return together(statement, work, [address, stride], statement.writers(registers, count, element.register))
