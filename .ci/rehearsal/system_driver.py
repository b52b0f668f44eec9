"""Starts a machine of one GPU behind `driver.c`, and hides it: cudaly and the tests take it for a real driver."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

sys.path.append(str(Path(__file__).resolve().parents[2]))  # the driver is first asked before cudaly is built
try:
    from cudaly.sim import _starting, _torch
    from cudaly.sim._base import console
    from cudaly.sim._streams import work_graph
finally:
    sys.path.pop()

BEGAN = time.monotonic()


class RealTimeWorkGraph(work_graph.WorkGraph):
    """Events see the host's pauses, as `cudaly check` demands of a GPU."""

    @property
    def clock(self) -> float:
        return max(vars(self)["clock"], time.monotonic() - BEGAN)

    @clock.setter
    def clock(self, seconds: float) -> None:
        vars(self)["clock"] = seconds


def write_no_explanations(file: TextIO | None, text: str, write: Callable[..., None] = console.write) -> None:
    """A real driver prints what kernels print, and nothing of its own."""
    if file is not sys.stderr:
        write(file, text)


if _starting._machine is None:
    _torch.is_imported, _torch.prepare = lambda: False, lambda machine: None  # a real driver does nothing for torch
    machine = _starting.start(devices=1, memory=4 << 30)  # too little for the tests that fill gibibytes
    _starting._machine = None
    machine._driver.work_graph.__class__ = RealTimeWorkGraph
    console.write = write_no_explanations
