"""The threads that run together, and their registers.

A thread of a batch is a lane. A group is the lanes that are at the same place in the program. It holds each register as
a dense array over just those lanes, or as one element where all have the same value, so instructions need no masks.
Arrays in a group are never changed in place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from math import prod
from typing import TypeAlias

import numpy as np

from cudaly.sim._ptx.errors import LaneFault
from cudaly.sim._ptx.memory import JUNK, Memory
from cudaly.sim._ptx.syntax import DType, Symbol, Values

Dimensions: TypeAlias = tuple[int, int, int]
WARP = 32
BARRIERS = 16


def pick(values: Values, positions: Values | slice) -> Values:
    return values if len(values) == 1 else values[positions]


def spread(values: Values, count: int) -> Values:
    return values if len(values) == count else values.repeat(count)


def junk(dtype: DType) -> Values:
    return np.zeros(1, bool) if dtype.kind == "b" else np.full(dtype.itemsize, JUNK, np.uint8).view(dtype)


def coordinates(index: int, shape: Dimensions) -> Dimensions:
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


class LaneMap:
    """Where each lane sits. Batches of the same size share one."""

    def __init__(self, blocks: int, threads: int) -> None:
        self.blocks = blocks
        self.threads = threads
        self.size = blocks * threads
        self.warps = blocks * -(-threads // WARP)
        self.lanes = np.arange(self.size)

    @cached_property
    def block(self) -> Values:
        return self.lanes // self.threads

    @cached_property
    def thread(self) -> Values:
        return np.tile(np.arange(self.threads), self.blocks)

    @cached_property
    def slot(self) -> Values:
        """32 times the warp's number in the batch, plus the place in the warp."""
        slots: Values = self.block * (self.warps // self.blocks * WARP) + self.thread
        return slots


class Batch:
    """The blocks that run at the same time."""

    def __init__(
        self,
        grid: Dimensions,
        block: Dimensions,
        first_block: int,
        lane_map: LaneMap,
        memory: Memory,
        shared_offsets: dict[Symbol, int],
        dynamic_shared: int,
    ) -> None:
        self.grid = grid
        self.block = block
        self.first_block = first_block
        self.lane_map = lane_map
        self.memory = memory
        self.shared_offsets = shared_offsets
        self.dynamic_shared = dynamic_shared
        self.alive = np.ones(lane_map.size, bool)
        self.living = lane_map.size
        self.arrivals = np.zeros(lane_map.blocks * BARRIERS, np.int64)  # threads that passed bar.arrive
        self.polled = False  # an instruction has run that may be waiting for another thread's store
        self.steps = 0
        self.slept = np.zeros(lane_map.size, np.int64)  # nanoseconds

    def identify(self, lane: int) -> tuple[Dimensions, Dimensions]:
        """The lane's threadIdx and blockIdx."""
        block, thread = divmod(lane, prod(self.block))
        return coordinates(thread, self.block), coordinates(self.first_block + block, self.grid)


class Lanes:
    """Lanes that reach memory together. Their addresses are one for all, or one for each."""

    def __init__(self, batch: Batch, lanes: Values, stack: slice = slice(0, 0)) -> None:
        self.batch = batch
        self.lanes = lanes
        self.stack = stack  # the function's frame in each thread's local memory
        self.size = len(lanes)

    @cached_property
    def blocks(self) -> Values:
        lane_map = self.batch.lane_map
        if lane_map.blocks == 1:
            return np.zeros(1, np.int64)
        return lane_map.block if self.lanes is lane_map.lanes else lane_map.block[self.lanes]

    @contextmanager
    def at(self, positions: Values) -> Iterator["Lanes"]:
        """Some of the lanes, each as often as it is named. A fault among them is traced back to its lane."""
        with LaneFault.among(positions):
            yield Lanes(self.batch, self.lanes[positions], self.stack)

    def load(self, space: str, addresses: Values, dtype: DType, count: int) -> Values:
        """Elements, or rows of `count` elements."""
        places = self.batch.memory.locate(self, space, addresses, dtype.itemsize * count, False)
        if len(places) == 1:
            return places[0].region.elements(dtype, count).take(places[0].indices, axis=0)
        values = np.empty(self.size if count == 1 else (self.size, count), dtype)
        for place in places:
            values[place.positions] = place.region.elements(dtype, count)[place.indices]
        return values

    def load_each(self, space: str, addresses: Values, dtype: DType) -> Values:
        """The elements at a row of addresses for each lane, one row after another."""
        with self.at(np.arange(self.size).repeat(addresses.shape[1])) as readers:
            return readers.load(space, addresses.ravel(), dtype, 1)

    def store_each(self, space: str, addresses: Values, values: Values) -> None:
        with self.at(np.arange(self.size).repeat(addresses.shape[1])) as writers:
            writers.store(space, addresses.ravel(), values)

    def store(self, space: str, addresses: Values, values: Values) -> None:
        count = prod(values.shape[1:])
        for place in self.batch.memory.locate(self, space, addresses, values.itemsize * count, True):
            part = values if place.positions is None else pick(values, place.positions)
            place.region.elements(values.dtype, count)[place.indices] = part[-1:] if len(place.indices) == 1 else part


class RegisterFile:
    """A function's registers for all lanes of a batch: where values rest while groups split and join."""

    def __init__(self, dtypes: list[DType], lasting: set[int]) -> None:
        self.dtypes = dtypes
        self.lasting = lasting  # the registers that carry a value from one basic block to another
        self.values: dict[int, Values] = {}
        self.private: set[int] = set()  # those whose array nothing else refers to


class Group(Lanes, dict[int, Values]):
    """Lanes in ascending order. It holds their registers by number, fetched from the register file when first read."""

    def __init__(self, batch: Batch, file: RegisterFile, stack: slice, lanes: Values) -> None:
        super().__init__(batch, lanes, stack)
        self.file = file
        self.whole = self.size == batch.lane_map.size
        self._fetched: dict[int, Values] = {}

    def __missing__(self, register: int) -> Values:
        stored = self.file.values.get(register)
        if stored is None:
            return junk(self.file.dtypes[register])
        value = self[register] = self._fetched[register] = self.of(stored)
        return value

    def of(self, values: Values) -> Values:
        """This group's part of an array over all lanes."""
        return values if self.whole or len(values) == 1 else values[self.lanes]

    def drop_temporaries(self) -> None:
        """Between basic blocks, frees the registers that no later one reads."""
        for register in self.keys() - self.file.lasting:
            del self[register]

    def save(self) -> None:
        """Writes the changed registers to the file. The group must not be used afterwards."""
        file = self.file
        changed = [each for each in file.lasting.intersection(self) if self[each] is not self._fetched.get(each)]
        if self.size == self.batch.living and (self.whole or all(len(self[each]) == 1 for each in changed)):
            file.private.clear()
            file.values.update({register: self[register] for register in changed})
            return
        for register in changed:
            value, stored = self[register], file.values.get(register)
            if len(value) == 1 and (stored is None or self.size == self.batch.living):
                # No other lane has a value there that it could miss.
                file.values[register] = value
                file.private.discard(register)
                continue
            if stored is None or register not in file.private:
                source = junk(value.dtype) if stored is None else stored
                stored = file.values[register] = np.empty(self.batch.lane_map.size, value.dtype)
                stored[:] = source
                file.private.add(register)
            stored[self.lanes] = value


class Subgroup(Group):
    """The lanes of a group that pass one instruction's guard."""

    def __init__(self, parent: Group, positions: Values) -> None:
        super().__init__(parent.batch, parent.file, parent.stack, parent.lanes[positions])
        self._parent = parent
        self._positions = positions

    def __missing__(self, register: int) -> Values:
        return pick(self._parent[register], self._positions)

    def save(self) -> None:
        parent = self._parent
        for register, value in self.items():
            merged = np.empty(parent.size, value.dtype)
            merged[:] = parent[register]
            merged[self._positions] = value
            parent[register] = merged
