"""Triton's autotuner, and that of torch.compile, end in good time on the simulator."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not (find_spec("torch") and find_spec("triton")), reason="needs torch and Triton")

PROGRAM = """
from cudaly import sim

machine = sim.start()

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


def launches():
    return machine.calls["cuLaunchKernel"] + machine.calls["cuLaunchKernelEx"]


@triton.autotune([triton.Config({}, num_warps=each) for each in (2, 4)], [])
@triton.jit
def square(target, source):
    tile = source.load([0, 0])
    target.store([0, 0], tl.dot(tile, tile).to(tile.dtype))


host = torch.randint(-3, 4, (40, 40)).half()
source, target = host.cuda(), host.cuda()
square[1,](*(TensorDescriptor.from_tensor(each, [64, 64]) for each in (target, source)))
assert target.cpu().equal(host @ host)
print(before := launches())

host = torch.arange(4096.0)
assert torch.compile(lambda x: 2 * x + 1)(host.cuda()).cpu().equal(2 * host + 1)
print(launches() - before)
assert not machine.problems()
"""


def test_each_choice_runs_only_a_few_times(tmp_path):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    plain = {
        name: value for name, value in os.environ.items() if not name.startswith(("TRITON", "TORCH", "CUDALY_SIM"))
    }
    environment = plain | {"TRITON_HOME": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, path], env=environment, capture_output=True, text=True, timeout=240, check=False
    )
    assert done.returncode == 0, done.stderr
    by_triton, by_torch = map(int, done.stdout.split())
    assert 2 < by_triton < 20 and 2 < by_torch < 100
