"""A PyTorch model's forward pass, replayed from CUDA graphs of a few shapes.

A small encoder on a GPU spends most of its time waiting for Python to launch its kernels. A graph launches them all at
once. A batch is padded to the smallest shape that holds it, and one that fits none runs eagerly.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sagemaker_hf_inference.engines.backends import cuda
from sagemaker_hf_inference.engines.backends.eager import TorchEngine
from sagemaker_hf_inference.engines.backends.fixed_shape import Shape, pad_to, shape_of, trim_to
from sagemaker_hf_inference.engines.base import Arrays, Engine, Pending, split, stack
from sagemaker_hf_inference.engines.lookups import check_ids, table_sizes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Graph:
    inputs: dict[str, Any]  # the tensors that a replay reads
    capture: cuda.Capture


class CudaGraphEngine(Engine):
    name = "cuda-graphs"
    on_accelerator = is_asynchronous = takes_any_shape = True

    def __init__(self, model: Any, eager: TorchEngine, graphs: dict[Shape, Graph], *, may_move: bool) -> None:
        """`graphs` go from the smallest to the largest. `may_move` says whether a script can reach the weights."""
        self.signature, self.precision, self.graphs = eager.signature, eager.precision, graphs
        self._eager = eager
        self._device = model.device
        self._table_sizes = table_sizes(model.config)
        self._weights = [(one, one.detach()) for one in (*model.parameters(), *model.buffers())] if may_move else []
        self._stream: Any = None  # of the last replay

    def run(self, batch: Arrays) -> Arrays:
        return self._start(batch).result()

    def start_rows(self, rows: Sequence[Arrays]) -> Pending[list[Arrays]]:
        return self._start(stack(rows, self.signature)).then(partial(split, rows=rows, signature=self.signature))

    def _start(self, batch: Arrays) -> Pending[Arrays]:
        import torch

        if (shape := self._shape_for(batch)) is None:
            return self._eager.start(batch)
        check_ids(batch, self._table_sizes)  # nothing can be checked inside a graph
        graph, stream = self.graphs[shape], torch.cuda.current_stream(self._device)
        if self._stream is not None and stream != self._stream:  # a script may have streams of its own
            stream.wait_stream(self._stream)
        self._stream = stream
        with torch.inference_mode():
            for name, values in pad_to(batch, shape, self.signature).items():
                cuda.upload(values, graph.inputs[name])
            graph.capture.replay()
            return cuda.download(trim_to(graph.capture.outputs, shape_of(batch), self.signature), self._device)

    def _shape_for(self, batch: Arrays) -> Shape | None:
        """The smallest captured shape that holds a batch. Drops all graphs once a script has moved the weights."""
        if self.graphs and not all(weight.is_set_to(alias) for weight, alias in self._weights):
            logger.warning("The script has moved the model's weights, so it runs without CUDA graphs from now on")
            self.name, self.graphs, self._weights = self._eager.name, {}, []
        if any(batch[name].shape[1:] != shape for name, shape in self.signature.shapes.items()):
            return None
        rows, tokens = shape_of(batch)
        return next((shape for shape in self.graphs if rows <= shape[0] and tokens <= shape[1]), None)

    def __str__(self) -> str:
        return f"{super().__str__()}, {len(self.graphs)} shapes"
