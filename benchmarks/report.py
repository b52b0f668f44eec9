"""Turns times into one Markdown table, and keeps the copy of it in the docs."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import chart, loop_rows
from benchmarks.libraries import CORE, RIVALS, TORCH
from benchmarks.measure import Cell, Estimate, Results
from benchmarks.rows import EVERYDAY_ROWS, MEAN_TARGET, ROWS
from benchmarks.work import Row

COMPILED, PLAIN = "cudaly compiled", "cudaly plain"
_WITH_PEERS = [row for row in ROWS if {CORE, TORCH} & set(row.statements)]


@dataclass(frozen=True)
class Section:
    """One table of the page, and whether each of its targets holds: `None` where this run cannot tell."""

    text: str
    verdicts: Sequence[bool | None]
    failed: bool = False
    chart: str = ""
    summary: str = ""


@dataclass(frozen=True)
class Report:
    rows: Sequence[Row]
    titles: Sequence[str]
    results: Results
    facts: Mapping[str, str]
    on_gpu: bool  # a row's target is for a GPU or for the stand-in driver, never for both

    def ratio(self, row: Row, rival: str) -> Estimate | None:
        ours, theirs = (self.results[row.name].get(title) for title in (COMPILED, rival))
        if ours is None or theirs is None or ours.error or theirs.error:
            return None
        return ours.ratio_to(theirs)

    def holds(self, row: Row) -> bool | None:
        ratio, most = self.ratio(row, row.target.rival.name), row.target.ratio
        return None if ratio is None or row.needs_gpu != self.on_gpu else ratio.median <= most

    def against_fastest(self, rows: Sequence[Row]) -> dict[str, tuple[float, str]]:
        """For each of these rows that was run beside a rival: the ratio to the fastest, and its name."""
        ratios = {
            row.name: [(found.median, rival.name) for rival in RIVALS if (found := self.ratio(row, rival.name))]
            for row in rows
            if row in self.rows
        }
        return {name: max(found) for name, found in ratios.items() if found}

    def is_whole(self) -> bool:
        """Whether every row that has a peer was run, with both rivals there."""
        wanted = [row for row in _WITH_PEERS if self.on_gpu or not row.needs_gpu]
        return len(self.against_fastest(wanted)) == len(wanted) and {CORE.name, TORCH.name} <= set(self.titles)

    def mean(self, rows: Sequence[Row]) -> float:
        return statistics.geometric_mean(ratio for ratio, _ in self.against_fastest(rows).values())

    def judged_means(self) -> list[tuple[str, float, float]]:
        """What each is over, its value and its target."""
        if not self.is_whole():
            return []
        loop = [found.median for row in loop_rows.LOOP_ROWS if (found := self.ratio(row, TORCH.name))]
        return [
            (
                f"the first {len(EVERYDAY_ROWS)} rows, each against its fastest rival",
                self.mean(EVERYDAY_ROWS),
                MEAN_TARGET,
            ),
            (f"the next {len(loop)} rows, against torch", statistics.geometric_mean(loop), loop_rows.MEAN_TARGET),
        ]

    def section(self) -> Section:
        verdicts = [self.holds(row) for row in self.rows]
        verdicts += [None if self.on_gpu else mean <= most for _, mean, most in self.judged_means()]
        if not self.is_whole():
            return Section(str(self), verdicts, bool(self.failures()))
        picture = chart.draw(self.against_fastest(_WITH_PEERS), f"Driver: {self.facts['Driver']}")
        return Section(str(self), verdicts, bool(self.failures()), picture, self.summary())

    def summary(self) -> str:
        others = [row for row in _WITH_PEERS if row not in loop_rows.LOOP_ROWS]
        groups = loop_rows.GROUPS | {"Devices, streams, events, launches and guards": others, "**All**": _WITH_PEERS}
        lines = []
        for name, rows in groups.items():
            ratios = self.against_fastest(rows)
            worst = max(ratios, key=ratios.__getitem__)
            lines.append([name, str(len(ratios)), f"{self.mean(rows):.2f}", f"{ratios[worst][0]:.2f}, {worst}"])
        head = ["cudaly's time ÷ the fastest rival's", "Rows", "Geometric mean", "Highest"]
        return table(head, lines, numbers=range(1, 3))

    def failures(self) -> list[str]:
        rows = defaultdict(list)
        for name, cells in self.results.items():
            for title, cell in cells.items():
                if cell.error:
                    rows[title, cell.error].append(name)
        return [
            f"{title} failed in {names[0] if len(names) == 1 else f'{len(names)} rows'}: {error}"
            for (title, error), names in rows.items()
        ]

    def statements(self) -> str:
        lines = [[name, title, c.statement] for name, cells in self.results.items() for title, c in cells.items()]
        return table(["Row", "Library", "Statement"], lines, numbers=range(0))

    def __str__(self) -> str:
        head = ["ns a call", *self.titles, "Ratio", "Target", "Holds"]
        body = table(head, [self._line(row) for row in self.rows], numbers=range(1, len(head) - 2))
        notes = [f"{name}: {fact}" for name, fact in self.facts.items()] + self._remarks() + self.failures()
        return "\n".join([body, "", *(f"- {note}" for note in notes)])

    def _line(self, row: Row) -> list[str]:
        ratio = self.ratio(row, row.target.rival.name)
        return [
            row.name,
            *(_time(self.results[row.name].get(title)) for title in self.titles),
            "" if ratio is None else f"{ratio.median:.{2 if ratio.median >= 0.2 else 3}f}{_spread(ratio)}",
            str(row.target),
            verdict(self.holds(row)),
        ]

    def _remarks(self) -> list[str]:
        named = {row.name: row.target.rival.name for row in self.rows}
        remarks = [
            f"The fastest rival in {name} is {fastest}: the ratio to it is {ratio:.2f}."
            for name, (ratio, fastest) in self.against_fastest(self.rows).items()
            if fastest != named[name]
        ]
        for over, mean, most in self.judged_means():
            judged = "" if self.on_gpu else f" At most {most}: {verdict(mean <= most)}."
            remarks.append(f"Geometric mean over {over}: {mean:.3f}.{judged}")
        if self.on_gpu:
            remarks.append("The targets for a call's own cost are for the stand-in, so this run is not held to them.")
        return remarks


def write_into(page: Path, name: str, text: str) -> None:
    begin, end = f"<!-- {name} begins -->", f"<!-- {name} ends -->"
    before, _, rest = page.read_text().partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise OSError(f"{page} needs the lines {begin} and {end}, in that order")
    page.write_text(f"{before}{begin}\n\n{text}\n\n{end}{after}")


def verdict(holds: bool | None) -> str:
    return {True: "yes", False: "**no**", None: ""}[holds]


def _time(cell: Cell | None) -> str:
    if cell is None:
        return ""
    if cell.error:
        return "failed"
    time = Estimate.of(cell.samples)
    return (f"{time.median * 1e3:,.0f} ms" if time.median >= 0.01 else f"{time.median * 1e9:,.0f}") + _spread(time)


def _spread(estimate: Estimate) -> str:
    return "" if estimate.spread is None else f" ±{estimate.spread:.0%}"


def table(head: list[str], body: list[list[str]], numbers: range) -> str:
    widths = [max(map(len, column)) for column in zip(head, *body, strict=True)]
    rule = ["-" * (width - 1) + (":" if index in numbers else "-") for index, width in enumerate(widths)]

    def line(cells: list[str]) -> str:
        padded = (cell.rjust(widths[i]) if i in numbers else cell.ljust(widths[i]) for i, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [head, rule, *body]))
