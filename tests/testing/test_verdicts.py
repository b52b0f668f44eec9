"""The plugin fails the test that caused a problem, a leak or a sticky error, and obeys its markers."""

import re

import pytest
from testing.runs import ONE_STREAM, RACE, Run

pytestmark = pytest.mark.usefixtures("cudaly_machine")

WATCHED = """
import library

@pytest.fixture
def tidy():
    return cudaly.Stream(), cudaly.zeros(4)

@pytest.fixture
def untidy():
    kept.append(cudaly.Stream())

@pytest.fixture
def racy_teardown():
    yield
    race()

@pytest.fixture(scope="module")
def wide():
    return [cudaly.Stream() for _ in range(3)]

@pytest.fixture(scope="module")
def late():
    return cudaly.Stream()

@pytest.fixture(scope="class", params=[3, 1])
def varying(request):
    return [cudaly.Stream() for _ in range(request.param)]

def test_race(): race()
def test_after_a_race(): pass
@pytest.mark.parametrize("turn", [1, 2])
def test_same_race(turn): race()
def test_race_in_teardown(racy_teardown): pass
def test_race_and_assertion(): race(); assert 1 == 2
def test_race_then_skip(): race(); pytest.skip()
@expect("race")
def test_expected_race(): race()
@expect("race")
def test_missing_race(): pass
@expect("race", strict=False)
def test_optional_race(): pass
@expect("leak")
def test_other_kind(): race(); kept.append(cudaly.Stream())
@expect("rase")
def test_unknown_kind(): pass

def test_leak(): kept.append((cudaly.Stream(), cudaly.empty(8, "uint8")))
@pytest.mark.cudaly_keeps("library")
def test_kept_on_purpose(): library.keep()
@pytest.mark.cudaly_keeps("library")
def test_leak_beside_what_is_kept(): library.keep(); kept.append(cudaly.Stream())
def test_unmarked_library(): library.keep()
def test_leak_by_fixture(untidy): pass
@expect("leak")
def test_expected_leak(): kept.append(cudaly.Stream())
@expect("leak")
def test_missing_leak(): pass
def test_garbage(): cycle = [cudaly.zeros(8), cudaly.Stream()]; cycle.append(cycle)
def test_caches(): cudaly.to_device(cudaly.zeros(1 << 20).to_numpy())
def test_tidy_fixture(tidy): pass
def test_wide_fixture(wide): pass
def test_late_fixture(request): request.getfixturevalue("late")
def test_already_failed(): stream = cudaly.Stream(); assert stream is None
def test_leak_after_a_failure(): kept.append(cudaly.Stream())
@pytest.mark.xfail
def test_known_failure(): stream = cudaly.Stream(); assert stream is None

class TestClass:
    def setup_method(self): self.stream = cudaly.Stream()
    def test_attribute(self): pass
    def test_leak_while_fixtures_change(self, varying): kept.append(cudaly.Stream())

def test_unused_failure(cudaly_machine): cudaly_machine.fail("cuStreamCreateWithPriority", 2, times=9)
def test_after_an_unused_failure(): cudaly.Stream()
def test_tidy_tests_collect_no_garbage_1(): gc.disable(); kept.append(gc.get_stats()[2]["collections"]); cudaly.Stream()
def test_tidy_tests_collect_no_garbage_2(): gc.enable(); assert kept.pop() == gc.get_stats()[2]["collections"]

def test_child_process():
    program = "import cudaly; print(cudaly.device_count())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2\\n"

@pytest.mark.cudaly_devices(2)
def test_enough_devices(): pass
@pytest.mark.cudaly_devices(n=3)
def test_too_few_devices(): pass
@pytest.mark.cudaly_devices("2")
def test_bad_devices(): pass
@pytest.mark.cudaly_hardware
def test_hardware(): pass

def test_leak_as_wide_fixtures_end(wide): kept.append(cudaly.Stream())
"""

