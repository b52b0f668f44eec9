"""Acts on another library once the program has imported it, so that a program without it pays nothing."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.abc import Loader
else:
    Loader = object  # importlib.abc is slow to import

Action = Callable[[ModuleType], None]


def after_import(name: str, action: Action, *, before: Action = lambda module: None) -> None:
    """Call `action` with the module as soon as it has run, which may be now, and `before` as it is about to."""
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        sys.meta_path.insert(0, _Watcher(name, before, action))


class _Watcher:
    """Lets the other finders find the module, and stands in for its loader."""

    def __init__(self, name: str, before: Action, after: Action) -> None:
        self._name = name
        self._actions = before, after
        self._is_finding = False  # Python holds its import lock while it asks a finder

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_finding or name in sys.modules:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None and spec.loader is not None:
            spec.loader = _ActingLoader(spec, spec.loader, *self._actions)
        return spec


class _ActingLoader(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader, before: Action, after: Action) -> None:
        self._spec = spec
        self._loader = loader
        self._before, self._after = before, after

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__loader__"] = self._spec.loader = self._loader
        self._before(module)
        self._loader.exec_module(module)
        self._after(module)
