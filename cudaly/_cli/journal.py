"""How the processes below `cudaly sim` report to it.

Each appends its problems and spans to files in one folder as they arise, because many never reach an exit handler:
`multiprocessing` ends its workers with `os._exit` or a signal, and a faulty program may crash.

Every one of those processes imports this module before its program starts, so it imports little, and never NumPy.
"""

import atexit
import json
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, TypedDict

from cudaly import CudaError, sim
from cudaly.sim import _timeline

STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class Settings(TypedDict, total=False):
    """The arguments of `sim.start`, but for `devices`, which travels in `CUDALY_SIM`."""

    memory: int
    driver_version: tuple[int, int]
    peer_access: bool
    memory_pools: bool


class Report(NamedTuple):
    pid: int
    problems: list[str]
    spans: list[sim.Span]


def environment(folder: str, devices: int, settings: Settings, tracing: bool) -> dict[str, str]:
    """An environment in which every Python calls `join`."""
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")])),
        "CUDALY_SIM": str(devices),
        "CUDALY_SIM_PYTHON": sys.executable,
        "CUDALY_SIM_RUN": json.dumps([folder, settings, tracing]),
    }


def join() -> None:
    """Start this process's machine and journal, unless a parent has taken the request out of the environment."""
    devices, run = os.environ.get("CUDALY_SIM", "").strip(), os.environ.get("CUDALY_SIM_RUN")
    if not (devices.isdecimal() and run):
        return  # cudaly explains a wrong CUDALY_SIM when it is first used
    folder, settings, tracing = json.loads(run)
    try:
        machine = sim.start(int(devices), **settings)
    except (CudaError, ValueError) as error:
        print(f"cudaly sim: process {os.getpid()} has no simulated devices. {error}", file=sys.stderr)
        return
    journal = Journal(folder)
    os.register_at_fork(after_in_child=journal.begin)
    machine._on_problem(journal.add_problem)
    atexit.register(_check_the_rest, machine)
    if tracing:
        machine._on_span(journal.add_span)
        atexit.register(machine.timeline)  # runs the work that nobody waited for, after the program's own handlers


def _check_the_rest(machine: sim.Machine) -> None:
    """A kernel's races show only once it has run, and the kernel that nobody waited for is the likeliest to race."""
    if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        machine.problems()


class Journal:
    """A process's files, with a line of JSON for each item. None stays open: the program owns the descriptors."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.begin()

    def begin(self) -> None:
        self._stem = os.path.join(self._folder, f"{time.monotonic_ns():020}-{os.getpid()}")
        self._spans = 0

    def add_problem(self, problem: sim.Problem) -> None:
        try:
            self._append("problems", str(problem))
        except OSError:  # as when this process has outlived the command
            with suppress(OSError):
                os.write(2, f"{problem}\n".encode(errors="backslashreplace"))

    def add_span(self, entry: _timeline.Entry) -> None:
        with suppress(OSError):
            if self._spans == _timeline.MAX_SPANS:
                self._spans = 0
                os.replace(f"{self._stem}.spans", f"{self._stem}.older")
            self._append("spans", entry)
            self._spans += 1

    def _append(self, kind: str, item: object) -> None:
        with open(f"{self._stem}.{kind}", "ab") as file:
            file.write(json.dumps(item).encode() + b"\n")


def read(folder: str) -> Iterator[Report]:
    """What each process has written, in the order in which they started."""
    for name in sorted({file.partition(".")[0] for file in os.listdir(folder)}):
        stem = os.path.join(folder, name)
        latest = deque(_lines(f"{stem}.older", f"{stem}.spans"), _timeline.MAX_SPANS)
        problems = [json.loads(line) for line in _lines(f"{stem}.problems")]
        yield Report(int(name.partition("-")[2]), problems, _timeline.link(map(json.loads, latest)))


def _lines(*paths: str) -> Iterator[bytes]:
    for path in paths:
        with suppress(FileNotFoundError), open(path, "rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))  # a killed writer may leave half a line
