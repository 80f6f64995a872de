"""The `content_types`, `decoder_encoder` and `transformers_utils` of AWS's toolkit, on our codecs and loaders."""

import json
import os
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_inference.content_types import ANY, CSV, JSON, NPY, OCTET_STREAM, UTF8_TYPES  # noqa: F401

from sagemaker_hf_inference.codecs import decoding, encoding, json_format, media_types
from sagemaker_hf_inference.codecs.media_types import MediaType
from sagemaker_hf_inference.core.settings import Settings, from_text
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.handler import acceleration
from sagemaker_hf_inference.tasks.catalogue import infer_task
from sagemaker_hf_inference.tasks.pipelines import load_pipeline

JPEG, PNG, TIFF, BMP, GIF, WEBP, X_IMAGE = VISION_TYPES = [
    f"image/{name}" for name in ("jpeg", "png", "tiff", "bmp", "gif", "webp", "x-image")
]
FLAC, MP3, WAV, OGG, X_AUDIO = AUDIO_TYPES = [f"audio/{name}" for name in ("x-flac", "mpeg", "wave", "ogg", "x-audio")]

strtobool = partial(from_text, kind=bool)


class _JSONEncoder(json.JSONEncoder):
    def default(self, value: Any) -> Any:
        return json_format.plain(value)


@cache
def _settings() -> Settings:
    """The defaults for formats, as the toolkit has no settings for them, and the server's own limits."""
    own = Settings.read(os.environ)
    return Settings(**{name: value for name, value in vars(own).items() if name.startswith("max_")})


def decode(content: str | bytes, content_type: str = media_types.JSON) -> Any:
    parsed = MediaType.parse(content_type)
    if isinstance(content, str):
        content, parsed = content.encode(), MediaType(parsed.name)
    decoded = decoding.decode(bytes(content), parsed, _settings())
    values = [read() for read in decoded.readers]
    return values if decoded.is_lines else values[0]


def encode(content: Any, accept_type: str = media_types.JSON) -> str | bytes:
    """As in the toolkit, JSON and CSV are written as `str`."""
    body, content_type = encoding.encode([content], accept_type, decoding.Decoded([]), _settings())
    assert isinstance(body, bytes)
    is_text = MediaType(content_type).kind in (media_types.JSON, media_types.JSON_LINES, media_types.CSV)
    return body.decode() if is_text else body


def encode_json(content: Any, accept_type: str | None = None) -> str | bytes:
    return encode(content, media_types.JSON)


def encode_csv(content: Any, accept_type: str | None = None) -> str | bytes:
    return encode(content, media_types.CSV)


def encode_image(image: Any, accept_type: str = "image/png") -> str | bytes:
    return encode(image, accept_type)


decode_json = partial(decode, content_type=media_types.JSON)
decode_csv = partial(decode, content_type=media_types.CSV)
decode_image = partial(decode, content_type="image/x-image")
decode_audio = partial(decode, content_type="audio/x-audio")


def get_pipeline(task: str, device: int, model_dir: str | Path, **keywords: Any) -> Any:
    settings = Settings.read(os.environ)
    on_tensorflow = select.wants_tensorflow(acceleration.options().choice)
    return load_pipeline(task, Path(model_dir), settings, on_tensorflow=on_tensorflow, device=device, **keywords)


def infer_task_from_model_architecture(model_config_path: str | Path, architecture_index: int = 0) -> str:
    return infer_task(Path(model_config_path).parent, by_architecture_alone=True, architecture_index=architecture_index)


def infer_task_from_hub(model_id: str, revision: str | None = None, use_auth_token: str | None = None) -> str:
    from huggingface_hub import model_info

    if task := model_info(model_id, revision=revision, token=use_auth_token).pipeline_tag:
        return task
    raise ValueError(f"The model card of {model_id} names no task. Set HF_TASK.")


def is_aws_neuron_available() -> bool:
    return find_spec("torch_neuron") is not None


def _load_model_from_hub(
    model_id: str, model_dir: str | Path, revision: str | None = None, use_auth_token: str | None = None
) -> str:
    """Gives the model's folder in the Hub cache; `model_dir` is often read-only, and is not used."""
    from sagemaker_hf_inference.models import hub

    settings = Settings(revision=revision, hub_token=use_auth_token)
    return str(hub.download(model_id, settings, for_script=True))


def _get_framework() -> str:
    return "pytorch" if find_spec("torch") else "tensorflow"


def _is_gpu_available() -> bool:
    if _get_framework() == "pytorch":
        import torch

        return torch.cuda.is_available()
    import tensorflow

    return bool(tensorflow.config.list_physical_devices("GPU"))
