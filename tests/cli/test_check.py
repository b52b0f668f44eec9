"""`cudaly check`: the choice between real and simulated devices, and that every check can fail."""

import contextlib
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import UNKNOWN, run_python

import cudaly
from cudaly._cli import check, main, self_tests

# Whether or not the host has a driver, this leaves it no GPU.
NO_GPU = {"devices": None, "env": {"CUDA_VISIBLE_DEVICES": ""}}

FAULTY_MACHINE = """
import sys
from cudaly import sim
from cudaly._cli import main

sim.start(devices=1).fail(sys.argv[1], int(sys.argv[2]), times=1_000_000)
sys.exit(main(["check"]))
"""

DEAF_MACHINE = """
import dataclasses
import sys
from cudaly import sim
from cudaly._cli import main
from cudaly.sim._api import HANDLERS

HANDLERS["cuStreamWaitEvent"] = dataclasses.replace(HANDLERS["cuStreamWaitEvent"], function=lambda *arguments: None)
sim.start(devices=2)
sys.exit(main(["check"]))
"""

WITHOUT_NVRTC = """
import sys
from cudaly._cli import main

sys.modules["cuda.bindings.nvrtc"] = None
sys.exit(main(["check"]))
"""

COPIES = ["upload", "download", "copy", "copy to next"]


def lines_of(result, status):
    assert (result.returncode, result.stderr) == (status, ""), result.stdout + result.stderr
    return result.stdout.splitlines()


def table_in(lines):
    """The printed table, as {device: {heading: cell}}."""
    headings, *rows = (re.split(r"  +", line) for line in lines if re.match(r"(device|cuda:\d+)  ", line))
    return {row[0]: dict(zip(headings[2:], row[2:], strict=True)) for row in rows}


@pytest.fixture
def run_check(capsys):
    def run(*options, status):
        assert main(["check", *options]) == status, capsys.readouterr().out
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.cudaly_devices(2)
def test_every_check_passes_on_every_device(run_check):
    lines = run_check(status=0)
    table = table_in(lines)
    assert list(table) == [str(device) for device in cudaly.devices()]
    assert all(list(row) == list(self_tests.CHECKS) for row in table.values())
    assert lines[-1].startswith(f"Passed: {len(table) * len(self_tests.CHECKS)} checks on {len(table)} ")


@pytest.mark.no_gpu
def test_with_no_gpu_it_simulates_two_devices_and_says_so():
    lines = lines_of(run_python("-m", "cudaly", "check", **NO_GPU), 0)
    assert "2 simulated devices" in lines[0]
    assert "2 simulated devices" in lines[-1]
    assert list(table_in(lines)) == ["cuda:0", "cuda:1"]


def test_with_no_gpu_require_gpu_fails():
    lines = lines_of(run_python("-m", "cudaly", "check", "--require-gpu", **NO_GPU), 1)
    assert lines[0].startswith("FAILED: ")


def test_require_gpu_refuses_simulated_devices():
    [line] = lines_of(run_python("-m", "cudaly", "check", "--require-gpu", env={"CUDALY_SIM": "2"}), 1)
    assert "CUDALY_SIM" in line


@pytest.mark.no_gpu
def test_devices_that_were_asked_for_are_called_simulated():
    lines = lines_of(run_python("-m", "cudaly", "check", env={"CUDALY_SIM": "1", "CUDA_VISIBLE_DEVICES": "0"}), 0)
    assert "simulated" in lines[0]
    assert lines[-1].startswith(f"Passed: {len(self_tests.CHECKS) - 2} checks on 1 simulated device.")
    row = table_in(lines)["cuda:0"]
    assert row["order devices"] == row["copy to next"] == "needs 2 GPUs"


def test_without_nvrtc_no_kernel_runs_and_it_says_so():
    lines = lines_of(run_python("-c", WITHOUT_NVRTC, env={"CUDALY_SIM": "2", "CUDA_VISIBLE_DEVICES": "0,1"}), 0)
    assert re.fullmatch(r"needs NVRTC: pip install 'cudaly\[cu\d\d\]'", table_in(lines)["cuda:0"]["kernel"])
    assert lines[-1].startswith(f"Passed: {2 * (len(self_tests.CHECKS) - 1)} checks")


