"""Estimate the memory that a model takes from its files, without loading it."""

from pathlib import Path

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import MIB
from sagemaker_hf_inference.models.files import read_settings

_WEIGHT_FILES = (".safetensors", ".bin", ".h5", ".onnx", ".pt", ".pth")
_HEADER_BYTES = 2**14  # of a safetensors file, which begins by listing its tensors' types
_CUDA_CONTEXT_BYTES = 600 * MIB
_WITH_ACTIVATIONS = 1.2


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
