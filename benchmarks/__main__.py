"""Time cudaly beside its rivals, and measure growth, scaling, waits, transfers and the simulator.

With no GPU, it installs the rivals into an environment of its own and runs over the stand-in driver. With a GPU, it
uses the real driver and the rivals that this interpreter already has, and downloads nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import environment, machine, standin
from benchmarks.growth import measure_growth
from benchmarks.lateness import measure_lateness
from benchmarks.libraries import BASELINE, CUDALY, CUPY, RIVALS, TORCH, Library
from benchmarks.loop_rows import LOOP_ROWS
from benchmarks.measure import FULL, QUICK, Column, Effort, Results, measure
from benchmarks.report import COMPILED, PLAIN, Report, Section, write_into
from benchmarks.rows import ROWS
from benchmarks.scaling import measure_scaling
from benchmarks.simulator import LIMITS, Limit, SimulatorReport, measure_limits
from benchmarks.transfers import measure_transfers
from benchmarks.work import Row

PAGE = environment.ROOT / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
WHOLE_TABLES = ["growth", "scaling", "lateness", "transfers"]  # these are chosen by name, not row by row


def parse_arguments() -> tuple[argparse.Namespace, list[Row], list[Limit], list[str]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="run only the rows and tables whose name has one of these words")
    add("--quick", action="store_true", help="take a few samples, only to see that it works")
    add("--no-torch", action="store_true", help="neither install nor time torch")
    add("--python", metavar="PATH", help="install nothing: use this interpreter, its rivals and the cudaly it imports")
    add("--venv", type=Path, default=environment.ROOT / ".venv-benchmarks", help="where to install the rivals")
    driver = parser.add_mutually_exclusive_group()
    driver.add_argument("--standin", action="store_true", help="use the stand-in driver even if there is a GPU")
    driver.add_argument("--require-gpu", action="store_true", help="with no GPU, fail instead of building the stand-in")
    add("--statements", action="store_true", help="also print the statement that each figure is for")
    add("--check", action="store_true", help="exit with status 1 unless every target is seen to hold")
    add("--write-docs", action="store_true", help="put the tables and the chart into docs/performance.md")
    options = parser.parse_args()
    names = [row.name for row in ROWS] + [limit.name for limit in LIMITS] + WHOLE_TABLES
    for word in options.words:
        if not any(word.lower() in name.lower() for name in names):
            parser.error(f"no row's name has {word!r}. The rows: {'; '.join(names)}")
    chosen = {name for name in names if any(word.lower() in name.lower() for word in options.words or [""])}
    rows, limits = [row for row in ROWS if row.name in chosen], [limit for limit in LIMITS if limit.name in chosen]
    if options.write_docs and (options.quick or rows not in ([], ROWS) or limits not in ([], LIMITS)):
        words = ", ".join([*WHOLE_TABLES, "simulator"])
        parser.error(f"--write-docs needs whole tables: leave out --quick, and every word but {words}")
    if options.write_docs and options.no_torch and rows:
        parser.error("--write-docs needs torch for the chart and the mean: leave out --no-torch")
    return options, rows, limits, [name for name in WHOLE_TABLES if name in chosen]


def libraries_in(rows: Sequence[Row]) -> list[Library]:
    used = dict.fromkeys(library for row in rows for library in row.statements if library is not CUDALY)
    return [rival for rival in RIVALS if rival in used] + [library for library in used if library not in RIVALS]


def prepare(options: argparse.Namespace, rows: Sequence[Row], scratch: Path) -> tuple[str, machine.Driver]:
    """Find the driver, and an interpreter that has cudaly and the rivals."""
    os.environ.pop("CUDALY_SIM", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or the import row would time the compiling of a source tree
    driver = None if options.standin else machine.find_driver(os.environ)
    python = options.python or sys.executable
    if driver is None:
        if options.require_gpu:
            sys.exit("There is no CUDA driver, or it has no GPU. Without --require-gpu the stand-in driver is used.")
        if not options.python:
            print(f"Installing the rivals into {options.venv}", file=sys.stderr)
            python = environment.install_rivals(
                options.venv, torch=TORCH in libraries_in(rows) and not options.no_torch
            )
        driver = machine.find_driver(standin.build(scratch / "standin").environment())
        if driver is None:
            sys.exit("The stand-in driver has no devices: unset STANDIN_DEVICES.")
    if not options.python:
        print("Compiling cudaly", file=sys.stderr)
        os.environ.update(environment.importing_from(environment.install_compiled(python, scratch), os.environ))
    return python, driver


def find_columns(
    options: argparse.Namespace, libraries: Sequence[Library], python: str, driver: machine.Driver, scratch: Path
) -> tuple[list[Column], dict[str, str]]:
    """A column for cudaly, then for its plain form and each library that is there; and the facts of the run."""

    def variables(library: Library) -> dict[str, str]:
        if driver.is_standin:
            return standin.StandIn(Path(driver.path).parent).environment(torch=library is TORCH)
        return dict(os.environ)

    # CuPy carries the real CUDA runtime inside it, which runs on no driver but NVIDIA's.
    skipped = {TORCH: options.no_torch, CUPY: driver.is_standin}
    wanted = [library for library in libraries if not skipped.get(library)]
    found = environment.survey(python, [library.module for library in wanted], os.environ)
    if found.cudaly is None:
        sys.exit(f"{python} cannot import cudaly: install it there, or put a built tree on PYTHONPATH.")
    compiled = environment.is_compiled(found.cudaly)
    columns = [Column(COMPILED if compiled else PLAIN, CUDALY, python, variables(CUDALY))]
    if compiled:
        plain = environment.importing_from(environment.install_plain(found.cudaly, scratch), variables(CUDALY))
        columns.append(Column(PLAIN, CUDALY, python, plain))
    present = [library for library in wanted if library.module in found.versions]
    columns += [Column(library.name, library, python, variables(library)) for library in present]

    versions = [f"{each.name} {found.versions[each.module]}" for each in present if each.module != CUDALY.module]
    facts = {
        "Driver": str(driver),
        "Machine": machine.processor(),
        "Versions": ", ".join([f"Python {found.python_version}", *versions]),
    }
    if missing := [COMPILED] * (not compiled) + [library.name for library in wanted if library not in present]:
        facts["Not installed"] = ", ".join(missing)
    if len(driver.gpus) == 1:
        facts["One GPU"] = "a switch selects the device that is already current"
    if options.quick:
        facts["Quick run"] = "too few samples to trust the figures"
    return columns, facts


def sections(
    options: argparse.Namespace, rows: Sequence[Row], limits: Sequence[Limit], tables: Sequence[str], scratch: Path
) -> Iterator[tuple[str, Section]]:
    """Measure each table in turn, and give it with the name of its place on the page."""
    python, driver = prepare(options, rows, scratch)
    if driver.is_simulated:  # a rehearsal of a run on a GPU
        if options.write_docs:
            sys.exit("The page was not written: this system's driver is the simulator. Add --standin.")
        options.quick = True
        _leave_out([row.name for row in rows if BASELINE in row.statements], "it is slow on the simulator")
        rows = [row for row in rows if BASELINE not in row.statements]
    on_gpu, quick = not driver.is_standin, options.quick
    movers = [TORCH, CUPY, BASELINE] if "transfers" in tables else []
    libraries = list(dict.fromkeys([*libraries_in(rows), *movers]))
    columns, facts = find_columns(options, libraries, python, driver, scratch)

    if not on_gpu:
        _leave_out([row.name for row in rows if row.needs_gpu], "it needs a GPU")
        rows = [row for row in rows if not row.needs_gpu]
    if not any(column.library is TORCH for column in columns):
        _leave_out([row.name for row in rows if row.imports_torch], "it needs torch")
        rows = [row for row in rows if not row.imports_torch]
    if rows:
        used = [column for column in columns if any(column.library in row.statements for row in rows)]
        results = _measure_rows(rows, used, QUICK if quick else FULL, other_device=min(1, len(driver.gpus) - 1))
        report = Report(rows, [column.title for column in used], results, facts, on_gpu)
        if options.statements:
            print(report.statements(), end="\n\n")
        yield "table", report.section()
    if movers:
        used = [columns[0], *(column for column in columns if column.library in movers)]
        yield "transfers table", measure_transfers(used, on_gpu=on_gpu, quick=quick)
    over_standin = {"growth": measure_growth, "scaling": measure_scaling, "lateness": measure_lateness}
    for name, measure_table in over_standin.items():
        if name in tables and on_gpu:
            _leave_out([name], "it needs --standin")
        elif name in tables:
            yield f"{name} table", measure_table(columns[0], quick=quick)
    if on_gpu and not options.words:
        _leave_out(["simulator"], "it would only keep a GPU idle")
    elif limits:
        simulator = SimulatorReport(measure_limits(limits, python, quick=quick), machine.processor(), quick)
        yield "simulator table", Section(str(simulator), [simulator.holds(limit) for limit in limits])


def _measure_rows(rows: Sequence[Row], columns: Sequence[Column], effort: Effort, other_device: int) -> Results:
    """What a row imports stays in its process, and changes what `using` does. So rows run in three groups."""
    results: Results = {}
    alone, beside = ([row for row in rows if row.imports_torch is wanted] for wanted in (False, True))
    for is_loop in (False, True):
        if group := [row for row in alone if (row in LOOP_ROWS) is is_loop]:
            used = [column for column in columns if any(column.library in row.statements for row in group)]
            results |= measure(group, used, effort, other_device)
    if beside:
        (torch,) = [column for column in columns if column.library is TORCH]
        preload = {"LD_PRELOAD": torch.variables.get("LD_PRELOAD", "")}
        ours = [replace(each, variables={**each.variables, **preload}) for each in columns if each.library is CUDALY]
        results |= measure(beside, [*ours, torch], effort, other_device)
    return results


def _leave_out(names: Sequence[str], reason: str) -> None:
    for name in names:
        print(f"Left out, since {reason}: {name}", file=sys.stderr)


def main() -> int:
    options, rows, limits, tables = parse_arguments()
    done: dict[str, Section] = {}
    try:
        with tempfile.TemporaryDirectory(prefix="cudaly-benchmarks-") as scratch:
            for name, section in sections(options, rows, limits, tables, Path(scratch)):
                print(*filter(None, [section.text, section.summary]), sep="\n\n", end="\n\n", flush=True)
                done[name] = section
        if any(section.failed for section in done.values()):
            return 1
        if options.write_docs:
            if "table" in done and not done["table"].chart:
                sys.exit("The page was not written: its chart needs compiled cudaly, cuda.core and torch.")
            for name, section in done.items():
                write_into(PAGE, name, section.text)
                if section.chart:
                    picture = f"![cudaly's time beside the fastest rival's]({CHART.name})"
                    write_into(PAGE, "summary", f"{section.summary}\n\n{picture}")
                    CHART.write_text(section.chart)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"The benchmarks stopped: {error}")
    verdicts = [holds for section in done.values() for holds in section.verdicts]
    return 1 if options.check and not (verdicts and all(verdicts)) else 0


if __name__ == "__main__":
    sys.exit(main())
