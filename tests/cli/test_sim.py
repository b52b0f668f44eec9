"""`cudaly sim`: a program runs as under Python itself, and the problems of all its processes are reported."""

import json
import os
import pty
import signal
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest
from sim.kernel_support import PTX
from support import PATIENCE, eventually

import cudaly
from cudaly._cli import journal, main, simulate
from cudaly.sim import _timeline

ROOT = Path(cudaly.__file__).parent.parent
SIM = [sys.executable, "-m", "cudaly", "sim"]

# It knows nothing of cudaly.
GPU = """
from cuda.bindings import driver

def call(name, *arguments):
    status, *values = getattr(driver, name)(*arguments)
    assert status == 0, (name, status)
    return values[0] if values else None

def count():
    call("cuInit", 0)
    return call("cuDeviceGetCount")

def fill_twice(ordered=False):
    call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", count() - 1))
    memory, first, second = call("cuMemAlloc", 64), call("cuStreamCreate", 1), call("cuStreamCreate", 1)
    driver.cuMemsetD8Async(memory, 1, 64, first)
    driver.cuMemsetD8Async(memory, 2, 64, first if ordered else second)
    return count()
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, cudaly_machine):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDALY_SIM", raising=False)
    write("gpu.py", GPU)


def write(name, source):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(source))
    return name


def run(*command, input=""):
    result = subprocess.run(command, input=input, capture_output=True, text=True, timeout=120)
    return result.returncode, result.stdout, result.stderr


def events(phase):
    return [event for event in json.loads(Path("trace.json").read_text())["traceEvents"] if event["ph"] == phase]


@pytest.mark.parametrize("program", [["app/probe.py"], ["-m", "app.probe"]], ids=["script", "module"])
def test_a_program_sees_what_python_would_show_it(program, monkeypatch):
    write("own/sitecustomize.py", "import builtins; builtins.customized = __file__")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}own")
    write(
        "app/probe.py",
        """
        import signal, sys
        print(sys.argv, sys.path, __name__, __file__, __package__, sorted(globals()), input(), "numpy" in sys.modules)
        print(customized, sys.modules["sitecustomize"].__file__, signal.pthread_sigmask(signal.SIG_BLOCK, []))
        raise KeyError("mine")
        """,
    )
    words = [*program, "--devices", "9", "--", "--d", "-h", "--version", "-m", "", "a b"]
    expected = run(sys.executable, *words, input="typed")
    assert expected[2].endswith("KeyError: 'mine'\n")
    assert run(*SIM, *words, input="typed") == expected


def test_settings_reach_a_program_that_never_imports_cudaly():
    source = """
from gpu import *
pools = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
print(fill_twice(ordered=True), call("cuDeviceTotalMem", 0), call("cuDriverGetVersion"))
print(call("cuDeviceCanAccessPeer", 0, 1), call("cuDeviceGetAttribute", pools, 0))
"""
    options = [
        "--devices",
        "5",
        "--memory",
        "80GB",
        "--driver-version",
        "12.4",
        "--no-peer-access",
        "--no-memory-pools",
    ]
    assert run(*SIM, *options, "-", input=source) == (0, "5 80000000000 12040\n0 0\n", "")


def test_problems_come_after_threads_and_exit_handlers_and_fail_the_command():
    source = """
import atexit, gpu, sys, threading
threading.Thread(target=lambda: (threading.main_thread().join(), print("thread", file=sys.stderr))).start()
atexit.register(lambda: (gpu.fill_twice(), print("handler", file=sys.stderr)))
"""
    status, output, errors = run(*SIM, "--trace", "trace.json", "-c", source)
    assert (status, output) == (1, "")
    assert errors.startswith("thread\nhandler\n\nrace: ")
    assert "gpu.py:16:" in errors and "gpu.py:17:" in errors and "child" not in errors
    assert errors.endswith("\ncudaly sim: 1 problem found.\n")
    assert [event["name"] for event in events("X")].count("cuMemsetD8Async") == 2  # though nobody waited for them


def test_a_race_is_found_in_kernels_that_nobody_waited_for():
    source = f"""
from gpu import *
count()
call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", 0))
kernel = call("cuModuleGetFunction", call("cuModuleLoadData", {PTX!r}), b"count")
for _ in range(2):
    call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, call("cuStreamCreate", 1), 0, 0)
