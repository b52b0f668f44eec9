"""Deferred frees: keeps an object alive until a stream has finished the work that uses its memory.

A dropped allocation is normally freed on a stream that already comes after all its uses (allocation.py). If there is
none, adding a wait would hold up one of the user's streams for another. Host buffers and the owners of imported memory
cannot be freed on a stream at all. So `keep` holds a reference until the host learns that a tick has finished, and
dropping the last reference is what frees the memory (`allocation._Unfreed`).

- Any wait or query that shows the tick to have finished releases the object, through `clock.listeners`.
- `keep` neither polls nor waits, because finalizers call it. For a program that never waits it sets `is_due` once
  enough has piled up, and the next operation or allocation polls in `collect`.
- Memory whose last stream is unknown must wait for the whole context, which cannot be polled without invalidating its
  captures. Once such memory reaches a share of the device, a helper thread waits for the context and releases it.
- A faulted device touches no more memory, so what was kept for it is released, except for `Unwritten`.
"""

import contextlib
from collections import deque

from cudaly._core.contexts.context import Context
from cudaly._core.devices.device import device_at
from cudaly._core.sync import backlog, clock
from cudaly._core.sync.event_handle import EventHandle
from cudaly._core.sync.timeline import WHOLE_CONTEXT, Timeline
from cudaly.errors import CudaError, FatalDeviceError

is_due = False
"""Whether enough has piled up that the next operation should call `collect`."""

_MAX_BYTES = 32 << 20
_MIN_BYTES = _MAX_BYTES // 64  # what an object counts for, however small
_SHARE_OF_DEVICE = 16

_keepers: dict[Timeline, "_Keeper"] = {}
_piled_up = 0
_unwritten: list["Unwritten"] = []


class Unwritten:
    """Memory that other libraries can reach, and that a stream has yet to write.

    If the device faults, this is kept for good, since only its history shows that the values never arrived.
    """

    __slots__ = ("thing",)

    def __init__(self, thing: object) -> None:
        self.thing = thing


class _Keeper:
    __slots__ = ("timeline", "kept", "last_tick", "nbytes", "checkpoint")

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.kept: deque[tuple[int, object]] = deque()
        self.last_tick = 0
        self.nbytes = 0  # kept since the last barrier
        self.checkpoint: EventHandle | None = None

    def release(self) -> None:
        # Edit `kept` only at its ends: dropping an object may run a finalizer that comes back here.
        timeline, kept = self.timeline, self.kept
        while kept and (kept[0][0] <= timeline.clock.finished or kept[0][0] <= timeline.context.finished):
            kept.popleft()  # with no call since the test, so no other thread has taken it
        if not kept and timeline in _keepers and _keepers[timeline] is self:
            del _keepers[timeline], clock.listeners[timeline.clock]

    def give_up(self) -> None:
        """Release what is kept, since a faulted device touches no more memory."""
        with contextlib.suppress(IndexError):
            while True:
                thing = self.kept.popleft()[1]
                if isinstance(thing, Unwritten):
                    _unwritten.append(thing)
        self.release()

    def poll(self) -> None:
        """Check the stream's progress. It polls a checkpoint event, since a busy stream may never be idle."""
        timeline = self.timeline
        if timeline.context in clock.faults:
            self.give_up()
        elif timeline.value == WHOLE_CONTEXT:
            if self.nbytes * _SHARE_OF_DEVICE >= device_at(timeline.context.index).total_memory:
                self.nbytes = 0
                backlog.start_barrier(timeline.context)
        elif self.checkpoint is None or self.checkpoint.is_reached():
            self.checkpoint = None
            timeline.poll()
            self.checkpoint = timeline.held_event_after(self.last_tick)
        self.release()


def keep(timeline: Timeline, tick: int, thing: object, nbytes: int) -> None:
    """Hold `thing`, which stands for `nbytes` of memory, until `timeline` has finished `tick`."""
    global is_due, _piled_up
    if timeline not in _keepers:
        fresh = _Keeper(timeline)
        listener = fresh.release
        if timeline not in _keepers:  # still
            _keepers[timeline], clock.listeners[timeline.clock] = fresh, listener
    # No call from the last test until the entry is in, so that no other thread can retire the keeper in between.
    keeper = _keepers[timeline]
    keeper.last_tick = tick if tick > keeper.last_tick else keeper.last_tick
    keeper.kept.append((keeper.last_tick, thing))
    keeper.release()
    keeper.nbytes += max(nbytes, _MIN_BYTES)
    _piled_up += max(nbytes, _MIN_BYTES)
    is_due = _piled_up >= max(_MAX_BYTES, len(_keepers) * _MIN_BYTES)  # since `collect` polls them all


def collect() -> None:
    """Release everything whose work has finished, without waiting."""
    global is_due, _piled_up
    is_due, _piled_up = False, 0
    for keeper in list(_keepers.values()):
        with contextlib.suppress(CudaError):  # it belongs to whoever next uses that stream, and not to this caller
            try:
                keeper.poll()
            except FatalDeviceError:
                if clock.has_faulted(keeper.timeline.context):
                    keeper.give_up()


def waits_for_whole(context: Context) -> bool:
    """Whether anything is kept that only a wait for all of a context can release."""
    return any(timeline.context is context and timeline.value == WHOLE_CONTEXT for timeline in list(_keepers))


def waits_outside(context: Context) -> bool:
    """Whether anything is kept for a stream of another context."""
    return any(timeline.context is not context and timeline.value != WHOLE_CONTEXT for timeline in list(_keepers))
