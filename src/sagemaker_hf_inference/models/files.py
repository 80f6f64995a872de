"""Read a model's small files, see which weights it has, and estimate the memory that those take."""

import json
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import MIB

FORMAT = 1  # of the archives and folders that `package` and `optimize` write
_WEIGHT_FILES = (".safetensors", ".bin", ".h5", ".onnx", ".pt", ".pth")
_HEADER_BYTES = 2**14  # of a safetensors file, which begins by listing its tensors' types
_CUDA_CONTEXT_BYTES = 600 * MIB
_WITH_ACTIVATIONS = 1.2


def read_json(path: Path) -> Any:
    """A JSON file of the model's, or None when it has none of that name."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}. Save the model again.") from None


def read_settings(path: Path) -> dict[str, Any]:
    """The object in a JSON file, which is empty if there is no such file."""
    if not isinstance(settings := read_json(path), dict | None):
        raise StartupError(f"{path} does not hold a JSON object. Save the model again.")
    return settings or {}


def read_note(path: Path) -> dict[str, Any]:
    """What `package` or `optimize` noted in a file, if there is one."""
    if (note := read_json(path)) is not None and (not isinstance(note, dict) or note.get("format") != FORMAT):
        raise StartupError(
            f"{path} is not of format {FORMAT}, so a later release wrote it. "
            "Upgrade sagemaker-hf-inference, or package or optimize the original model again with this one."
        )
    return note or {}


def torch_weights(folder: Path) -> list[Path]:
    """The files of a whole model's weights, which an adapter's are not."""
    files = (*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin"))
    return sorted(file for file in files if not file.name.startswith("adapter_model"))


def newest_saved_model(folder: Path) -> Path | None:
    """TensorFlow Serving's highest numbered version, else `folder` if it is a SavedModel itself, else None."""
    found = [graph.parent for pattern in ("*", "saved_model/*") for graph in folder.glob(f"{pattern}/saved_model.pb")]
    versions = [place for place in found if place.name.isdecimal()]
    alone = folder if (folder / "saved_model.pb").exists() else None
    return max(versions, key=lambda place: int(place.name), default=alone)


def weight_bytes(folder: Path) -> int:
    """The size of the largest set of weights, as a folder may hold the same ones in several formats."""
    files = _files_in(folder)
    return max(sum(file.stat().st_size for file in files if file.suffix == suffix) for suffix in _WEIGHT_FILES)


def is_saved_in_half(folder: Path) -> bool:
    """Whether the weights have 16 bits, by the config or else by the largest file."""
    try:
        config = read_settings(folder / "config.json")
    except StartupError:  # a script's own file, or one that the worker will refuse with the same message
        config = {}
    if dtype := config.get("dtype") or config.get("torch_dtype"):
        return "16" in str(dtype)
    if not (files := [file for file in _files_in(folder) if file.suffix == ".safetensors"]):
        return False
    with max(files, key=lambda file: file.stat().st_size).open("rb") as largest:
        return b'F16"' in largest.read(_HEADER_BYTES)


def gpu_bytes(folder: Path, precision: str | None) -> int:
    """The least that a worker needs on a GPU to load a model and answer."""
    weights, is_half = weight_bytes(folder), is_saved_in_half(folder)
    if precision == "fp32" and is_half:
        weights *= 2
    elif precision != "fp32" and not is_half and (folder / "model_index.json").exists():  # text to image loads in half
        weights //= 2
    return _CUDA_CONTEXT_BYTES + int(_WITH_ACTIVATIONS * weights)


def _files_in(folder: Path) -> list[Path]:
    return [file for pattern in ("*", "*/*") for file in folder.glob(pattern) if file.is_file()]
