"""A TorchServe handler as hooks: a function `handle`, or a class with `initialize` and `handle`."""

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
