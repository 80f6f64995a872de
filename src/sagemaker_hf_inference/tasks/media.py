"""Tasks on pictures, sound and video. Pipelines would open any text as a path or URL, so they get none."""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from sagemaker_hf_inference.codecs import audio, embedded, images
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.tasks.base import Call, Prediction, Task

# Where pipelines look for a file: among parameters, in an input's fields, and in the parts of a chat message.
_KIND_BY_KEY = {
    **dict.fromkeys(["image", "images", "image_url", "segmentation_maps"], "image"),
    **dict.fromkeys(["audio", "audios", "audio_url", "input_audio"], "audio"),
    **dict.fromkeys(["video", "videos", "video_url"], "video"),
}
_PLACES_IN_A_PART = ("url", "path", "base64", "data")
_USUAL_RATE = 16000
_CTC_WINDOW_SECONDS = 30


class MediaTask(Task):
    takes_files = True
    csv_fields = (("image", "question"), ("image",), ("audio",))
    kind: str | None = None  # of `inputs` itself, unless that is text

    def predict(self, batch: Sequence[Any]) -> list[Prediction | BaseException]:
        with ExitStack() as self._temporary_files:
            return super().predict(batch)

    def read(self, data: Any) -> Call:
        call = super().read(data)
        is_file = isinstance(call.inputs, str | bytes | Image.Image | np.ndarray)
        if self.is_ours and not (is_file or (call.inputs and isinstance(call.inputs, list | dict))):
            raise self.misfit(call.inputs)
        return Call(self._opened(call.inputs, self.kind), self._opened(call.parameters, None))

    @property
    def rate(self) -> int:
        return getattr(self.model.feature_extractor, "sampling_rate", _USUAL_RATE)

    def _opened(self, value: Any, kind: str | None) -> Any:
        """`value` with every file in it decoded; `kind` is what a text in this place stands for."""
        if isinstance(value, list):
            if kind == "audio" and value and isinstance(value[0], int | float):
                return self._decoded(np.asarray(value), kind)
            return [self._opened(item, kind) for item in value]
        if not isinstance(value, dict):
            return self._decoded(value, kind) if kind else value
        if part_kind := _KIND_BY_KEY.get(str(value.get("type"))):
            return {"type": part_kind, part_kind: self._decoded(self._source_of(value), part_kind)}
        kinds = {**_KIND_BY_KEY, "raw": kind, "array": kind, "url": kind or "image", "path": kind or "image"}
        return {key: self._opened(item, kinds.get(key)) for key, item in value.items()}

    def _source_of(self, part: Any) -> Any:
        while isinstance(part, dict):
            part = next((part[key] for key in (*_KIND_BY_KEY, *_PLACES_IN_A_PART) if part.get(key) is not None), None)
        if part is None or isinstance(part, list):
            raise self.misfit(part)
        return part

    def _decoded(self, value: Any, kind: str) -> Any:
        if isinstance(value, str):
            value = embedded.file_bytes(value, kind, self.settings)
        if isinstance(value, np.ndarray) and kind == "image":
            return Image.fromarray(value).convert("RGB")
        if isinstance(value, np.ndarray) and kind == "audio":
            audio.check_duration(len(value) / self.rate, self.settings.max_audio_seconds)
            return (value / 2**15 if value.dtype == np.int16 else value).astype(np.float32)
        if not isinstance(value, bytes | bytearray):
            return value
        if kind == "image":
            return images.read_image(bytes(value), self.settings.max_image_pixels)
        if kind == "audio":
            return audio.read_audio(bytes(value), self.rate, self.settings.max_audio_seconds)
        with audio.opened(bytes(value), "video"):  # video pipelines take only paths
            file = self._temporary_files.enter_context(tempfile.NamedTemporaryFile(buffering=0))  # noqa: SIM115
            file.write(value)
            return file.name


class ImageTask(MediaTask):
    kind = "image"
    example = '"the image file in base64"'


class VideoTask(MediaTask):
    kind = "video"
    example = '"the video file in base64"'


class AudioTask(MediaTask):
    kind = "audio"
    example = '"the audio file in base64"'

    def prepare(self, options: EngineOptions) -> None:
        """A predict_fn may hand the pipeline a file's bytes, which that would pipe through an ffmpeg program."""
        super().prepare(options)
        module = sys.modules[type(self.model).__module__]
        if hasattr(module, "ffmpeg_read") and not shutil.which("ffmpeg"):
            vars(module)["ffmpeg_read"] = partial(audio.read_audio, max_seconds=self.settings.max_audio_seconds)


class SpeechRecognition(AudioTask):
    def answer(self, call: Call) -> Prediction:
        if isinstance(call.inputs, list):
            return Prediction([self._transcribe(one, dict(call.parameters)) for one in call.inputs])
        return Prediction(self._transcribe(call.inputs, call.parameters))

    def _transcribe(self, recording: Any, parameters: dict[str, Any]) -> Any:
        samples = recording.get("raw", recording.get("array")) if isinstance(recording, dict) else recording
        if not isinstance(samples, np.ndarray):
            raise self.misfit(recording)
        is_long = len(samples) > getattr(self.model.feature_extractor, "n_samples", _CTC_WINDOW_SECONDS * self.rate)
        if not is_long or parameters.get("chunk_length_s"):
            return self.model(recording, **parameters)
        if self.model.type != "seq2seq_whisper":  # attention over a whole long recording would not fit in memory
            return self.model(recording, **parameters | {"chunk_length_s": _CTC_WINDOW_SECONDS})
        if parameters.get("return_timestamps"):
            return self.model(recording, **parameters)
        # Whisper finds where its next window starts by timestamps, so it must make them, asked for or not.
        return {"text": self.model(recording, **parameters | {"return_timestamps": True})["text"]}
