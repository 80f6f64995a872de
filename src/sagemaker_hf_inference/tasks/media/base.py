"""Tasks on pictures, sound and video. Pipelines would open any text as a path or URL, so they get none."""

import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from sagemaker_hf_inference.codecs import audio, images
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.tasks.base import Call, Prediction, Task, count_labels, each_input, is_chat
from sagemaker_hf_inference.tasks.generating import check_chat, spend_generation
from sagemaker_hf_inference.tasks.kinds import list_of, text, whole
from sagemaker_hf_inference.tasks.media.attachments import Attachment, attach, attachments_in, replace_attachments
from sagemaker_hf_inference.tasks.parameters import require

_DEFAULT_RATE = 16000
_DEFAULT_SIDE = 224
_DEFAULT_FRAMES = 16
_SHORTEST_SECONDS = 0.025  # the first convolution of a model that does not pad reads this much

MEDIA_LABELS = list_of(text(1000) | whole(-(2**31)), 4096, 1)  # these go through the model as one batch


class MediaTask(Task):
    takes_files = True
    csv_fields = (("image", "question"), ("image",), ("audio",))
    medium: str | None = None  # of `inputs` itself, unless that is text
    stand_ins: Sequence[str] = ()  # parameters that give an input's other field, so that the input is a file alone
    can_stack = True  # not where each picture keeps its own size

    def read(self, data: Any, budget: Budget, is_callers: Callable[[str], bool] = lambda name: True) -> Call:
        call = super().read(data, budget, is_callers)
        is_single = isinstance(call.inputs, str | bytes | Image.Image | np.ndarray)
        if self.is_ours and not (is_single or (call.inputs and isinstance(call.inputs, list | dict))):
            raise self.wrong_input(call.inputs)
        parameters = call.parameters
        if self.known_parameters is not None:  # URLs are fetched by us, in our own time, and null means unset
            unused = ("timeout",) if self.can_stack else ("timeout", "batch_size")
            parameters = {name: value for name, value in parameters.items() if value is not None and name not in unused}
        inputs = attach(call.inputs, self.medium, budget)
        if self.is_ours and self.known_parameters is not None:
            self.check(inputs, parameters)
        return replace(call, inputs=inputs, parameters=attach(parameters, None, budget))

    def is_input(self, value: Any) -> bool:
        """Whether one input has a form that the pipeline takes."""
        return self.medium is None or is_file(value)

    def check(self, inputs: Any, parameters: dict[str, Any]) -> None:
        has_stand_in = any(name in parameters for name in self.stand_ins)
        if not self.stand_ins and "candidate_labels" in (self.known_parameters or ()):
            require("candidate_labels", parameters.get("candidate_labels"), MEDIA_LABELS)
        for one in each_input(inputs):
            if not (is_file(one) if has_stand_in else self.is_input(one)):
                raise self.wrong_input(b"" if isinstance(one, Attachment) else one)
            if is_chat(one):
                check_chat(one)
                _check_parts(one)

    def estimate(self, call: Call, budget: Budget) -> None:
        inputs = each_input(call.inputs)
        labels = sum(count_labels(one) for one in inputs if isinstance(one, dict))
        count = len(inputs) * len(each_input(call.parameters.get("question")))
        budget.spend(Limit.INPUTS, max(count * count_labels(call.parameters), labels))
        if getattr(self.model.model, "can_generate", bool)():
            spend_generation(self.model, call.parameters, count, budget)
        for attachment in attachments_in([call.inputs, call.parameters]):
            if attachment.kind == "audio":
                budget.spend(Limit.AUDIO_SECONDS, attachment.seconds(self.rate))
            else:
                self._estimate_pictures(attachment, call.parameters, budget)

    def _estimate_pictures(self, attachment: Attachment, parameters: dict[str, Any], budget: Budget) -> None:
        width, height = attachment.size(budget)
        frames = (parameters.get("num_frames") or _DEFAULT_FRAMES) if attachment.kind == "video" else 1
        budget.spend(Limit.PIXELS, frames * width * height)
        size = (parameters.get("image_processor_kwargs") or {}).get("size")
        size = size or getattr(getattr(self.model, "image_processor", None), "size", None)
        edge, longest, *sides = (_side(size, name) for name in ("shortest_edge", "longest_edge", "width", "height"))
        # Scaling the shorter side up makes gigabytes of a picture that is one pixel high.
        stretch = max(width, height) / max(min(width, height), 1) if edge and not longest else 1
        resized = math.prod(sides) or stretch * (edge or _DEFAULT_SIDE) ** 2
        budget.spend(Limit.RESIZED_PIXELS, frames * resized)

    def answer(self, call: Call) -> Prediction:
        with ExitStack() as self._temporary_files:
            return self.answer_decoded(self.decoded(call))

    def answer_decoded(self, call: Call) -> Prediction:
        return super().answer(call)

    @property
    def rate(self) -> int:
        return getattr(self.model.feature_extractor, "sampling_rate", _DEFAULT_RATE)

    def decoded(self, call: Call) -> Call:
        """The call with its files as pipelines take them."""
        decode = partial(self._decode, budget=call.budget)
        inputs, parameters = replace_attachments([call.inputs, call.parameters], decode)
        return replace(call, inputs=inputs, parameters=parameters)

    def _decode(self, attachment: Attachment, budget: Budget) -> Any:
        content = attachment.content
        if isinstance(content, Image.Image):
            return images.in_rgb(content) if content.has_transparency_data else content
        if attachment.kind == "audio":
            return self._sound(content, attachment.rate, budget)
        if isinstance(content, np.ndarray):
            return images.in_rgb(Image.fromarray(content))
        if attachment.kind == "image":
            return images.read_image(content, self.settings)
        file = self._temporary_files.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        file.write(content)
        file.flush()
        return file.name  # video pipelines take only paths

    def _sound(self, content: Any, rate: int | None, budget: Budget) -> Any:
        if isinstance(content, bytes):
            samples = audio.read_audio(content, self.rate, budget)
        else:
            samples = audio.to_mono(content, rate or self.rate, self.rate)
        if len(samples) < _SHORTEST_SECONDS * self.rate and not hasattr(self.model.feature_extractor, "n_samples"):
            raise InferenceError(f"The audio is too short. Send at least {_SHORTEST_SECONDS} s.")
        return samples


def is_file(value: Any) -> bool:
    """Whether a value is an attachment, or an object that a hook has made."""
    return not isinstance(value, str | int | float | list | dict | None)


def _check_parts(messages: list[dict[str, Any]]) -> None:
    for part in [part for one in messages if isinstance(one["content"], list) for part in one["content"]]:
        if not isinstance(part, dict) or not isinstance(part.get("text", part.get("type")), str):
            raise InferenceError('Each part of a message is such as {"type": "text", "text": "What is it?"}.')


def _side(size: Any, name: str) -> int:
    """One number of an image processor's size, which is a dict, an object or a number."""
    side = size.get(name) if isinstance(size, dict) else getattr(size, name, None)
    return side if isinstance(side, int) else 0


class ImageTask(MediaTask):
    medium = "image"
    example = '"the image file in base64"'
