"""Former names, until `optimize` has moved to the new ones."""

from pathlib import Path
from typing import Any

from sagemaker_hf_inference.engines.backends import prebuilt
from sagemaker_hf_inference.engines.base import Engine

write_saved_model = prebuilt.write_saved_model


def SavedModelEngine(folder: Path, config: Any) -> Engine:
    return prebuilt.open_saved_model(folder, None)
