"""The tasks that write text from text."""

from dataclasses import replace
from typing import Literal

from sagemaker_hf_inference.core.generation import Stop
from sagemaker_hf_inference.core.schemas import CHAT, STORY, TEXT, TEXTS, TaskSchema, either, generated, one_or_many
from sagemaker_hf_inference.tasks.generate_parameters import (
    BEYOND_GENERATE,
    CHAT_TEMPLATE,
    DECODING,
    GENERATE,
    GENERATE_TEXT,
)
from sagemaker_hf_inference.tasks.generation.base import Generation
from sagemaker_hf_inference.tasks.parameters import (
    NAME,
    PADDING,
    TOKENIZE,
    TRUNCATION,
    each,
    never_null,
    struct,
    text,
    whole,
)
from sagemaker_hf_inference.tasks.spec import TaskSpec

_PROMPTS = one_or_many(either(TEXT, CHAT))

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
    pipeline="TextGeneration",
    architectures="ForCausalLM|LMHeadModel",
    has_kv_cache=True,
    writes_text=True,
    on_neuron=True,
)
TEXT_TO_TEXT = TaskSpec(
    "text2text-generation",
    TaskSchema(TEXTS, generated("generated_text"), STORY),
    Generation,
    parameters=struct(
        BEYOND_GENERATE,
        GENERATE_TEXT,
        **each("return_tensors return_text clean_up_tokenization_spaces", bool),
        max_length=never_null(whole()),
        stop_sequence=text(128, 1),
        truncation=TRUNCATION,
    ),
    pipeline="Text2TextGeneration",
    architectures="ForConditionalGeneration|MTModel|EncoderDecoderModel|T5WithLMHeadModel",
    has_kv_cache=True,
    writes_text=True,
)
SUMMARIZATION = replace(
    TEXT_TO_TEXT,
    name="summarization",
    schema=TaskSchema(TEXTS, generated("summary_text"), STORY),
    pipeline="Summarization",
    architectures=None,
)
TRANSLATION = replace(
    SUMMARIZATION,
    name="translation",
    schema=TaskSchema(TEXTS, generated("translation_text"), "The ferry is late."),
    parameters=struct(TEXT_TO_TEXT.parameters, src_lang=NAME, tgt_lang=NAME),
    pipeline="Translation",
)
