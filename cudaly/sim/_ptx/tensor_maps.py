"""A `CUtensorMap`, by which the tensor memory accelerator (TMA) copies a box of a tensor. Its 128 bytes are opaque."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudaly.sim._ptx.syntax import TYPES, DType, Values

MAX_RANK = 5
# The fields have the names and codes of `tensormap.replace`. Programs clear a bit of the second word, so it is unused.
LAYOUT = np.dtype(
    [
        ("global_address", "i8"),
        ("", "V8"),
        ("global_stride", "i8", MAX_RANK),
        ("global_dim", "u4", MAX_RANK),
        ("box_dim", "u2", MAX_RANK),
        ("element_stride", "u1", MAX_RANK),
        *((name, "u1") for name in ("rank", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode")),
        ("", "V32"),
    ]
)
ELEMENTS = "u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16", "tf32", "tf32"
CHUNK = 16  # bytes that a swizzle keeps together
_LARGEST_BOX = 256


def encode(**fields: Sequence[int]) -> bytes:
    record = np.zeros(1, LAYOUT)
    for name, values in fields.items():
        record[name].reshape(-1)[: len(values)] = np.array(values, np.uint64)
    return record.tobytes()


def swizzled(addresses: Values, line: Values | int) -> Values:
    """Where shared memory keeps these bytes, when it swizzles lines of this length."""
    moved: Values = addresses ^ addresses >> 3 & line - CHUNK
    return moved


class TensorMap(NamedTuple):
    """The first axis is the innermost."""

    address: int
    element: str
    shape: list[int]
    strides: list[int]  # in bytes, of the axes after the first
    box: list[int]
    line: int  # the bytes that are swizzled together; CHUNK for no swizzle
    fills_with_nan: bool

    @classmethod
    def decode(cls, data: bytes) -> "TensorMap":
        """Raises `ValueError` if no driver would have made it, and `NotImplementedError` if it is not simulated."""
        (fields,) = np.frombuffer(data, LAYOUT)
        rank, steps = int(fields["rank"]) + 1, fields["element_stride"]
        if rank > MAX_RANK or fields["elemtype"] >= len(ELEMENTS) or fields["swizzle_mode"] > 3:
            raise ValueError("its rank, element type or swizzle is out of range")
        if fields["interleave_layout"] or (steps[1:rank] > 1).any():
            raise NotImplementedError("the simulator lacks tensor maps that are interleaved or have element strides")
        decoded = cls(
            int(fields["global_address"]),
            ELEMENTS[fields["elemtype"]],
            fields["global_dim"][:rank].tolist(),
            fields["global_stride"][: rank - 1].tolist(),
            fields["box_dim"][:rank].tolist(),
            CHUNK << int(fields["swizzle_mode"]),
            bool(fields["fill_mode"]),
        )
        decoded._check()
        return decoded

    def _check(self) -> None:
        row = self.box[0] * self.dtype.itemsize
        if any(each % CHUNK for each in (self.address, row, *self.strides)):
            raise ValueError(f"its address, strides and the rows of its box must be multiples of {CHUNK} bytes")
        if not all(0 < each <= _LARGEST_BOX for each in self.box) or CHUNK < self.line < row:
            raise ValueError(f"its box must have 1 to {_LARGEST_BOX} elements a side, and rows that fit its swizzle")
        if self.fills_with_nan and "f" not in self.element:
            raise ValueError("integers cannot be filled with NaN")
        if row < self.line:
            raise NotImplementedError("the simulator lacks tensor maps whose box has rows shorter than their swizzle")

    @property
    def dtype(self) -> DType:
        return np.dtype(f"u{TYPES[self.element.removeprefix('t')].itemsize}")

    def locate(self, corner: list[int]) -> tuple[Values, Values]:
        """The global address of each element of a box, and whether it lies within the tensor."""
        addresses, inside = np.array([self.address]), np.ones(1, bool)
        strides = self.dtype.itemsize, *self.strides
        for start, length, size, stride in zip(corner, self.box, self.shape, strides, strict=True):
            indices = np.arange(start, start + length)[:, None]
            addresses = (addresses + indices * stride).ravel()
            inside = (inside & (indices >= 0) & (indices < size)).ravel()
        return addresses, inside
