"""Which of our tasks serves a pipeline."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.task_inference import canonical, infer_task
from sagemaker_hf_inference.settings import Settings
from sagemaker_hf_inference.tasks import compat
from sagemaker_hf_inference.tasks.base import Task
from sagemaker_hf_inference.tasks.classification import TextClassification, ZeroShotClassification
from sagemaker_hf_inference.tasks.pipelines import load_pipeline

_BY_PIPELINE: dict[str, type[Task]] = {
    "TextClassificationPipeline": TextClassification,
    "ZeroShotClassificationPipeline": ZeroShotClassification,
}


def load_default(folder: Path, settings: Settings, options: EngineOptions) -> Task:
    name = canonical(settings.task) if settings.task else infer_task(folder)
    pipeline = load_pipeline(name, folder, settings, device=-1 if options.gpu is None else options.gpu)
    task = _task_class(pipeline)(name, pipeline, settings)
    task.prepare(options)
    return task


def for_own_model(model: Any, settings: Settings, options: EngineOptions, *, predicts: bool) -> Task:
    """The task for what a load_fn returned; without `predicts` it only holds the model for the user's hook."""
    task_class = _task_class(model) if predicts else Task
    name = canonical(model.task) if task_class is not Task else None
    task = task_class(name, model, settings, is_ours=False)
    task.prepare(options if options.is_explicit else replace(options, engine="torch"))
    return task


def _task_class(pipeline: Any) -> type[Task]:
    """A subclass from the user may compute anything, so it is only ever called."""
    kind = type(pipeline)
    is_stock = kind.__module__.startswith(("transformers.pipelines.", compat.__name__))
    return _BY_PIPELINE.get(kind.__name__, Task) if is_stock else Task
