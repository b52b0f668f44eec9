"""What starting the simulator arranges for other libraries."""

import importlib
import importlib.machinery
import sys

from sim.support import run_fresh

from cudaly.sim._base.imports import after_import


def test_the_user_s_settings_stay_and_no_compiler_is_imported():
    program = """
import os, sys
from cudaly import sim
os.environ.pop("TRITON_LIBCUDA_PATH", None)
sim.start()
assert os.environ["TRITON_CACHE_DIR"] == "mine"
assert "libcuda.so.1" in os.listdir(os.environ["TRITON_LIBCUDA_PATH"])
print([name for name in ("numba", "triton") if name in sys.modules])
"""
    assert run_fresh(program, TRITON_CACHE_DIR="mine") == ["[]"]


def test_an_action_follows_an_import_and_leaves_the_module_as_it_was(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    seen = []
    after_import("watched", lambda module: seen.append(module.answer))
    assert seen == []
    module = importlib.import_module("watched")
    after_import("watched", lambda module: seen.append("at once"))
    del sys.modules["watched"]
    assert seen == [42, "at once"]
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_a_cpu_build_of_torch_is_left_alone_in_either_order(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    ending = """
print([name for name in sys.modules if "._torch." in name], "cudaly_runtime" in open("/proc/self/maps").read())
"""
    for steps in ("sim.start(); import torch", "import torch; sim.start()"):
        program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from cudaly import sim; {steps}{ending}"
        assert run_fresh(program) == ["[] False"]
