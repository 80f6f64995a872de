"""What a run of `transform` was asked for, and what its predictions depend on."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sagemaker_hf_inference.codecs.tables import Reading
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import lora_files, snapshot
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.tools.scoring.returns import Returns

_SETTINGS_THAT_COUNT = ("task", "parameters", "engine", "precision", "csv_column", "csv_header", "max_sequence_length")


@dataclass(frozen=True)
class Options:
    settings: Settings
    reading: Reading
    adapter_column: str | None = None
    returns: Returns | None = None

    def digests(self, model: LocalModel, is_data: Callable[[str], bool]) -> dict[str, str]:
        """What must not change within one output, by its name in errors.

        `is_data` tells the real paths of the inputs and outputs, which may lie in the model's folder.
        """
        settings = self.settings
        code = [text for path, text in model.sources.items() if path.startswith(os.path.dirname(model.script or ""))]
        stamps = [item for item in snapshot.data_stamps(model).items() if not is_data(os.path.realpath(item[0]))]
        files = ((one.name, Path(one.folder, name)) for one in model.adapters.values() for name in lora_files.FILES)
        adapters = [(name, file.stat().st_size, file.stat().st_mtime_ns) for name, file in files if file.exists()]
        counting = [getattr(settings, name) for name in _SETTINGS_THAT_COUNT]
        return {
            "the adapters": digest(adapters, self.adapter_column, settings.default_adapter),
            "the script": digest(sorted(code)),
            "the model's files": digest(sorted((os.path.relpath(path, model.folder), stamp) for path, stamp in stamps)),
            "the options": digest(self.reading, self.returns, counting),
        }


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()
