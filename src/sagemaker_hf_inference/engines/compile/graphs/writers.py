"""The ways to get a graph from a model, best first."""

import contextlib
import io
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sagemaker_hf_inference.engines.backends.packed import Packing
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Signature, length_of, stack
from sagemaker_hf_inference.engines.compile.graphs import bert, deberta, modernbert
from sagemaker_hf_inference.engines.compile.graphs.builder import PackedGraph, Target, UnlistedError

_PACKED = {
    **dict.fromkeys(bert.MODEL_TYPES, bert.write_bert),
    "bart": bert.write_bart,
    "deberta-v2": deberta.write_deberta,
    "modernbert": modernbert.write_modernbert,
}
# Writes the graph at the path, and says how to pack its inputs unless it takes padded ones.
Writer = Callable[[Any, Signature, Sequence[Arrays], Path, Target], Packing | None]


def write_packed(model: Any, signature: Signature, samples: Sequence[Arrays], path: Path, target: Target) -> Packing:
    if model.config.model_type not in _PACKED or not type(model).__module__.startswith("transformers.models."):
        raise UnlistedError(type(model).__name__)
    graph = PackedGraph(path, model, target)
    packing = _PACKED[model.config.model_type](model, graph)
    packing.head = graph.head_layers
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


def export(
    model: Any, signature: Signature, samples: Sequence[Arrays], path: Path, target: Target, *, dynamo: bool = True
) -> None:
    """Export the model's own code. The exporter without `dynamo` is for control flow that the newer one refuses."""
    axes = {0: "rows", 1: "tokens"} if TOKENS in signature.inputs else {0: "rows"}
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _ in signature.inputs)
    dynamic = {"dynamic_shapes": (shapes,)} if dynamo else {"dynamic_axes": dict.fromkeys(signature.inputs, axes)}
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
            dynamo=dynamo,
            **dynamic,
        )


WRITERS: tuple[Writer, ...] = (write_packed, export, partial(export, dynamo=False))
