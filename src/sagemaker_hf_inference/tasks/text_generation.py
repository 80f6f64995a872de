"""The four tasks that generate text from text."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import Stop
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.core.schemas import (
    CHAT,
    STORY,
    TEXTS,
    TaskSchema,
    either,
    generated,
    generated_rows,
    one_or_many,
)
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.tasks.base import Call
from sagemaker_hf_inference.tasks.generate_parameters import (
    BEYOND_GENERATE,
    CHAT_TEMPLATE,
    DECODING,
    GENERATE,
    GENERATE_TEXT,
)
from sagemaker_hf_inference.tasks.generation import Generation
from sagemaker_hf_inference.tasks.kinds import NAME, PADDING, TOKENIZE, TRUNCATION, never_null, text, where, whole
from sagemaker_hf_inference.tasks.parameters import each, struct
from sagemaker_hf_inference.tasks.spec import TaskSpec

logger = logging.getLogger(__name__)

_PROMPTS = one_or_many(either(str, CHAT))


class TextToText(Generation):
    def read(self, data: Any, budget: Budget, is_callers: Callable[[str], bool] = lambda name: True) -> Call:
        call = super().read(data, budget, is_callers)
        if self.is_stock:  # TGI's clients ask for only the new text, which is all that these models give
            call.parameters.pop("return_full_text", None)
        return call


class Translation(TextToText):
    """T5 knows the languages by a prefix alone, and without one repeats its input."""

    def prepare(self, options: EngineOptions) -> None:
        # Only a warning: a fine-tuned model may do without a prefix, or get it from its callers.
        if (known := self._tasks_by_prefix()) and self.model.task not in known:
            logger.warning(
                "The model has a prefix for %s, and none for %s. Begin each text with the one that it was trained on",
                ", ".join(known),
                self.model.task,
            )
        super().prepare(options)

    def estimate(self, call: Call, budget: Budget) -> None:
        super().estimate(call, budget)
        if (task := self.model.task) not in (known := self._tasks_by_prefix()):
            return
        served = dict(zip(("src_lang", "tgt_lang"), task.split("_")[1::2], strict=False))
        if wrong := [name for name, language in served.items() if call.parameters.get(name) not in (None, language)]:
            raise InferenceError(
                f'The model is served for {task}, which "{wrong[0]}" cannot change. Leave it out; '
                f"HF_TASK chooses among {', '.join(known)}."
            )

    def _tasks_by_prefix(self) -> list[str]:
        """The translation tasks that the model tells apart by a prefix; none if its tokenizer takes languages."""
        takes_languages = hasattr(self.model.tokenizer, "_build_translation_inputs")
        return translations_of(self.model.model.config) if self.is_stock and not takes_languages else []


def translations_of(config: Any) -> list[str]:
    """The translation tasks that a model has settings for."""
    return [task for task in getattr(config, "task_specific_params", None) or () if task.startswith("translation")]


TEXT_GENERATION = TaskSpec(
    "text-generation",
    TaskSchema(_PROMPTS, generated("generated_text"), "Once upon a time", {"max_new_tokens": 40}),
    Generation,
    parameters=struct(
        BEYOND_GENERATE,
        GENERATE,
        DECODING,
        CHAT_TEMPLATE,
        stop_sequence=Stop,
        prefix=text(),
        handle_long_generation=Literal["hole"],
        truncation=TRUNCATION,
        padding=PADDING,
        add_special_tokens=bool,
        tokenizer_encode_kwargs=TOKENIZE,
    ),
    architectures="ForCausalLM|LMHeadModel",
    has_kv_cache=True,
    writes_text=True,
    on_neuron=True,
    rows=generated_rows("generated_text"),
)
TEXT_TO_TEXT = TaskSpec(
    "text2text-generation",
    TaskSchema(TEXTS, generated("generated_text"), STORY),
    TextToText,
    parameters=struct(
        BEYOND_GENERATE,
        GENERATE_TEXT,
        **each("return_tensors return_text clean_up_tokenization_spaces", bool),
        max_length=never_null(whole()),
        return_full_text=where(bool, lambda value: not value, "false, as this model does not continue its input"),
        stop_sequence=text(128, 1),
        truncation=TRUNCATION,
    ),
    architectures="ForConditionalGeneration|MTModel|EncoderDecoderModel|T5WithLMHeadModel",
    has_kv_cache=True,
    writes_text=True,
    rows=generated_rows("generated_text"),
)
SUMMARIZATION = replace(
    TEXT_TO_TEXT,
    name="summarization",
    schema=TaskSchema(TEXTS, generated("summary_text"), STORY),
    architectures=None,
    rows=generated_rows("summary_text"),
)
TRANSLATION = replace(
    SUMMARIZATION,
    name="translation",
    task_class=Translation,
    schema=TaskSchema(TEXTS, generated("translation_text"), "The ferry is late."),
    parameters=struct(TEXT_TO_TEXT.parameters, src_lang=NAME, tgt_lang=NAME),
    rows=generated_rows("translation_text"),
)
