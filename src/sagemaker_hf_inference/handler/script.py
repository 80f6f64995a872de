"""Import the user's script, with its siblings and the model folder importable and left unwritten."""

import importlib.util
import os
import sys
from importlib import machinery
from pathlib import Path
from types import ModuleType
from typing import Any

from sagemaker_hf_inference.models.source import LocalModel


class _ReadOnlyLoader(machinery.SourceFileLoader):
    """Leaves no __pycache__. `sys.dont_write_bytecode` would do that too, but slow every library's next import."""

    def set_data(self, *arguments: Any, **keywords: Any) -> None:
        pass


def enter(model: LocalModel) -> None:
    """Make the model folder the working directory, and it and the script's folder importable."""
    os.chdir(model.folder)
    if model.script is None:
        return
    folders = [str(Path(model.script).parent), model.folder]
    find_in = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_ReadOnlyLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def read_only_finder(path: str) -> Any:
        if not any(Path(path).absolute().is_relative_to(folder) for folder in folders):
            raise ImportError(path)
        return find_in(path)

    sys.path_hooks.insert(0, read_only_finder)
    sys.path_importer_cache.clear()
    sys.path[:0] = folders


def import_script(path: str) -> ModuleType:
    name = Path(path).stem
    spec = importlib.util.spec_from_file_location(name, path, loader=_ReadOnlyLoader(name, path))
    assert spec and spec.loader
    script = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, script)  # pickle and dataclasses look classes up there
    spec.loader.exec_module(script)
    return script
