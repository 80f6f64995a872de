"""Make `transformers.pipeline` know the tasks that version 5 dropped."""

import re
import sys
from typing import Any

from sagemaker_hf_inference.tasks.restored import pictures, questions, sequences

_TASKS = {
    "question-answering": (questions.QuestionAnsweringPipeline, "AutoModelForQuestionAnswering"),
    "text2text-generation": (sequences.Text2TextGenerationPipeline, "AutoModelForSeq2SeqLM"),
    "summarization": (sequences.SummarizationPipeline, "AutoModelForSeq2SeqLM"),
    "translation": (sequences.TranslationPipeline, "AutoModelForSeq2SeqLM"),
    "image-to-text": (pictures.ImageToTextPipeline, "AutoModelForImageTextToText"),
    "visual-question-answering": (pictures.VisualQuestionAnsweringPipeline, "AutoModelForVisualQuestionAnswering"),
    "image-to-image": (pictures.ImageToImagePipeline, "AutoModelForImageToImage"),
}


def restore(pipelines: Any) -> None:
    from transformers.models.auto import modeling_auto

    registry = pipelines.PIPELINE_REGISTRY
    registry.task_aliases.setdefault("vqa", "visual-question-answering")
    for task, (pipeline_class, auto_class) in _TASKS.items():
        registry.supported_tasks[task] = {"impl": pipeline_class, "pt": (getattr(modeling_auto, auto_class),)}
        for module in (pipelines, sys.modules["transformers"]):
            setattr(module, pipeline_class.__name__, pipeline_class)

    check_task, resolve = registry.check_task, getattr(pipelines, "_resolve_deprecated_task", None)

    def restored(task: str) -> str | None:
        name = "translation" if re.fullmatch(r"translation_\w+_to_\w+", task) else registry.task_aliases.get(task, task)
        return name if name in _TASKS else None

    registry.check_task = lambda task: check_task(restored(task) or task)
    if resolve:
        pipelines._resolve_deprecated_task = lambda task: task if restored(task) else resolve(task)
    _explain_missing_default(pipelines)


def _explain_missing_default(pipelines: Any) -> None:
    """Have `pipeline(task)` ask for a model. The restored tasks have no default, which would be a bare KeyError."""
    find_default = pipelines.get_default_model_and_revision

    def default_model(task: dict[str, Any], *arguments: Any) -> Any:
        if "default" not in task:
            raise ValueError("transformers 5 has no default model for this task. Name one: pipeline(task, model=...).")
        return find_default(task, *arguments)

    pipelines.get_default_model_and_revision = default_model
