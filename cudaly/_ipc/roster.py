"""Which copies of a channel's two ends are open, and whether their processes are alive.

A socket tells only when a whole side is gone, and not whether it closed or died. So each copy has one byte in a shared
file, which it clears as it closes, and holds a lock on that byte, which the system releases as its process ends.
"""

import fcntl
import os
import struct

from cudaly._ipc.inheritance import Descriptor

SENDER, RECEIVER = 1, 2
_CLOSED = 0
_EXPECTED = 4  # added for a copy that is on its way to a child, and so has no lock yet
_LOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


def new_roster() -> Descriptor:
    return Descriptor(os.memfd_create("cudaly-channel"))


def expect(roster: Descriptor, side: int) -> int:
    """Add a copy, and return its position."""
    appending = roster.reopened(os.O_WRONLY | os.O_APPEND)
    os.write(appending.number, bytes([side + _EXPECTED]))
    return os.lseek(appending.number, 0, os.SEEK_CUR) - 1


class Entry:
    """One copy's place in the roster."""

    def __init__(self, roster: Descriptor, position: int, side: int) -> None:
        self.roster = roster.reopened(os.O_RDWR)
        self._position = position
        self._lock(fcntl.F_OFD_SETLK, position)
        os.pwrite(self.roster.number, bytes([side]), position)

    def leave(self, is_well: bool) -> None:
        if is_well and self.roster.number >= 0:
            os.pwrite(self.roster.number, bytes([_CLOSED]), self._position)
        self.roster.close()

    def has_open(self, side: int) -> bool:
        """For a side whose sockets are all gone: whether any copy went without closing."""
        return not {side, side + _EXPECTED}.isdisjoint(self._states())

    def lost_side(self) -> int | None:
        """The side of a copy that has lost its lock without closing."""
        for position, state in enumerate(self._states()):
            is_unlocked = state in (SENDER, RECEIVER) and position != self._position and not self._is_locked(position)
            if is_unlocked and self._states()[position] != _CLOSED:  # it may have closed meanwhile
                return state
        return None

    def _states(self) -> bytes:
        return os.pread(self.roster.number, os.fstat(self.roster.number).st_size, 0)

    def _is_locked(self, position: int) -> bool:
        return self._lock(fcntl.F_OFD_GETLK, position) != fcntl.F_UNLCK

    def _lock(self, command: int, position: int) -> int:
        answer = fcntl.fcntl(self.roster.number, command, _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, position, 1, 0))
        return int(_LOCK.unpack(answer)[0])
