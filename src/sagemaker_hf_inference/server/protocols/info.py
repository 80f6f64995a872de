"""What GET /info says of a model and of the server. Where Text Embeddings Inference has a field, its name is kept."""

from dataclasses import fields
from typing import Any

from sagemaker_hf_inference.core.messages import EngineUse, ModelFacts
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.core.version import own_version
from sagemaker_hf_inference.server.models.registry import Registry
from sagemaker_hf_inference.server.models.served_model import ServedModel

_LIMITS = [
    *("timeout", "batch_size", "queue_size", "queue_bytes"),
    *(setting.name for setting in fields(Settings) if setting.name.startswith("max_")),
]


def about_server(registry: Registry) -> dict[str, Any]:
    return {"version": own_version(), "server": registry.settings.server, "models": list(registry.models)}


def about_model(model: ServedModel) -> dict[str, Any]:
    """A model with no workers has not been loaded, so less is known of it."""
    version, sizing, description = model.current.version, model.current.pool.sizing, model.description
    facts = description.facts if description else ModelFacts()
    running = [worker.running for worker in model.current.pool.ready if worker.running]
    engine = _engine_now(facts, [use for one in running for use in one.engines])
    mode = next((one.mode for one in running if one.mode), description and description.mode)
    return {
        "name": model.name,
        "model_id": version.source,
        "revision": (model.settings.revision or "main") if version.files.is_from_hub else None,
        "model_sha": version.files.commit,
        "task": description and description.task,
        "engine": engine.name,
        "precision": engine.precision,
        "engine_note": engine.note,
        "script": version.files.script,
        "steps": description and description.steps,
        "batched": mode and mode.batches,
        "mode": mode and mode.sharing.value,
        "mode_reason": mode and mode.reason,
        "workers": sizing.workers,
        "threads": sizing.threads,
        "max_input_length": facts.max_tokens,
        "limits": {name: getattr(model.settings, name) for name in _LIMITS},
    }


def _engine_now(facts: ModelFacts, latest: list[EngineUse]) -> EngineUse:
    """What ran the workers' latest model calls, or else what was loaded. If any fell back to torch, that is told."""
    loaded = EngineUse(facts.engine, facts.precision, facts.engine_note)
    return max(latest, key=lambda use: (bool(use.name), bool(use.note), use == loaded), default=loaded)
