"""Check a model and write its archive."""

import tempfile
from dataclasses import replace
from pathlib import Path

from sagemaker_hf_inference.core.disk import link_files, require_apart
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import archive
from sagemaker_hf_inference.models.contents import Selection, files_to_ship, is_packaged
from sagemaker_hf_inference.models.named_adapters import fetch_with_adapters, with_given_adapters
from sagemaker_hf_inference.models.source import require_outside
from sagemaker_hf_inference.tools.check import describe

DEFAULT_OUTPUT = Path("model.tar.gz")


def package(source: str, named: Path | None, settings: Settings, selection: Selection, *, checks: bool) -> Path:
    """Write the archive, and say where. An earlier one of ours is replaced, unless it is the source."""
    output = named or DEFAULT_OUTPUT
    require_apart(output, {"the model": source, "the samples": settings.samples})
    if not named and output.exists() and not is_packaged(output):
        raise StartupError(f"{output} is here already, and `package` did not write it. Name another in --output.")
    with tempfile.TemporaryDirectory() as scratch:
        model = fetch_with_adapters(source, settings, Path(scratch))
        if not is_packaged(output):
            require_outside(output, source, model)
        if checks and not selection.exclude:
            _check(source, settings)
        given = Path(source).expanduser()  # an archive may lie in the folder of --code
        files = files_to_ship(Path(model.folder), model.script, [output, given], selection)
        files = with_given_adapters(files, model)
        if checks and selection.exclude:  # which may have taken what the model needs
            if model.script and Path(model.script) not in files.values():
                raise StartupError(
                    f"--exclude takes the script out, and the model would be served without it. Keep it with --include "
                    f"{Path(model.script).name}."
                )
            view = link_files(files, Path(scratch, "packed"))
            _check(str(view), replace(settings, code=None, revision=None, adapters=None))
        archive.write(files, output, Path(model.folder).name)
    return output


def _check(source: str, settings: Settings) -> None:
    try:
        describe(source, settings)
    except StartupError as error:
        raise StartupError(f"{error}\nNothing was written. If it can only load elsewhere, add --no-check.") from None
