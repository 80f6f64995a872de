"""Tasks that take pictures with text, or answer a picture with text."""

from dataclasses import replace
from typing import Any, Literal

from sagemaker_hf_inference.core.generation import Stop
from sagemaker_hf_inference.core.schemas import (
    CHAT,
    FILES,
    TaskSchema,
    array,
    either,
    generated,
    generated_rows,
    one_or_many,
    record,
)
from sagemaker_hf_inference.engines.checking.samples import token_limit
from sagemaker_hf_inference.generation.limits import WITHOUT_OWN_LIMIT
from sagemaker_hf_inference.tasks import kinds
from sagemaker_hf_inference.tasks.base import NO_TRUNCATION, Call, Prediction, each_input, is_chat
from sagemaker_hf_inference.tasks.generate_parameters import CHAT_TEMPLATE, DECODING, GENERATE, GENERATE_TEXT
from sagemaker_hf_inference.tasks.media.base import ImageTask, MediaTask, is_file
from sagemaker_hf_inference.tasks.media.vision import PROCESS_IMAGES
from sagemaker_hf_inference.tasks.parameters import accepts, each, struct
from sagemaker_hf_inference.tasks.spec import TaskSpec
from sagemaker_hf_inference.tasks.text.long_texts import TextTooLongError, exceeds, over

_WORD_BOXES = kinds.list_of(kinds.pair(kinds.text(1000), kinds.list_of(kinds.whole(0, 1000), 4, 4)), 100_000)
_MAX_IMAGES = 1000  # in one input
_TESSERACT_OPTIONS = r"(\s*(--psm \d+|--oem \d|--dpi \d+|-c preserve_interword_spaces=[01]))*\s*"


class VisualQuestions(ImageTask):
    input_fields, stand_ins = ("image", "question"), ("question",)

    def is_input(self, value: Any) -> bool:
        return _has_text(value, "question") and is_file(value.get("image"))

    def check(self, inputs: Any, parameters: dict[str, Any]) -> None:
        super().check(inputs, parameters)
        for one in each_input(inputs) if parameters.get("truncation") in (None, *NO_TRUNCATION) else ():
            if refusal := self._too_long(one, parameters):
                raise refusal

    def answer(self, call: Call) -> Prediction:
        prediction = super().answer(call)
        if self.is_ours and call.parameters.get("truncation"):
            inputs = enumerate(each_input(call.inputs))
            prediction.truncated = [place for place, one in inputs if self._too_long(one, call.parameters)]
        return prediction

    def _too_long(self, asked: Any, parameters: dict[str, Any]) -> TextTooLongError | None:
        """The refusal for a question that does not fit the model."""
        tokenizer = self.model.tokenizer
        limit = token_limit(tokenizer, self.model.model.config) or WITHOUT_OWN_LIMIT
        for question in each_input(parameters["question"] if "question" in parameters else asked["question"]):
            if exceeds(question, limit, tokenizer, self.settings):
                return TextTooLongError(over(len(question), limit), limit, has_windows=False)
        return None


class DocumentQuestions(ImageTask):
    input_fields, stand_ins = ("image", "question", "word_boxes"), ("question",)

    def is_input(self, value: Any) -> bool:
        if not _has_text(value, "question"):
            return False
        if "word_boxes" not in value:
            return is_file(value.get("image"))
        return (value.get("image") is None or is_file(value["image"])) and accepts(_WORD_BOXES, value["word_boxes"])


class ImageChat(ImageTask):
    stand_ins = ("text",)

    def is_input(self, value: Any) -> bool:
        if not _has_text(value, "text"):
            return is_chat(value)
        return len(files := each_input(value.get("images"))) <= _MAX_IMAGES and all(map(is_file, files))


class AnyToAny(MediaTask):
    def is_input(self, value: Any) -> bool:
        return is_chat(value) or accepts(str, value) or _has_text(value, "text")


def _has_text(value: Any, field: str) -> bool:
    return isinstance(value, dict) and accepts(str, value.get(field))


_PROCESS = struct(
    PROCESS_IMAGES,
    **each("do_image_splitting do_pan_and_scan use_audio_in_video load_audio_from_video do_sample_frames", bool),
    **each("min_pixels max_pixels", kinds.whole(1, 4096**2)),
    num_frames=kinds.whole(1, 1024),
    fps=kinds.number(0, 60),
)
_ASKED = one_or_many(either(bytes, record({"image": bytes}, question=str)))

IMAGE_TO_TEXT = TaskSpec(
    "image-to-text",
    TaskSchema(FILES, generated("generated_text")),
    ImageTask,
    parameters=struct(GENERATE_TEXT, generate_kwargs=GENERATE_TEXT, prompt=kinds.text()),
    architectures="VisionEncoderDecoderModel|(Blip2?|Pix2Struct)ForConditionalGeneration",
    writes_text=True,
    rows=generated_rows("generated_text"),
)
IMAGE_TEXT_TO_TEXT = TaskSpec(
    "image-text-to-text",
    TaskSchema(either(CHAT, array(CHAT), {"type": ["string", "object"]}), generated("generated_text")),
    ImageChat,
    parameters=struct(
        DECODING,
        CHAT_TEMPLATE,
        kinds.TOKENIZE,
        _PROCESS,
        max_new_tokens=kinds.whole(),
        generate_kwargs=GENERATE,
        **each("images videos audio", Any),  # files, which the task decodes
        text=str | list,
        stop_sequence=Stop,
        add_generation_prompt=bool,
        processor_kwargs=struct(kinds.TOKENIZE, _PROCESS),
    ),
    writes_text=True,
)
ANY_TO_ANY = replace(
    IMAGE_TEXT_TO_TEXT,
    name="any-to-any",
    task_class=AnyToAny,
    parameters=struct(IMAGE_TEXT_TO_TEXT.parameters, generation_mode=Literal["text", "image", "audio"]),
)
VISUAL_QUESTIONS = TaskSpec(
    "visual-question-answering",
    TaskSchema(_ASKED, one_or_many(record({"score": float}, answer=str), 2), parameters={"question": "What is it?"}),
    VisualQuestions,
    parameters=struct(kinds.FITTING, question=kinds.text() | kinds.list_of(kinds.text(), 100, 1), top_k=kinds.whole()),
    aliases=("vqa",),
    architectures="(Vilt|Blip)ForQuestionAnswering",
)
DOCUMENT_QUESTIONS = TaskSpec(
    "document-question-answering",
    TaskSchema(_ASKED, one_or_many(record(answer=str | None), 2), parameters={"question": "What is the total?"}),
    DocumentQuestions,
    parameters=struct(
        kinds.QUESTIONS,
        question=kinds.text(),
        word_boxes=_WORD_BOXES,
        # These go on Tesseract's command line, where other options read and write files.
        lang=kinds.for_callers(kinds.matching(r"[A-Za-z_+]{1,100}", "a Tesseract language, such as eng")),
        tesseract_config=kinds.for_callers(
            kinds.matching(_TESSERACT_OPTIONS, "made of Tesseract's --psm, --oem and --dpi")
        ),
    ),
)
DECISION = TaskSpec("decision", TaskSchema(example="Some text."), MediaTask)
