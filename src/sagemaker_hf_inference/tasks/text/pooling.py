"""From a text's token vectors to its embedding, as the files that sentence-transformers saves describe it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, length_of
from sagemaker_hf_inference.models.sentence_layout import Layout, Module

Vectors = NDArray[Any]
Step = Callable[[Vectors], Vectors]

# Each takes the vectors of the tokens that count, and their positions from 1.
_MODES: dict[str, Callable[[Vectors, Vectors], Vectors]] = {
    "cls": lambda tokens, _: tokens[0],
    "max": lambda tokens, _: tokens.max(axis=0),
    "mean": lambda tokens, _: tokens.mean(axis=0),
    "mean_sqrt_len_tokens": lambda tokens, _: tokens.sum(axis=0) / len(tokens) ** 0.5,
    "weightedmean": lambda tokens, positions: positions @ tokens / positions.sum(),
    "lasttoken": lambda tokens, _: tokens[-1],
}
_WEIGHT, _BIAS = "linear.weight", "linear.bias"
_ROUNDING = 1e-3  # of a real change; a mixture of experts rounds differently in another batch
_ACTIVATIONS: dict[str, Step] = {"Identity": lambda x: x, "Tanh": np.tanh, "ReLU": lambda x: np.maximum(x, 0)}


class PoolingConfig:
    """How token vectors become an embedding."""

    def __init__(self, layout: Layout, mode: str) -> None:
        """`layout` must have no obstacle. `mode` is the pooling for a folder that names none."""
        self.dimensions: int | None = layout.settings.get("truncate_dim")
        self.pools_prompt = True
        self._modes = [mode]
        self._steps: list[Step] = []
        for module in layout.modules[1:]:
            self._add(module)

    def _add(self, module: Module) -> None:
        config = module.config
        if module.kind == "Pooling":
            if not config:
                raise StartupError(f"{module.folder / 'config.json'} is missing. Copy the model with all its folders.")
            self._modes = module.pooling_modes
            self.pools_prompt = config.get("include_prompt", True)
        self._steps += steps_of(module)

    def embed(self, tokens: Vectors, skipped: int = 0, *, is_raw: bool = False) -> Vectors:
        skipped = min(skipped, len(tokens) - 1)
        positions = np.arange(skipped + 1, len(tokens) + 1, dtype=np.float32)
        vector = np.concatenate([_MODES[mode](tokens[skipped:], positions) for mode in self._modes])
        return after_steps(vector, self._steps, is_raw=is_raw)


def steps_of(module: Module) -> list[Step]:
    """What a module does to a vector, or to each of several."""
    if module.kind == "Dense":
        return [projection_in(module.folder), _ACTIVATIONS[module.activation]]
    return [normalized] if module.kind == "Normalize" else []


def after_steps(vectors: Vectors, steps: list[Step], *, is_raw: bool) -> Vectors:
    """`is_raw` leaves out a normalization at the end."""
    for step in steps[:-1] if is_raw and steps[-1:] == [normalized] else steps:
        vectors = step(vectors)
    return vectors


def similarity(measure: str, source: Vectors, others: Vectors) -> Vectors:
    if measure in ("euclidean", "manhattan"):
        return -np.linalg.norm(others - source, ord=2 if measure == "euclidean" else 1, axis=-1)
    return normalized(others) @ normalized(source) if measure == "cosine" else others @ source


def is_causal(engine: Engine, row: Arrays) -> bool:
    """Whether no token sees those after it, so that only the last has read the whole text.

    It is tried, as no field of a configuration says so for every architecture.
    """
    half = length_of(row) // 2
    other = row | {TOKENS: np.concatenate([row[TOKENS][:half], np.full_like(row[TOKENS][half:], row[TOKENS][1])])}
    one, another = (engine.run_rows([given])[0][engine.signature.outputs[0]] for given in (row, other))
    change = np.abs(one - another)
    return bool(change[:half].max() < _ROUNDING * change[half:].max())


def normalized(vectors: Vectors) -> Vectors:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def projection_in(folder: Path) -> Step:
    """The layer named "linear" among a folder's weights."""
    files = sorted(folder.glob("model*.safetensors")) or folder.glob("pytorch_model*.bin")
    arrays = {name: values for file in files for name, values in _linear_in(file).items()}
    if _WEIGHT not in arrays:
        raise StartupError(f"{folder} lacks {_WEIGHT}, which projects the vectors. Copy all the model's files.")
    weight, bias = arrays[_WEIGHT].T, arrays.get(_BIAS, 0)
    return lambda vectors: vectors @ weight + bias


def _linear_in(file: Path) -> Arrays:
    """torch is imported only for a pickle or for bf16, since an optimized folder may do without it."""
    from safetensors import safe_open

    if file.suffix == ".bin":
        import torch

        tensors = torch.load(file, "cpu", weights_only=True)
        return {name: tensors[name].float().numpy() for name in {_WEIGHT, _BIAS} & tensors.keys()}
    with safe_open(file, "np") as stored:
        names = {_WEIGHT, _BIAS} & {*stored.keys()}
        if all(stored.get_slice(name).get_dtype() != "BF16" for name in names):
            return {name: stored.get_tensor(name).astype(np.float32) for name in names}
    with safe_open(file, "pt") as stored:
        return {name: stored.get_tensor(name).float().numpy() for name in names}
