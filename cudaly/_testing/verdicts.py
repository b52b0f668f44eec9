"""Fails the test that caused a problem, a leak or a sticky error."""

import gc
import sys
from collections.abc import Generator

import pytest
from _pytest.runner import runtestprotocol  # pytest has no public way to hold reports back

from cudaly._testing.leaks import describe, growth, left_behind, without
from cudaly._testing.markers import LEAK, expected_kinds, kept_paths
from cudaly.sim import Live, Machine, Problem
from cudaly.sim._machine import Made

_STICKY_ADVICE = (
    "left a sticky error on {devices}, and the simulated machine cannot be reset. "
    "Mark the test with @pytest.mark.cudaly_isolated, which runs it in a fresh process."
)


class _Test:
    """What is known of the test that is running."""

    def __init__(self, item: pytest.Item, baseline: Live, known: set[int]) -> None:
        self.item = item
        self.baseline = baseline  # what exists and is not the test's own
        self.known = known  # the same things, one by one
        self.begun = False  # its body or a function-scoped fixture
        self.ending = False
        self.passed = False  # its body and all its fixtures
        self.leaked: dict[str, int] | None = None  # None until counted
        self.leak_report = ""


class Watcher:
    def __init__(self, machine: Machine, isolated: bool) -> None:
        self._machine = machine
        self._isolated = isolated
        self._problems_seen = 0
        self._test: _Test | None = None
        self._baseline_before_failure: Live | None = None
        self._holds_reports = False
        self._verdict = ""

    def pytest_report_header(self) -> str:
        return f"cudaly: {self._machine}"

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if problems := self._new_problems():
            add_failure(report, "\n\n".join(["Found while importing tests or conftest files:", *map(str, problems)]))
        return report

    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        """A leak shows only after teardown, so the test's outcome is held back until then."""
        if item.get_closest_marker("cudaly_isolated") and not self._isolated:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._holds_reports, self._verdict = True, ""
        try:
            reports = runtestprotocol(item, log=False, nextitem=nextitem)
        finally:
            self._holds_reports = False
        if self._verdict:
            add_failure(reports[-2], self._verdict)  # of the call, or of the setup if that was the end
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if self._baseline_before_failure is not None:
            # What the last failure's traceback keeps would go during this test, and make up for a leak.
            for name in ("last_type", "last_value", "last_traceback", "last_exc"):
                vars(sys).pop(name, None)
            left_behind(self._machine._in_use, self._baseline_before_failure, wait=False)
            self._baseline_before_failure = None
        self._machine._forget_repeats()  # two tests may share a faulty line
        self._test = test = _Test(item, self._machine._in_use(), set(self._machine._made()))
        yield
        test.begun = True

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[object]) -> Generator[None, object, object]:
        """What a fixture of a wider scope makes is not the test's."""
        test = self._test
        if test is None:
            return (yield)
        if fixturedef.scope == "function":
            test.begun = True
            return (yield)
        baseline = test.baseline
        before = self._machine._in_use() if test.begun else baseline
        earlier = set(self._machine._made())
        try:
            return (yield)
        finally:
            if growth(before, self._machine._in_use()):
                gc.collect()  # and no wait, which would hide a race between the fixture and the test
            counts = zip(baseline, before, self._machine._in_use(), strict=True)
            test.baseline = Live(*(base + now - then for base, then, now in counts))
            test.known |= self._machine._made().keys() - earlier
            fixturedef.addfinalizer(self._count_leaks)  # before its teardown frees things and makes up for a leak

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        if self._test is not None:
            self._test.ending = True
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        test = self._test
        if test is None:
            return report
        if report.when == "call":
            test.passed = report.passed
        elif report.when == "teardown":
            test.passed &= report.passed
            self._count_leaks()
            self._test = None
            self._verdict = self._judge(test)
            if self._verdict and not self._holds_reports:  # another plugin runs the tests
                add_failure(report, self._verdict)
        return report

    def _count_leaks(self) -> None:
        test = self._test
        if test is None or not test.ending or test.leaked is not None:
            return
        test.leaked = {}
        self._machine._clear_failures()
        if growth(test.baseline, self._machine._in_use()) and not self._machine._faulted_devices():
            _drop_references(test.item)
            if test.passed:
                test.leaked = left_behind(
                    lambda: without(self._machine._in_use(), self._new(test, True)), test.baseline
                )
                test.leak_report = describe(test.leaked, self._new(test, False))
            else:
                self._baseline_before_failure = test.baseline

    def _new(self, test: _Test, on_purpose: bool) -> list[Made]:
        """What the test has made and still exists: either what libraries keep on purpose, or the rest."""
        paths = kept_paths(test.item)
        new = [each for key, each in self._machine._made().items() if key not in test.known]
        return [each for each in new if each.site.file.startswith(paths) == on_purpose]

    def _judge(self, test: _Test) -> str:
        self._machine._clear_failures()
        expected, problems = expected_kinds(test.item), self._new_problems()
        complaints = [str(problem) for problem in problems if problem.kind not in expected]
        found: set[str] = {problem.kind for problem in problems}
        if test.passed and test.leaked:
            found.add(LEAK)
            if LEAK not in expected:
                complaints.append(test.leak_report)
        if test.passed:
            missing = [kind for kind, strict in expected.items() if strict and kind not in found]
            complaints += [f"cudaly_expect: the test caused no {kind!r}." for kind in missing]
        if not self._isolated and (faulted := self._machine._faulted_devices()):
            advice = _STICKY_ADVICE.format(devices=", ".join(f"cuda:{index}" for index in faulted))
            complaints.append(f"The test {advice}")
            test.item.session.shouldstop = f"{test.item.nodeid} {advice}"
        return "\n\n".join(complaints)

    def _new_problems(self) -> list[Problem]:
        problems = self._machine.problems()[self._problems_seen :]
        self._problems_seen += len(problems)
        return problems


def add_failure(report: pytest.TestReport | pytest.CollectReport, text: str) -> None:
    """Make a report fail with a text, and keep what it says of a failure that it already has."""
    if report.failed:
        if add_section := getattr(report.longrepr, "addsection", None):
            add_section("cudaly", text)
        else:
            report.longrepr = f"{report.longrepr}\n\n{text}"
    else:
        report.outcome, report.longrepr = "failed", text
        vars(report).pop("wasxfail", None)


def _drop_references(item: pytest.Item) -> None:
    """pytest keeps a test's fixture values and its `self` beyond its teardown."""
    if isinstance(item, pytest.Function):
        item.funcargs = dict.fromkeys(item.funcargs or ())
        getattr(item.instance, "__dict__", {}).clear()