"""
    status, _, errors = run(*SIM, "-c", source)
    assert (status, errors.lstrip()[:5]) == (1, "race:")


@pytest.mark.parametrize(
    ("ending", "expected"), [("raise SystemExit(7)", 7), ("os._exit(0)", 1), ("os.kill(os.getpid(), 9)", -9)]
)
def test_the_report_and_the_trace_survive_any_end(ending, expected):
    source = f"import gpu, os; gpu.fill_twice(); gpu.call('cuCtxSynchronize'); {ending}"
    status, _, errors = run(*SIM, "--trace", "trace.json", "-c", source)
    assert status == expected
    assert errors.endswith("1 problem found.\n")
    assert [event["name"] for event in events("X")].count("cuMemsetD8Async") == 2


def test_children_get_devices_and_their_problems_fail_the_command():
    source = """
        import gpu, multiprocessing, os, subprocess, sys

        def work():
            count = gpu.fill_twice()
            gpu.call("cuCtxSynchronize")
            return count

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:  # its end kills the worker
                    print(pool.apply(work), flush=True)
            subprocess.run([sys.executable, "-c", "import parent; print(parent.work(), flush=True)"], check=True)
            print(work(), flush=True)
            if not os.fork():
                sys.exit()  # it has its parent's problem in memory, and must not repeat it
            os.wait()
        """
    status, output, errors = run(*SIM, "--devices", "3", "--trace", "trace.json", write("parent.py", source))
    assert (status, output.split()) == (1, ["3"] * 4), errors
    assert errors.count("This was in child process") == 3
    assert errors.endswith("4 problems found.\n")
    groups = {event["args"]["name"] for event in events("M") if event["name"] == "process_name"}
    assert len(groups) == 4 and all(name.startswith("cuda:2 (simulated) in process ") for name in groups)


def test_a_child_python_without_cudaly_is_unharmed(monkeypatch, tmp_path):
    venv.create("bare", symlinks=True)
    write("own/sitecustomize.py", "print('customized')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "own"))
    command = ["bare/bin/python", "-c", "import sys; print('cudaly' in sys.modules, sys.path)"]
    environment = journal.environment(str(tmp_path), 2, {}, tracing=False)
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.stdout.startswith("customized\nFalse ")
    assert (result.returncode, result.stdout, result.stderr) == run(*command)


COUNTS_SIGNALS = """
import os, signal
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print(os.getpid(), flush=True)
while True:
    print(signal.sigwait(wanted).name, flush=True)
"""


def test_each_signal_reaches_the_program_once_and_it_does_not_outlive_the_command():
    keyboard, terminal = pty.openpty()
    in_terminal = [sys.executable, "-Sc", "import os, sys; os.login_tty(0); os.dup2(int(sys.argv[1]), 1); "]
    in_terminal[-1] += "os.execv(sys.argv[2], sys.argv[2:])"
    reader, writer = os.pipe()
    command = [*in_terminal, str(writer), *SIM, "-c", COUNTS_SIGNALS]
    with subprocess.Popen(command, stdin=terminal, pass_fds=[writer]) as process, open(reader) as output:
        os.close(writer)
        try:
            stat = Path(f"/proc/{int(output.readline())}/stat")
            process.send_signal(signal.SIGSTOP)  # so that a second Ctrl-C could not merge with the first
            os.write(keyboard, b"\x03")
            assert output.readline() == "SIGINT\n"
            process.send_signal(signal.SIGCONT)
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
                process.send_signal(number)
                assert output.readline() == f"{number.name}\n"
            process.kill()
            process.wait(PATIENCE)
            assert eventually(lambda: has_ended(stat))
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)


def has_ended(stat):
    try:
        return stat.read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "name the program"),
        ("-m", "name the program"),
        ("--devices two x.py", "'two' is not a number"),
        ("--devices 0 x.py", "from 1 to 16, not 0"),
        ("--devices 1000 x.py", "from 1 to 16, not 1000"),
        ("--memory lots x.py", "'lots' is not a size"),
        ("--memory 0 x.py", "memory must be"),
        ("--driver-version new x.py", "'new' is not a CUDA version"),
        ("--driver-version 11.8 x.py", "from 12 to 99, not 11"),
        ("--trace nowhere/t.json x.py", "missing or read-only"),
        ("--trace . x.py", "not the name of a file"),
        ("--trace gpu.py x", "would replace 'gpu.py'"),
        ("--gpus 2 x.py", "unrecognized arguments: --gpus"),
    ],
)
def test_wrong_usage_is_explained(words, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["sim", *words.split()])
    assert cause in capsys.readouterr().err


def test_a_wrong_environment_is_explained(monkeypatch, capsys):
    monkeypatch.setenv("CUDALY_SIM", "two")
    with pytest.raises(SystemExit, match="2"):
        main(["sim", "x.py"])
    assert "CUDALY_SIM is 'two'" in capsys.readouterr().err


def test_sizes():
    sizes = {"4096": 4096, "1k": 1024, "1.5GiB": 3 << 29, "512M": 512 << 20, "80 GB": 80 * 10**9}
    assert {text: simulate.size(text) for text in sizes} == sizes


def test_a_journal_keeps_the_latest_whole_spans_in_bounded_space(tmp_path, monkeypatch):
    monkeypatch.setattr(_timeline, "MAX_SPANS", 4)
    folder = tmp_path / "journals"
    folder.mkdir()
    writer = journal.Journal(str(folder))
    for line in range(1, 23):
        writer.add_span(("copy", 0, 1, (64, line), line, line + 1, 0, "a.py", line, ()))
    with next(folder.glob("*.spans")).open("a") as file:
        file.write('["cop')
    [report] = journal.read(str(folder))
    assert [span.line for span in report.spans] == [19, 20, 21, 22]
    assert sum(path.read_text().count("\n") for path in folder.iterdir()) <= 8
