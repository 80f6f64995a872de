"""Import the user's script and its siblings as they were when this version was loaded, and write nothing there.

Modules keep their real paths, so that a script finds its files by `__file__`; only their text comes from the snapshot.
"""

import importlib.util
import linecache
import os
import sys
from collections.abc import Mapping
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from sagemaker_hf_inference.models.source import LocalModel


class _ReadOnlyLoader(machinery.SourceFileLoader):
    """Leaves no __pycache__. `sys.dont_write_bytecode` would do that too, but slow every library's next import."""

    def set_data(self, *arguments: Any, **keywords: Any) -> None:
        pass


class _SnapshotLoader(_ReadOnlyLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        code = self.source_to_code(self._source, self.path)
        # For tracebacks, and for TorchScript, which compiles from the text. With no time, it is never read again.
        lines = importlib.util.decode_source(self._source).split("\n")
        linecache.cache[self.path] = len(self._source), None, [line + "\n" for line in lines], self.path
        return code


class _SnapshotFinder(machinery.FileFinder):
    def __init__(self, path: str, sources: Mapping[str, bytes]) -> None:
        super().__init__(
            path,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (_ReadOnlyLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )
        self._sources = sources

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        on_disk = super().find_spec(fullname, target)
        if on_disk and isinstance(on_disk.loader, machinery.ExtensionFileLoader):
            return on_disk
        stem = os.path.join(self.path, fullname.rpartition(".")[2])
        kept = (path for path in (f"{stem}/__init__.py", f"{stem}.py") if os.path.abspath(path) in self._sources)
        if path := next(kept, None):
            return _spec(fullname, path, self._sources)
        if on_disk is None and _has_folder(self._sources, stem):
            on_disk = machinery.ModuleSpec(fullname, None)  # a namespace package, whose folder has gone
            on_disk.submodule_search_locations = [stem]
        return on_disk


def enter(model: LocalModel) -> None:
    """Make the model folder the working directory, and it and the script's folder importable."""
    os.chdir(model.folder)
    if model.script is None:
        return
    folders = [str(Path(model.script).parent), model.folder]

    def finder_for(path: str) -> Any:
        is_ours = any(Path(path).absolute().is_relative_to(folder) for folder in folders)
        if not (is_ours and (os.path.isdir(path) or _has_folder(model.sources, path))):  # it may be in a zip
            raise ImportError(path)
        return _SnapshotFinder(path, model.sources)

    sys.path_hooks.insert(0, finder_for)
    sys.path_importer_cache.clear()
    sys.path[:0] = folders


def import_script(path: str, sources: Mapping[str, bytes]) -> ModuleType:
    spec = _spec(Path(path).stem, path, sources)
    assert spec and spec.loader
    script = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, script)  # pickle and dataclasses look classes up there
    spec.loader.exec_module(script)
    return script


def own_modules() -> list[ModuleType]:
    """The modules that have been imported from beside the script."""
    specs = {
        module: vars(module).get("__spec__") for module in list(sys.modules.values()) if type(module) is ModuleType
    }
    return [module for module, spec in specs.items() if isinstance(getattr(spec, "loader", None), _ReadOnlyLoader)]


def _has_folder(sources: Mapping[str, bytes], folder: str) -> bool:
    prefix = os.path.abspath(folder) + os.sep
    return any(path.startswith(prefix) for path in sources)


def _spec(name: str, path: str, sources: Mapping[str, bytes]) -> machinery.ModuleSpec | None:
    source = sources.get(os.path.abspath(path))
    loader = _ReadOnlyLoader(name, path) if source is None else _SnapshotLoader(name, path, source)
    return importlib.util.spec_from_file_location(name, path, loader=loader)
