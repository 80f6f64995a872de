"""Read a model's small files, and see which weights it has."""

import json
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError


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


def torch_weights(folder: Path) -> list[Path]:
    """The files of a whole model's weights, which an adapter's are not."""
    files = (*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin"))
    return sorted(file for file in files if not file.name.startswith("adapter_model"))
