"""Runs numba-cuda's own kernel tests under `cudaly sim`, and holds the share that pass.

    python .ci/numba_kernels.py [--all]

The sample is the third of the tests that a checksum of their names picks. A test counts if it asks the driver for a
module or a kernel, and so does any other that fails. A kernel's fault spoils its process, so another takes over.
"""

import json
import pkgutil
import re
import subprocess
import sys
import tempfile
import unittest
import zlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

SUITE = "numba.cuda.tests.cudapy"
REQUIRED_SHARE = 0.9
FEWEST_TESTS = 300  # so that a suite which hardly loads cannot pass
SAMPLE_ONE_IN, WORKERS, WORKER_SECONDS = 3, 2, 1800
CODE_CALL = re.compile(r"cu(Module|Library|Kernel|Func|Launch)")
FAULTS = range(700, 720)
PASSED, FAILED, SKIPPED, NO_KERNEL = "passed", "failed", "skipped", "passed with no kernel"

Outcomes = dict[str, tuple[str, str]]  # by test, the verdict and any reason


def read(journal: Path) -> Outcomes:
    """A test's last entry counts."""
    return {name: (verdict, reason) for name, verdict, reason in map(json.loads, journal.read_text().splitlines())}


def note(journal: Path, name: str, verdict: str, reason: str = "") -> None:
    with journal.open("a") as file:
        print(json.dumps([name, verdict, reason.strip().rpartition("\n")[2][:160]]), file=file)


class Observer(unittest.TestResult):
    def __init__(self, journal: Path) -> None:
        from cudaly import sim

        super().__init__()
        self._journal = journal
        self._machine = sim.current()

    def startTest(self, test: unittest.TestCase) -> None:
        super().startTest(test)
        self._calls_before = self._machine.calls.copy()
        note(self._journal, test.id(), FAILED, "its process ended")

    def stopTest(self, test: unittest.TestCase) -> None:
        from cuda.bindings import driver

        super().stopTest(test)
        (status,) = driver.cuCtxSynchronize()
        # An error in a class's set-up is charged to the next test, and the tests that it kept back fail as "never ran".
        complaints = [text for _, text in self.failures + self.errors]
        if status in FAULTS:
            complaints.insert(0, f"a kernel faulted with {status.name}")
            self.stop()
        if complaints:
            note(self._journal, test.id(), FAILED, complaints[0].strip().removesuffix(":"))
        elif reasons := [reason for skipped, reason in self.skipped if skipped is test]:
            note(self._journal, test.id(), SKIPPED, reasons[0])
        else:
            uses_code = any(map(CODE_CALL.match, self._machine.calls - self._calls_before))
            note(self._journal, test.id(), PASSED if uses_code else NO_KERNEL)
        self.failures, self.errors, self.skipped = [], [], []

    def addError(self, test, err):
        import pytest

        if isinstance(err[1], pytest.skip.Exception):  # some use pytest's way to skip
            self.addSkip(test, str(err[1]))
        else:
            super().addError(test, err)


def flattened(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for each in suite:
        yield from flattened(each) if isinstance(each, unittest.TestSuite) else [each]


def load(shard: int, one_in: int) -> Iterator[unittest.TestCase]:
    import pytest
    from numba.cuda.tests import cudapy

    modules = sorted(each.name for each in pkgutil.iter_modules(cudapy.__path__) if each.name.startswith("test_"))
    for module in modules[shard::WORKERS]:
        try:
            tests = flattened(unittest.defaultTestLoader.loadTestsFromName(f"{SUITE}.{module}"))
        except pytest.skip.Exception:  # it needs CuPy
            continue
        for test in tests:
            if not test.id().startswith(SUITE) or zlib.crc32(test.id().encode()) % one_in == 0:  # or it failed to load
                yield test


def work(journal: Path, shard: int, one_in: int) -> None:
    """Run the tests that the journal lacks, until one faults."""
    done, observer = read(journal), Observer(journal)
    tests = [test for test in load(shard, one_in) if test.id() not in done]
    unittest.TestSuite(tests).run(observer)
    if not observer.shouldStop:
        for name in {test.id() for test in tests} - read(journal).keys():
            note(journal, name, FAILED, "never ran")
        journal.with_suffix(".complete").touch()


def supervise(shard: int, one_in: int) -> Outcomes:
    """The command's status is of no use here: many of these tests have races, and some read out of bounds."""
    with tempfile.TemporaryDirectory() as folder:
        (journal := Path(folder, "journal")).touch()
        command = [sys.executable, "-m", "cudaly", "sim", __file__, "--work", str(journal), str(shard), str(one_in)]
        while not journal.with_suffix(".complete").exists():
            before = len(read(journal))
            run = subprocess.run(command, capture_output=True, timeout=WORKER_SECONDS, check=False)
            if len(read(journal)) == before and not journal.with_suffix(".complete").exists():
                sys.exit(f"FAILED: no test started\n{run.stderr.decode(errors='replace')[-3000:]}")
        return read(journal)


def main(one_in: int) -> None:
    with ThreadPoolExecutor(WORKERS) as pool:
        shards = pool.map(partial(supervise, one_in=one_in), range(WORKERS))
        outcomes = sorted(item for shard in shards for item in shard.items())
    for name, (verdict, reason) in outcomes:
        if verdict in (FAILED, SKIPPED):
            print(f"[{verdict}] {name.removeprefix(f'{SUITE}.')}: {reason}")
    counts = Counter(verdict for _, (verdict, _) in outcomes)
    total = counts[PASSED] + counts[FAILED]
    print(
        f"{counts[PASSED]} of {total} pass. Besides, {counts[NO_KERNEL]} {NO_KERNEL}, and {counts[SKIPPED]} {SKIPPED}."
    )
    if total < FEWEST_TESTS:
        sys.exit(f"FAILED: fewer than {FEWEST_TESTS} tests count")
    if counts[PASSED] < REQUIRED_SHARE * total:
        sys.exit(f"FAILED: less than {REQUIRED_SHARE:.0%} pass")


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            main(SAMPLE_ONE_IN)
        case ["--all"]:
            main(1)
        case ["--work", journal, shard, one_in]:
            work(Path(journal), int(shard), int(one_in))
        case _:
            sys.exit(__doc__)
