"""Encoders of text and pictures on Inferentia 2, through optimum-neuron. No part of this has run on the hardware."""

import importlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import MissingExtraError
from sagemaker_hf_inference.engines.backends.fixed_shape import FixedShapeEngine
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, signature_for

POOLED = "sentence_embedding"  # the output of a graph that has sentence-transformers' own pooling in it
_NAMES_IN_POOLED_GRAPHS = {"last_hidden_state": "token_embeddings"}


@dataclass(frozen=True)
class Head:
    name: str  # the end of its class's, in optimum-neuron and in transformers' Auto classes
    outputs: tuple[str, ...] = ("logits",)
    is_per_token: bool = False


# The pipelines whose forward pass becomes an engine.
HEADS = {
    "text-classification": Head("ForSequenceClassification"),
    "zero-shot-classification": Head("ForSequenceClassification"),
    "token-classification": Head("ForTokenClassification", is_per_token=True),
    "fill-mask": Head("ForMaskedLM", is_per_token=True),
    "question-answering": Head("ForQuestionAnswering", ("start_logits", "end_logits"), is_per_token=True),
    "feature-extraction": Head("ForFeatureExtraction", ("last_hidden_state",), is_per_token=True),
    "image-classification": Head("ForImageClassification"),
    "image-segmentation": Head("ForSemanticSegmentation"),
}


def is_compiled(folder: Path) -> bool:
    """Whether a folder holds a model compiled for Neuron. Decoders have no .neuron file."""
    return any(folder.glob("*.neuron")) or (folder / "neuron_config.json").exists()


def sdk() -> Any:
    try:
        return importlib.import_module("optimum.neuron")
    except ImportError:
        raise MissingExtraError("A model on Inferentia 2", "neuron") from None


def engine_for(model: Any, head: Head) -> Engine:
    """The engine over one of optimum-neuron's traced models."""
    shapes = model.input_static_shapes  # it passes on whatever it is given, so only these inputs may be
    is_pooled = model.library_name == "sentence_transformers"
    outputs = [*head.outputs, POOLED] if is_pooled else list(head.outputs)
    signature = signature_for(list(shapes), outputs, model.config)
    signature.per_token = list(head.outputs) if head.is_per_token else []
    if TOKENS not in shapes:
        signature.shapes = {name: tuple(shape[1:]) for name, shape in shapes.items()}
    names = {name: _NAMES_IN_POOLED_GRAPHS.get(name, name) if is_pooled else name for name in signature.outputs}
    rows, tokens = shapes.get(TOKENS) or (next(iter(shapes.values()))[0], 0)
    return FixedShapeEngine("neuron", precision_of(model), partial(_forward, model, names), signature, (rows, tokens))


def precision_of(model: Any) -> str:
    stored = model.config.neuron
    is_cast = stored.get("auto_cast") not in (None, "none") or stored.get("float_dtype", "fp32") != "fp32"
    return "half" if is_cast else "fp32"


def _forward(model: Any, names: dict[str, str], batch: Arrays) -> Arrays:
    import torch

    inputs = {name: torch.from_numpy(values) for name, values in batch.items()}
    if dtype := {"bf16": torch.bfloat16, "fp16": torch.float16}.get(model.config.neuron.get("float_dtype")):
        inputs = {name: one.to(dtype) if one.is_floating_point() else one for name, one in inputs.items()}
    outputs = model(**inputs)
    return {ours: outputs[theirs].detach().float().numpy() for ours, theirs in names.items()}
