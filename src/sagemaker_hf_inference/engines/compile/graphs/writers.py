"""The ways to get a graph from a model, best first."""

import contextlib
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from sagemaker_hf_inference.engines.backends.onnx import Packing
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Signature, length_of, stack
from sagemaker_hf_inference.engines.compile.graphs import bart, deberta, encoders, modernbert
from sagemaker_hf_inference.engines.compile.graphs.builder import GraphBuilder, UnlistedError

_FAMILIES = (encoders, bart, deberta, modernbert)
# Writes the graph at the path, and says how to pack its inputs unless it takes padded ones.
Writer = Callable[[Any, Signature, Sequence[Arrays], Path], Packing | None]


def write_packed(model: Any, signature: Signature, samples: Sequence[Arrays], path: Path) -> Packing:
    family = next((family for family in _FAMILIES if model.config.model_type in family.MODEL_TYPES), None)
    if family is None or not type(model).__module__.startswith("transformers.models."):
        raise UnlistedError(type(model).__name__)
    graph = GraphBuilder(path)
    packing = family.write(model, graph)
    graph.save()
    return packing


class _Positional(torch.nn.Module):
    def __init__(self, model: Any, signature: Signature) -> None:
        super().__init__()
        self.model = model
        self.signature = signature

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        outputs = self.model(**dict(zip(self.signature.inputs, tensors, strict=True)))
        return tuple(outputs[name] for name in self.signature.outputs)


def export(model: Any, signature: Signature, samples: Sequence[Arrays], path: Path) -> None:
    axes = {0: torch.export.Dim.DYNAMIC} | ({1: torch.export.Dim.DYNAMIC} if TOKENS in signature.inputs else {})
    _export(model, signature, samples, path, dynamo=True, dynamic_shapes=(tuple(axes for _ in signature.inputs),))


def trace(model: Any, signature: Signature, samples: Sequence[Arrays], path: Path) -> None:
    """The older exporter, for models whose control flow the newer one refuses."""
    axes = {0: "rows", 1: "tokens"} if TOKENS in signature.inputs else {0: "rows"}
    _export(model, signature, samples, path, dynamo=False, dynamic_axes=dict.fromkeys(signature.inputs, axes))


def _export(model: Any, signature: Signature, samples: Sequence[Arrays], path: Path, **how: Any) -> None:
    # Rows of unequal length, or the exporter would leave out the mask as having no effect.
    rows = sorted(samples, key=length_of)[1:6:2]
    example = tuple(torch.from_numpy(values) for values in stack(rows, signature).values())
    model.config.use_cache = False
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        torch.onnx.export(
            _Positional(model, signature).eval(),
            example,
            str(path),
            input_names=signature.inputs,
            output_names=signature.outputs,
            opset_version=18,
            **how,
        )


WRITERS: tuple[Writer, ...] = (write_packed, export, trace)
