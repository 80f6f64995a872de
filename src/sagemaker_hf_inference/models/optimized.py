"""The folder that `optimize` writes: the model's own files, a note of the choice, and the engines compiled for it."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.models.archive import is_litter
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.models.task_inference import read_json
from sagemaker_hf_inference.settings import Settings

FORMAT = 1
NOTE = "sagemaker-hf.json"
ENGINES = "sagemaker-hf-engines"
FIRST_VERSION = "1"  # the folder of a SavedModel, where TensorFlow Serving looks for it too


def with_stored_choice(settings: Settings, folder: Path) -> Settings:
    """What the folder was optimized for stands in for flags that were left out."""
    if (note := read_json(folder / NOTE)) is None:
        return settings
    if not isinstance(note, dict) or note.get("format") != FORMAT:
        raise StartupError(
            f"{folder / NOTE} is not of format {FORMAT}, so a later release wrote it. "
            "Upgrade sagemaker-hf-inference, or optimize the model again with this one."
        )
    settings = replace(settings, task=settings.task or note.get("task"))
    precision = settings.precision or note["precision"]
    if settings.engine not in (None, "auto", note["engine"]) or precision != note["precision"]:
        return settings
    return replace(settings, engine=note["engine"], precision=precision)


def write(model: LocalModel, output: Path, engines: Iterable[Path], **choice: str | None) -> None:
    """The original weights stay, so that another runtime version or processor can compile from them."""

    def left_out(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if is_litter(name) or name in (NOTE, ENGINES) or Path(folder, name) == output]

    def copy(source: Path | str, target: Path) -> None:
        shutil.copytree(source, target, ignore=left_out, copy_function=shutil.copyfile, dirs_exist_ok=True)
        for folder in (target, *(path for path in target.rglob("*") if path.is_dir())):
            folder.chmod(0o755)

    copy(model.folder, output)
    if model.script and not Path(model.script).is_relative_to(model.folder):
        copy(Path(model.script).parent, output / "code")
    for engine in engines:
        copy(
            engine,
            output / (engine.name if engine.name == FIRST_VERSION else f"{ENGINES}/{engine.name.partition('+')[0]}"),
        )
    (output / NOTE).write_text(json.dumps({"format": FORMAT, **choice}, indent=2) + "\n")
