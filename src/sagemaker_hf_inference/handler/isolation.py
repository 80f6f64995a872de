"""Give a script the process as a new worker would have it, and give the process back to its owner afterwards."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.handler import acceleration
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.tasks import caller

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class ScriptState:
    """All that loading a script changes in a process, but for its changes to libraries."""

    def __init__(self, model: LocalModel, variables: Mapping[str, str]) -> None:
        self._variables = variables
        self.modules: dict[str, ModuleType] = {}  # the script, and those that it has imported from beside it
        self._names = _importable_names(model)
        self._working_folder = model.folder
        self._paths: list[str] = []
        self._path_hooks: list[Any] = []
        self._options: EngineOptions | None = None
        self._operator: caller.Operator | None = None

    @contextmanager
    def entered(self) -> Iterator[None]:
        """The script's modules stay importable afterwards, so that a test can patch them by name."""
        working_folder, paths, path_hooks = os.getcwd(), sys.path[:], sys.path_hooks[:]
        options, operator = acceleration.current, caller.operator
        namesakes = {name: sys.modules.pop(name) for name in self._imported()}
        sys.modules.update(self.modules)
        variables = {name: os.environ[name] for name in self._variables if name in os.environ}
        os.environ.update(self._variables)
        _set_up(self._working_folder, self._paths + paths, self._path_hooks + path_hooks)
        acceleration.current, caller.operator = self._options, self._operator
        try:
            yield
        finally:
            self.modules = {name: sys.modules[name] for name in self._imported()}
            self._working_folder, self._paths = os.getcwd(), [path for path in sys.path if path not in paths]
            self._path_hooks = [hook for hook in sys.path_hooks if hook not in path_hooks]
            self._options, self._operator = acceleration.current, caller.operator
            sys.modules.update({name: one for name, one in namesakes.items() if _top(name) not in self.modules})
            for name in self._variables:
                os.environ.pop(name, None)
            os.environ.update(variables)
            _set_up(working_folder, paths, path_hooks)
            acceleration.current, caller.operator, caller.current = options, operator, None

    def _imported(self) -> list[str]:
        """The modules that have the name of one beside the script, and are no library's."""
        tops = {name for name in self._names if name in sys.modules and not _is_library(sys.modules[name])}
        return [name for name in list(sys.modules) if _top(name) in tops]


def _set_up(working_folder: str, paths: list[str], path_hooks: list[Any]) -> None:
    os.chdir(working_folder)
    if (sys.path, sys.path_hooks) != (paths, path_hooks):
        sys.path[:], sys.path_hooks[:] = paths, path_hooks
        sys.path_importer_cache.clear()


def _importable_names(model: LocalModel) -> set[str]:
    folders = [Path(model.script).parent, Path(model.folder)] if model.script else []
    files = [Path(file) for file in model.sources]
    found = (file.relative_to(folder) for folder in folders for file in files if file.is_relative_to(folder))
    return {path.parts[0].removesuffix(".py") for path in found} - {"__main__", _top(__name__)}


def _is_library(module: ModuleType) -> bool:
    places = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    return all(place.startswith(_LIBRARY_FOLDERS) for place in places if place)


def _top(name: str) -> str:
    return name.partition(".")[0]
