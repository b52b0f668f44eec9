"""Tells what a test has left behind from what is only garbage, cached or about to be freed."""

import contextlib
import gc
import time

import cudaly
from cudaly._driver import loader
from cudaly._graphs.graphed.decorator import drop_captures
from cudaly.sim import Live, Machine

TIMEOUT = 0.5  # seconds for work and threads that are still ending


def growth(before: Live, after: Live) -> dict[str, int]:
    """Loaded code does not count: a kernel is loaded by the first test that uses it, and stays for the others."""
    counts = zip(Live._fields, before, after, strict=True)
    return {name: now - then for name, then, now in counts if now > then and name != "modules"}


def left_behind(machine: Machine, before: Live, *, wait: bool = True) -> dict[str, int]:
    """How much more exists than `before`. Each way to free things is tried only while something is left."""
    deadline = time.monotonic() + (TIMEOUT if wait else 0)
    while True:
        for free in (_empty_caches, gc.collect, _empty_caches, drop_captures, gc.collect, _empty_caches):
            if not growth(before, machine._in_use()):
                return {}
            free()
        if not (left := growth(before, machine._in_use())) or time.monotonic() > deadline:
            return left
        time.sleep(0.02)


def _empty_caches() -> None:
    if not loader.is_started():  # the test uses another library
        return
    for device in cudaly.devices():
        with contextlib.suppress(cudaly.CudaError, TimeoutError):
            device.synchronize(timeout=TIMEOUT)
    with contextlib.suppress(cudaly.CudaError):
        cudaly.empty_cache()
