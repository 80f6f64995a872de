"""An adapter in memory: what it changes in which of a model's layers."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary


@dataclass(eq=False)
class Change:
    """To one layer: a low-rank update of its output, tensors that replace its own, or both."""

    down: Any = None  # [rank, inputs], in fp32 as peft has it whatever the base's precision
    up: Any = None  # [rank, outputs], scaled
    saved: dict[str, Any] = field(default_factory=dict)

    @property
    def tensors(self) -> list[Any]:
        return [*self.saved.values(), *([] if self.down is None else [self.down, self.up])]

    def run(self, layer: Any, call: Callable[..., Any], inputs: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """The layer's output with this change. `call` gives it without."""
        if not self.saved:
            output = call(inputs, *arguments, **keywords)
        else:  # on a shallow copy, as other threads may be using the layer
            twin = object.__new__(type(layer))
            self.saved = {name: own.to(layer._parameters[name]) for name, own in self.saved.items()}
            vars(twin).update(vars(layer), _parameters=layer._parameters | self.saved)
            output = type(layer).forward(twin, inputs.to(layer.weight.device), *arguments, **keywords)
        return output if self.down is None else (output + self.update(inputs, output.device)).to(output.dtype)

    def update(self, inputs: Any, device: Any) -> Any:
        self.down, self.up = self.down.to(device), self.up.to(device)  # for good, at the first call on a GPU
        return inputs.to(self.down) @ self.down.T @ self.up


class Lora:
    """It holds layers and models weakly, since a script may drop any."""

    def __init__(self, name: str, version: Hashable) -> None:
        """`version` is the same whenever the same weights are loaded."""
        self.name, self.version = name, version
        self.bytes = 0  # that it takes in memory
        self.changes: WeakKeyDictionary[Any, Change] = WeakKeyDictionary()  # by layer
        # For each model that it is on, what takes the place of its config's labels.
        self.labels: WeakKeyDictionary[Any, Mapping[str, Any]] = WeakKeyDictionary()
        self._by_path: WeakKeyDictionary[Any, dict[str, Change]] = WeakKeyDictionary()

    def put_on(self, model: Any, changes: Mapping[Any, Change], labels: Mapping[str, Any]) -> None:
        self.changes.update(changes)
        self.labels[model] = labels
        self._by_path.clear()

    def changes_in(self, model: Any) -> dict[str, Change]:
        """By their layers' paths in a model, which may be a part of the one that it is on, or hold that."""
        if (found := self._by_path.get(model)) is None:
            found = {path: self.changes[layer] for path, layer in model.named_modules() if layer in self.changes}
            self._by_path[model] = found
        return found

    def labels_for(self, config: Any) -> Mapping[str, Any]:
        return next((labels for model, labels in self.labels.items() if model.config is config), {})
