"""From a text's token vectors to its embedding, as the files that sentence-transformers saves describe it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.models.task_inference import read_json

Vectors = NDArray[Any]
Step = Callable[[Vectors], Vectors]

# Each takes the vectors of the tokens that count, and their positions from 1. Older files have a switch for each.
_MODES: dict[str, tuple[str, Callable[[Vectors, Vectors], Vectors]]] = {
    "cls": ("cls_token", lambda tokens, _: tokens[0]),
    "max": ("max_tokens", lambda tokens, _: tokens.max(axis=0)),
    "mean": ("mean_tokens", lambda tokens, _: tokens.mean(axis=0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda tokens, _: tokens.sum(axis=0) / len(tokens) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda tokens, positions: positions @ tokens / positions.sum()),
    "lasttoken": ("lasttoken", lambda tokens, _: tokens[-1]),
}
_ACTIVATIONS: dict[str, Step] = {"Identity": lambda x: x, "Tanh": np.tanh, "ReLU": lambda x: np.maximum(x, 0)}


class PoolingConfig:
    """How token vectors become an embedding. Without modules.json it is their mean, as in sentence-transformers."""

    def __init__(self, folder: Path) -> None:
        encoder = read_json(encoder_folder(folder) / "sentence_bert_config.json") or {}
        whole = read_json(folder / "config_sentence_transformers.json") or {}
        self.max_tokens: int | None = encoder.get("max_seq_length")
        self.lower_case = bool(encoder.get("do_lower_case"))
        self.prompts: dict[str, str] = whole.get("prompts") or {}
        self.default_prompt: str | None = whole.get("default_prompt_name")
        self.similarity: str = whole.get("similarity_fn_name") or "cosine"
        self.dimensions: int | None = whole.get("truncate_dim")
        self.pools_prompt = True
        self._modes = ["mean"]
        self._steps: list[Step] = []
        for kind, place in _modules(folder):
            self._add(kind, place)

    def _add(self, kind: str, place: Path) -> None:
        config = read_json(place / "config.json") or {}
        activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
        if kind == "Pooling":
            old = [mode for mode, (switch, _) in _MODES.items() if config.get(f"pooling_mode_{switch}")]
            modes = config.get("pooling_mode") or old or "mean"
            self._modes = [modes] if isinstance(modes, str) else modes
            self.pools_prompt = config.get("include_prompt", True)
        elif kind == "Normalize":
            self._steps.append(normalized)
        elif kind == "Dense" and activation in _ACTIVATIONS and not config.get("use_residual"):
            self._steps += [partial(_linear, _weights(place)), _ACTIVATIONS[activation]]
        elif kind != "Transformer":
            raise StartupError(
                f"The model has a {kind} module in a form that only sentence-transformers runs. Load it with that "
                "library in a load_fn, and call its encode in a predict_fn."
            )

    def embed(self, tokens: Vectors, skipped: int = 0) -> Vectors:
        skipped = min(skipped, len(tokens) - 1)
        positions = np.arange(skipped + 1, len(tokens) + 1, dtype=np.float32)
        vector = np.concatenate([_MODES[mode][1](tokens[skipped:], positions) for mode in self._modes])
        for step in self._steps:
            vector = step(vector)
        return vector

    def similarities(self, source: Vectors, others: Vectors) -> Vectors:
        if self.similarity in ("euclidean", "manhattan"):
            return -np.linalg.norm(others - source, ord=2 if self.similarity == "euclidean" else 1, axis=-1)
        return normalized(others) @ normalized(source) if self.similarity == "cosine" else others @ source


def encoder_folder(folder: Path) -> Path:
    return next((place for kind, place in _modules(folder) if kind == "Transformer"), folder)


def normalized(vectors: Vectors) -> Vectors:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def _modules(folder: Path) -> list[tuple[str, Path]]:
    return [(one["type"].rpartition(".")[2], folder / one["path"]) for one in read_json(folder / "modules.json") or []]


def _linear(weights: dict[str, Vectors], vector: Vectors) -> Vectors:
    return weights["linear.weight"] @ vector + weights.get("linear.bias", 0)


def _weights(place: Path) -> dict[str, Vectors]:
    import torch
    from safetensors.torch import load_file

    safe = place / "model.safetensors"
    tensors = load_file(safe) if safe.exists() else torch.load(place / "pytorch_model.bin", "cpu", weights_only=True)
    return {name: tensor.float().numpy() for name, tensor in tensors.items()}