@pytest.mark.parametrize(
    ("environment", "cause"),
    [({"CUDALY_SIM": "two"}, "'two'"), ({"CUDALY_SIM": "2", "CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES")],
)
def test_a_wrong_setting_is_named_and_not_retried(environment, cause):
    [line] = lines_of(run_python("-m", "cudaly", "check", env=environment), 1)
    assert line.startswith("FAILED")
    assert cause in line


@pytest.mark.no_gpu
def test_a_driver_that_sees_no_gpu_leads_to_the_simulator():
    lines = lines_of(run_python("-c", FAULTY_MACHINE, "cuInit", 100, devices=None), 0)
    assert "sees no GPU" in lines[0]
    assert "2 simulated devices" in lines[-1]


@pytest.mark.parametrize("code", [34, 35, 803, UNKNOWN])
def test_any_other_driver_error_is_a_failure(code):
    [line] = lines_of(run_python("-c", FAULTY_MACHINE, "cuInit", code, devices=None), 1)
    assert line.startswith("FAILED")
    assert "CUDA_ERROR_" in line


@pytest.mark.no_gpu
def test_the_fresh_process_imports_the_same_cudaly(tmp_path):
    # The parent finds a marked copy through a path of its own, and the working directory holds an impostor.
    site, folder = tmp_path / "site", tmp_path / "folder"
    shutil.copytree(Path(cudaly.__file__).parent, site / "cudaly")
    with open(site / "cudaly" / "__init__.py", "a") as file:
        file.write("__version__ = 'marked'\n")
    folder.mkdir()
    (folder / "cudaly.py").write_text("raise SystemExit('the impostor was imported')")
    parent = f"import sys; sys.path[0] = {str(site)!r}; from cudaly._cli import main; sys.exit(main(['check']))"
    assert lines_of(run_python("-c", parent, cwd=folder, **NO_GPU), 0)[1].startswith("cudaly marked ")


def test_a_crash_of_the_fresh_process_is_a_failure(monkeypatch, capsys):
    monkeypatch.setattr(check, "RERUN", "import os; os.kill(os.getpid(), 9)")
    assert check.rerun_simulated("There is no CUDA driver") == 1
    assert capsys.readouterr().out.endswith("FAILED: signal 9 ended the simulated run.\n")


def only(monkeypatch, heading, function=None):
    monkeypatch.setattr(self_tests, "CHECKS", {heading: function or self_tests.CHECKS[heading]})


@pytest.mark.parametrize(
    ("heading", "entry_point"),
    [
        ("switch", "cuCtxSetCurrent"),
        ("order streams", "cuStreamWaitEvent"),
        ("order devices", "cuStreamWaitEvent"),
        ("time", "cuEventElapsedTime"),
        ("await", "cuEventRecord"),
        ("upload", "cuMemcpyAsync"),
        ("download", "cuMemcpyAsync"),
        ("copy", "cuStreamWaitEvent"),
        ("copy to next", "cuMemAllocFromPoolAsync"),
        ("kernel", "cuLaunchKernel"),
        ("graph", "cuGraphLaunch"),
    ],
)
def test_a_driver_error_fails_its_check_and_the_rest_go_on(
    heading, entry_point, cudaly_machine, monkeypatch, run_check
):
    only(monkeypatch, heading)
    cudaly_machine.fail(entry_point, UNKNOWN)
    lines = run_check(status=1)
    assert [row[heading] for row in table_in(lines).values()] == ["FAILED", "ok", "ok"]
    assert any(line.startswith(f"cuda:0 {heading}: ") and "CUDA_ERROR_UNKNOWN" in line for line in lines)
    assert lines[-1] == "FAILED: 1 of 3 checks on 3 simulated devices."


class DeafStream(cudaly.Stream):
    def wait_event(self, event):
        """Reports success and orders nothing."""


@pytest.mark.parametrize("heading", ["order streams", "order devices"])
def test_a_wait_that_orders_nothing_is_found(heading, cudaly_machine, monkeypatch, run_check):
    only(monkeypatch, heading)
    relay, first, last = DeafStream(1), cudaly.Stream(0), cudaly.Stream(0)
    streams = [relay, first, last]
    monkeypatch.setattr(cudaly, "devices", lambda: (first.device,))
    monkeypatch.setattr(cudaly, "Stream", lambda device: streams.pop(0))
    with cudaly_machine.hold(first):
        lines = run_check(status=1)
    assert f"cuda:0 {heading}: a stream ended before the event that it waited for" in lines


def test_a_lost_wait_gives_wrong_values(cudaly_machine):
    lines = lines_of(run_python("-c", DEAF_MACHINE, devices=None, env={"CUDA_VISIBLE_DEVICES": "0,1"}), 1)
    found = re.findall(r"(cuda:\d) ([a-z ]+): [\d,]+ of [\d,]+ values are wrong", "\n".join(lines))
    assert found == [(device, heading) for device in ("cuda:0", "cuda:1") for heading in [*COPIES, "kernel", "graph"]]


def test_simulated_devices_show_no_bandwidth(cudaly_machine):
    assert [self_tests.CHECKS[heading](cudaly.Device(0)) for heading in COPIES] == [None] * 4


@pytest.mark.parametrize("heading", COPIES)
def test_real_devices_show_the_bandwidth_of_what_was_copied(heading, cudaly_machine, monkeypatch):
    copies = []

    @contextlib.contextmanager
    def timer():
        before = cudaly_machine.calls.copy()
        yield SimpleNamespace(milliseconds=0.5)
        copies.extend(name for name in (cudaly_machine.calls - before).elements() if name.startswith("cuMemcpy"))

    monkeypatch.setattr(self_tests, "sim", SimpleNamespace(current=lambda: None))
    monkeypatch.setattr(self_tests, "COPY_BYTES", 250_000)
    monkeypatch.setattr(cudaly, "timer", timer)
    assert self_tests.CHECKS[heading](cudaly.Device(0)) == "2.0 GB/s"
    assert len(copies) == 4


def test_a_switch_that_does_not_show_is_found(cudaly_machine, monkeypatch, run_check):
    only(monkeypatch, "switch")
    monkeypatch.setattr(cudaly, "current_device", lambda: cudaly.Device(0))
    assert "cuda:1 switch: inside its `with` statement, the current device is cuda:0 and should be cuda:1" in run_check(
        status=1
    )


@pytest.mark.parametrize("milliseconds", [0.0, 1e9, float("nan")])
def test_a_wrong_time_is_found(milliseconds, monkeypatch, run_check):
    only(monkeypatch, "time")
    wrong = type("Timer", (), {"milliseconds": milliseconds})
    monkeypatch.setattr(cudaly, "timer", lambda stream: contextlib.nullcontext(wrong))
    assert any(f"the device timed {milliseconds:.3g} ms" in line for line in run_check(status=1))


def test_a_real_clock_must_show_the_pause(cudaly_machine, monkeypatch):
    monkeypatch.setattr(self_tests.sim, "current", lambda: None)
    with pytest.raises(self_tests.WrongResult, match="not between 5 and"):
        self_tests.times_a_pause(cudaly.Device(0))


def test_a_stuck_device_fails_instead_of_hanging(cudaly_machine, monkeypatch, run_check):
    stuck = cudaly.Stream()
    monkeypatch.setattr(self_tests, "TIMEOUT_SECONDS", 0.02)
    monkeypatch.setattr(cudaly, "devices", lambda: (stuck.device,))
    monkeypatch.setattr(cudaly, "Stream", lambda device: stuck)
    with cudaly_machine.hold(stuck):
        row = table_in(run_check(status=1))["cuda:0"]
    stuck.synchronize()
    assert {cell for heading, cell in row.items() if heading != "switch"} == {"FAILED"}


def test_ctrl_c_ends_it_quietly(monkeypatch, run_check):
    def interrupted(device):
        raise KeyboardInterrupt

    only(monkeypatch, "interrupted", interrupted)
    assert not any(line.startswith("Passed") for line in run_check(status=130))
