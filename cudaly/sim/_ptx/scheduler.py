"""Runs a batch of blocks: splits lanes at branches, joins them again, and holds them at barriers.

The lanes that are earliest in the program always run first, so that they catch up with those ahead.
"""

from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from cudaly.sim._base.ranges import round_up
from cudaly.sim._base.status import Status
from cudaly.sim._ptx.barriers import Barrier
from cudaly.sim._ptx.errors import Fault, LaneFault
from cudaly.sim._ptx.flow import Block, Call, Jump, Return, fits
from cudaly.sim._ptx.lanes import Batch, Group, RegisterFile, pick, spread
from cudaly.sim._ptx.memory import WIDEST_ACCESS
from cudaly.sim._ptx.module import Kernel
from cudaly.sim._ptx.syntax import Instruction, Routine, Symbol, Values

_LANES_PER_STEP = 1024
_MAX_CALL_DEPTH = 512
_LARGEST_STACK = 1 << 19
_POLLS_PER_TURN = 8
_STEPS_TO_RECHECK = 16  # the lanes at a barrier
_HEAVY = 32  # in steps for each instruction: only a cooperative grid has such groups


class Frame(NamedTuple):
    """A function as reached by one chain of calls."""

    routine: Routine
    blocks: list[Block]
    file: RegisterFile
    stack: slice
    path: tuple[int, ...]  # each call's basic block and callee; with a basic block added, it sorts in program order
    caller: "tuple[Frame, Block, Call] | None"


class Waiter(NamedTuple):
    frame: Frame
    block: Block
    barrier: Barrier
    lanes: Values
    values: list[Values]


