"""The real CUDA build of torch on the simulator. Without it these files are left out, and `.ci/full` runs them."""

from importlib.util import find_spec
from pathlib import Path

import pytest

_spec = find_spec("torch")
if _spec is None or not Path(_spec.origin).with_name("lib").joinpath("libc10_cuda.so").exists():
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def on_first_device(cudaly_machine):
    """torch leaves a context current where it found none, and this takes it away again."""
    import torch

    import cudaly

    with cudaly.device(0):
        torch.manual_seed(0)
        yield
        for device in range(torch.cuda.device_count()):
            torch.cuda.synchronize(device)
