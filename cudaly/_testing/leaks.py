"""Tells what a test has left behind from what is only garbage, cached or about to be freed."""

import contextlib
import gc
import time
from collections import Counter
from collections.abc import Callable, Iterable

import cudaly
from cudaly._driver import loader
from cudaly._graphs.graphed.decorator import drop_captures
from cudaly.sim import Live
from cudaly.sim._machine import Made

TIMEOUT = 0.5  # seconds for work and threads that are still ending
_MAX_LINES = 10


def growth(before: Live, after: Live) -> dict[str, int]:
    """Loaded code does not count: a kernel is loaded by the first test that uses it, and stays for the others."""
    counts = zip(Live._fields, before, after, strict=True)
    return {name: now - then for name, then, now in counts if now > then and name != "modules"}


def left_behind(count: Callable[[], Live], before: Live, *, wait: bool = True) -> dict[str, int]:
    """How much more exists than `before`. Each way to free things is tried only while something is left."""
    deadline = time.monotonic() + (TIMEOUT if wait else 0)
    while True:
        for free in (_empty_caches, gc.collect, _empty_caches, drop_captures, gc.collect, _empty_caches):
            if not growth(before, count()):
                return {}
            free()
        if not (left := growth(before, count())) or time.monotonic() > deadline:
            return left
        time.sleep(0.02)


def without(live: Live, things: list[Made]) -> Live:
    counts = Counter(each.kind for each in things) + Counter(nbytes=sum(each.nbytes for each in things))
    return Live(*(count - counts[name] for name, count in zip(Live._fields, live, strict=True)))


def describe(leaked: dict[str, int], new: Iterable[Made]) -> str:
    """The amounts, and the lines that made the new things of those kinds, the largest first."""
    counts: Counter[Made] = Counter()
    sizes: Counter[Made] = Counter()
    for each in new:
        if each.kind in leaked or (each.nbytes and "nbytes" in leaked):
            counts[group := each._replace(nbytes=0)] += 1
            sizes[group] += each.nbytes
    lines = [
        f"  {group.site.file}:{group.site.line}: {group.kind}: {counts[group]}" + f", nbytes: {nbytes}" * (nbytes > 0)
        for group, nbytes in sizes.most_common(_MAX_LINES)
    ]
    amounts = ", ".join(f"{name}: {count}" for name, count in leaked.items())
    advice = (
        "This was counted after collecting garbage and emptying cudaly's caches. Close or drop what the test made, or "
        "make it in a fixture of a wider scope. If a library keeps it on purpose, name that library's module in "
        "@pytest.mark.cudaly_keeps."
    )
    return "\n".join([f"leak: the test left behind {amounts}.", *lines, advice])


def _empty_caches() -> None:
    if not loader.is_started():  # the test uses another library
        return
    for device in cudaly.devices():
        with contextlib.suppress(cudaly.CudaError, TimeoutError):
            device.synchronize(timeout=TIMEOUT)
    with contextlib.suppress(cudaly.CudaError):
        cudaly.empty_cache()
