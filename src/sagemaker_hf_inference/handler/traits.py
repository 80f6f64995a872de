"""What a loaded model allows, of the ways in which requests can share a worker."""

from dataclasses import dataclass

from sagemaker_hf_inference.engines.discovery import is_encoder, models_within, writes_text
from sagemaker_hf_inference.engines.substitutes import engines_within
from sagemaker_hf_inference.generation.loading import generators_within
from sagemaker_hf_inference.handler.found import ScriptModels
from sagemaker_hf_inference.tasks.base import Task


@dataclass(frozen=True)
class ModelTraits:
    task_batches: bool  # the default prediction takes several requests at once
    task_generates: bool  # and hands them to a generator
    has_shared_generator: bool  # calls of its `generate` can run side by side
    has_shared_engine: bool  # calls of its `forward` can be joined
    may_be_shared: bool  # it is of a kind that --batch-hooks would give one of those two

    @classmethod
    def of(cls, task: Task, found: ScriptModels) -> "ModelTraits":
        holders = [task.model, *found.models]
        return cls(
            task.batches,
            task.batches and task.generates,
            any(generators.stepwise for generators in generators_within(holders)),
            any(engine.signature.batching != "none" for engine in engines_within(holders)),
            any(is_encoder(model) or writes_text(model) for model in models_within(holders)),
        )
