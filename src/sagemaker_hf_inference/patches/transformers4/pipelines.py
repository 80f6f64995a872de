"""Have pipelines do what scripts and requests that were written for transformers 4 expect of them."""

import re
import sys
from typing import Any

from sagemaker_hf_inference.generation.limits import DEFAULT_NEW_TOKENS
from sagemaker_hf_inference.patches.registry import Scope, edits, wraps

_PIPELINES = "transformers.pipelines"
_HAS_DEFAULT_LENGTH = ">=4.28"  # earlier releases also refuse both lengths at once


@edits(_PIPELINES, releases=">=5")
def restore_tasks(pipelines: Any) -> None:
    """Brings back the tasks that transformers 5 dropped, such as question answering and summarization."""
    from transformers.models.auto import modeling_auto

    from sagemaker_hf_inference.tasks.restored import pictures, questions, sequences

    tasks = {
        "question-answering": (questions.QuestionAnsweringPipeline, "QuestionAnswering"),
        "text2text-generation": (sequences.Text2TextGenerationPipeline, "Seq2SeqLM"),
        "summarization": (sequences.SummarizationPipeline, "Seq2SeqLM"),
        "translation": (sequences.TranslationPipeline, "Seq2SeqLM"),
        "image-to-text": (pictures.ImageToTextPipeline, "ImageTextToText"),
        "visual-question-answering": (pictures.VisualQuestionAnsweringPipeline, "VisualQuestionAnswering"),
        "image-to-image": (pictures.ImageToImagePipeline, "ImageToImage"),
    }
    registry = pipelines.PIPELINE_REGISTRY
    registry.task_aliases.setdefault("vqa", "visual-question-answering")
    for task, (pipeline_class, head) in tasks.items():
        auto_class = getattr(modeling_auto, f"AutoModelFor{head}")
        registry.supported_tasks[task] = {"impl": pipeline_class, "pt": (auto_class,)}
        for module in (pipelines, sys.modules["transformers"]):
            setattr(module, pipeline_class.__name__, pipeline_class)

    check_task, resolve = registry.check_task, getattr(pipelines, "_resolve_deprecated_task", None)

    def restored(task: str) -> str | None:
        name = "translation" if re.fullmatch(r"translation_\w+_to_\w+", task) else registry.task_aliases.get(task, task)
        return name if name in tasks else None

    registry.check_task = lambda task: check_task(restored(task) or task)
    if resolve:
        pipelines._resolve_deprecated_task = lambda task: task if restored(task) else resolve(task)


@wraps(f"{_PIPELINES}:get_default_model_and_revision", releases=">=5")
def explain_missing_default(find_default: Any, task: dict[str, Any], *arguments: Any) -> Any:
    """Asks for a model where a restored task is given none, which would be a bare KeyError."""
    if "default" not in task:
        raise ValueError("transformers 5 has no default model for this task. Name one: pipeline(task, model=...).")
    return find_default(task, *arguments)


@wraps(f"{_PIPELINES}.base:Pipeline.__init__", releases=">=5", scope=Scope.SCRIPT)
def ignore_framework(initialize: Any, /, *arguments: Any, framework: str | None = None, **keywords: Any) -> None:
    """Lets a pipeline take `framework`."""
    initialize(*arguments, **keywords)


@wraps(f"{_PIPELINES}:TextClassificationPipeline._sanitize_parameters", releases=">=5")
def return_all_scores(sanitize: Any, pipeline: Any, /, **parameters: Any) -> Any:
    """Follows `return_all_scores`, which transformers 5 ignores."""
    every = parameters.pop("return_all_scores", None)
    if every is None:
        every = getattr(pipeline.model.config, "return_all_scores", None)
    before, forward, after = sanitize(pipeline, **parameters)
    if every is not None and "top_k" not in after:
        after["top_k"] = None if every else 1
    return before, forward, after


@wraps(f"{_PIPELINES}:TokenClassificationPipeline._sanitize_parameters", releases=">=5")
def grouped_entities(sanitize: Any, pipeline: Any, /, **parameters: Any) -> Any:
    """Follows `grouped_entities` and `ignore_subwords`."""
    grouped, whole_words = parameters.pop("grouped_entities", None), parameters.pop("ignore_subwords", None)
    if grouped is not None or whole_words is not None:
        parameters["aggregation_strategy"] = ("first" if whole_words else "simple") if grouped else "none"
    return sanitize(pipeline, **parameters)


@wraps(f"{_PIPELINES}:ZeroShotClassificationPipeline._sanitize_parameters", releases=">=5")
def multi_class(sanitize: Any, pipeline: Any, /, **parameters: Any) -> Any:
    """Follows `multi_class`, the old name of `multi_label`."""
    if (several := parameters.pop("multi_class", None)) is not None:
        parameters["multi_label"] = several
    return sanitize(pipeline, **parameters)


@wraps(f"{_PIPELINES}:VideoClassificationPipeline.__init__", releases=">=5")
def keep_first_frames(initialize: Any, pipeline: Any, /, *arguments: Any, **keywords: Any) -> None:
    """Has a model saved by version 4 classify a video's first frames. With torchvision, 5 samples all through it."""
    initialize(pipeline, *arguments, **keywords)
    if pipeline.image_processor is not None and str(pipeline.model.config.transformers_version).startswith("4."):
        pipeline.video_processor = None


@wraps(f"{_PIPELINES}:Text2TextGenerationPipeline._sanitize_parameters", releases=_HAS_DEFAULT_LENGTH)
def text2text_length(sanitize: Any, pipeline: Any, /, **parameters: Any) -> Any:
    """Follows a call's `max_length`, which the pipeline would override with 256 new tokens."""
    before, forward, after = sanitize(pipeline, **parameters)
    if length := _lone_length(forward):
        forward["max_new_tokens"] = max(length - 1, 1)  # the length counts the start token
    return before, forward, after


@wraps(f"{_PIPELINES}:TextGenerationPipeline._forward", releases=_HAS_DEFAULT_LENGTH)
def text_generation_length(forward: Any, pipeline: Any, inputs: Any, /, **options: Any) -> Any:
    """Follows a call's `max_length`, which the pipeline would override with 256 new tokens."""
    if length := _lone_length(options):
        room = length + options.get("prefix_length", 0) - inputs["input_ids"].shape[1]
        del options["max_length"]
        # A prompt that fills it has been truncated to it, so it was meant for the prompt.
        options["max_new_tokens"] = room if room > 0 else DEFAULT_NEW_TOKENS
    return forward(pipeline, inputs, **options)


@wraps(f"{_PIPELINES}:ImageToTextPipeline._forward", releases=_HAS_DEFAULT_LENGTH)
def image_to_text_length(forward: Any, pipeline: Any, inputs: Any, /, **options: Any) -> Any:
    """Follows a call's `max_length`, which the pipeline would override with 256 new tokens."""
    return forward(pipeline, inputs, **options | ({"max_new_tokens": None} if _lone_length(options) else {}))


def _lone_length(options: dict[str, Any]) -> int | None:
    """The "max_length" of a call that has no "max_new_tokens"."""
    length = options.get("max_length")
    return length if isinstance(length, int) and options.get("max_new_tokens") is None else None
