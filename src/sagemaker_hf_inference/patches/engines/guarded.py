"""An engine for a model that a script can reach, and so may change: it never answers from what the model once was."""

from collections.abc import Callable, Sequence
from typing import Any

from sagemaker_hf_inference.core.messages import EngineUse
from sagemaker_hf_inference.engines import sharing
from sagemaker_hf_inference.engines.backends.eager import TorchEngine
from sagemaker_hf_inference.engines.base import Arrays, Engine, Pending
from sagemaker_hf_inference.patches.engines import record
from sagemaker_hf_inference.patches.engines.substitute import Substitute


class GuardedEngine(Substitute, Engine):
    """Runs on `inner` while the model is unchanged, and on the model itself otherwise."""

    def __init__(self, inner: Engine, model: Any, batch_tokens: int | None) -> None:
        super().__init__(model, "forward pass")
        self.inner, self.batch_tokens = inner, batch_tokens
        self.name, self.precision, self.signature = inner.name, inner.precision, inner.signature
        self.skips_padding, self.on_accelerator = inner.skips_padding, inner.on_accelerator
        self.is_asynchronous, self.takes_any_shape = inner.is_asynchronous, inner.takes_any_shape
        self.max_rows, self.max_tokens = inner.max_rows, inner.max_tokens

    def run(self, batch: Arrays) -> Arrays:
        if self.is_current():
            return self.run_unchecked(self.inner.run, batch)
        return TorchEngine(self.model, self.signature).run(batch)

    def run_rows(self, rows: Sequence[Arrays]) -> list[Arrays]:
        if self.is_current():
            return sharing.run_rows(self, rows)
        sharing.report_change()
        return TorchEngine(self.model, self.signature).run_rows(rows)

    def start_rows(self, rows: Sequence[Arrays]) -> Pending[list[Arrays]]:
        if self.is_asynchronous and not sharing.this_thread.sharer and self.is_current():
            return self.run_unchecked(self.inner.start_rows, rows)
        return super().start_rows(rows)

    def run_unchecked(self, run: Callable[[Any], Any], inputs: Any) -> Any:
        """Call a method of `inner`, for one who has just seen that the model is unchanged."""
        with self._lock:  # OpenVINO takes one call at a time
            outputs = run(inputs)
            if self.watch and self.on_accelerator:
                self.watch.accept_own_changes()
        self.note_use()
        return outputs

    def note_use(self) -> None:
        record.note(EngineUse(self.inner.name, self.inner.precision))

    def __str__(self) -> str:
        return str(self.inner)
