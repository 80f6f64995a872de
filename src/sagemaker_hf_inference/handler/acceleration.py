"""From the settings to the options of this process's engines, and from those to engines in its models."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.codecs.samples import read_samples
from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.backends.eager import TorchEngine
from sagemaker_hf_inference.engines.discovery import models_within
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.stand_ins import has_adapter
from sagemaker_hf_inference.engines.substitutes import engines_within
from sagemaker_hf_inference.generation.loading import generators_within
from sagemaker_hf_inference.models import optimized
from sagemaker_hf_inference.models.contents import ENGINES
from sagemaker_hf_inference.patches.engines.acceleration import (
    accelerate_within,
    as_if_traced,
    install,
    remove_stale_engines,
)
from sagemaker_hf_inference.tasks.base import Task
from sagemaker_hf_inference.tasks.batched import BatchedTask

# A worker's options must reach `accelerate`, which is given nothing but a model.
current: EngineOptions | None = None


def options_for(
    settings: Settings, threads: int, scratch: Path | None, folder: Path | None = None, *, has_gpu: bool = False
) -> EngineOptions:
    samples = read_samples(Path(settings.samples), settings) if settings.samples else None
    prebuilt = folder / ENGINES if folder and (folder / ENGINES).is_dir() else None
    note = optimized.read_note(folder) if folder else {}
    choice = select.resolve(settings, note)
    return EngineOptions(
        choice,
        threads,
        cache=settings.cache_folder(scratch),
        cache_bytes=settings.cache_bytes,
        timeout=settings.load_timeout,
        scratch=scratch,
        folder=folder,
        has_gpu=has_gpu,
        samples=samples,
        prebuilt=prebuilt,
        compile_timeout=settings.compile_timeout,
        batch_tokens=settings.batch_tokens,
        batch_size=settings.batch_size,
        kv_cache_tokens=settings.kv_cache_tokens,
        prefix_cache=settings.prefix_cache,
        as_if_traced=as_if_traced,
    )


def accelerate(model: Any) -> None:
    if not models_within(model):
        raise TypeError(
            f"accelerate needs a PyTorch model from transformers, and this {type(model).__name__} holds none."
        )
    ours = replace(options(), in_script=True, from_load_fn=True)
    remove_stale_engines(model)
    select.cast_models(model, ours)
    accelerate_within(model, ours)


def accelerate_task(task: Task, options: EngineOptions) -> None:
    """Put engines into a task's models, for the calls that a hook or a pipeline makes of them."""
    if isinstance(task, BatchedTask) and task.engine_model is not None:
        task.engine = install(task.engine_model, task.engine, options)
        if isinstance(task.engine, TorchEngine) and not task.is_ours and has_adapter(task.engine_model):
            accelerate_within(task.model, replace(options, from_load_fn=True))  # which the task's calls then reach
            task.engine_name = None if engines_within(task.model) else task.engine_name
    elif task.engine_options:
        accelerate_within(task.model, task.engine_options, but=task.engine_model)
    substitutes = [*engines_within(task.model), *generators_within(task.model)]
    task.engine_name = task.engine_name or "; ".join(map(str, substitutes)) or None


def options() -> EngineOptions:
    """This worker's options, or outside a server those of the environment."""
    if current:
        return current
    settings = Settings.read(os.environ)
    return options_for(settings, settings.threads or hardware.cpu_count(), None)
