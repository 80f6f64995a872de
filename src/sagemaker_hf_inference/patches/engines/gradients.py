"""Give an engine's outputs the place in autograd's graph that the original's would have.

Many scripts leave gradients on, and few use them. So the original runs only once a backward pass needs it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

Outputs = Mapping[str, Any]
_HIDDEN, _POOLED = "last_hidden_state", "pooler_output"


@dataclass(frozen=True)
class OutputGraph:
    """How a model's outputs depend on its weights and on one another."""

    differentiable: list[str]  # the outputs that depend on weights, and on no other output
    weights: list[Any]
    pooler: Callable[[Any], Any] | None  # gives `pooler_output` from `last_hidden_state`

    @classmethod
    def of(cls, model: Any, outputs: Outputs) -> "OutputGraph | None":
        """Read the graph off the original's outputs. It is None unless they are independent, but for the pooler's."""
        nodes = {name: set(_nodes_behind(one)) for name, one in outputs.items() if one.requires_grad}
        links = {(name, to) for name in nodes for to in nodes if name != to and outputs[to].grad_fn in nodes[name]}
        pooler = None
        if links:
            pooler = getattr(model, "pooler", None)
            if links != {(_POOLED, _HIDDEN)} or not (
                pooler and torch.equal(pooler(outputs[_HIDDEN]), outputs[_POOLED])
            ):
                return None
            del nodes[_POOLED]
        return cls(list(nodes), [node.variable for node in set().union(*nodes.values()) if _is_leaf(node)], pooler)

    def attach(self, outputs: Outputs, original: Callable[[], Outputs]) -> dict[str, Any]:
        """`outputs`, as if torch had computed them."""

        def recompute() -> list[Any]:
            recomputed = original()
            return [recomputed[name] for name in self.differentiable]

        attached = dict(outputs)
        if self.differentiable:
            values = _Recomputed.apply(recompute, [outputs[name] for name in self.differentiable], *self.weights)
            attached |= zip(self.differentiable, values, strict=True)
        if self.pooler:
            attached[_POOLED] = self.pooler(attached[_HIDDEN])
        return attached


def _nodes_behind(tensor: Any) -> Iterator[Any]:
    seen, pending = {None}, [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            yield node


def _is_leaf(node: Any) -> bool:
    return hasattr(node, "variable")


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recompute: Callable[[], list[Any]], outputs: list[Any], *weights: Any) -> Any:
        context.recompute, context.weights = recompute, weights
        context.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        create_graph, device = torch.is_grad_enabled(), context.weights[0].device.type
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device, enabled=False):  # as at the call
            # Views, since a gradient that is taken by a weight itself would run that weight's hooks a second time.
            views = [weight.view_as(weight) for weight in context.weights]
            with _Replacing(context.weights, views):
                pairs = zip(context.recompute(), gradients, strict=True)
        used = [(output, gradient) for output, gradient in pairs if gradient is not None and output.requires_grad]
        found: Iterator[Any] = iter(())
        if used:
            outputs, given = zip(*used, strict=True)
            wanted = [view for view in views if view.requires_grad]
            found = iter(torch.autograd.grad(outputs, wanted, given, allow_unused=True, create_graph=create_graph))
        return None, None, *(next(found, None) if view.requires_grad else None for view in views)


class _Replacing(TorchFunctionMode):
    """Has this thread compute with other tensors in the place of some, without changing the model for other threads."""

    def __init__(self, tensors: Sequence[Any], replacements: Sequence[Any]) -> None:
        super().__init__()
        self._by_id = dict(zip(map(id, tensors), replacements, strict=True))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, lambda one: self._by_id.get(id(one), one), (args, kwargs or {}))
        return function(*args, **kwargs)
