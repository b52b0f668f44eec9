"""Runs the rows: one process for each column, taking turns so that all of them meet the same noise."""

import json
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.libraries import Library
from benchmarks.work import Work


@dataclass(frozen=True)
class Effort:
    processes: int  # a process's memory layout moves its times by a few percent, so each column gets several
    rounds: int  # in each process
    fresh_rounds: int  # the same, for rows that start an interpreter each time
    batch_seconds: float = 0.001  # shorter than a time slice, so that most batches run undisturbed


FULL = Effort(processes=4, rounds=40, fresh_rounds=2)
QUICK = Effort(processes=1, rounds=5, fresh_rounds=1)


@dataclass(frozen=True)
class Column:
    title: str
    library: Library
    python: str
    variables: Mapping[str, str]

    def command(self, script: str, *arguments: object) -> list[str]:
        return [self.python, "-P", str(Path(__file__).with_name(script)), *map(str, arguments)]

    def output(self, script: str, *arguments: object) -> str:
        return subprocess.check_output(self.command(script, *arguments), env=self.variables, text=True)


@dataclass(frozen=True)
class Estimate:
    median: float
    spread: float | None  # half the interquartile range, as a share of the median

    @staticmethod
    def of(samples: Sequence[float]) -> "Estimate":
        if len(samples) == 1:
            return Estimate(samples[0], None)
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return Estimate(median, (high - low) / 2 / median)


@dataclass
class Cell:
    """One row's times in one column: seconds a statement, one for each round."""

    samples: list[float] = field(default_factory=list)
    statement: str = ""
    error: str = ""

    def ratio_to(self, other: "Cell") -> Estimate:
        """Compared round by round, which cancels the drift in the machine's speed."""
        return Estimate.of([ours / theirs for ours, theirs in zip(self.samples, other.samples, strict=True)])


Results = dict[str, dict[str, Cell]]  # by row name, then column title


class Worker:
    """The near end of `worker.py`. After a failure to start, or a crash, every request fails with that reason."""

    def __init__(self, column: Column, other_device: int) -> None:
        self.column = column
        command = column.command("worker.py")
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, env=column.variables, stdin=pipe, stdout=pipe, text=True)
        self.broken = ""
        library, cpu = column.library, max(os.sched_getaffinity(0))
        try:
            self.ask(
                "start", setup=library.setup, settle=library.settle, trial=library.trial, other=other_device, cpu=cpu
            )
        except RuntimeError as error:
            self.broken = str(error)

    def ask(self, method: str, **arguments: object) -> str:
        if self.broken:
            raise RuntimeError(self.broken)
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([method, arguments]), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            self.broken = f"its process ended with status {self.process.wait()}"
            raise RuntimeError(self.broken)
        reply = json.loads(line)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return str(reply["result"])

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


def measure(rows: Sequence[Work], columns: Sequence[Column], effort: Effort, other_device: int) -> Results:
    results = {row.name: {c.title: Cell() for c in columns if c.library in row.statements} for row in rows}
    for number in range(1, effort.processes + 1):
        print(f"Measuring, pass {number} of {effort.processes}", file=sys.stderr)
        with ExitStack() as stack:
            workers = [stack.enter_context(closing(Worker(column, other_device))) for column in columns]
            for row in rows:
                cells = results[row.name]
                _measure_row(row, [(w, cells[w.column.title]) for w in workers if w.column.title in cells], effort)
    return results


def _measure_row(row: Work, turns: list[tuple[Worker, Cell]], effort: Effort) -> None:
    for worker, cell in turns:
        statements = row.statements[worker.column.library]
        try:
            cell.statement = worker.ask(
                "choose",
                statements=[statements] if isinstance(statements, str) else statements,
                setup=row.setup.get(worker.column.library, ""),
                fresh_process=row.fresh_process,
                seconds=effort.batch_seconds,
            )
        except RuntimeError as error:
            cell.error = str(error)
    for _ in range(effort.fresh_rounds if row.fresh_process else effort.rounds):
        random.shuffle(turns)
        for worker, cell in turns:
            if not cell.error:
                try:
                    cell.samples.append(float(worker.ask("sample")))
                except RuntimeError as error:
                    cell.error = str(error)
