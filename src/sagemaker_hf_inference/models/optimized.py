"""The folder that `optimize` writes: the model's own files, a note of the choice, and the engines compiled for it."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.disk import atomic_folder
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import files
from sagemaker_hf_inference.models.contents import OPTIMIZED_NOTE, files_to_ship
from sagemaker_hf_inference.models.source import LocalModel

ENGINES = "sagemaker-hf-engines"
FIRST_VERSION = "1"  # the folder of a SavedModel, where TensorFlow Serving looks for it too


def read_note(folder: Path) -> dict[str, Any]:
    """The engine, precision and task that a folder was optimized for, if it was."""
    return files.read_note(folder / OPTIMIZED_NOTE)


def with_stored_task(settings: Settings, folder: Path) -> Settings:
    return replace(settings, task=settings.task or read_note(folder).get("task"))


def write(
    model: LocalModel, output: Path, engines: Iterable[Path], without: Iterable[Path] = (), **choice: str | None
) -> None:
    """Write the folder. The original weights stay, so that another runtime or processor can compile from them."""
    folder = Path(model.folder)
    shipped = files_to_ship(folder, model.script, [output, folder / OPTIMIZED_NOTE, folder / ENGINES, *without])
    with atomic_folder(output) as draft:
        for name, path in shipped.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, draft / name)
        for engine in engines:
            place = engine.name if engine.name == FIRST_VERSION else f"{ENGINES}/{engine.name.partition('+')[0]}"
            shutil.copytree(engine, draft / place, dirs_exist_ok=True)
        (draft / OPTIMIZED_NOTE).write_text(json.dumps({"format": files.FORMAT, **choice}, indent=2) + "\n")
