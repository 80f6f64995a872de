"""The folder that `optimize` writes: the model's own files, a note of the choice, and the engines compiled for it."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from sagemaker_hf_inference.atomic import atomic_folder
from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.models.contents import files_to_ship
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
    """Write the folder. The original weights stay, so that another runtime or processor can compile from them."""
    folder = Path(model.folder)
    files = files_to_ship(folder, model.script, lambda path: path in (output, folder / NOTE, folder / ENGINES))
    with atomic_folder(output) as draft:
        for name, path in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, draft / name)
        for engine in engines:
            place = engine.name if engine.name == FIRST_VERSION else f"{ENGINES}/{engine.name.partition('+')[0]}"
            shutil.copytree(engine, draft / place, dirs_exist_ok=True)
        (draft / NOTE).write_text(json.dumps({"format": FORMAT, **choice}, indent=2) + "\n")
