"""The model store: the only folder from which a caller may have a model or a script loaded."""

import os
from dataclasses import dataclass
from pathlib import Path

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.source import fetch


@dataclass(frozen=True)
class Store:
    root: Path
    start: Path  # of relative paths

    @classmethod
    def of(cls, settings: Settings) -> "Store":
        """--model-store, or else the folder in which SageMaker puts its models."""
        root = Path(settings.model_store or settings.base_dir).expanduser().absolute()
        return cls(root, root if settings.model_store else root / "models")

    def locate(self, name: str, field: str) -> Path:
        """The path that a caller's `field` names. One outside is refused whether or not it exists."""
        if not name.isprintable():
            raise InferenceError(f'"{field}" must be a path in the model store.')
        self.require_inside(path := self.start / name, f'"{field}"')
        return path

    def require_inside(self, path: Path, what: str) -> None:
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.root)):
            raise InferenceError(
                f"{what} leads outside the model store, {self.root}. Copy it there, or start the server with a "
                "--model-store (SAGEMAKER_HF_MODEL_STORE) that holds it."
            )

    def require_model_inside(self, path: Path, settings: Settings) -> None:
        """Refuse a folder whose script, or the model that it wraps, is a link that leads outside. Weights may be."""
        if not path.is_dir():  # an archive's links are checked as it is unpacked
            return
        model = fetch(str(path), settings, scratch=path)  # which writes nothing for a folder
        for place in map(Path, filter(None, [model.folder, model.script, model.requirements])):
            if place.is_relative_to(path.resolve()):  # else it is in the operator's own --code
                self.require_inside(place, f"The model's {place.relative_to(path.resolve())}")