class Scheduler:
    def __init__(self, kernel: Kernel, batch: Batch, step_limit: int, check: Callable[[], None]) -> None:
        self._kernel = kernel
        self._batch = batch
        self._check = check
        self._limit = step_limit
        self._files: dict[tuple[Routine, int], RegisterFile] = {}
        self._queue: list[tuple[int, ...]] = []
        self._runnable: dict[tuple[int, ...], tuple[Frame, list[Values]]] = {}
        self._waiting: dict[str, list[Waiter]] = {}
        self._spinning: list[tuple[Frame, int, Values]] = []
        self._polls = 0

    def run(self) -> Iterator[None]:
        """Pauses while the lanes wait for global memory to change."""
        batch, memory = self._batch, self._batch.memory
        self._schedule(self._frame(self._kernel.routine, 0, (), None), 0, batch.lane_map.lanes)
        round_began = 0
        while batch.living:
            if not self._queue:
                if self._spinning:
                    if memory.polling.repeated and memory.host.may_wait:
                        self._limit += batch.steps - round_began
                    round_began = batch.steps
                    if memory.polling.end_round():
                        yield
                self._wake()
            key = heappop(self._queue)
            frame, parts = self._runnable.pop(key)
            if len(parts) == 1:
                lanes = parts[0]
            elif sum(map(len, parts)) == batch.lane_map.size:
                lanes = batch.lane_map.lanes
            else:
                lanes = np.sort(np.concatenate(parts), kind="stable")
            self._advance(frame, key[-1], Group(batch, frame.file, frame.stack, lanes))

    def _frame(
        self, routine: Routine, base: int, path: tuple[int, ...], caller: tuple[Frame, Block, Call] | None
    ) -> Frame:
        code = self._kernel.program.code(routine)
        file = self._files.setdefault((routine, len(path)), RegisterFile(code.dtypes, code.lasting))
        stack = slice(base, base + routine.frame_size)
        if len(path) > 2 * _MAX_CALL_DEPTH or stack.stop > _LARGEST_STACK:
            raise LaneFault(Status.HARDWARE_STACK_ERROR, 0, f"the stack overflowed in calling {routine.name}")
        self._batch.memory.reserve_stack(stack.stop)
        return Frame(routine, code.blocks, file, stack, path, caller)

    def _schedule(self, frame: Frame, index: int, lanes: Values) -> None:
        key = (*frame.path, index)
        if key not in self._runnable:
            self._runnable[key] = frame, []
            heappush(self._queue, key)
        self._runnable[key][1].append(lanes)

    def _advance(self, frame: Frame, index: int, group: Group) -> None:
        """Runs a group until it splits, waits, leaves the function or catches up with other lanes."""
        batch, queue = self._batch, self._queue
        weight = -(-group.size // _LANES_PER_STEP)
        while True:
            block = frame.blocks[index]
            try:
                for action, instruction in block.actions:  # noqa: B007 (a fault names the instruction)
                    action(group)
                    if weight > 1:
                        self._check()
                instruction = block.last
                batch.steps += (len(block.actions) + 1) * weight
                self._check()
                if batch.steps > self._limit:
                    limit = batch.memory.host.step_limit
                    reason = f"the kernel has not ended within the simulator's step limit of {limit}"
                    raise LaneFault(Status.LAUNCH_TIMEOUT, 0, f"{reason}; if it is not endless, raise the limit")
                following = self._leave(frame, index, block, group)
            except LaneFault as fault:
                raise self._named(fault, group.lanes, instruction) from None
            if following is None:
                return
            index = following
            if weight > _HEAVY:
                group.drop_temporaries()
            if queue and queue[0] <= (*frame.path, index):
                group.save()
                self._schedule(frame, index, group.lanes)
                return

    def _leave(self, frame: Frame, index: int, block: Block, group: Group) -> int | None:
        """The basic block with which the whole group goes on, or None if its lanes have been dealt with."""
        transfer = block.transfer
        if transfer is None:
            if block.is_latch and self._batch.polled and self._yields():
                group.save()
                self._spinning.append((frame, block.following, group.lanes))
                return None
            return block.following
        if block.guard is not None:
            passes = block.guard(group)
            count = np.count_nonzero(passes)
            if not count:
                return block.following
            if count < len(passes):
                self._split(frame, index, block, group, passes)
                return None
        if isinstance(transfer, Jump) and transfer.selector is None:
            return transfer.targets[0]
        values = self._operands(block, group)
        if isinstance(transfer, Barrier) and transfer.ready(self._batch, group.lanes, *values).all():
            for write, result in zip(
                transfer.results, transfer.complete(self._batch, group.lanes, *values), strict=False
            ):
                write(group, result)
            return block.following
        if not isinstance(transfer, Return):
            group.save()
        self._transfer(frame, index, block, group.lanes, values)
        return None

    def _yields(self) -> bool:
        """Whether lanes that go round a loop should yield, as they may be waiting for a store by others."""
        self._batch.polled = False
        if workspace := self._batch.memory.workspace:
            workspace.note_loop()
        self._polls += 1
        return self._polls % _POLLS_PER_TURN == 0 and bool(
            self._queue or self._waiting or self._spinning or workspace or self._batch.memory.polling.repeated
        )

    def _operands(self, block: Block, group: Group) -> list[Values]:
        transfer = block.transfer
        if isinstance(transfer, Barrier):
            return [read(group) for read in transfer.sources]
        if isinstance(transfer, Call):
            return [transfer.address(group)]
        return [transfer.selector(group)] if isinstance(transfer, Jump) and transfer.selector else []

    def _split(self, frame: Frame, index: int, block: Block, group: Group, passes: Values) -> None:
        values = [pick(each, passes) for each in self._operands(block, group)]
        group.save()
        self._schedule(frame, block.following, group.lanes[~passes])
        try:
            self._transfer(frame, index, block, group.lanes[passes], values)
        except LaneFault as fault:
            raise self._named(fault, group.lanes[passes], block.last) from None

    def _transfer(self, frame: Frame, index: int, block: Block, lanes: Values, values: list[Values]) -> None:
        transfer = block.transfer
        if isinstance(transfer, Barrier):
            self._waiting.setdefault(transfer.kind, []).append(Waiter(frame, block, transfer, lanes, values))
        elif isinstance(transfer, Jump) and not values:
            self._schedule(frame, transfer.targets[0], lanes)
        elif isinstance(transfer, Jump):
            for choice, position, part in _by_value(values[0], lanes):
                if choice >= len(transfer.targets):
                    raise LaneFault(Status.INVALID_PC, position, f"there is no branch target number {choice}")
                self._schedule(frame, transfer.targets[choice], part)
        elif isinstance(transfer, Call):
            for address, position, part in _by_value(values[0], lanes):
                callee = self._kernel.program.by_address.get(address)
                if not (
                    callee and fits(transfer.arguments, callee.parameters) and fits(transfer.results, callee.results)
                ):
                    raise LaneFault(Status.INVALID_PC, position, f"no function of this type is at {address:#x}")
                base = round_up(frame.stack.stop, max(WIDEST_ACCESS, callee.frame_alignment))
                inner = self._frame(callee, base, (*frame.path, index, address), (frame, block, transfer))
                self._pass(part, frame, transfer.arguments, inner, callee.parameters)
                self._schedule(inner, 0, part)
        elif frame.caller is None or (transfer is not None and transfer.exits):
            self._batch.alive[lanes] = False
            self._batch.living -= len(lanes)
        else:
            outer, origin, call = frame.caller
            self._pass(lanes, frame, frame.routine.results, outer, call.results)
            self._schedule(outer, origin.following, lanes)

    def _pass(self, lanes: Values, origin: Frame, sources: list[Symbol], goal: Frame, targets: list[Symbol]) -> None:
        stacks = self._batch.memory.stacks
        for source, target in zip(sources, targets, strict=True):
            start, end = origin.stack.start + source.offset, goal.stack.start + target.offset
            stacks[lanes, end : end + source.size] = stacks[lanes, start : start + source.size]
        self._batch.steps += 4 * -(-len(lanes) // _LANES_PER_STEP)

    def _wake(self) -> None:
        """Finds lanes to run when all are waiting or have yielded."""
        for waiters in list(self._waiting.values()):
            self._release(waiters)
        workspace = self._batch.memory.workspace
        if workspace and workspace.is_stuck(bool(self._queue) or not self._spinning):
            frame, index, lanes = self._spinning[0]
            reason = "deadlock: it waits in grid.sync() for threads that have ended or that wait elsewhere"
            raise self._named(LaneFault(Status.LAUNCH_TIMEOUT, 0, reason), lanes, frame.blocks[index].last)
        for spinning in self._spinning:
            self._schedule(*spinning)
        self._spinning.clear()
        if not self._queue:
            first, *others = (waiter for waiters in self._waiting.values() for waiter in waiters)
            lines = ", ".join(map(str, sorted({waiter.block.last.line for waiter in others}))) or first.block.last.line
            reason = f"deadlock: it waits for threads that never come; others wait at PTX line {lines}"
            raise self._named(LaneFault(Status.LAUNCH_TIMEOUT, 0, reason), first.lanes, first.block.last)

    def _release(self, waiters: list[Waiter]) -> None:
        batch, barrier = self._batch, waiters[0].barrier
        lanes = np.concatenate([waiter.lanes for waiter in waiters])
        values = [
            np.concatenate([spread(waiter.values[index], len(waiter.lanes)) for waiter in waiters])
            for index in range(len(barrier.sources))
        ]
        asked = lanes
        try:
            ready = spread(barrier.ready(batch, lanes, *values), len(lanes))
            if not ready.any():
                if (weight := len(lanes) // _LANES_PER_STEP) > _HEAVY:  # or an endless spin would take minutes to end
                    batch.steps += _STEPS_TO_RECHECK * weight
                return
            order = np.flatnonzero(ready)[np.argsort(lanes[ready], kind="stable")]
            asked = lanes[order]
            results = barrier.complete(batch, asked, *[each[order] for each in values])
        except LaneFault as fault:
            lane = asked[fault.position]
            raise self._named(fault, asked, next(each.block.last for each in waiters if lane in each.lanes)) from None
        del self._waiting[barrier.kind]
        seen = 0
        for waiter in waiters:
            goes = ready[seen : seen + len(waiter.lanes)]
            seen += len(goes)
            if not goes.all():
                rest = waiter._replace(lanes=waiter.lanes[~goes], values=[pick(each, ~goes) for each in waiter.values])
                self._waiting.setdefault(barrier.kind, []).append(rest)
            if goes.any():
                group = Group(batch, waiter.frame.file, waiter.frame.stack, waiter.lanes[goes])
                positions = asked.searchsorted(group.lanes) if results else asked
                for write, result in zip(waiter.barrier.results, results, strict=False):
                    write(group, pick(result, positions))
                group.save()
                self._schedule(waiter.frame, waiter.block.following, group.lanes)

    def _named(self, fault: LaneFault, lanes: Values, instruction: Instruction) -> Fault:
        thread, block = self._batch.identify(int(lanes[fault.position]))
        where = f"`{instruction.mnemonic}` at PTX line {instruction.line}"
        if instruction.source and (file := self._kernel.program.unit.files.get(instruction.source[0])):
            where += f" ({file}:{instruction.source[1]})"
        elif source := self._kernel.program.unit.sources.get(instruction.line):
            where += f" ({source})"
        return Fault(fault.status, f"kernel {self._kernel.name}, thread {thread} of block {block}, {where}: {fault}")


def _by_value(values: Values, lanes: Values) -> list[tuple[int, int, Values]]:
    """Each distinct value, with its first position and its lanes."""
    if len(values) == 1:
        return [(values.item(), 0, lanes)]
    distinct, firsts = np.unique(values, return_index=True)
    return [
        (value, first, lanes[values == value]) for value, first in zip(distinct.tolist(), firsts.tolist(), strict=True)
    ]
