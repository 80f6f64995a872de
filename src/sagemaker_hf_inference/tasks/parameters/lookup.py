"""Find the table of parameters for a pipeline, and make the checks that no table can."""

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

from sagemaker_hf_inference.core.checks import (
    Check,
    for_callers,
    list_of,
    object_of,
    one_of,
)
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.tasks import restored
from sagemaker_hf_inference.tasks.parameters.tables import BY_KIND, CHAT, COMMON, ON_FILES, SCALAR, TOKENIZE, Known

_MAX_PADDED_LENGTH = 2**17


def kinds_of(pipeline: Any) -> list[str]:
    """The names of a pipeline's class and its bases, less "Pipeline". That of a class from a user's code is empty."""
    stock = ("transformers.pipelines.", f"{restored.__name__}.")
    return [
        kind.__name__.removesuffix("Pipeline") if kind.__module__.startswith(stock) else ""
        for kind in type(pipeline).__mro__
    ]


def kind_of_pipeline(pipeline: Any) -> str | None:
    """The nearest class that these tables know."""
    return next((kind for kind in kinds_of(pipeline) if kind in BY_KIND), None)


def opens_files(pipeline: Any) -> bool:
    return kind_of_pipeline(pipeline) in ON_FILES


def of_pipeline(pipeline: Any) -> Known:
    """What a caller may give this pipeline. One that is newer than these tables takes the scalars that it names."""
    if (kind := kind_of_pipeline(pipeline)) is None:
        named = inspect.signature(pipeline._sanitize_parameters).parameters if kinds_of(pipeline)[0] else ()
        return dict.fromkeys(named, SCALAR) | COMMON
    known = BY_KIND[kind]
    templates = getattr(getattr(pipeline, "processor", None) or pipeline.tokenizer, "chat_template", None)
    if "tools" not in known or not templates:
        return known
    own = _of_templates(tuple(templates.items()) if isinstance(templates, dict) else (("default", templates),))
    if kind == "TextGeneration":
        return known | {"tokenizer_encode_kwargs": object_of(own | TOKENIZE)}
    return {**known, **own, **known}  # in this order, a refusal lists the usual names first


@functools.cache
def _of_templates(templates: tuple[tuple[str, str], ...]) -> Known:
    """The variables that a model's own chat templates read, such as enable_thinking, and the choice among them."""
    words = {word for _, template in templates for word in re.findall(r"[A-Za-z_]\w*", template)}
    taken = {"messages", "conversation", "self", "add_generation_prompt", "tokenize", "return_dict", "return_tensors"}
    variables = dict.fromkeys(words - taken - CHAT.keys(), SCALAR | list_of(SCALAR, 100))
    choice = one_of(*(name for name, _ in templates))
    expected = f"the name of one of the model's own templates, and so {choice.expected}. A request cannot bring its own"
    return variables | {"chat_template": for_callers(Check(expected, choice.accepts))}


def check_padding(options: Mapping[str, Any]) -> None:
    """Refuse a tokenizer's options that pad until the memory is full. Without padding, any "max_length" is harmless."""
    lengths = [options.get("pad_to_multiple_of"), options.get("padding") == "max_length" and options.get("max_length")]
    if any(isinstance(length, int) and length > _MAX_PADDED_LENGTH for length in lengths):
        raise InferenceError(f'Texts are padded to {_MAX_PADDED_LENGTH} tokens at most. Lower "max_length".')


def check_token_ids(name: str, value: Any, config: Any) -> None:
    """Refuse ids that the model would look up and not find, which on CUDA ends the worker."""
    vocabulary = getattr(config.get_text_config(decoder=True), "vocab_size", None)
    ids = value if isinstance(value, list) else [value]
    if vocabulary and any(isinstance(one, int) and not 0 <= one < vocabulary for one in ids):
        raise InferenceError(f'The parameter "{name}" must be a token id from 0 to {vocabulary - 1}.')


def count_labels(parameters: Mapping[str, Any]) -> int:
    """How many times each input is read: once for each of a zero-shot task's labels."""
    labels = parameters.get("candidate_labels")
    return labels.count(",") + 1 if isinstance(labels, str) else len(labels) if isinstance(labels, list) else 1
