"""Let a script differentiate an engine's outputs, by running the original once it does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


def with_gradients(outputs: dict[str, Any], original: Callable[[], Mapping[str, Any]], weights: Sequence[Any]) -> Any:
    """`outputs`, as if computed from `weights`. Many scripts leave gradients on, and few of those use them."""

    def recompute() -> list[Any]:
        recomputed = original()
        return [recomputed[name] for name in names]

    names = list(outputs)
    return dict(zip(names, _Recomputed.apply(recompute, list(outputs.values()), *weights), strict=True))


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recompute: Callable[[], list[Any]], outputs: list[Any], *weights: Any) -> Any:
        context.recompute, context.weights = recompute, weights
        context.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        with torch.enable_grad():
            pairs = zip(context.recompute(), gradients, strict=True)
        used = [(output, gradient) for output, gradient in pairs if gradient is not None and output.requires_grad]
        if not used:
            return (None,) * (2 + len(context.weights))
        outputs, given = zip(*used, strict=True)
        create_graph = torch.is_grad_enabled()
        of_weights = torch.autograd.grad(outputs, context.weights, given, allow_unused=True, create_graph=create_graph)
        return None, None, *of_weights
