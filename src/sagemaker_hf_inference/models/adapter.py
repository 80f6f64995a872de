"""A folder as peft saves it: an adapter, and the name of the model that it goes on."""

import os
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from sagemaker_hf_inference.models.files import read_settings, torch_weights

CONFIG = "adapter_config.json"
BASE = "base"  # the folder in which an adapter may bring its base along


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: dict[str, Any]

    @classmethod
    def of(cls, folder: Path) -> "Adapter | None":
        return cls(folder, config) if (config := read_settings(folder / CONFIG)) else None

    @property
    def base_name(self) -> str:
        return str(self.config.get("base_model_name_or_path") or "")

    @property
    def has_whole_weights(self) -> bool:
        return _has_model(self.folder)

    def local_base(self) -> Path | None:
        """The base's folder, if it is on this machine. Its name is from wherever the training ran."""
        places = [self.folder / BASE]
        if self.base_name:
            places += [start / os.path.expanduser(self.base_name) for start in (self.folder, *self.folder.parents[:2])]
            places.append(self.folder / PureWindowsPath(self.base_name).name)  # which splits at either slash
        return next((one.resolve() for one in places if _has_model(one) and not (one / CONFIG).exists()), None)


def _has_model(folder: Path) -> bool:
    """Whether a folder has a whole model. A config.json is not enough, as other programs have those too."""
    return os.path.isfile(folder / "config.json") and bool(torch_weights(folder))
