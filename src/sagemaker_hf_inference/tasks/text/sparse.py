"""Sparse vectors from a SPLADE model, with the numbers that sentence-transformers' SparseEncoder gives."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.tasks.base import Call
from sagemaker_hf_inference.tasks.batched import Item
from sagemaker_hf_inference.tasks.text.embedder import ROLES, Embedder, spend_numbers, tokenizing_in
from sagemaker_hf_inference.tasks.text.long_texts import combined
from sagemaker_hf_inference.tasks.text.pooling import Vectors, similarity


class SparseEmbeddings(Embedder):
    def prepare(self, options: EngineOptions) -> None:
        self._pooling = self.layout.modules[-1].config if self.layout.modules else {}
        super().prepare(options)

    def prompt_for(self, parameters: Mapping[str, Any]) -> str:
        """Both roles can be named, as in the library, even if the folder has no prompt for them."""
        if parameters.get("prompt") is None and parameters.get("prompt_name") in ROLES:
            return self.layout.prompts.get(parameters["prompt_name"], "")
        return super().prompt_for(parameters)

    def items_for(self, texts: list[Any], call: Call, role: str | None = None) -> Iterator[Item]:
        call = replace(call, parameters=call.parameters | {"prompt_name": call.parameters.get("prompt_name") or role})

        def finish(outputs: list[Arrays]) -> Arrays:
            windows = [self._weights(window[self.output]) for window in outputs]
            weights = combined(windows, call.parameters.get("long_text", ""))
            spend_numbers(call, 2 * len(indices := np.flatnonzero(weights)))
            return {"indices": indices, "values": weights[indices]}

        for text in texts:
            rows, truncated = self.rows_for(call, [text], tokenizing_in(call.parameters))
            yield Item(rows, finish, truncated)

    def _weights(self, logits: Vectors) -> Vectors:
        """Each word's weight in a text."""
        if self._pooling.get("pooling_strategy", "max") == "max":  # the rest keeps the order, so this can come first
            logits = logits.max(axis=0, keepdims=True)
        weights = np.log1p(np.maximum(logits, 0))
        weights = (np.log1p(weights) if self._pooling.get("activation_function") == "log1p_relu" else weights).sum(0)
        if most := self.layout.settings.get("max_active_dims"):
            weights[np.argsort(-weights)[most:]] = 0
        return weights

    def similarities(self, source: Arrays, others: list[Arrays]) -> list[float]:
        measure, dense = self.layout.settings.get("similarity_fn_name") or "dot", self._dense(source)
        return [float(similarity(measure, dense, self._dense(one))) for one in others]

    def _dense(self, vector: Arrays) -> Vectors:
        dense = np.zeros(int(self.count_outputs(self.output, 1)), np.float32)
        dense[vector["indices"]] = vector["values"]
        return dense
