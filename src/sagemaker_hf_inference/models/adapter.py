"""A folder as peft saves it: an adapter, and the name of the model that it goes on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.models.files import read_settings, torch_weights
from sagemaker_hf_inference.settings import Settings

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

    def local_base(self) -> Path | None:
        """The base's folder, if it is on this machine. A relative name is from wherever the training ran."""
        named = Path(self.base_name).expanduser()
        places = [self.folder / BASE]
        if self.base_name:
            places += [start / named for start in (self.folder, *self.folder.parents[:2])]
        return next(filter(_is_whole_model, map(Path.resolve, places)), None)

    def fetch_base(self, settings: Settings) -> Path:
        from sagemaker_hf_inference.models import hub
        from sagemaker_hf_inference.models.source import require_hub_id

        try:
            own = replace(settings, revision=self.config.get("revision"))
            return self.local_base() or hub.download(require_hub_id(self.base_name), own)
        except StartupError as error:
            raise StartupError(
                f"{self.folder} holds an adapter for {self.base_name or 'a model that it does not name'}. {error}\n"
                f"Save that model in {self.folder / BASE}, or correct base_model_name_or_path in {CONFIG}. "
                f"If the folder's own weights have the adapter merged in, remove {CONFIG}.",
                error.status,
            ) from None


def _is_whole_model(folder: Path) -> bool:
    """Whether a folder holds a base model. A config.json is not enough, as other programs have those too."""
    return (folder / "config.json").is_file() and bool(torch_weights(folder)) and not (folder / CONFIG).exists()
