"""One copy's share of a channel: it claims slots, and passes each on when the work on it has finished.

A slot's number is always in one place: the `free` pipe, the `ready` pipe, or one `Claim`. Every copy can read and write
both pipes, and a read or write of one number is atomic, so no process ever holds a lock that another needs. The senders
share one end of a socket pair and the receivers the other. It carries nothing, and hangs up when a side is gone.

A copy that dies may take slots with it, and its GPU work may run a little longer, so they are never used again. From
then on any copy that would have to wait raises instead.
"""

import asyncio
import contextlib
import functools
import os
import select
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from cudaly._driver import interrupts
from cudaly._ipc import inheritance, roster
from cudaly._ipc.inheritance import Descriptor
from cudaly._ipc.roster import RECEIVER, SENDER
from cudaly.errors import ProcessLostError

MAX_SLOTS = 1024  # their numbers fit the smallest pipe
CHECK_SECONDS = 0.05  # how soon a wait sees the death of one copy among several, or a `close` on another thread

_NO_SLOT = b"\xff\xff"
_SECONDS_AT_EXIT = 60.0
_RETRY_SECONDS = 1e-3
_NAMES = {SENDER: "sender", RECEIVER: "receiver"}

_links: dict[int, weakref.ref["Link"]] = {}


class Claim:
    """The use of one slot."""

    def __init__(self) -> None:
        self.token = bytearray(_NO_SLOT)  # the system writes it in place, so Ctrl-C cannot lose it
        self.sends = False
        self.waits: set[object] = set()  # what must finish before it is passed on
        self.keeps: object = None  # its memory, until then

    @property
    def slot(self) -> int | None:
        return None if self.token == _NO_SLOT else int.from_bytes(self.token)


