"""Adapters on a packed graph: each text's low-rank matrices are its inputs, and their heads run here."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from sagemaker_hf_inference.core.settings import MIB
from sagemaker_hf_inference.engines.adapters.lora import Change
from sagemaker_hf_inference.engines.backends.packed import DOWN, HEAD_INPUT, UP, PackedEngine
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.checking.agreement import Agreement, compare

Changes = Mapping[str, Change]  # one adapter's, by path. The base has none

_MAX_INPUT_BYTES = 64 * MIB  # copying more takes longer than another forward pass
_ACTIVATIONS = {
    "": lambda values: values,
    "relu": functional.relu,
    "tanh": torch.tanh,
    "gelu": functional.gelu,
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh"], partial(functional.gelu, approximate="tanh")),
}
_TRIAL_ROWS = 4


class AdaptableGraph:
    def __init__(self, engine: PackedEngine, model: Any) -> None:
        self._engine = engine
        self._layers = {path: model.get_submodule(path) for paths in engine.switches.values() for path in paths}
        self._head = {path: (model.get_submodule(path), _ACTIVATIONS[name]) for path, name in engine.packing.head}

    def lacks(self, changes: Changes) -> list[str]:
        """The layers that an adapter changes in a way for which the graph has no input."""
        return [
            path for path, one in changes.items() if path not in self._head and (one.saved or path not in self._layers)
        ]

    def run(self, batch: Arrays, changes: Changes) -> Arrays:
        """A padded batch with one adapter."""
        return self._with_head(self._prepared([changes]).run(batch), changes)

    def run_rows(self, rows: Sequence[Arrays], each: Sequence[Changes]) -> list[Arrays]:
        is_same = all(one is each[0] for one in each)
        if not is_same and len(rows) * sum(self._padded_bytes(each)) > _MAX_INPUT_BYTES:
            order = sorted(
                range(len(rows)), key=lambda place: (sum(self._padded_bytes([each[place]])), id(each[place]))
            )
            halves = order[: len(order) // 2], order[len(order) // 2 :]
            outputs = (self.run_rows([rows[one] for one in half], [each[one] for one in half]) for half in halves)
            by_place = dict(zip(order, (own for half in outputs for own in half), strict=True))
            return [by_place[place] for place in range(len(rows))]
        return list(map(self._with_head, self._prepared(each[:1] if is_same else each).run_rows(rows), each))

    def _ranks(self, each: Sequence[Changes]) -> dict[str, int]:
        """The highest for each layer of the graph that any of the adapters changes."""
        ranks: dict[str, int] = {}
        for path, change in (pair for changes in each for pair in changes.items() if pair[0] in self._layers):
            ranks[path] = max(ranks.get(path, 0), change.down.shape[0])
        return ranks

    def _padded_bytes(self, each: Sequence[Changes]) -> Iterator[int]:
        for path, rank in self._ranks(each).items():
            yield 4 * rank * (self._layers[path].in_features + self._layers[path].out_features)

    def _prepared(self, each: Sequence[Changes]) -> PackedEngine:
        """The engine with the matrices of each text, or of all if there is one. Zeros fill up to the highest rank."""
        ranks, inputs = self._ranks(each), Arrays()
        for switch, paths in self._engine.switches.items():
            if ranks.keys().isdisjoint(paths):
                continue
            inputs[switch] = np.array(True)
            for path in paths:
                layer, changes = self._layers[path], [one.get(path) for one in each] if path in ranks else [None]
                rank = ranks.get(path, 1)
                inputs[path + DOWN] = _stacked([one and one.down for one in changes], rank, layer.in_features)
                inputs[path + UP] = _stacked([one and one.up for one in changes], rank, layer.out_features)
        return self._engine.with_inputs(inputs, gives_head_input=any(self._head.keys() & one.keys() for one in each))

    def _with_head(self, outputs: Arrays, changes: Changes) -> Arrays:
        features = outputs.pop(HEAD_INPUT, None)
        if self._head.keys().isdisjoint(changes):
            return outputs
        values = torch.from_numpy(features)
        with torch.no_grad():
            for path, (layer, activate) in self._head.items():
                values = values.to(layer.weight.dtype)
                values = activate(
                    changes[path].run(layer, layer.forward, values) if path in changes else layer.forward(values)
                )
        logits = values.float().numpy()
        own = (
            {"logits": logits}
            if "logits" in outputs
            else {"start_logits": logits[..., 0], "end_logits": logits[..., 1]}
        )
        return outputs | own

    def trial(self, original: Any, rows: Sequence[Arrays]) -> Agreement:
        """Compare with the `original` engine under a made-up adapter on every layer. It is for a compiler's child."""
        random, rows = torch.Generator().manual_seed(0), rows[:_TRIAL_ROWS]
        layers = self._layers | {path: one for path, (one, _) in self._head.items() if isinstance(one, torch.nn.Linear)}
        changes, hooks = {}, []
        for path, layer in layers.items():
            down, up = (torch.randn(2, size, generator=random) for size in (layer.in_features, layer.out_features))
            change = changes[path] = Change(down / 8, up * layer.weight.detach().std())
            hooks.append(
                layer.register_forward_hook(lambda _, given, out, own=change: out + own.update(given[0], "cpu"))
            )
        try:
            expected = original.run_each(rows)
        finally:
            for hook in hooks:
                hook.remove()
        mixed = self.run_rows([rows[0], *rows], [{}, *[changes] * len(rows)])
        return compare([*original.run_each(rows[:1]), *expected], mixed)


def _stacked(matrices: Sequence[Any], rank: int, width: int) -> Any:
    """With NumPy, as torch's threads would go on spinning on the cores that the graph needs next."""
    if len(matrices) == 1 and matrices[0] is not None:
        return matrices[0].numpy()[np.newaxis, np.newaxis]
    stacked = np.empty((len(matrices), 1, rank, width), np.float32)
    for own, matrix in zip(stacked[:, 0], matrices, strict=True):
        filled = 0 if matrix is None else matrix.shape[0]
        own[:filled] = 0 if matrix is None else matrix.numpy()
        own[filled:] = 0
    return stacked
