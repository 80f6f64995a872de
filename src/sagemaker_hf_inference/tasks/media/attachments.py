"""Find the files in a record, and measure them before any is decoded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from sagemaker_hf_inference.codecs import audio, embedded, images
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit

# Where pipelines look for a file: among parameters, in an input's fields, and in the parts of a chat message.
_KIND_BY_KEY = {
    **dict.fromkeys(["image", "images", "image_url", "segmentation_maps"], "image"),
    **dict.fromkeys(["audio", "audios", "audio_url", "input_audio"], "audio"),
    **dict.fromkeys(["video", "videos", "video_url"], "video"),
}
_PLACES_IN_A_PART = ("url", "path", "base64", "data")
_ONLY_DATA = ("tools", "documents")  # a schema may well have a property named "url"


@dataclass
class Attachment:
    kind: str  # image, audio or video
    content: bytes | np.ndarray[Any, Any] | Image.Image
    rate: int | None = None  # of samples that came with one

    def size(self, budget: Budget) -> tuple[int, int]:
        """The width and height of an image, or of a video's frames."""
        if isinstance(self.content, Image.Image):
            return self.content.size
        if isinstance(self.content, np.ndarray):
            return self.content.shape[1], self.content.shape[0]
        if self.kind == "image":
            return images.size_of(self.content, budget.settings)
        with audio.opened(self.content, "video") as container:
            return container.streams.video[0].width, container.streams.video[0].height

    def seconds(self, usual_rate: int) -> float:
        if isinstance(self.content, np.ndarray):
            return max(self.content.shape) / (self.rate or usual_rate)
        return audio.seconds_of(self.content) if isinstance(self.content, bytes) else 0


def attach(value: Any, kind: str | None, budget: Budget) -> Any:
    """`value` with an Attachment in the place of each file. `kind` is what a text in this place stands for."""
    if isinstance(value, list):
        if kind == "audio" and value and isinstance(value[0], int | float):
            return _attachment(value, kind, budget)
        Limit.INPUTS.check(len(value), budget.settings)
        return [attach(item, kind, budget) for item in value]
    if not isinstance(value, dict):
        return _attachment(value, kind, budget) if kind else value
    if part_kind := _KIND_BY_KEY.get(str(value.get("type"))):
        return {"type": part_kind, part_kind: _attachment(_source_of(value), part_kind, budget)}
    if kind == "audio" and "sampling_rate" in value and value.keys() <= {"raw", "array", "path", "sampling_rate"}:
        return _recording(value, budget)
    kinds = {**_KIND_BY_KEY, "raw": kind, "array": kind, "url": kind or "image", "path": kind or "image"}
    return {key: item if key in _ONLY_DATA else attach(item, kinds.get(key), budget) for key, item in value.items()}


def attachments_in(value: Any) -> Iterator[Attachment]:
    if isinstance(value, Attachment):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from attachments_in(item)


def replace_attachments(value: Any, decode: Callable[[Attachment], Any]) -> Any:
    if isinstance(value, list):
        return [replace_attachments(item, decode) for item in value]
    if isinstance(value, dict):
        return {key: replace_attachments(item, decode) for key, item in value.items()}
    return decode(value) if isinstance(value, Attachment) else value


def _source_of(part: Any) -> Any:
    while isinstance(part, dict):
        part = next((part[key] for key in (*_KIND_BY_KEY, *_PLACES_IN_A_PART) if part.get(key) is not None), None)
    if part is None or isinstance(part, list):
        raise InferenceError('A message\'s part has no file. Write it as {"type": "image", "image": "in base64"}.')
    return part


def _recording(fields: dict[str, Any], budget: Budget) -> Any:
    """Samples with their rate, as the datasets library gives them."""
    recording = _attachment(fields.get("raw", fields.get("array")), "audio", budget)
    if not isinstance(recording, Attachment):
        raise InferenceError('Samples come as {"raw": [0.1, ...], "sampling_rate": 16000}.')
    recording.rate = audio.checked_rate(fields["sampling_rate"])
    return recording


def _attachment(value: Any, kind: str, budget: Budget) -> Any:
    if isinstance(value, str):
        return Attachment(kind, embedded.file_bytes(value, kind, budget))
    if isinstance(value, bytes | bytearray):
        return Attachment(kind, bytes(value))
    if isinstance(value, Image.Image) and kind == "image":
        return Attachment(kind, value)
    if isinstance(value, list | np.ndarray) and kind != "video":
        return Attachment(kind, audio.checked_samples(value) if kind == "audio" else _pixels(np.asarray(value)))
    return value  # such as a tensor from a hook


def _pixels(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    is_grey = array.ndim == 2 and array.dtype.kind in "buif" and array.dtype.name not in ("float16", "int64", "uint64")
    if not array.size or not (is_grey or (array.ndim == 3 and array.dtype == np.uint8 and 2 <= array.shape[2] <= 4)):
        raise InferenceError("An image as an array must be uint8, with the shape (height, width, channels).")
    return array
