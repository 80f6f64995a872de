"""Have a call's "max_length" count. Pipelines put a default of 256 new tokens before it, and only log so."""

import functools
from typing import Any

from sagemaker_hf_inference.tasks.generation.context_length import DEFAULT_NEW_TOKENS


def honour_max_length(pipelines: Any) -> None:
    _patch_text2text(pipelines.Text2TextGenerationPipeline)
    _patch_text_generation(pipelines.TextGenerationPipeline)
    _patch_image_to_text(pipelines.ImageToTextPipeline)


def _lone_length(options: dict[str, Any]) -> int | None:
    """The "max_length" of a call that has no "max_new_tokens"."""
    length = options.get("max_length")
    return length if isinstance(length, int) and options.get("max_new_tokens") is None else None


def _patch_text2text(pipeline_class: Any) -> None:
    sanitize = pipeline_class._sanitize_parameters

    @functools.wraps(sanitize)
    def with_length(pipeline: Any, **parameters: Any) -> Any:
        before, forward, after = sanitize(pipeline, **parameters)
        if length := _lone_length(forward):
            forward["max_new_tokens"] = max(length - 1, 1)  # the length counts the start token
        return before, forward, after

    pipeline_class._sanitize_parameters = with_length


def _patch_text_generation(pipeline_class: Any) -> None:
    forward = pipeline_class._forward

    @functools.wraps(forward)
    def with_length(pipeline: Any, inputs: Any, **options: Any) -> Any:
        if length := _lone_length(options):
            room = length + options.get("prefix_length", 0) - inputs["input_ids"].shape[1]
            del options["max_length"]
            # A prompt that fills it has been truncated to it, so it was meant for the prompt.
            options["max_new_tokens"] = room if room > 0 else DEFAULT_NEW_TOKENS
        return forward(pipeline, inputs, **options)

    pipeline_class._forward = with_length


def _patch_image_to_text(pipeline_class: Any) -> None:
    forward = pipeline_class._forward

    @functools.wraps(forward)
    def with_length(pipeline: Any, inputs: Any, **options: Any) -> Any:
        return forward(pipeline, inputs, **options | ({"max_new_tokens": None} if _lone_length(options) else {}))

    pipeline_class._forward = with_length
