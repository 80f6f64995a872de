"""The folder that `optimize` writes: the model's own files, a note of the choice, and the engines compiled for it."""

import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.disk import atomic_folder
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.libraries import releases_of
from sagemaker_hf_inference.core.settings import MIB, Settings
from sagemaker_hf_inference.models import files
from sagemaker_hf_inference.models.contents import ARCHIVE_NOTE, ENGINES, OPTIMIZED_NOTE, files_to_ship, is_junk
from sagemaker_hf_inference.models.named_adapters import with_given_adapters
from sagemaker_hf_inference.models.sentence_layout import Layout
from sagemaker_hf_inference.models.source import LocalModel

FIRST_VERSION = "1"  # the folder of a SavedModel, where TensorFlow Serving looks for it too
STANDALONE = "standalone.json"  # in the folder of an engine that runs without the original model
# No load of PyTorch's weights reads these. README.md can name the task, which is compared by itself.
_UNREAD = (
    *(".md", ".png", ".jpg", ".csv", ".jsonl", ".log", ".out", ".tar.gz"),
    *(".h5", ".msgpack", ".ot", ".onnx", ".onnx_data"),
)


def read_note(folder: Path) -> dict[str, Any]:
    """The engine, precision and task that a folder was optimized for, if it was."""
    return files.read_note(folder / OPTIMIZED_NOTE)


def with_stored_task(settings: Settings, folder: Path) -> Settings:
    return replace(settings, task=settings.task or read_note(folder).get("task"))


def standalone_file(folder: Path) -> Path | None:
    return min((folder / ENGINES).glob(f"*/{STANDALONE}"), default=None)


def may_run_alone(model: LocalModel, settings: Settings) -> bool:
    """Whether a worker will do without the original model, as far as shows without reading the weights."""
    if (
        model.script
        or settings.samples
        or settings.expect_adapters
        or not (file := standalone_file(Path(model.folder)))
    ):
        return False
    try:
        record = json.loads(file.read_bytes())
        measured_on = read_note(Path(model.folder)).get("measured_on")
        return (
            settings.task in (None, record["parts"]["task"])
            and settings.engine in (None, "auto", record["engine"])
            and settings.precision in (None, record["precision"])
            and measured_on in (None, hardware.fast_instructions(record["precision"]))
            and releases_of(record["releases"]) == record["releases"]
        )
    except (OSError, ValueError, LookupError, TypeError, StartupError):  # which the worker reports
        return False


def checksums(folder: Path) -> dict[str, str]:
    """Of each file that loading the model may read. Times would not do, as archives and S3 do not keep them."""
    places = {folder, *(module.folder for module in Layout(folder).modules)}
    files = (file for place in places for file in place.glob("*") if file.is_file() and _may_be_read(file.name))
    return {file.relative_to(folder).as_posix(): _checksum(file) for file in sorted(files)}


def _may_be_read(name: str) -> bool:
    return not (
        name.startswith(".") or name.endswith(_UNREAD) or name in (OPTIMIZED_NOTE, ARCHIVE_NOTE) or is_junk(name)
    )


def _checksum(file: Path) -> str:
    """With XXH3, which is several times as quick as anything in hashlib. Each start reads all the weights for it."""
    import xxhash  # not at the top, where it would shadow a release that a script has pinned

    digest, block = xxhash.xxh3_128(), memoryview(bytearray(MIB // 4))
    with file.open("rb", buffering=0) as stream:
        while size := stream.readinto(block):
            digest.update(block[:size])
    return digest.hexdigest()


def write(
    model: LocalModel,
    output: Path,
    engines: Iterable[Path],
    without: Iterable[Path] = (),
    complete: Callable[[Path, Path], None] | None = None,
    **choice: object,
) -> None:
    """Write the folder. The original weights stay, so that another runtime or processor can compile from them.

    `complete` is given the new folder and an engine's in it, to add to that.
    """
    folder = Path(model.folder)
    shipped = files_to_ship(folder, model.script, [output, folder / OPTIMIZED_NOTE, folder / ENGINES, *without])
    shipped = with_given_adapters(shipped, model)
    with atomic_folder(output) as draft:
        for name, path in shipped.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, draft / name)
        for engine in engines:
            place = engine.name if engine.name == FIRST_VERSION else f"{ENGINES}/{engine.name.partition('+')[0]}"
            shutil.copytree(engine, draft / place, dirs_exist_ok=True)
            if complete:
                complete(draft, draft / place)
        (draft / OPTIMIZED_NOTE).write_text(json.dumps({"format": files.FORMAT, **choice}, indent=2) + "\n")
