"""What a running kernel needs from the machine around it."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from cudaly.sim._ptx.heap import Heap

DEFAULT_STEP_LIMIT = 1_000_000


class Host(Protocol):
    @property
    def step_limit(self) -> int:
        """The maximum number of steps for one batch of blocks. A step is about one instruction over 1024 threads."""

    @property
    def may_wait(self) -> bool:
        """Whether the steps that a kernel spends waiting for memory to change are left out of the count."""

    @property
    def heap(self) -> Heap:
        """That of the kernel's context. It is asked for only by a kernel that uses it."""

    def resolve(self, address: int, write: bool) -> tuple[int, NDArray[np.uint8]] | None:
        """The first address and all the bytes of the allocation that holds `address`, if the kernel may use it so."""

    def touched(self, base: int, write: bool, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> None:
        """Told, as a launch ends in any way, of the sorted and disjoint byte ranges used, as offsets from `base`."""

    def address_of(self, name: str) -> int:
        """Where the module's global or constant variable of this name is. `resolve` must know that address."""

    def print(self, text: str) -> None:
        """Takes what `printf` or a failed `assert` wrote."""

    def check(self) -> None:
        """Called every few tens of milliseconds. What it raises ends the launch."""
