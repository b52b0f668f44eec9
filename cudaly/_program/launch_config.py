"""The grid, block and shared memory of a launch."""

from collections.abc import Sequence
from typing import NamedTuple

from cudaly._core.support import cpython
from cudaly._core.support.arguments import as_integer, integer, short_repr

_MAX = 2**31 - 1  # no device allows more of anything


class Attributes(NamedTuple):
    """What takes a launch off the fast path."""

    is_cooperative: bool
    cluster: tuple[int, int, int] | None


class LaunchConfig:
    __slots__ = ("grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "shared_memory", "attributes")

    def measure(self, grid: object, block: object, shared_memory: int) -> None:
        """Validate and set every field. It takes the place of `__init__`, and is called once."""
        if type(grid) is int and 0 <= grid <= _MAX:
            self.grid_x, self.grid_y, self.grid_z = grid, 1, 1
        else:
            self.grid_x, self.grid_y, self.grid_z = dimensions(grid, "grid", 0)
        if type(block) is int and 0 < block <= _MAX:
            self.block_x, self.block_y, self.block_z = block, 1, 1
        else:
            self.block_x, self.block_y, self.block_z = dimensions(block, "block", 1)
        self.shared_memory = shared_memory
        self.attributes: Attributes | None = None

    def grid(self) -> tuple[int, int, int]:
        return self.grid_x, self.grid_y, self.grid_z

    def block(self) -> tuple[int, int, int]:
        return self.block_x, self.block_y, self.block_z


def dimensions(value: object, name: str, lowest: int) -> tuple[int, int, int]:
    if type(value) is tuple and 1 <= len(value) <= 3:
        x, y, z = (*value, 1, 1)[:3]
        if cpython.natural_below(x, _MAX) and cpython.natural_below(y, _MAX) and cpython.natural_below(z, _MAX):
            return x, y, z
    parts = value if isinstance(value, Sequence) and not isinstance(value, str | bytes) else [value]
    if not 1 <= len(parts) <= 3 or None in [as_integer(part) for part in parts]:
        raise TypeError(f"{name} must be an integer or one to three integers, not {short_repr(value)}.")
    lengths = [integer(part, f"Each length of {name}", lowest, _MAX) for part in parts] + [1, 1]
    return lengths[0], lengths[1], lengths[2]
