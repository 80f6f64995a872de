"""Make the installed transformers do what scripts and requests written for the 4 series expect of it."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from sagemaker_hf_inference.tasks.compat import without_torch


def _mend_pipelines(pipelines: Any) -> None:
    if sys.modules["transformers"].__version__.startswith("4."):
        without_torch.mend_pipelines(pipelines)
        return
    from sagemaker_hf_inference.tasks.compat import dropped, spellings

    dropped.restore(pipelines)
    spellings.restore(pipelines)


_PENDING: dict[str, Callable[[Any], None]] = {
    "transformers.pipelines": _mend_pipelines,
    "transformers.modeling_tf_pytorch_utils": without_torch.mend_weight_reading,
}


def install() -> None:
    """Each module is mended when it is imported, so that a script without transformers never pays for that."""
    for name in _PENDING.keys() & sys.modules.keys():
        _PENDING.pop(name)(sys.modules[name])
    if not any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _PENDING or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_mend(module: ModuleType) -> None:
            execute(module)
            _PENDING.pop(name)(module)

        loader.exec_module = execute_and_mend
        return spec
