"""`help()` and `inspect.signature` work on every public name, and speak of it in public terms."""

import ast
import importlib
import inspect
import pkgutil
import pydoc
import re
import typing
from pathlib import Path

import pytest

MODULES = [
    "cudaly",
    *(f"cudaly.{name}" for name in ("guards", "ipc", "kernels", "monitor", "nvtx", "protocols", "sim")),
]
PRIVATE = re.compile(r"(?<![A-Za-z0-9_])_[A-Za-z]\w*")


def find_exported():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if isinstance(value, type) or inspect.isroutine(value):
                yield pytest.param(value, id=f"{module.__name__}.{name}")


EXPORTED = list(find_exported())


def callables_of(value):
    """The function or class itself, and the public methods that cudaly gives a class."""
    yield value
    for kind in getattr(value, "__mro__", ()):
        if kind.__module__.startswith("cudaly"):
            members = (getattr(value, name) for name in vars(kind) if not name.startswith("_"))
            yield from filter(inspect.isroutine, members)


def private_aliases(function):
    """The aliases that a signature names and that no public module exports. A reader could not look them up."""
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    public = {name for module in MODULES for name in importlib.import_module(module).__all__}
    names = set(re.findall(r"(?<![\w.])[A-Z]\w*", str(inspect.signature(function)))) - public
    return {name for name in names if typing.get_args(namespace.get(name))}


@pytest.mark.parametrize("value", EXPORTED)
def test_signatures_name_nothing_private(value):
    for function in callables_of(value):
        assert PRIVATE.findall(str(inspect.signature(function))) == [], function
        assert private_aliases(function) == set(), function


@pytest.mark.parametrize("name", ["cudaly.Stream", "cudaly.Event", "cudaly.Graph", "cudaly.guards.ArrayGuard"])
def test_a_compiled_class_has_the_signature_that_its_source_has(name):
    listing = Path(__file__).with_name("public_api.txt").read_text()
    parameters = re.search(rf"(?m)^{name}\.__init__\(self,? ?(.*)\) -> None$", listing)[1]
    shown = str(inspect.signature(pkgutil.resolve_name(name)).replace(return_annotation=inspect.Signature.empty))
    assert without_annotations(shown) == without_annotations(f"({parameters})")


def without_annotations(signature):
    arguments = ast.parse(f"def f{signature}: ...").body[0].args
    for node in ast.walk(arguments):
        node.annotation = None
    return ast.unparse(arguments)


@pytest.mark.parametrize("value", EXPORTED)
def test_help_has_the_name_and_a_description(value):
    text = pydoc.plain(pydoc.render_doc(value))
    assert value.__name__ in text
    assert inspect.getdoc(value).splitlines()[0] in text


@pytest.mark.parametrize("kind", [case for case in EXPORTED if isinstance(case.values[0], type)])
def test_a_class_says_that_it_is_from_a_public_module(kind):
    assert "._" not in kind.__module__
    assert getattr(importlib.import_module(kind.__module__), kind.__qualname__) is kind
