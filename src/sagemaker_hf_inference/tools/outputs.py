"""Keep a command from writing over what it reads, under any name."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.models.adapter import Adapter
from sagemaker_hf_inference.models.contents import is_junk
from sagemaker_hf_inference.models.source import LocalModel


def require_apart(output: Path | None, inputs: dict[str, str | Path | None]) -> None:
    """Refuse an output that is one of `inputs`, which are by their names in the error. None is standard output."""
    for what, path in inputs.items():
        with suppress(OSError):  # as for a new output or a Hub id
            if path and Path(path).expanduser().is_file():
                written = output.stat() if output else os.fstat(1)
                if os.path.samestat(written, Path(path).expanduser().stat()):
                    raise StartupError(f"The output would be written over {what}, {path}. Name another in --output.")


def require_outside(output: Path, source: str, model: LocalModel) -> None:
    """Refuse an output that is a file of the model, of its script or of its base, whether or not that is loaded."""
    adapter = Adapter.of(Path(model.folder))
    folders = [Path(source).expanduser(), Path(model.folder), model.script and Path(model.script).parent]
    for folder in [*folders, adapter.local_base() if adapter else None] if output.is_file() else []:
        if folder and folder.is_dir() and _holds(folder, output):
            raise StartupError(
                f"The output would be written over {output}, one of the model's files in {folder}. "
                "Name another in --output, or remove that file first."
            )


def _holds(folder: Path, file: Path) -> bool:
    if any(parent.samefile(folder) for parent in file.resolve().parents):
        return True
    return any(path.is_file() and path.samefile(file) for path in _files_in(folder))  # by a link, hard or symbolic


def _files_in(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [one for one in folders if not is_junk(one) and os.path.realpath(Path(parent, one)) not in seen]
        yield from (Path(parent, name) for name in names)
