"""What goes to a child of `multiprocessing`, and what happens as a process ends."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing import context, process, reduction, util
from typing import Protocol

from cudaly._driver import interrupts

before_ending: list[Callable[[bool], None]] = []
"""Called as the process ends, with whether it ends well."""

_descriptors: dict[int, weakref.ref["Descriptor"]] = {}


class _Inherited(Protocol):
    def detach(self) -> int: ...


class Descriptor:
    """An open file descriptor, which is closed when it is dropped. A child that is being started can inherit it."""

    number = -1

    def __init__(self, number: int) -> None:
        self.number = number
        os.set_inheritable(number, False)
        _descriptors[id(self)] = weakref.ref(self, functools.partial(_descriptors.pop, id(self)))

    def duplicate(self) -> "Descriptor":
        return Descriptor(os.dup(self.number))

    def reopened(self, flags: int) -> "Descriptor":
        """The same file, but with flags and locks of its own."""
        return Descriptor(os.open(f"/proc/self/fd/{self.number}", flags))

    def close(self, close: Callable[[int], None] = os.close) -> None:  # the last ones outlive `os`
        number, self.number = self.number, -1
        if number >= 0:
            close(number)

    @interrupts.finalizer
    def __del__(self) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[[_Inherited], "Descriptor"], tuple[_Inherited]]:
        return _inherit, (reduction.DupFd(self.number),)


def require_starting_child(thing: object) -> None:
    """At other times `multiprocessing` listens on an address to pass a descriptor on, and may never close it."""
    if context.get_spawning_popen() is None:
        raise TypeError(
            f"{thing!r} can be pickled only for a child that is being started. Pass it in the `args` of a Process or "
            "the `initargs` of a pool, with the 'spawn' or 'forkserver' method, and not through a queue or a task."
        )


class Start:
    """The start of a child that this thread pickles arguments for. Nothing announces its end, so it is asked."""

    def __init__(self) -> None:
        self._popen, self._thread = context.get_spawning_popen(), threading.get_ident()

    def has_succeeded(self) -> bool | None:
        """`None` while that is not known."""
        if hasattr(self._popen, "pid"):
            return True
        return False if self._thread == threading.get_ident() and context.get_spawning_popen() is None else None


@functools.cache
def watch_own_end() -> None:
    """It must come before `multiprocessing` joins the children, which may be waiting for this process."""
    util.Finalize(None, lambda: _end(sys.exception() or getattr(sys, "last_value", None)), exitpriority=0)


@functools.cache
def watch_end_of_child() -> None:
    """Call it while the child's arguments are being unpickled.

    Nothing public tells a child that its target has returned or raised, so this wraps the method that calls it.
    """
    bootstrap: Callable[..., int] = vars(process.BaseProcess)["_bootstrap"]

    def watch_and_bootstrap(child: process.BaseProcess, *arguments: object, **keywords: object) -> int:
        vars(child)["run"] = functools.partial(_run_and_end, child.run)
        return bootstrap(child, *arguments, **keywords)

    type.__setattr__(process.BaseProcess, "_bootstrap", watch_and_bootstrap)


def _run_and_end(run: Callable[[], None]) -> None:
    try:
        run()
    finally:
        _end(sys.exception())


def _end(error: BaseException | None) -> None:
    """In a child, threads may still be at work."""
    is_well = error is None or (isinstance(error, SystemExit) and not error.code)
    others = [each for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()]

    def end() -> None:
        for thread in others:
            thread.join()
        for action in before_ending:
            action(is_well)

    if others:
        threading.Thread(target=end, name="cudaly-ipc").start()
    else:
        end()


def _inherit(inherited: _Inherited) -> Descriptor:
    return Descriptor(inherited.detach())


def _close_all() -> None:
    """A forked child cannot use CUDA. Its copies would keep memory alive, and hide its parent's death."""
    for reference in list(_descriptors.values()):
        if (descriptor := reference()) is not None:
            descriptor.close()
    watch_own_end.cache_clear()


os.register_at_fork(after_in_child=_close_all)
