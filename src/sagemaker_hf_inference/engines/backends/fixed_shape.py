"""Pad batches to a fixed shape, and the engine for a model that was compiled for only one, as on Inferentia."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sagemaker_hf_inference.core.errors import InputError
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, Signature

Shape = tuple[int, int]  # rows and tokens; pictures have no tokens


class FixedShapeEngine(Engine):
    on_accelerator = True

    def __init__(
        self,
        name: str,
        precision: str,
        forward: Callable[[Arrays], Arrays],
        signature: Signature,
        shape: Shape,
    ) -> None:
        """`shape` is the rows and tokens that `forward` takes."""
        self.name, self.precision, self.signature = name, precision, signature
        self.max_rows, self.max_tokens = shape[0], shape[1] or None
        self._shape = shape
        self._forward = forward

    def run(self, batch: Arrays) -> Arrays:
        rows, tokens = shape_of(batch)
        for name, shape in self.signature.shapes.items():
            if batch[name].shape[1:] != shape:
                raise InputError(f"The model was compiled for pictures of {shape}, and got {batch[name].shape[1:]}.")
        if tokens > self._shape[1]:
            raise InputError(
                f"The model was compiled for {self._shape[1]} tokens, and got {tokens}. Truncate the text."
            )
        step = self._shape[0]
        parts = [self._run({n: v[start : start + step] for n, v in batch.items()}) for start in range(0, rows, step)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _run(self, batch: Arrays) -> Arrays:
        outputs = self._forward(pad_to(batch, self._shape, self.signature))
        return trim_to(outputs, shape_of(batch), self.signature)

    def __str__(self) -> str:
        each = f"x {self.max_tokens} tokens" if self.max_tokens else "pictures"
        return f"{super().__str__()}, {self.max_rows} {each}"


def shape_of(batch: Arrays) -> Shape:
    return len(next(iter(batch.values()))), batch[TOKENS].shape[1] if TOKENS in batch else 0


def pad_to(batch: Arrays, shape: Shape, signature: Signature) -> Arrays:
    """A batch padded to `shape`: with padding tokens on the right, and copies of its last row below."""
    rows, tokens = shape_of(batch)
    padded = {}
    for name in signature.inputs:
        values = batch[name]
        if tokens:
            padded[name] = np.full(shape, signature.pad_id if name == TOKENS else 0, values.dtype)
            padded[name][:rows, :tokens] = values
        else:
            padded[name] = np.empty((shape[0], *values.shape[1:]), values.dtype)
            padded[name][:rows] = values
        padded[name][rows:] = padded[name][rows - 1]  # attention over nothing but padding can give NaN
    return padded


def trim_to(outputs: Mapping[str, Any], shape: Shape, signature: Signature) -> dict[str, Any]:
    """The part of a padded batch's outputs, arrays or tensors, that is for a batch of `shape`."""
    rows, tokens = shape
    return {
        name: outputs[name][:rows, :tokens] if name in signature.per_token else outputs[name][:rows]
        for name in signature.outputs
    }
