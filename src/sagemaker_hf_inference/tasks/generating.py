"""What all tasks that generate share, whether from text, pictures or sound."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.coroutines import Coro, Result, gather, run_until_complete, to_thread
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.messages import Sharing
from sagemaker_hf_inference.core.validation import require_encodable
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.backends import eager
from sagemaker_hf_inference.engines.discovery import writes_text
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.generation import generate
from sagemaker_hf_inference.generation.loading import open_generators
from sagemaker_hf_inference.tasks.base import Call, Prediction, Task, flattened

_MIN_FREE_PER_WEIGHT = 8  # bytes, for its copy in fp32 and the engine's


class GeneratingTask(Task):
    """A task whose calls wait side by side for a generator, which does the batching."""

    _calls_under_way = 0

    def prepare(self, options: EngineOptions) -> None:
        model: Any = getattr(self.model, "model", None)
        if not writes_text(model):
            super().prepare(options)
            return
        if options.sharing is Sharing.BATCHED and not self.is_stock:  # a subclass may keep a request's data in itself
            options = replace(options, sharing=Sharing.ALONE)
        if self.is_ours and not eager.is_on_gpu(model) and fits_in_fp32(model):
            model.float()
        super().prepare(options)
        if self.is_ours or select.patches_models(options):
            self.engine_model = model
            open_generators(model, self.model, options)
        generators = generate.generators_of(model)
        self.batches = self.generates = bool(generators and generators.stepwise) and self.is_stock

    @property
    def is_stock(self) -> bool:
        return self.known_parameters is not None

    def predict(self, calls: Sequence[Call]) -> Coro[list[Prediction | BaseException]]:
        if not self.generates:
            return (yield from super().predict(calls))
        return (yield from gather(map(self.outcome_of, calls), self.has_room))

    def has_room(self) -> bool:
        """Whether a request may begin on another of its inputs. Its first never waits."""
        return self.generates and self._calls_under_way < self.settings.batch_size

    def beside_others(self, work: Callable[[], Result] | Coro[Result]) -> Coro[Result]:
        """Do the work, and let other requests run whenever it waits for the generator, if the model allows that."""
        if not self.generates:
            return work() if callable(work) else run_until_complete(work)
        self._calls_under_way += 1
        try:
            return (yield from to_thread(work) if callable(work) else work)
        finally:
            self._calls_under_way -= 1


def fits_in_fp32(model: Any) -> bool:
    """Whether there is memory to widen half weights, which a CPU computes slowly and with other answers."""
    is_half = str(model.dtype) in ("torch.float16", "torch.bfloat16") and not getattr(model, "is_quantized", False)
    return is_half and _MIN_FREE_PER_WEIGHT * model.num_parameters() < hardware.free_memory_bytes()


def spend_generation(pipeline: Any, parameters: dict[str, Any], count: int, budget: Budget) -> None:
    """Spend the most that a pipeline may generate for so many inputs."""
    # Each version of transformers keeps a pipeline's defaults in another place.
    sources = [
        flattened(parameters),
        pipeline._forward_params,
        getattr(pipeline, "_generation_defaults", None) or {},
        getattr(getattr(pipeline, "generation_config", None), "__dict__", {}),
    ]

    def option(*names: str) -> int:
        return next((one[name] for one in sources for name in names if isinstance(one.get(name), int)), 1)

    beams = max(option("num_beams"), option("num_return_sequences"))
    Limit.BEAMS.check(beams, budget.settings)
    budget.spend(Limit.SEQUENCES, count * beams)
    budget.spend(Limit.GENERATED_TOKENS, count * beams * option("max_new_tokens", "max_length"))


def check_chat(messages: list[dict[str, Any]]) -> None:
    """Refuse messages that are no chat. What their content may be is for the model's template to say."""
    for message in messages:
        has_content = "content" in message and isinstance(message["content"], str | list | None)
        if not (isinstance(message["role"], str) and has_content):
            raise InferenceError('Each message needs a "role", and a text or a list of parts as its "content".')
    require_encodable(json.dumps(messages, ensure_ascii=False, default=str))
