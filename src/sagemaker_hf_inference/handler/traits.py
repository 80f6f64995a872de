"""What a loaded model allows, of the ways in which requests can share a worker."""

from dataclasses import dataclass

from sagemaker_hf_inference.engines.discovery import has_two_towers, is_encoder, models_within, writes_text
from sagemaker_hf_inference.engines.substitutes import engines_within
from sagemaker_hf_inference.generation.loading import generators_within
from sagemaker_hf_inference.handler.found import ScriptModels
from sagemaker_hf_inference.tasks import caller
from sagemaker_hf_inference.tasks.base import Task

_SHARED_KINDS = (is_encoder, has_two_towers, writes_text)
_GENERATES = (".generate(", "-generation", "summarization", "translation")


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
        # What a script is going to load is told from its text, since the mode cannot change once it serves.
        will_generate = found.is_awaited and caller.operator and any(map(caller.operator.names, _GENERATES))
        return cls(
            task.batches,
            task.batches and task.generates,
            bool(will_generate) or any(generators.stepwise for generators in generators_within(holders)),
            found.is_awaited or any(engine.signature.batching != "none" for engine in engines_within(holders)),
            found.is_awaited or any(kind(one) for one in models_within(holders) for kind in _SHARED_KINDS),
        )
