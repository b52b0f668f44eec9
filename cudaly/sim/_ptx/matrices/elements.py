"""The types of a matrix's elements, and the arithmetic on them.

The PTX ISA leaves the order and rounding of a sum open, except for doubles. Here each instruction rounds once.
"""

from typing import NamedTuple

import numpy as np

from cudaly.sim._ptx.arithmetic import exact
from cudaly.sim._ptx.arithmetic.formats import format_of
from cudaly.sim._ptx.syntax import TYPES, DType, Values

_TF32_BITS = 0xFFFFE000  # the tensor cores ignore the rest of a single


class Element(NamedTuple):
    name: str
    bits: int
    sums: tuple[str, ...] = ()  # the types in which its products can be added up

    @property
    def register(self) -> DType:
        return TYPES[f"b{max(self.bits, 32)}"]

    @property
    def per_register(self) -> int:
        return max(32 // self.bits, 1)

    def decode(self, registers: Values) -> Values:
        """The elements that are packed along the last axis, as doubles."""
        if self.bits < 8:
            fields = registers[..., None] >> np.arange(0, 32, self.bits, dtype=np.uint32) & (1 << self.bits) - 1
            values: Values = np.where(fields >= 8, fields - 16.0, fields) if self.name == "s4" else fields
            return values.reshape(*registers.shape[:-1], -1).astype(np.float64)
        if self.name[0] in "su":
            return registers.view(TYPES[self.name]).astype(np.float64)
        stored = registers & _TF32_BITS if self.name == "tf32" else registers
        number_format = format_of(self.name)
        return number_format.decode(stored.view(number_format.dtype)).astype(np.float64, copy=False)

    def encode(self, sums: Values, saturates: bool) -> Values:
        if self.name == "s32":
            sums = (np.clip(sums, -(2**31), 2**31 - 1) if saturates else sums).astype(np.int64)
        return sums.astype(TYPES[self.name], order="C").view(self.register)


ELEMENTS = {
    each.name: each
    for each in (
        *(Element(name, 8, ("f16", "f32")) for name in ("e4m3", "e5m2")),
        *(Element(name, int(name[1]), ("s32",)) for name in ("s8", "u8", "s4", "u4", "b1")),
        Element("f16", 16, ("f16", "f32")),
        Element("bf16", 16, ("f32",)),
        Element("tf32", 32, ("f32",)),
        Element("f64", 64, ("f64",)),
        Element("f32", 32),
        Element("s32", 32),
    )
}


def multiply_add(a: Values, b: Values, c: Values) -> Values:
    """Stacks of matrices, of which `b` is transposed, as it is everywhere in this package."""
    sums: Values = a @ b.swapaxes(1, 2) + c
    return sums


def count_differences(a: Values, b: Values, c: Values) -> Values:
    return multiply_add(a, 1 - b, multiply_add(1 - a, b, c))


def fuse_doubles(a: Values, b: Values, c: Values, mode: str) -> Values:
    for k in range(a.shape[2]):
        operands = np.broadcast_arrays(a[:, :, None, k], b[:, None, :, k], c)
        first, second, third = (each.ravel() for each in operands)
        c = exact.fma(first, second, third, mode).reshape(c.shape)
    return c
