"""Keep a script as it was when its version was loaded, and notice what has changed on disk since."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from sagemaker_hf_inference.core.disk import walk
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.models.source import LocalModel

logger = logging.getLogger(__name__)

Stamps = dict[str, tuple[int, int]]  # each file's time of change and size

# A model's folder may be a home folder, or hold a data set or whole libraries. What is nearest the top counts first.
_MAX_ENTRIES = 20_000
_MAX_SOURCE_BYTES = 8 * 2**20
_NOT_READ_BY_MODELS = (".pyc", ".log", ".out", ".tmp", ".swp", "~")


def with_sources(model: LocalModel) -> LocalModel:
    """The model with the text of its script, and of the Python files that this can import from its two folders."""
    if model.script is None:
        return model
    try:
        sources = {os.path.abspath(model.script): Path(model.script).read_bytes()}
    except OSError as error:
        raise StartupError(f"The script cannot be read: {error}. Check that it is there, and its rights.") from None
    total = 0
    for path, (_, size) in _stamps([Path(model.script).parent, Path(model.folder)]).items():
        if not path.endswith(".py"):
            continue
        if (total := total + size) > _MAX_SOURCE_BYTES:
            logger.info("There is too much code to keep a copy of; from %s on, it is read from disk", path)
            break
        with suppress(OSError):
            sources.setdefault(path, Path(path).read_bytes())
    return replace(model, sources=sources)


def data_stamps(model: LocalModel) -> Stamps:
    """Stamps of the files that a restarted worker reads from disk again: all but the Python files that were kept."""
    folders = [Path(model.folder), *([Path(model.script).parent] if model.script else [])]
    return {path: stamp for path, stamp in _stamps(folders).items() if path not in model.sources}


def code_stamps(model: LocalModel) -> Stamps:
    """Stamps of the files in the script's folder. If the model's own files lie there too, only of its code."""
    folder = Path(model.script).parent if model.script else Path(model.folder, "code")
    is_shared = Path(model.folder).is_relative_to(folder.resolve())
    found = _stamps([folder])
    return {path: stamp for path, stamp in found.items() if not is_shared or path.endswith((".py", "requirements.txt"))}


def first_changed(before: Stamps, after: Stamps) -> str | None:
    """A file that is in both, and is not the same."""
    return next((path for path, stamp in after.items() if before.get(path, stamp) != stamp), None)


def _stamps(folders: list[Path]) -> Stamps:
    """Stamps of the files below folders, less hidden ones, logs, and virtual environments."""

    def counts(entry: os.DirEntry[str]) -> bool:
        return not entry.name.startswith(".") and not entry.name.endswith(_NOT_READ_BY_MODELS)

    stamps = {}
    entries = walk(folders, lambda entry: counts(entry) and not os.path.exists(f"{entry.path}/pyvenv.cfg"))
    for entry in filter(counts, islice(entries, _MAX_ENTRIES)):
        with suppress(OSError):  # it may have gone since it was listed
            if entry.is_file():
                stamps[os.path.abspath(entry.path)] = entry.stat().st_mtime_ns, entry.stat().st_size
    return stamps
