"""Change a library's module once it is imported, so that a script which never uses it does not pay for the import."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

Change = Callable[[Any], None]

_pending: dict[str, list[Change]] = {}
_registered: set[tuple[str, Change]] = set()


def after_import(name: str, change: Change) -> None:
    """Apply `change` to the module `name`, now or when it is imported, and only once in a process."""
    if (name, change) in _registered:
        return
    _registered.add((name, change))
    if name in sys.modules:
        change(sys.modules[name])
        return
    _pending.setdefault(name, []).append(change)
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _pending or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_change(module: ModuleType) -> None:
            execute(module)
            for change in _pending.pop(name):
                change(module)

        loader.exec_module = execute_and_change
        return spec
