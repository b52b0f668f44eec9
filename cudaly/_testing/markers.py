"""Reads the plugin's markers, and skips the tests whose needs are not met."""

import os
import sys
from typing import NoReturn, get_args

import pytest

import cudaly
from cudaly import sim
from cudaly.sim._problems import Kind

LEAK = "leak"
KINDS = (*get_args(Kind), LEAK)


def check_markers(item: pytest.Item) -> None:
    for marker in item.iter_markers("cudaly_expect"):
        known = marker.args and all(kind in KINDS for kind in marker.args)
        if not known or marker.kwargs not in ({}, {"strict": True}, {"strict": False}):
            _fail_usage(marker, f"one or more of {', '.join(map(repr, KINDS))}, and optionally strict=False")
    for marker in item.iter_markers("cudaly_keeps"):
        if marker.kwargs or not marker.args or not all(isinstance(name, str) for name in marker.args):
            _fail_usage(marker, "the names of one or more modules or packages")
    needed = max(map(_devices_needed, item.iter_markers("cudaly_devices")), default=0)
    for marker in item.iter_markers("cudaly_hardware"):
        if marker.args or marker.kwargs:
            _fail_usage(marker, "no arguments")
        if sim.current() is not None or not cudaly.is_available():
            _skip("needs a real GPU")
    if needed and (found := cudaly.device_count()) < needed:
        _skip(f"needs {needed} CUDA devices and has {found}")


def expected_kinds(item: pytest.Item) -> dict[str, bool]:
    """The kinds that a test may cause, and for each whether it must. The closest marker decides."""
    markers = reversed(list(item.iter_markers("cudaly_expect")))
    return {kind: each.kwargs.get("strict", True) for each in markers for kind in each.args if kind in KINDS}


def kept_paths(item: pytest.Item) -> tuple[str, ...]:
    """The files and folders of the imported modules that may keep what they make."""
    marked = [name for marker in item.iter_markers("cudaly_keeps") for name in marker.args]
    paths = []
    for module in map(sys.modules.get, [*item.config.getini("cudaly_keeps"), *marked]):
        paths += [folder + os.sep for folder in getattr(module, "__path__", ())] or [getattr(module, "__file__", None)]
    return tuple(filter(None, paths))


def _devices_needed(marker: pytest.Mark) -> int:
    given = [*marker.args, *marker.kwargs.values()]
    if set(marker.kwargs) - {"n"} or len(given) != 1 or type(given[0]) is not int or given[0] < 1:
        _fail_usage(marker, "a number of devices, 1 or more")
    return given[0]


def _skip(reason: str) -> NoReturn:
    raise pytest.skip.Exception(reason, _use_item_location=True)


def _fail_usage(marker: pytest.Mark, wanted: str) -> NoReturn:
    given = [*map(repr, marker.args), *(f"{name}={value!r}" for name, value in marker.kwargs.items())]
    pytest.fail(f"{marker.name} takes {wanted}, not ({', '.join(given)}).", pytrace=False)
