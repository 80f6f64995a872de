"""Let the calls of a task that generates run side by side. Each is its pipeline's own, paused while it waits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.coroutines import Coro, Result, gather, to_thread
from sagemaker_hf_inference.core.messages import Sharing
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.patches.engines.discovery import writes_text
from sagemaker_hf_inference.patches.engines.generate import generators_of
from sagemaker_hf_inference.patches.engines.generators import install_generators
from sagemaker_hf_inference.tasks.base import Call, Prediction, Task

_MIN_FREE_PER_WEIGHT = 8  # bytes, for its copy in fp32 and the engine's


class GeneratingTask(Task):
    _calls_under_way = 0

    def prepare(self, options: EngineOptions) -> None:
        model: Any = getattr(self.model, "model", None)
        if not writes_text(model):
            super().prepare(options)
            return
        if options.sharing is Sharing.BATCHED and not self.is_stock:  # a subclass may keep a request's data in itself
            options = replace(options, sharing=Sharing.ALONE)
        if self.is_ours and model.device.type == "cpu" and fits_in_fp32(model):
            model.float()
        super().prepare(options)
        if self.is_ours and not select.patches_models(options):
            install_generators(model, self.model, options)
        generators = generators_of(model)
        self.batches = self.generates = bool(generators and generators.stepwise) and self.is_stock
        self.name_engines()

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

    def beside_others(self, work: Callable[[], Result]) -> Coro[Result]:
        """Do the work, and let other requests run whenever it waits for the generator."""
        if not self.generates:
            return work()
        self._calls_under_way += 1
        try:
            return (yield from to_thread(work))
        finally:
            self._calls_under_way -= 1


def fits_in_fp32(model: Any) -> bool:
    """Whether there is memory to widen half weights, which a CPU computes slowly and with other answers."""
    is_half = str(model.dtype) in ("torch.float16", "torch.bfloat16") and not getattr(model, "is_quantized", False)
    return is_half and _MIN_FREE_PER_WEIGHT * model.num_parameters() < hardware.free_memory_bytes()