class Link:
    _entry: roster.Entry | None = None  # None once it has hung up

    def __init__(self, side: int, free: Descriptor, ready: Descriptor, line: Descriptor, entry: roster.Entry) -> None:
        self.side = side
        self.is_closed = False
        self.failure: BaseException | None = None  # of the GPU work on a slot
        self._free, self._ready, self._line = free, ready, line
        self._inbox = free if side == SENDER else ready
        self._lock = threading.RLock()
        self._held: set[Claim] = set()
        self._leaving: deque[Claim] = deque()
        self._ends_well = True
        self._entry = entry
        _links[id(self)] = weakref.ref(self, functools.partial(_links.pop, id(self)))

    def try_claim(self, claim: Claim) -> bool:
        """Raises if no slot will ever come. What was sent is still taken after that."""
        with self._lock:
            if self._entry is None or self.is_closed:
                return False
            self._held.add(claim)
            if not (self.side == SENDER and self._has_hung_up()) and self._read(claim):
                return True
            error = self._obstacle(self._entry)
            if error is None:
                return False
            if self.side == RECEIVER and self._read(claim):  # sent just before that
                return True
        raise error()

    def wait(self, seconds: float) -> None:
        """Until there may be news."""
        watched = select.poll()
        with contextlib.suppress(ValueError):  # another thread has closed them
            watched.register(self._inbox.number, select.POLLIN)
            watched.register(self._line.number, select.POLLIN)
            watched.poll(1000 * min(seconds, CHECK_SECONDS))

    async def wait_async(self, seconds: float) -> None:
        loop, news = asyncio.get_running_loop(), asyncio.Event()
        with self._lock:  # duplicates, since a loop has one reader for each descriptor and tasks may wait together
            watched = [] if self._entry is None else [self._inbox.duplicate(), self._line.duplicate()]
        timer = loop.call_later(min(seconds, CHECK_SECONDS), news.set)
        try:
            for each in watched:
                loop.add_reader(each.number, news.set)
            await news.wait()
        finally:
            timer.cancel()
            for each in watched:
                loop.remove_reader(each.number)
                each.close()

    def release(self, claim: Claim) -> None:
        """Pass the slot on once its `waits` are over, after those that were released before it. It can be repeated."""
        with self._lock:
            if claim in self._held:
                self._leaving += [claim] if claim.slot is not None and claim not in self._leaving else []
                self._held.remove(claim)
            self._settle()

    def finish(self, claim: Claim, wait: object, error: BaseException | None) -> None:
        """One of a claim's waits is over. After an error the slot's values are unknown, so this copy counts as lost."""
        with self._lock:
            claim.waits.discard(wait)
            if error is not None:
                self.failure, self._ends_well = self.failure or error, False
            self._settle()

    def close(self, timeout: float, is_well: bool = True) -> None:
        """Wait so long for the slots that are still to be passed on. The rest go in the background."""
        with self._lock:
            if not self.is_closed:
                self.is_closed, self._ends_well = True, self._ends_well and is_well
            self._settle()
        deadline = time.monotonic() + timeout
        while self._leaving and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
        with self._lock:  # which the thread that emptied the queue holds until it has hung up
            pass

    @interrupts.finalizer
    def __del__(self) -> None:
        if self._entry is not None:
            self._hang_up(self._entry)

    def __reduce__(self) -> tuple[Callable[..., "Link"], tuple[object, ...]]:
        """The copy counts as open from now on."""
        if self._entry is None:
            raise self.failure or BrokenPipeError("The channel has been closed.")
        departure = roster.expect_in_child(self._entry.roster, self.side)
        return _arrive, (self.side, self._free, self._ready, self._line, *departure)

    def _read(self, claim: Claim) -> bool:
        with contextlib.suppress(BlockingIOError):
            os.readv(self._inbox.number, [claim.token])
        return claim.slot is not None

    def _has_hung_up(self) -> bool:
        watched = select.poll()
        watched.register(self._line.number, select.POLLIN)
        return bool(watched.poll(0))

    def _obstacle(self, entry: roster.Entry) -> Callable[[], Exception] | None:
        other = SENDER + RECEIVER - self.side
        has_hung_up = self._has_hung_up()
        lost = entry.lost_side(other if has_hung_up else None)
        if lost is not None:
            return functools.partial(
                ProcessLostError,
                f"A process with a {_NAMES[lost]} of this channel was killed, raised, or met a fault on its GPU. "
                "Check its exit code and its output. To go on, make a new channel.",
            )
        if not has_hung_up:
            return None
        if other == SENDER:
            return functools.partial(EOFError, "Every sender of this channel has been closed, and all is taken.")
        return functools.partial(BrokenPipeError, "Every receiver of this channel has been closed. Stop sending.")

    def _settle(self) -> None:
        leaving = self._leaving
        if self.failure is not None:
            leaving.clear()
        while leaving and not leaving[0].waits:
            pipe = self._ready if leaving[0].sends else self._free
            [_] = map(os.write, [pipe.number], [leaving[0].token])  # Python looks for Ctrl-C after an ordinary call
            del leaving[0]
        if self.is_closed or self.failure is not None:
            if self._entry is not None and not any(claim.sends for claim in leaving):
                self._hang_up(self._entry)
            if not (leaving or self._held):
                self._free.close()
                self._ready.close()

    def _hang_up(self, entry: roster.Entry) -> None:
        entry.leave(self._ends_well)
        self._line.close()
        self._entry = None


def connect(slots: int) -> tuple[Link, Link]:
    """The first sender and the first receiver."""
    inheritance.watch_own_end()
    free, ready, everyone = _pipe(), _pipe(), roster.new_roster()
    os.write(free.number, b"".join(slot.to_bytes(len(_NO_SLOT)) for slot in range(slots)))
    first, second = socket.socketpair()
    with first, second:
        lines = Descriptor(os.dup(first.fileno())), Descriptor(os.dup(second.fileno()))
    sender, receiver = [
        Link(side, free.duplicate(), ready.duplicate(), line, roster.Entry(*roster.expect(everyone, side), side))
        for side, line in zip((SENDER, RECEIVER), lines, strict=True)
    ]
    return sender, receiver


def _arrive(side: int, free: Descriptor, ready: Descriptor, line: Descriptor, ticket: Descriptor, at: int) -> Link:
    inheritance.watch_end_of_child()
    return Link(side, free, ready, line, roster.Entry(ticket, at, side))


def _pipe() -> Descriptor:
    """Both ends in one descriptor, so a write never raises SIGPIPE."""
    reading, _writing = map(Descriptor, os.pipe())
    return reading.reopened(os.O_RDWR | os.O_NONBLOCK)


def _close_all(is_well: bool) -> None:
    links = [link for reference in list(_links.values()) if (link := reference()) is not None]
    for timeout in (0, _SECONDS_AT_EXIT):
        for link in links:
            link.close(timeout, is_well)


inheritance.before_ending.append(_close_all)
os.register_at_fork(after_in_child=_links.clear)
