"""The bytes that a copy or a memset touches, as pure geometry."""

from typing import NamedTuple, Self


class _Fields(NamedTuple):
    address: int
    width: int
    rows: int
    pitch: int
    layers: int
    layer_pitch: int
    end: int
    nbytes: int


class Box(_Fields):
    """`layers` of `rows` of `width` bytes each, from `address` on. None of the three is zero."""

    __slots__ = ()

    def __new__(
        cls, address: int, width: int, rows: int = 1, pitch: int = 0, layers: int = 1, layer_pitch: int = 0
    ) -> Self:
        # Every check asks for the end several times, so it is worked out once.
        end = address + (layers - 1) * layer_pitch + (rows - 1) * pitch + width if pitch else address + width
        return tuple.__new__(cls, (address, width, rows, pitch, layers, layer_pitch, end, width * rows * layers))

    def moved(self, distance: int) -> "Box":
        return Box(self.address + distance, *self[1:6])
