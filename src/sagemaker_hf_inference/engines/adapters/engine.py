"""An engine for a model with adapters. One that its compiled graph cannot take exactly runs on torch."""

import logging
from collections.abc import Hashable, Sequence
from typing import Any

from sagemaker_hf_inference.core.logs import listed
from sagemaker_hf_inference.core.messages import EngineUse
from sagemaker_hf_inference.engines.adapters import selection
from sagemaker_hf_inference.engines.adapters.lora import Lora
from sagemaker_hf_inference.engines.adapters.mixing import AdaptedRow, adapter_of, start_in_groups
from sagemaker_hf_inference.engines.adapters.selection import using
from sagemaker_hf_inference.engines.backends.eager import TorchEngine
from sagemaker_hf_inference.engines.backends.packed import PackedEngine
from sagemaker_hf_inference.engines.base import Arrays, Engine, Pending, first_line, length_of
from sagemaker_hf_inference.engines.batching import run_all
from sagemaker_hf_inference.engines.checking.agreement import compare

logger = logging.getLogger(__name__)

_CHECKED_ROWS = 32  # the shortest samples. Requests wait while an adapter is checked on them
_MAX_VERDICTS = 100_000


class AdaptedEngine(Engine):
    def __init__(self, inner: Engine, model: Any, samples: Sequence[Arrays]) -> None:
        """Make it before an engine has taken the place of the model's `forward`."""
        from sagemaker_hf_inference.engines.adapters.graph import AdaptableGraph  # it imports torch

        self.imitate(inner)
        self._inner, self._model, self._torch = inner, model, TorchEngine(model, inner.signature, model.forward)
        self._graph = AdaptableGraph(inner, model) if isinstance(inner, PackedEngine) and inner.switches else None
        self._samples = sorted(samples, key=length_of)[:_CHECKED_ROWS]
        self._obstacles: dict[Hashable, str | None] = {}

    def use_for(self, adapter: Lora) -> EngineUse:
        if obstacle := self._obstacle(adapter):
            return EngineUse(self._torch.name, self._torch.precision, obstacle)
        return EngineUse(self.name, self.precision)

    def run(self, batch: Arrays) -> Arrays:
        adapter = selection.current().adapter_on(self._model)
        if adapter and self._graph and not self._obstacle(adapter):
            return self._graph.run(batch, adapter.changes_in(self._model))
        with using(adapter):
            return (self._torch if adapter else self._inner).run(batch)

    def run_rows(self, rows: Sequence[Arrays]) -> list[Arrays]:
        return self.start_rows(rows).result()

    def start_rows(self, rows: Sequence[Arrays]) -> Pending[list[Arrays]]:
        if not isinstance(rows[0], AdaptedRow):
            adapter = selection.current().adapter_on(self._model)
            rows = [AdaptedRow(row, adapter) for row in rows]
        on_torch = [bool(one and self._obstacle(one)) for one in map(adapter_of, rows)]
        # Where CUDA graphs take only the base's rows, one pass for all is quicker than two.
        return start_in_groups(rows, [any(on_torch)] * len(rows) if self.on_accelerator else on_torch, self._start)

    def _start(self, is_on_torch: bool, rows: Sequence[Arrays]) -> Pending[list[Arrays]]:
        if is_on_torch:
            return self._torch.start_rows(rows)
        with using(None):
            if not (self._graph and any(adapters := list(map(adapter_of, rows)))):
                return self._inner.start_rows(rows)
            return Pending.done(
                self._graph.run_rows(rows, [one.changes_in(self._model) if one else {} for one in adapters])
            )

    def _obstacle(self, adapter: Lora) -> str | None:
        """Why an adapter runs on torch, if it does. That is found at its first use."""
        if not self._graph:
            return f"this model's {self.name} engine takes no adapters"
        if adapter.version not in self._obstacles:
            if len(self._obstacles) >= _MAX_VERDICTS:
                self._obstacles.clear()
            self._obstacles[adapter.version] = obstacle = self._find_obstacle(adapter)
            if obstacle:
                logger.warning("The adapter %r runs on torch, which is slower, as %s", adapter.name, obstacle)
        return self._obstacles[adapter.version]

    def _find_obstacle(self, adapter: Lora) -> str | None:
        assert self._graph
        if paths := self._graph.lacks(changes := adapter.changes_in(self._model)):
            return f"the graph has no input for its {listed(paths)}"
        if self.precision == "fp32":  # which is exact, as the compiler has seen with a made-up adapter
            return None
        try:
            with using(adapter):
                expected = run_all(self._torch, self._samples)
            agreement = compare(expected, self._graph.run_rows(self._samples, [changes] * len(self._samples)))
        except Exception as error:  # torch may still take it, or has the error that its callers should get
            return f"checking it failed ({first_line(error)})"
        fault = agreement.risk_at("int8", reads_text=True) if self.precision == "int8" else None
        fault = fault if agreement.holds_for(self.precision) else str(agreement)
        return fault and f"{self.precision} would change its answers: {fault}"

    def __str__(self) -> str:
        return str(self._inner)
