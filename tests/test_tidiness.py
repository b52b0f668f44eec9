"""The suite's own helpers. The check that runs after every test must itself be able to fail."""

import gc
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import Tidiness, run_python, run_script, switch_to

import cudaly


def test_a_changed_context_is_found_and_put_back():
    tidiness = Tidiness()
    switch_to(0)
    assert "context" in tidiness.complaints()[0]
    tidiness.restore_context()
    assert tidiness.complaints() == []


def test_each_kind_of_live_handle_is_found(cudaly_machine):
    gc.collect()  # or garbage that goes meanwhile could make up for the leak
    for make in (cudaly.Stream, cudaly.default_stream().record_event):
        tidiness = Tidiness()
        thing = make()
        assert "live" in tidiness.complaints(timeout=0)[0]
        thing.close()
        assert tidiness.complaints() == []


def test_it_fails_the_untidy_test_alone(cudaly_machine, tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_sample.py").write_text(
        "import support\n"
        "def test_untidy(): support.switch_to(0)\n"
        "def test_tidy(): assert support.current_context() == 0\n"
    )
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    result = run_python("-m", "pytest", "-q", cwd=tmp_path, devices=None, env=environment)
    assert "ERROR test_sample.py::test_untidy" in result.stdout
    assert "2 passed, 1 error" in result.stdout


@pytest.mark.parametrize("kind", ["array", "view", "pinned array"])
def test_memory_that_is_left_behind_is_found(kind, request):
    if kind == "pinned array":
        request.getfixturevalue("cudaly_machine")
    gc.collect()  # or garbage that goes meanwhile could make up for the leak
    tidiness = Tidiness()
    kept = cudaly.pinned_empty(8, np.uint8) if kind == "pinned array" else cudaly.zeros(8)
    if kind == "view":
        kept = kept[2:]
    assert "memory in use" in tidiness.complaints(timeout=0)[0]
    del kept
    assert tidiness.complaints() == []


def test_the_stall_for_real_gpus_works_on_any_driver():
    program = """
        import cudaly, support

        stream = cudaly.Stream()
        with support.waiting_on_a_flag(stream):
            print(stream.query())
        stream.synchronize(timeout=support.PATIENCE)
        print(stream.query())
    """
    assert run_script(program).split() == ["False", "True"]
