"""Check a model and write its archive."""

import tempfile
from dataclasses import replace
from pathlib import Path

from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.models import archive
from sagemaker_hf_inference.models.selection import Selection
from sagemaker_hf_inference.models.source import fetch
from sagemaker_hf_inference.settings import Settings
from sagemaker_hf_inference.tools.check import describe


def package(source: str, output: Path, settings: Settings, selection: Selection, *, checks: bool) -> None:
    if checks and not selection.exclude:
        _check(source, settings)
    with tempfile.TemporaryDirectory() as scratch:
        model = fetch(source, settings, Path(scratch))
        files = archive.files_to_pack(Path(model.folder), output, model.script, selection)
        if checks and selection.exclude:  # which may have taken what the model needs
            if model.script and Path(model.script) not in files.values():
                raise StartupError("--exclude takes the script out, and the model would be served without it.")
            view = Path(scratch, "packed")
            view.mkdir()
            for name, path in files.items():
                (view / name).parent.mkdir(parents=True, exist_ok=True)
                (view / name).symlink_to(path.absolute())
            _check(str(view), replace(settings, code=None, revision=None))
        archive.write(files, output, Path(model.folder).name)


def _check(source: str, settings: Settings) -> None:
    try:
        describe(source, settings)
    except StartupError as error:
        raise StartupError(f"{error}\nNothing was written. If it can only load elsewhere, add --no-check.") from None