WATCHED_OUTCOMES = {
    "test_race": ("failed", RACE),
    "test_after_a_race": ("passed",),
    "test_same_race[1]": ("failed", RACE),
    "test_same_race[2]": ("failed", RACE),
    "test_race_in_teardown": ("failed", RACE),
    "test_race_and_assertion": ("failed", "assert 1 == 2", RACE),
    "test_race_then_skip": ("failed", RACE),
    "test_expected_race": ("passed",),
    "test_missing_race": ("failed", "caused no 'race'"),
    "test_optional_race": ("passed",),
    "test_other_kind": ("failed", RACE),
    "test_unknown_kind": ("error", "one or more of 'race', .*'leak'.* not \\('rase'\\)"),
    "test_leak": (
        "failed",
        "streams: 1, .*allocations: 1, nbytes: ",
        r"\.py:(\d+): allocations: 1, nbytes: 8.*\.py:\1: streams: 1",
    ),
    "test_kept_on_purpose": ("passed",),
    "test_leak_beside_what_is_kept": ("failed", ONE_STREAM + r"\s+\S+test_\w+\.py:\d+: streams: 1\s+This"),
    "test_unmarked_library": ("failed", r"library\.py:3: allocations: 1"),
    "test_leak_by_fixture": ("failed", ONE_STREAM),
    "test_expected_leak": ("passed",),
    "test_missing_leak": ("failed", "caused no 'leak'"),
    "test_garbage": ("passed",),
    "test_caches": ("passed",),
    "test_tidy_fixture": ("passed",),
    "test_wide_fixture": ("passed",),
    "test_late_fixture": ("passed",),
    "test_already_failed": ("failed", r"\A(?!.*leak: )"),
    "test_leak_after_a_failure": ("failed", ONE_STREAM),
    "test_known_failure": ("skipped",),
    "test_attribute": ("passed",),
    "test_leak_while_fixtures_change[3]": ("failed", ONE_STREAM),
    "test_leak_while_fixtures_change[1]": ("failed", ONE_STREAM),
    "test_after_an_unused_failure": ("passed",),
    "test_tidy_tests_collect_no_garbage_2": ("passed",),
    "test_child_process": ("passed",),
    "test_enough_devices": ("passed",),
    "test_too_few_devices": ("skipped", "needs 3 CUDA devices and has 2"),
    "test_bad_devices": ("error", "takes a number of devices"),
    "test_hardware": ("skipped", "needs a real GPU"),
    "test_leak_as_wide_fixtures_end": ("failed", ONE_STREAM),
}


def test_each_test_answers_for_what_it_did(tmp_path):
    files = {
        "pytest.ini": "[pytest]\ncudaly_sim = 5",
        "conftest.py": """
            from cuda.bindings import driver
            import cudaly._testing.leaks
            assert (driver.cuInit(0), driver.cuDeviceGetCount()) == ((0,), (0, 2))
            cudaly._testing.leaks.TIMEOUT = 0.01
        """,
        "library.py": "import cudaly\ncache = []\ndef keep(): cache.append(cudaly.empty(4))",
    }
    run = Run(tmp_path, WATCHED, "--cudaly-sim=2", files=files)
    for name, expected in WATCHED_OUTCOMES.items():
        run.check(name, *expected)
    assert run.status == 1


def test_a_problem_at_import_is_an_error_of_that_file(tmp_path):
    run = Run(tmp_path, "race()\ndef test_innocent(): pass", "--cudaly-sim=1")
    assert re.search("ERROR collecting test_sample.py.*" + RACE, run.output, re.DOTALL), run.output


def test_an_unexpected_sticky_error_stops_the_run(tmp_path):
    run = Run(tmp_path, "def test_sticky(): fault()\ndef test_next(): pass", "--cudaly-sim=1")
    run.check("test_sticky", "failed", "sticky error on cuda:0.*cudaly_isolated")
    assert "test_next" not in run.outcomes
    assert re.search("Interrupted: .*test_sticky.*cudaly_isolated", run.output)
