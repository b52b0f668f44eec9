"""Triton runs unchanged on cudaly's arrays. Each program has its own process, since Triton acts on what is imported."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.no_gpu, pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")]

PROGRAM = """
import os
import sys


class WithoutTorch:
    def find_spec(self, name, path, target=None):
        if name == "torch" and "NEEDS_TORCH" not in os.environ:
            raise ModuleNotFoundError(name)


sys.meta_path.insert(0, WithoutTorch())

import numpy as np
import triton
import triton.language as tl

import cudaly


@triton.jit
def softmax(source, target, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * width + columns
    row = tl.load(source + offsets, mask=columns < width, other=-float("inf"))
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(target + offsets, powers / tl.sum(powers, 0), mask=columns < width)


values = np.random.default_rng(0).normal(size=(5, 100)).astype(np.float32)
with cudaly.Device(0) as device:
    source, target, side = cudaly.to_device(values), cudaly.zeros(values.shape, np.float32), cudaly.Stream(device)
    device.synchronize()
    softmax[(5,)](source, target, 100, BLOCK=128)  # launch
    if "wait" in sys.argv:
        device.synchronize()
    with side:
        result = target.to_numpy()  # download
np.testing.assert_allclose(result, np.exp(values) / np.exp(values).sum(1, keepdims=True), rtol=1e-5)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    needs_torch = tuple(map(int, importlib.metadata.version("triton").split(".")[:2])) < (3, 8)
    if needs_torch and not importlib.util.find_spec("torch"):
        pytest.skip("this Triton needs torch")
    folder = tmp_path_factory.mktemp("triton")
    (folder / "program.py").write_text(PROGRAM)
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("TRITON_", "CUDALY_SIM"))}
    plain |= {"NEEDS_TORCH": "1"} if needs_torch else {}

    def run(*arguments, **settings):
        command = [sys.executable, "-m", "cudaly", "sim", str(folder / "program.py"), *arguments]
        environment = plain | {"TRITON_HOME": str(folder)} | settings
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)

    run.folder = folder
    return run


def test_a_kernel_runs_and_leaves_the_real_cache_alone(run):
    done = run("wait")
    assert done.returncode == 0, done.stderr
    assert [path.name for path in (run.folder / ".triton").iterdir()] == ["simulated"]


def test_a_missing_wait_is_reported_with_both_lines(run):
    report = run().stderr
    for number, line in enumerate(PROGRAM.splitlines(), 1):
        if line.endswith(("# launch", "# download")):
            assert f"program.py:{number}" in report


def test_turning_line_information_off_is_explained(run):
    done = run("wait", TRITON_DISABLE_LINE_INFO="1")
    assert done.returncode
    assert "unset TRITON_DISABLE_LINE_INFO" in done.stderr
