"""The scratch memory that the graphs of one pool share.

A capture takes memory that earlier graphs use but nothing else needs. Each replay counts as a write of all its blocks,
so automatic ordering makes those graphs take turns.

Whether an array will outlive its capture is not known when it is allocated. If one does, in a block that another graph
uses too, that graph's replays save its bytes and put them back. To make that rare, a line whose arrays have always been
kept so far gets memory of its own.
"""

import functools
import threading
import weakref
from collections import Counter

from cudaly._memory.memory import Memory
from cudaly._memory.region import Region, region_over
from cudaly._memory.tracing import user_line

_MAX_WASTE = 16  # an allocation takes no block that is more than so many times its size


class Block:
    """One allocation from the pool. The graphs that use it keep it alive."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.nbytes = 0  # of the array that is in it
        self.line: object = None  # that allocated that array
        self._owner: weakref.ref[Tenant] | None = None

    def owner(self) -> "Tenant | None":
        """The capture whose array is in the block, and may still be read."""
        return None if self._owner is None else self._owner()


class Scratch:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.blocks: dict[int, weakref.ref[Block]] = {}  # by address
        self.is_kept: dict[object, bool] = {}  # for each line, whether no array of it has yet become scratch

    def block_of(self, memory: Memory) -> Block | None:
        reference = self.blocks.get(memory.value)
        return None if reference is None else reference()


class Tenant:
    """One capture's part in the scratch memory. Its graph and its arrays keep it alive."""

    def __init__(self, scratch: Scratch) -> None:
        self.lock = scratch.lock
        self._scratch = scratch
        self._lines: Counter[object] = Counter()

    def next_line(self) -> object:
        """Names an allocation, in the same way in each capture of the same code."""
        self._lines[line := user_line()] += 1
        return line, self._lines[line]

    def take(self, nbytes: int, line: object) -> Block | None:
        """The smallest free block that will do."""
        scratch = self._scratch
        if scratch.is_kept.get(line):
            return None
        with scratch.lock:
            free = [block for each in list(scratch.blocks.values()) if (block := each()) and block.owner() is None]
            fitting = [block for block in free if nbytes <= block.memory.nbytes <= _MAX_WASTE * nbytes]
            block = min(fitting, key=lambda block: block.memory.nbytes, default=None)
            if block is not None:
                block._owner = weakref.ref(self)
            return block

    def occupy(self, memory: Memory, nbytes: int, line: object) -> Block:
        """Note a new array, in memory that is new or has been taken."""
        scratch = self._scratch
        block = scratch.block_of(memory) or Block(memory)
        block.nbytes, block.line, block._owner = nbytes, line, weakref.ref(self)
        scratch.blocks[memory.value] = weakref.ref(block, functools.partial(scratch.blocks.pop, memory.value))
        scratch.is_kept.setdefault(line, True)
        return block

    def in_the_way(self, blocks: list[Block]) -> list[Region]:
        """The arrays of other captures that lie in these blocks. Hold `lock` until the replay has been queued."""
        taken = [block for block in blocks if block.owner() not in (None, self)]
        return [region_over(block.memory, block.memory.value, (block.nbytes,), (1,), 1) for block in taken]

    def note_dropped(self, memory: Memory, is_free: bool) -> None:
        """An array has been dropped, and nothing but this graph's own work depends on its values."""
        if (block := self._scratch.block_of(memory)) is not None:
            self._scratch.is_kept[block.line] = False
            if is_free:
                block._owner = None
