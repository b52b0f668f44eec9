"""Exact geometry of the bytes that work touches."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

from cudaly.sim._races.box import Box

if TYPE_CHECKING:
    from cudaly.sim._races.scatter import Scatter

Footprint: TypeAlias = "Box | Scatter"
Run = tuple[int, int]  # the start and end of some adjacent bytes


def simplified(box: Box) -> Box:
    """The same bytes, with a pitch only if there are gaps between them."""
    if box.pitch and (box.rows == box.layers == 1 or box.end - box.address == box.nbytes):
        return Box(box.address, box.nbytes)
    return box


def runs(footprint: Footprint) -> Iterator[Run]:
    """In order of address."""
    if not isinstance(footprint, Box):
        yield from footprint.runs()
        return
    address, width, rows, pitch, layers, layer_pitch, _, _ = footprint
    for layer in range(layers):
        for row in range(rows):
            start = address + layer * layer_pitch + row * pitch
            yield start, start + width


def first_shared(one: Footprint, other: Footprint) -> int | None:
    """The lowest address that is in both."""
    if one.end <= other.address or other.end <= one.address:
        return None
    if not isinstance(one, Box):
        return one.first_shared(other)
    if not isinstance(other, Box):
        return other.first_shared(one)
    if one.pitch and one.pitch == other.pitch:
        column = (other.address - one.address) % one.pitch
        if one.width <= column <= one.pitch - other.width:
            return None
    address = _next_byte(one, other.address)
    while address is not None and (found := _next_byte(other, address)) != address:
        address = None if found is None else _next_byte(one, found)
    return address


def _next_byte(box: Box, address: int) -> int | None:
    """Its first byte at or after an address."""
    if address >= box.end:
        return None
    if address <= box.address or not box.pitch:
        return max(address, box.address)
    offset = address - box.address
    within_layer = offset % box.layer_pitch if box.layers > 1 else offset
    row, column = divmod(within_layer, box.pitch)
    if row < box.rows and column < box.width:
        return address
    if row + 1 < box.rows:
        return address - column + box.pitch
    return address - within_layer + box.layer_pitch
