"""Give transformers 5 what scripts and requests written for 4.57 expect of it."""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PIPELINES = "transformers.pipelines"


def install() -> None:
    """Takes effect when the pipelines are imported, so that a script without them never pays for that."""
    if _PIPELINES in sys.modules:
        _restore(sys.modules[_PIPELINES])
    elif not any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _PIPELINES:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_restore(module: ModuleType) -> None:
            execute(module)
            _restore(module)

        spec.loader.exec_module = execute_and_restore
        return spec


def _restore(pipelines: Any) -> None:
    if sys.modules["transformers"].__version__.startswith("4.") or getattr(pipelines, "has_4_57_tasks", False):
        return
    pipelines.has_4_57_tasks = True
    from sagemaker_hf_inference.tasks.compat import dropped, spellings

    dropped.restore(pipelines)
    spellings.restore(pipelines)
