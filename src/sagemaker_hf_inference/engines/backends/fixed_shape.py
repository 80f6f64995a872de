"""Engines for models that were compiled for one shape, as Inferentia needs."""

from collections.abc import Callable

import numpy as np

from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, Signature
from sagemaker_hf_inference.errors import InputError


class FixedShapeEngine(Engine):
    on_accelerator = True

    def __init__(
        self,
        name: str,
        precision: str,
        forward: Callable[[Arrays], Arrays],
        signature: Signature,
        shape: tuple[int, int],
    ) -> None:
        """`shape` is the rows and tokens that `forward` takes."""
        self.name, self.precision, self.signature = name, precision, signature
        self.max_rows, self.max_tokens = self._shape = shape
        self._forward = forward

    def run(self, batch: Arrays) -> Arrays:
        rows, tokens = batch[TOKENS].shape
        if tokens > self._shape[1]:
            raise InputError(
                f"The model was compiled for {self._shape[1]} tokens, and got {tokens}. Truncate the text."
            )
        step = self._shape[0]
        parts = [self._run({n: v[start : start + step] for n, v in batch.items()}) for start in range(0, rows, step)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _run(self, batch: Arrays) -> Arrays:
        rows, tokens = batch[TOKENS].shape
        padded = {}
        for name in self.signature.inputs:
            filler = self.signature.pad_id if name == TOKENS else 0
            wide = np.pad(batch[name], ((0, 0), (0, self._shape[1] - tokens)), constant_values=filler)
            # Spare rows repeat a real one: attention over nothing but padding can give NaN.
            padded[name] = np.pad(wide, ((0, self._shape[0] - rows), (0, 0)), mode="edge")
        outputs = self._forward(padded)
        return {
            name: outputs[name][:rows, :tokens] if name in self.signature.per_token else outputs[name][:rows]
            for name in self.signature.outputs
        }

    def __str__(self) -> str:
        return f"{super().__str__()}, {self.max_rows} x {self.max_tokens} tokens"
