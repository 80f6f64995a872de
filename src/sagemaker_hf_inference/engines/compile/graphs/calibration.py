"""See what values a graph's products get on typical inputs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from sagemaker_hf_inference.engines.backends.onnx import OnnxRuntimeSession, Session
from sagemaker_hf_inference.engines.base import Arrays

_TOKENS_KEPT = 48  # of each batch


class Activations:
    """Of one tensor: the extremes of each channel, and some whole tokens."""

    def __init__(self) -> None:
        self.low: Any = np.float32(0)
        self.high: Any = np.float32(0)
        self.count = 0
        self._tokens: list[NDArray[Any]] = []

    def add(self, values: NDArray[Any]) -> None:
        tokens = values.reshape(-1, values.shape[-1])
        self.low, self.high = np.minimum(self.low, tokens.min(axis=0)), np.maximum(self.high, tokens.max(axis=0))
        self.count += len(tokens)
        self._tokens.append(tokens[np.random.default_rng(0).permutation(len(tokens))[:_TOKENS_KEPT]])

    @property
    def tokens(self) -> NDArray[Any]:
        return np.concatenate(self._tokens)

    @property
    def skew(self) -> float:
        """The largest value of all, against a typical token's largest."""
        return float(max(self.high.max(), -self.low.min()) / max(np.median(np.abs(self.tokens).max(axis=1)), 1e-12))


def calibrate(
    path: Path, names: list[str], threads: int, exercise: Callable[[Session], object]
) -> dict[str, Activations]:
    """The named tensors' values, while `exercise` runs inputs through the session that it is given."""
    model = onnx.load(path, load_external_data=False)
    known = {value.name for value in model.graph.output}
    seen = {name: Activations() for name in names}
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in seen if name not in known)
    onnx.save(model, path.with_name("watched.onnx"))

    class Watching(OnnxRuntimeSession):
        def run(self, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
            results = super().run(inputs, list({*outputs, *seen}))
            for name, activations in seen.items():
                activations.add(results[name])
            return {name: results[name] for name in outputs}

    exercise(Watching(path.with_name("watched.onnx"), "fp32", threads))
    return seen
