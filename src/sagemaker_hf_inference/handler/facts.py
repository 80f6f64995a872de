"""Gather what the front needs to know of a loaded model: for /info, for /openapi.json, and to translate calls."""

from contextlib import suppress
from typing import Any

from sagemaker_hf_inference.core.messages import Description, EngineUse, ModelFacts, PatchStatus
from sagemaker_hf_inference.engines.discovery import models_within
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.handler import mode
from sagemaker_hf_inference.handler.default_use import Use, use_of_default
from sagemaker_hf_inference.handler.found import ScriptModels, fallback_of, substitutes_within, use_of
from sagemaker_hf_inference.handler.hooks import Hooks
from sagemaker_hf_inference.handler.traits import ModelTraits
from sagemaker_hf_inference.models.sentence_layout import MULTI_VECTOR, SPARSE
from sagemaker_hf_inference.patches.registry import PATCHES
from sagemaker_hf_inference.tasks.base import Task, score_function
from sagemaker_hf_inference.tasks.batched import BatchedTask
from sagemaker_hf_inference.tasks.generation import Generation
from sagemaker_hf_inference.tasks.media.base import MediaTask
from sagemaker_hf_inference.tasks.spec import spec_named
from sagemaker_hf_inference.tasks.text.base import TextTask
from sagemaker_hf_inference.tasks.text.embedder import Embedder
from sagemaker_hf_inference.tasks.text.sentences import LibraryEmbeddings

_PRECISIONS = {"torch.float32": "fp32", "torch.float16": "half", "torch.bfloat16": "half"}


def describe(script: str | None, hooks: Hooks, task: Task, found: ScriptModels, options: EngineOptions) -> Description:
    """The model as the script has left it at the end of the load."""
    chosen, facts = mode.decide(hooks, ModelTraits.of(task, found)), _facts_of(task)
    description = Description(script, hooks.steps, task.name, task.engine_name, chosen, facts=facts)
    description.tensors, description.takes_adapters = task.tensors(), options.is_adaptable
    description.patches = [PatchStatus(one.target, one.reason, one.releases, one.guard, one.state) for one in PATCHES]
    if isinstance(task, Generation) and not hooks.own_prediction:
        description.streams = task.can_stream and (hooks.chat_aware or not hooks.postprocess)
        description.takes_requests = task.takes_requests and not (hooks.preprocess or hooks.postprocess)
        description.takes_chat_calls = task.kind == "TextGeneration" and (hooks.chat_aware or not hooks.preprocess)
    description.models = found.listing(options)
    is_called = bool(hooks.load) or use_of_default(hooks) is Use.MODEL
    substitutes = substitutes_within([task.model, *found.models])
    use = next(filter(None, map(fallback_of, substitutes)), None)
    if substitutes and not (is_called and description.engine):
        description.engine, facts.engine = "; ".join(map(str, substitutes)), use_of(substitutes[0])
    elif description.models and not (is_called and facts.engine.name):
        facts.engine = description.models[0].engines[0]
    elif hooks.own_prediction and not is_called:
        waits = ", and the script has loaded none of its own yet" if found.is_awaited else ""
        use = EngineUse(None, None, f"{hooks.own_prediction.name} does not call the default model{waits}")
    elif found.is_awaited and not facts.engine.name:
        use = EngineUse(None, None, "the script has loaded no PyTorch model yet")
    if use:
        description.engine, facts.engine = str(use), use
    return description


def _facts_of(task: Task) -> ModelFacts:
    facts = ModelFacts(_engine_of(task), max_tokens=_max_tokens(task))
    if (tokenizer := task.sole_tokenizer) is not None:
        facts.has_tokenizer, facts.has_chat_template = True, bool(getattr(tokenizer, "chat_template", None))
        facts.mask_token = str(tokenizer.mask_token) if task.name == "fill-mask" else None
    if task.name and (config := _config_of(task)) is not None:
        is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
        facts.labels = config.num_labels if is_classifier else None
        facts.activation = score_function(config.num_labels, config.problem_type) if is_classifier else None
        by_task = getattr(config, "task_specific_params", None) or {}
        facts.needs_prefix = any("prefix" in one for one in by_task.values() if isinstance(one, dict))
    if spec := spec_named(task.name):
        facts.schema = spec.schema
    if isinstance(task, Embedder | LibraryEmbeddings) and task.name != "text-classification":  # which SetFit's is
        kind = task.layout.kind
        facts.vectors = "sparse" if kind == SPARSE else "multi-vector" if kind == MULTI_VECTOR else "dense"
    if isinstance(task, MediaTask):
        facts.medium = task.medium
    if (known := task.known_parameters) is not None:
        facts.parameters = {name: field.schema() for name, field in known.items()}
    return facts


def _engine_of(task: Task) -> EngineUse:
    """What runs the model, or the first of several."""
    own = [task.engine] if isinstance(task, BatchedTask) and task.batches else []
    if engines := substitutes_within(task.model) or own:
        return use_of(engines[0])
    if models := models_within(task.model):
        return EngineUse("torch", _PRECISIONS.get(str(getattr(models[0], "dtype", None))))
    return EngineUse(None, None)


def _max_tokens(task: Task) -> int | None:
    if isinstance(task, TextTask):
        return int(task.limit) if task.batches else None
    if isinstance(task, Generation) and task.is_stock:
        return int(task.context.tokens)
    with suppress(Exception):  # sentence-transformers has it, and a script's own object may do anything
        if task.name and type(task.model.max_seq_length) is int and task.model.max_seq_length < 2**31:
            return task.model.max_seq_length
    return None


def _config_of(task: Task) -> Any:
    holders = getattr(task.model, "model", None), *models_within(task.model)
    configs = (getattr(holder, "config", None) for holder in holders)
    return next((config for config in configs if hasattr(config, "architectures")), None)
