"""Files in memory. conda's Pythons are built for an old C library, and so lack `os.memfd_create`."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def create(name: str) -> int:
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file
