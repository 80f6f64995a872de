"""Gather what the front needs to know of a loaded model: for /info, for /openapi.json, and to translate calls."""

from contextlib import suppress
from typing import Any

from sagemaker_hf_inference.engines.patching.adapter import engines_within
from sagemaker_hf_inference.engines.patching.discovery import models_within
from sagemaker_hf_inference.engines.patching.generators import generators_within
from sagemaker_hf_inference.messages import ModelFacts
from sagemaker_hf_inference.tasks.base import Task
from sagemaker_hf_inference.tasks.batched import BatchedTask
from sagemaker_hf_inference.tasks.generation import context_length
from sagemaker_hf_inference.tasks.generation.base import Generation
from sagemaker_hf_inference.tasks.media.base import MediaTask
from sagemaker_hf_inference.tasks.text.base import TextTask

_PRECISIONS = {"torch.float32": "fp32", "torch.float16": "half", "torch.bfloat16": "half"}


def facts_of(task: Task) -> ModelFacts:
    facts = ModelFacts(*_engine_of(task), max_tokens=_max_tokens(task))
    if (tokenizer := task.sole_tokenizer) is not None:
        facts.has_tokenizer, facts.has_chat_template = True, bool(getattr(tokenizer, "chat_template", None))
        facts.mask_token = str(tokenizer.mask_token) if task.name == "fill-mask" else None
    if task.name and (config := _config_of(task)) is not None:
        is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
        facts.labels = config.num_labels if is_classifier else None
        facts.is_multi_label = getattr(config, "problem_type", None) == "multi_label_classification"
        facts.needs_prefix = any("prefix" in one for one in _settings_by_task(config) if isinstance(one, dict))
    if isinstance(task, MediaTask):
        facts.medium = task.medium
    if (known := task.known_parameters) is not None:
        facts.parameters = {name: check.described() for name, check in known.items()}
    return facts


def _engine_of(task: Task) -> tuple[str | None, str | None]:
    """The name and precision of what runs the model, or the first of several."""
    engines: list[Any] = [task.engine] if isinstance(task, BatchedTask) and task.batches else engines_within(task.model)
    engines += [one.preferred for one in generators_within(task.model)]
    if engine := next(filter(None, engines), None):
        return engine.name, engine.precision
    if models := models_within(task.model):
        return "torch", _PRECISIONS.get(str(getattr(models[0], "dtype", None)))
    return None, None


def _max_tokens(task: Task) -> int | None:
    if isinstance(task, TextTask):
        return int(task.limit) if task.batches else None
    if isinstance(task, Generation) and task.is_stock:
        return int(context_length.of_prompt(task.model.model, task.settings).tokens)
    with suppress(Exception):  # sentence-transformers has it, and a script's own object may do anything
        if task.name and type(task.model.max_seq_length) is int and task.model.max_seq_length < 2**31:
            return task.model.max_seq_length
    return None


def _config_of(task: Task) -> Any:
    holders = getattr(task.model, "model", None), *models_within(task.model)
    configs = (getattr(holder, "config", None) for holder in holders)
    return next((config for config in configs if hasattr(config, "architectures")), None)


def _settings_by_task(config: Any) -> list[Any]:
    return list((getattr(config, "task_specific_params", None) or {}).values())
