"""A TorchServe handler as hooks, and the classes that it imports where TorchServe and MMS are not installed."""

import importlib
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import check_json_limits
from sagemaker_hf_inference.codecs.text import decode_text
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.handler.context import Context
from sagemaker_hf_inference.handler.hooks import Hook, Hooks
from sagemaker_hf_inference.models import archive


def prepare(context: Context, folder: Path) -> None:
    """Give the context what TorchServe's has beyond MMS's."""
    import yaml

    context.manifest = archive.mar_manifest(folder)
    if config := archive.mar_file(folder, archive.mar_model(folder).get("configFile")):
        context.model_yaml_config = yaml.safe_load(config.read_text()) or {}


def hooks_for(script: ModuleType, folder: Path, settings: Settings) -> Hooks:
    entry = archive.mar_model(folder).get("handler", "").partition(":")[2] or "handle"
    function = getattr(script, entry, None)
    own: list[Any] = [
        value for value in vars(script).values() if inspect.isclass(value) and value.__module__ == script.__name__
    ]
    handlers = [one for one in own if hasattr(one, "handle")]
    classes = [one for one in handlers if not any(one in other.__mro__[1:] for other in handlers)]
    if function is None and len(classes) != 1:
        raise StartupError(f"{script.__file__} must have a function {entry}, or one class with initialize and handle.")

    def load(model_dir: str, context: Context) -> Callable[..., Any]:
        if function:
            function(None, context)
            return function
        handler = classes[0]()
        handler.initialize(context)
        return handler.handle

    name = entry if function else classes[0].__name__
    return Hooks(
        load=Hook(name, load, 2),
        preprocess=Hook(name, partial(_item_for, settings), 2),
        predict_batch=Hook(name, lambda batch, handle, context: handle(batch, context), 3),
        postprocess=Hook(name, lambda prediction: prediction, 1),
    )


def _item_for(settings: Settings, body: str | bytes, content_type: str) -> dict[str, Any]:
    """A body as TorchServe hands it on: JSON parsed, text decoded, and all else as bytes."""
    if content_type.startswith(media_types.JSON) and isinstance(body, str):
        check_json_limits(body, settings)
        with suppress(ValueError):
            return {"body": json.loads(body)}
    elif content_type.startswith("text/"):
        with suppress(InferenceError):
            return {"body": body if isinstance(body, str) else decode_text(body)}
    return {"body": bytearray(body.encode() if isinstance(body, str) else body)}


class PredictionException(Exception):
    def __init__(self, message: str, error_code: int = 500) -> None:
        super().__init__(message)
        self.message = message
        self.error_code = error_code


class BaseHandler:
    model: Any = None
    mapping: Any = None
    device: Any = None
    context: Any = None
    manifest: Any = None
    initialized = explain = False

    def initialize(self, context: Any) -> None:
        """Loads the archive's serialized file: TorchScript, or the weights for the class in its model file."""
        import torch

        self.manifest, self.model_yaml_config = context.manifest, context.model_yaml_config
        folder = Path(context.system_properties["model_dir"])
        gpu = context.system_properties["gpu_id"]
        self.map_location = "cuda" if gpu is not None and torch.cuda.is_available() else "cpu"
        self.device = torch.device(f"cuda:{gpu}" if self.map_location == "cuda" else "cpu")
        about = self.manifest["model"]
        if not about.get("serializedFile"):
            raise StartupError(
                "The archive names no weights for BaseHandler to load. Make it again with --serialized-file, "
                "or load the model in your handler's own initialize."
            )
        self.model_pt_path = str(folder / about["serializedFile"])
        if source := about.get("modelFile"):
            self.model = _model_class(source)().to(self.device)
            self.model.load_state_dict(torch.load(self.model_pt_path, self.device, weights_only=True))
        else:
            self.model = torch.jit.load(self.model_pt_path, self.device)
        self.model.eval()
        if (names := folder / "index_to_name.json").exists():
            self.mapping = json.loads(names.read_text())
        self.initialized = True

    def preprocess(self, data: Any) -> Any:
        import torch

        return torch.as_tensor([item.get("data") or item.get("body") for item in data], device=self.device)

    def inference(self, data: Any, *arguments: Any, **keywords: Any) -> Any:
        import torch

        with torch.no_grad():
            return self.model(data.to(self.device), *arguments, **keywords)

    def postprocess(self, data: Any) -> Any:
        return data.tolist()

    def handle(self, data: Any, context: Any) -> Any:
        self.context = context
        return self.postprocess(self.inference(self.preprocess(data)))


def _model_class(model_file: str) -> Any:
    module = importlib.import_module(Path(model_file).stem)
    classes = [one for one in vars(module).values() if isinstance(one, type) and one.__module__ == module.__name__]
    if len(classes) != 1:
        names = ", ".join(one.__name__ for one in classes) or "none"
        raise StartupError(
            f"{model_file} must define exactly one class, the model's, and has {names}. "
            "Import any others from a file that is given with --extra-files."
        )
    return classes[0]
