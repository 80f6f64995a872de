"""Name the variables of a script that another request changed while one was waiting at its model call."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_MAX_DEPTH, _MAX_ITEMS = 3, 200
_COUNTED_BY_PIPELINES = "call_count"


class StateWatch:
    def __init__(self, model: Any, namespaces: list[dict[str, Any]]) -> None:
        self.changed: dict[str, None] = {}  # in order
        self.waits = 0
        self._model, self._namespaces = model, namespaces
        self._own_modules = {namespace["__name__"] for namespace in namespaces}

    @contextmanager
    def around_wait(self) -> Iterator[None]:
        self.waits += 1
        before = self._read()
        yield
        self.changed |= {name: None for name, value in self._read().items() if before.get(name, ()) != value}

    def _read(self) -> dict[str, Any]:
        variables = {
            f"{name} in {Path(namespace['__file__']).name}": value
            for namespace in self._namespaces
            for name, value in namespace.items()
            if not name.startswith("__")
        }
        if isinstance(self._model, dict | list | tuple):
            variables["what load_fn returned"] = self._model
        for name, value in getattr(self._model, "__dict__", {}).items():
            if name != _COUNTED_BY_PIPELINES:
                variables[f"the model's attribute {name}"] = value
        return {name: self._summary(value, _MAX_DEPTH) for name, value in variables.items()}

    def _summary(self, value: Any, depth: int) -> Any:
        """Something that compares equal for as long as `value` stays as it is."""
        if isinstance(value, str | bytes | int | None):
            return value
        if isinstance(value, float):
            return repr(value)
        parts = self._parts_of(value) if depth else ()
        return id(value), len(parts), [self._summary(part, depth - 1) for part in islice(parts, _MAX_ITEMS)]

    def _parts_of(self, value: Any) -> Any:
        if isinstance(value, dict | list | tuple | set):
            return value.values() if isinstance(value, dict) else value
        owner = value if inspect.isclass(value) or inspect.isfunction(value) else type(value)
        from_script = owner.__module__ in self._own_modules or owner is SimpleNamespace
        return getattr(value, "__dict__", {}).values() if from_script else ()
