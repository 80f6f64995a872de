"""Parameters that transformers 5 ignores or refuses, with the meaning that they have in 4.57."""

import functools
from collections.abc import Callable
from typing import Any

Sanitized = tuple[dict[str, Any], dict[str, Any], dict[str, Any]]
Sanitize = Callable[..., Sanitized]


def restore(pipelines: Any) -> None:
    _wrap(pipelines.TextClassificationPipeline, _return_all_scores)
    _wrap(pipelines.TokenClassificationPipeline, _grouped_entities)
    _wrap(pipelines.ZeroShotClassificationPipeline, _multi_class)


def _wrap(pipeline_class: Any, translate: Callable[[Sanitize, Any, dict[str, Any]], Sanitized]) -> None:
    sanitize = pipeline_class._sanitize_parameters

    @functools.wraps(sanitize)
    def with_old_spellings(pipeline: Any, **parameters: Any) -> Sanitized:
        return translate(sanitize, pipeline, parameters)

    pipeline_class._sanitize_parameters = with_old_spellings


def _return_all_scores(sanitize: Sanitize, pipeline: Any, parameters: dict[str, Any]) -> Sanitized:
    every = parameters.pop("return_all_scores", None)
    if every is None:
        every = getattr(pipeline.model.config, "return_all_scores", None)
    before, forward, after = sanitize(pipeline, **parameters)
    if every is not None and "top_k" not in after:
        after["top_k"] = None if every else 1
    return before, forward, after


def _grouped_entities(sanitize: Sanitize, pipeline: Any, parameters: dict[str, Any]) -> Sanitized:
    grouped, whole_words = parameters.pop("grouped_entities", None), parameters.pop("ignore_subwords", None)
    if grouped is not None or whole_words is not None:
        parameters["aggregation_strategy"] = ("first" if whole_words else "simple") if grouped else "none"
    return sanitize(pipeline, **parameters)


def _multi_class(sanitize: Sanitize, pipeline: Any, parameters: dict[str, Any]) -> Sanitized:
    if (several := parameters.pop("multi_class", None)) is not None:
        parameters["multi_label"] = several
    return sanitize(pipeline, **parameters)
