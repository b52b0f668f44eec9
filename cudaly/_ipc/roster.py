"""Which copies of a channel's two ends are open, and whether their processes are alive.

A socket tells only when a whole side is gone, and not whether it closed or died. So each copy has one byte in a shared
file, which it clears as it closes, and holds a lock on that byte, which the system releases as its process ends.

A copy that is on its way to a child has a lock of another range instead. The child inherits that one, and its parent
lets go of it when it next looks at any roster.
"""

import fcntl
import os
import struct

from cudaly import _memfd
from cudaly._ipc.inheritance import Descriptor, Start

SENDER, RECEIVER = 1, 2
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # Linux's, which a Python built with old headers lacks
_CLOSED = 0
_EXPECTED = 4  # added while a copy is on its way
_ON_THE_WAY = 1 << 32  # where the locks of such copies begin
_LOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid

_departures: dict[Start, tuple[Descriptor, int]] = {}


def new_roster() -> Descriptor:
    return Descriptor(_memfd.create("cudaly-channel"))


def expect(roster: Descriptor, side: int) -> tuple[Descriptor, int]:
    """Add a copy. Returns what stands in for it until it has its `Entry`, and its position."""
    appending, ticket = roster.reopened(os.O_WRONLY | os.O_APPEND), roster.reopened(os.O_RDWR)
    os.write(appending.number, bytes([_CLOSED]))
    position = os.lseek(appending.number, 0, os.SEEK_CUR) - 1
    _lock(ticket, _F_OFD_SETLK, _ON_THE_WAY + position)
    os.pwrite(ticket.number, bytes([side + _EXPECTED]), position)
    return ticket, position


def expect_in_child(roster: Descriptor, side: int) -> tuple[Descriptor, int]:
    _settle_departures()
    departure = _departures[Start()] = expect(roster, side)
    return departure


class Entry:
    """One copy's place in the roster."""

    def __init__(self, ticket: Descriptor, position: int, side: int) -> None:
        self.roster = ticket.reopened(os.O_RDWR)
        self._position = position
        _lock(self.roster, _F_OFD_SETLK, position)
        os.pwrite(self.roster.number, bytes([side]), position)
        ticket.close()

    def leave(self, is_well: bool) -> None:
        _settle_departures()
        if is_well and self.roster.number >= 0:
            os.pwrite(self.roster.number, bytes([_CLOSED]), self._position)
        self.roster.close()

    def lost_side(self, gone: int | None) -> int | None:
        """The side of a copy that has gone without closing. All of the side `gone` has, whatever the locks say."""
        _settle_departures()
        for position, state in enumerate(self._states()):
            if state != _CLOSED and position != self._position:
                lock = position + _ON_THE_WAY * (state >= _EXPECTED)
                is_gone = state % _EXPECTED == gone or _lock(self.roster, _F_OFD_GETLK, lock) == fcntl.F_UNLCK
                if is_gone and self._states()[position] == state:  # it may have arrived or closed meanwhile
                    return state % _EXPECTED
        return None

    def _states(self) -> bytes:
        return os.pread(self.roster.number, os.fstat(self.roster.number).st_size, 0)


def _settle_departures() -> None:
    for start in list(_departures):
        has_succeeded = start.has_succeeded()
        if has_succeeded is not None and (departure := _departures.pop(start, None)):
            ticket, position = departure
            if not has_succeeded:
                os.pwrite(ticket.number, bytes([_CLOSED]), position)
            ticket.close()


def _lock(roster: Descriptor, command: int, position: int) -> int:
    answer = fcntl.fcntl(roster.number, command, _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, position, 1, 0))
    return int(_LOCK.unpack(answer)[0])


os.register_at_fork(after_in_child=_departures.clear)
