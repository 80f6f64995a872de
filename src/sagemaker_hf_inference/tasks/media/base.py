"""Tasks on pictures, sound and video. Pipelines would open any text as a path or URL, so they get none."""

import math
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from sagemaker_hf_inference.codecs import audio, images
from sagemaker_hf_inference.core import checks
from sagemaker_hf_inference.core.checks import Check
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.checking.samples import token_limit
from sagemaker_hf_inference.tasks.base import Call, Prediction, Task, each_input, is_chat
from sagemaker_hf_inference.tasks.generation.checks import check_chat, spend_generation
from sagemaker_hf_inference.tasks.generation.context_length import WITHOUT_OWN_LIMIT
from sagemaker_hf_inference.tasks.media.attachments import Attachment, attach, attachments_in, replace_attachments
from sagemaker_hf_inference.tasks.parameters.lookup import count_labels
from sagemaker_hf_inference.tasks.parameters.tables import MEDIA_LABELS, WORD_BOXES
from sagemaker_hf_inference.tasks.text.clipping import NO_TRUNCATION, TextTooLongError, exceeds, over

_DEFAULT_RATE = 16000
_DEFAULT_SIDE = 224
_DEFAULT_FRAMES = 16
_SHORTEST_SECONDS = 0.025  # the first convolution of a model that does not pad reads this much

_FILE = Check("a file", lambda value: not isinstance(value, str | int | float | list | dict | None))
_TEXT = checks.text(2**31)
_ABSENT = Check("null", lambda value: value is None)
_CHAT = Check("a chat", is_chat)


def _with_fields(**fields: Check) -> Check:
    return Check(
        "an object",
        lambda value: isinstance(value, dict) and all(one.accepts(value.get(n)) for n, one in fields.items()),
    )


# What one input is, where that is not a file alone, and the parameter that may stand in for its other field.
_QUESTION = _with_fields(image=_FILE, question=_TEXT)
_FORMS: dict[str | None, tuple[Check, tuple[str, ...]]] = {
    "VisualQuestionAnswering": (_QUESTION, ("question",)),
    "DocumentQuestionAnswering": (
        Check("a page", lambda value: _QUESTION.accepts(value) and "word_boxes" not in value)
        | _with_fields(image=_FILE | _ABSENT, question=_TEXT, word_boxes=WORD_BOXES),
        ("question",),
    ),
    "ZeroShotObjectDetection": (
        _with_fields(image=_FILE, candidate_labels=MEDIA_LABELS | _TEXT),
        ("candidate_labels", "text_queries"),
    ),
    "KeypointMatching": (_FILE | checks.list_of(_FILE, 2, 2), ()),
    "ImageTextToText": (
        _CHAT | _with_fields(images=_FILE | checks.list_of(_FILE, 1000), text=_TEXT),
        ("text",),
    ),
    "AnyToAny": (_CHAT | _TEXT | _with_fields(text=_TEXT), ()),
}
# These keep each picture's own size, so their pipelines fail to stack several.
_NEVER_STACKED = (
    *("ObjectDetection", "ZeroShotObjectDetection", "ImageSegmentation", "MaskGeneration", "DepthEstimation"),
    *("KeypointMatching", "ImageToImage"),
)
_FIELDS: dict[str | None, tuple[str, ...]] = {
    "VisualQuestionAnswering": ("image", "question"),
    "DocumentQuestionAnswering": ("image", "question", "word_boxes"),
    "ZeroShotObjectDetection": ("image", "candidate_labels"),
}


class MediaTask(Task):
    takes_files = True
    csv_fields = (("image", "question"), ("image",), ("audio",))
    medium: str | None = None  # of `inputs` itself, unless that is text

    def __init__(self, name: str | None, model: Any, settings: Settings, *, is_ours: bool = True) -> None:
        super().__init__(name, model, settings, is_ours=is_ours)
        self.input_fields = _FIELDS.get(self.kind, ())

    def read(self, data: Any, budget: Budget, is_callers: Callable[[str], bool] = lambda name: True) -> Call:
        call = super().read(data, budget, is_callers)
        is_file = isinstance(call.inputs, str | bytes | Image.Image | np.ndarray)
        if self.is_ours and not (is_file or (call.inputs and isinstance(call.inputs, list | dict))):
            raise self.wrong_input(call.inputs)
        parameters = call.parameters
        if self.known_parameters is not None:  # URLs are fetched by us, in our own time, and null means unset
            unused = ("timeout", "batch_size") if self.kind in _NEVER_STACKED else ("timeout",)
            parameters = {name: value for name, value in parameters.items() if value is not None and name not in unused}
        inputs = attach(call.inputs, self.medium, budget)
        if self.is_ours and (self.medium or self.kind in _FORMS) and self.known_parameters is not None:
            self._check(inputs, parameters)
        return replace(call, inputs=inputs, parameters=attach(parameters, None, budget))

    def _check(self, inputs: Any, parameters: dict[str, Any]) -> None:
        form, stand_ins = _FORMS.get(self.kind, (_FILE, ()))
        if any(name in parameters for name in stand_ins):
            form = _FILE
        elif str(self.kind).endswith("Classification") and "candidate_labels" in (self.known_parameters or ()):
            MEDIA_LABELS.check("candidate_labels", parameters.get("candidate_labels"))
        for one in each_input(inputs):
            if not form.accepts(one):
                raise self.wrong_input(b"" if isinstance(one, Attachment) else one)
            if is_chat(one):
                check_chat(one)
                _check_parts(one)
            elif parameters.get("truncation") in (None, *NO_TRUNCATION) and (long := self._too_long(one, parameters)):
                raise long

    def _too_long(self, asked: Any, parameters: dict[str, Any]) -> TextTooLongError | None:
        """The refusal for a question about a picture that does not fit the model."""
        if self.kind != "VisualQuestionAnswering":
            return None
        tokenizer = self.model.tokenizer
        limit = token_limit(tokenizer, self.model.model.config) or WITHOUT_OWN_LIMIT
        for question in each_input(parameters["question"] if "question" in parameters else asked["question"]):
            if exceeds(question, limit, tokenizer, self.settings):
                return TextTooLongError(over(len(question), limit), limit, has_windows=False)
        return None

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
        if self.kind == "DepthEstimation":
            budget.spend_answer(numbers=width * height)

    def answer(self, call: Call) -> Prediction:
        with ExitStack() as self._temporary_files:
            prediction = self.answer_decoded(self.decoded(call))
        if self.is_ours and call.parameters.get("truncation"):
            inputs = enumerate(each_input(call.inputs))
            prediction.truncated = [place for place, one in inputs if self._too_long(one, call.parameters)]
        return prediction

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
