"""Runs a pytest suite on the simulated driver, and fails the tests that race or leak.

pytest loads this into every run where cudaly is installed, so the rest is imported only once it is asked for.
"""

import os
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from cudaly.sim import Machine

__all__ = ["cudaly_machine"]

_MARKERS = (
    "cudaly_devices(n): skip the test unless there are at least n devices, simulated or real",
    "cudaly_hardware: skip the test unless it runs on a real GPU",
    "cudaly_expect(*kinds, strict=True): the test causes these kinds of problem, such as 'race', or a 'leak'",
    "cudaly_keeps(*modules): what code in these modules or packages makes and keeps is no leak",
    "cudaly_isolated(**settings): run the test in a fresh process, with these settings of cudaly.sim.start",
)
_STARTED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    purpose = "run on N simulated CUDA devices and fail the tests that race or leak"
    parser.getgroup("cudaly").addoption("--cudaly-sim", metavar="N", help=f"{purpose}; 'off' overrides the ini option")
    parser.addini("cudaly_sim", purpose, default=None)
    purpose = "treat every graphed function as if it had verify=True"
    parser.getgroup("cudaly").addoption("--cudaly-verify", action="store_true", help=purpose)
    parser.addini("cudaly_verify", purpose, type="bool", default=False)
    parser.addini("cudaly_keeps", "modules or packages that may keep what they make, in every test", type="args")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _start_if_asked(early_config, early_config.known_args_namespace.cudaly_sim)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    _start_if_asked(config, config.getoption("cudaly_sim"))  # a conftest file may be what loads or asks for the plugin
    if config.getoption("cudaly_verify") or config.getini("cudaly_verify"):
        from cudaly._graphs.graphed.decorator import verify_all

        verify_all()


def _start_if_asked(config: pytest.Config, option: object) -> None:
    if _STARTED in config.stash:
        return
    if request := os.environ.pop("CUDALY_ISOLATED_TEST", None):
        from cudaly._testing.isolation import serve

        config.stash[_STARTED] = True
        serve(config, request)
        return
    source, value = ("cudaly_sim", _ini_option(config)) if option is None else ("--cudaly-sim", option)
    if value not in (None, "off"):
        from cudaly._testing.starting import parse_devices, simulate

        config.stash[_STARTED] = True
        simulate(config, {"devices": parse_devices(source, str(value))})


def _ini_option(config: pytest.Config) -> object:
    try:
        return config.getini("cudaly_sim")
    except TypeError as error:  # native TOML tables are typed
        raise pytest.UsageError(f'{error}. Write it in quotes, as in cudaly_sim = "2".') from None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    if item.get_closest_marker("cudaly_isolated") is None:
        return None
    from cudaly._testing.isolation import run_elsewhere

    return run_elsewhere(item, nextitem)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if any(marker.name.startswith("cudaly_") for marker in item.iter_markers()):
        from cudaly._testing.markers import check_markers

        check_markers(item)


@pytest.fixture(scope="session")
def cudaly_machine() -> "Machine":
    """The simulated machine. A test that uses it is skipped where there is none."""
    from cudaly import sim

    machine = sim.current()
    if machine is None:
        pytest.skip("needs the simulated driver: run with --cudaly-sim=N")
    return machine
