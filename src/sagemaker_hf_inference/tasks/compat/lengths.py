"""Have a call's "max_length" count. Pipelines put a default of 256 new tokens before it, and only log so."""

import functools
from typing import Any

_USUAL_NEW_TOKENS = 256


def mend(pipelines: Any) -> None:
    _mend_sequences(pipelines.Text2TextGenerationPipeline)
    _mend_prompts(pipelines.TextGenerationPipeline)
    _mend_captions(pipelines.ImageToTextPipeline)


def _lone_length(options: dict[str, Any]) -> int | None:
    length = options.get("max_length")
    return length if isinstance(length, int) and options.get("max_new_tokens") is None else None


def _mend_sequences(pipeline_class: Any) -> None:
    sanitize = pipeline_class._sanitize_parameters

    @functools.wraps(sanitize)
    def with_length(pipeline: Any, **parameters: Any) -> Any:
        before, forward, after = sanitize(pipeline, **parameters)
        if length := _lone_length(forward):
            forward["max_new_tokens"] = max(length - 1, 1)  # the length counts the start token
        return before, forward, after

    pipeline_class._sanitize_parameters = with_length


def _mend_prompts(pipeline_class: Any) -> None:
    forward = pipeline_class._forward

    @functools.wraps(forward)
    def with_length(pipeline: Any, inputs: Any, **options: Any) -> Any:
        if length := _lone_length(options):
            room = length + options.get("prefix_length", 0) - inputs["input_ids"].shape[1]
            del options["max_length"]
            # A prompt that fills it has been truncated to it, so it was meant for the prompt.
            options["max_new_tokens"] = room if room > 0 else _USUAL_NEW_TOKENS
        return forward(pipeline, inputs, **options)

    pipeline_class._forward = with_length


def _mend_captions(pipeline_class: Any) -> None:
    forward = pipeline_class._forward

    @functools.wraps(forward)
    def with_length(pipeline: Any, inputs: Any, **options: Any) -> Any:
        return forward(pipeline, inputs, **options | ({"max_new_tokens": None} if _lone_length(options) else {}))

    pipeline_class._forward = with_length
