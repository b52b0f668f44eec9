"""The simulator's speed and memory, and what else is measured on it. Each figure is held to a limit."""

import math
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks.report import table, verdict

COPIES, QUICK_COPIES = 100_000, 4_000
Probe = Callable[[str, int], float]  # a function of `simulated_work.py`, and its argument; NaN if it lacks a package


def against_numba(probe: Probe, copies: int) -> float:
    elements = 32_768 if copies == COPIES else 1_024  # numba starts a Python thread for each
    return 100 * probe("saxpy_seconds", elements) / probe("numba_saxpy_seconds", elements)


@dataclass(frozen=True)
class Limit:
    name: str
    most: float
    unit: str
    figure: Callable[[Probe, int], float]  # from a probe and the number of copies
    needs: str = ""  # a package without which there is no figure
    rounds: int = 3


LIMITS = [
    Limit("simulator: `sim.start`, then `cuInit`", 50, "ms", lambda probe, _: 1e3 * probe("start_seconds", 8)),
    Limit(
        "simulator: a queued copy, of 100,000",
        40,
        "µs",
        lambda probe, copies: 1e6 * probe("copy_seconds", copies) / copies,
    ),
    Limit(
        "simulator: time for each, against a quarter as many",
        1.3,
        "times",
        lambda probe, copies: probe("copy_seconds", copies) / probe("copy_seconds", copies // 4) / 4,
    ),
    Limit(
        "simulator: memory for 100,000 more, with host waits",
        2,
        "MB",
        lambda probe, copies: probe("later_copy_megabytes", copies),
    ),
    Limit(
        "simulator: memory for 100,000 batches through a channel",
        2,
        "MB",
        lambda probe, copies: probe("channel_megabytes", copies if copies == COPIES else 100),
        rounds=1,  # it takes minutes, and memory does not vary with the load
    ),
    Limit("simulator: memory for eight full 80 GB devices", 10, "MB", lambda probe, _: probe("unwritten_megabytes", 8)),
    Limit("simulator: saxpy over a million elements", 0.5, "s", lambda probe, _: probe("saxpy_seconds", 10**6)),
    Limit("simulator: peak memory for that saxpy", 300, "MB", lambda probe, _: probe("saxpy_megabytes", 10**6)),
    Limit("simulator: saxpy's time against numba's simulator", 1, "%", against_numba, needs="numba-cuda"),
    Limit(
        "simulator: a tiny torch operator",
        250,
        "µs",
        lambda probe, copies: 1e6 * probe("torch_operator_seconds", copies // 100),
        needs="CUDA torch",
    ),
    Limit(
        "simulator: a transformer's step against the CPU's",
        2,
        "times",
        lambda probe, copies: probe("torch_step_ratio", 15 if copies == COPIES else 1),
        needs="CUDA torch",
    ),
    Limit(
        "simulator: parts of NVRTC that a cached kernel loads",
        1,
        "",
        lambda probe, _: probe("nvrtc_parts_when_cached", 1),
        needs="NVRTC",
    ),
]


@dataclass(frozen=True)
class SimulatorReport:
    figures: dict[Limit, float]
    machine: str
    quick: bool

    def holds(self, limit: Limit) -> bool | None:
        return None if self.quick or math.isnan(self.figures[limit]) else self.figures[limit] < limit.most

    def __str__(self) -> str:
        lines = [
            [
                each.name,
                f"needs {each.needs}" if math.isnan(figure) else f"{figure:.3g} {each.unit}".strip(),
                f"under {each.most} {each.unit}".strip(),
                verdict(self.holds(each)),
            ]
            for each, figure in self.figures.items()
        ]
        notes = [f"- Machine: {self.machine}"]
        if self.quick:
            notes.append(f"- Quick run: {QUICK_COPIES:,} copies in place of {COPIES:,}, so no target is judged")
        return "\n".join([table(["Row", "Figure", "Target", "Holds"], lines, numbers=range(1, 2)), "", *notes])


def measure_limits(limits: Sequence[Limit], python: str, *, quick: bool) -> dict[Limit, float]:
    print("Measuring the simulator", file=sys.stderr)

    def one_round(number: int) -> dict[Limit, float]:
        @cache
        def probe(work: str, size: int) -> float:
            command = [python, "-P", str(Path(__file__).with_name("simulated_work.py")), work, str(size)]
            return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

        copies = QUICK_COPIES if quick else COPIES
        return {limit: limit.figure(probe, copies) for limit in limits if number < limit.rounds}

    rounds = [one_round(number) for number in range(1 if quick else max(limit.rounds for limit in limits))]
    return {limit: statistics.median(each[limit] for each in rounds if limit in each) for limit in limits}
