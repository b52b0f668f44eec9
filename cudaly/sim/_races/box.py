"""The bytes that a copy or a memset touches, as pure geometry."""

from typing import NamedTuple


class Box(NamedTuple):
    """`layers` of `rows` of `width` bytes each, from `address` on. None of the three is zero."""

    address: int
    width: int
    rows: int = 1
    pitch: int = 0
    layers: int = 1
    layer_pitch: int = 0

    @property
    def nbytes(self) -> int:
        return self.width * self.rows * self.layers

    @property
    def end(self) -> int:
        if not self.pitch:
            return self.address + self.width
        return self.address + (self.layers - 1) * self.layer_pitch + (self.rows - 1) * self.pitch + self.width
