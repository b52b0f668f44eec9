"""Finds the line of the user's program that is making a driver call."""

import os
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

_CUDALY = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = ("site-packages", "dist-packages")
_LIBRARIES = ("cuda", "numba", "numba_cuda", "torch", "triton")


class Site(NamedTuple):
    file: str
    line: int


UNKNOWN_SITE = Site("<unknown>", 0)
_shared_site = lru_cache(4096)(Site)  # every operation keeps one, and a program has few


fallbacks: list[Callable[[], list[tuple[CodeType, int]]]] = []
"""For a thread that runs none of the user's code, each may give the code and lines of the thread that it works for."""


def user_site(depth: int = 1) -> Site:
    """The innermost frame outside cudaly, the libraries that call the driver, and the standard library.

    The search begins `depth` calls up. Each frame that it visits costs Python an object.
    """
    frame: FrameType | None = sys._getframe(depth)
    while frame is not None:
        file = frame.f_code.co_filename
        if _is_users(file) and (file != "<string>" or "__name__" in frame.f_globals):  # not a library's `exec`
            return _shared_site(file, frame.f_lineno or 0)
        frame = frame.f_back
    for fallback in fallbacks:
        for code, line in fallback():
            if _is_users(code.co_filename):
                return _shared_site(code.co_filename, line)
    return UNKNOWN_SITE


@cache
def _is_users(file: str) -> bool:
    by_torch_compile = "<eval_with_key>", os.environ.get("TORCHINDUCTOR_CACHE_DIR") or _CUDALY
    if file.startswith((_CUDALY, "<frozen ", *by_torch_compile)):
        return False
    for folder in _INSTALLED:
        _, found, inside = file.rpartition(os.sep + folder + os.sep)
        if found:
            return inside.partition(os.sep)[0] not in _LIBRARIES
    return not file.startswith(_STANDARD_LIBRARY)
