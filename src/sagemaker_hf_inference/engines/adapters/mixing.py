"""Rows with different adapters in one forward pass on torch. The base's products are shared by all."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from sagemaker_hf_inference.engines.adapters import selection
from sagemaker_hf_inference.engines.adapters.lora import Lora
from sagemaker_hf_inference.engines.adapters.selection import Selection, selecting, using
from sagemaker_hf_inference.engines.base import Arrays, Pending

Start = Callable[[Sequence[Arrays]], Pending[list[Arrays]]]
Key = TypeVar("Key", bound=Hashable)

# Their layers' inputs have the rows on the first axis. In another model, an axis could have that size by chance.
_MIXABLE_TYPES = (
    *("albert", "bart", "bert", "camembert", "deberta-v2", "distilbert", "electra", "modernbert", "mpnet", "roberta"),
    *("xlm-roberta", "deit", "vit", "llama", "mistral", "qwen2", "qwen3"),
)
_PROBE_TOKENS = 7


class AdaptedRow(dict[str, Any]):
    """A row that knows its adapter, so that it can join other requests' rows."""

    def __init__(self, row: Arrays, adapter: Lora | None) -> None:
        super().__init__(row)
        self.adapter = adapter


class _CannotMixError(Exception):
    """A layer has got something other than the batch's rows, such as DeBERTa's table of distances."""


class Mixed(Selection):
    """An adapter for each row of a batch, or with `by_token` for each token of sequences that lie end to end."""

    def __init__(self, adapters: Sequence[Lora | None], *, by_token: bool = False) -> None:
        import torch

        super().__init__()
        self._count, self._by_token = len(adapters), by_token
        self._places = {one: torch.tensor(places) for one, places in _places_by(adapters).items() if one}

    def adapter_on(self, model: Any) -> Lora | None:
        raise _CannotMixError

    def run(self, layer: Any, call: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        import torch

        output = call(*arguments, **keywords)
        if not (changes := [(one.changes[layer], own) for one, own in self._places.items() if layer in one.changes]):
            return output
        if len(arguments) != 1 or keywords:
            raise _CannotMixError
        inputs, shape = arguments[0], output.shape
        if self._by_token:
            inputs, output = inputs.flatten(0, -2), output.flatten(0, -2)
        if len(inputs) != self._count:
            raise _CannotMixError
        for change, places in changes:
            if not change.saved:
                output[places] = (output[places] + change.update(inputs[places], output.device)).to(output.dtype)
                continue
            own = change.run(layer, call, inputs[places])
            if (more := own.shape[-1] - output.shape[-1]) > 0:  # labels
                output = torch.nn.functional.pad(output, (0, more))
            output[places, ..., : own.shape[-1]] = own
        return output.reshape(*shape[:-1], -1)


def mixed_by_token(adapters: Sequence[Lora | None]) -> Selection:
    """For a decoder's step in which each token has its adapter."""
    return Mixed(adapters, by_token=True) if len(set(adapters)) > 1 else Selection.of(adapters[0])


def layers_reading_each_token(decoder: Any) -> set[Any]:
    """Those in which adapters can be mixed by token. An expert or a head reads only some."""
    import torch

    counts: dict[Any, set[int]] = defaultdict(set)

    class Counting(Selection):
        def run(self, layer: Any, call: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            is_plain = len(arguments) == 1 and not keywords and torch.is_tensor(arguments[0])
            counts[layer].add(math.prod(arguments[0].shape[:-1]) if is_plain else 0)
            return call(*arguments, **keywords)

    with selecting(Counting()), torch.no_grad():
        decoder.base_model(torch.ones(1, _PROBE_TOKENS, dtype=torch.long, device=decoder.device), use_cache=False)
    experts = {layer for path, layer in decoder.named_modules() if "experts" in path}
    return {layer for layer, seen in counts.items() if seen == {_PROBE_TOKENS}} - experts


def with_current_adapter(rows: Sequence[Arrays], model: Any) -> Sequence[Arrays]:
    """Rows that are about to leave their request's context."""
    if not selection.under_way or isinstance(rows[0], AdaptedRow):
        return rows
    adapter = selection.current().adapter_on(model)
    return [AdaptedRow(row, adapter) for row in rows]


def adapter_of(row: Arrays) -> Lora | None:
    return row.adapter if isinstance(row, AdaptedRow) else None


def start_mixed(start: Start, rows: Sequence[Arrays], model: Any) -> Pending[list[Arrays]]:
    """Have `start` run rows on a torch model, each with its adapter: in one pass if it can, else in one for each."""

    def start_one(adapter: Lora | None, own: Sequence[Arrays]) -> Pending[list[Arrays]]:
        with using(adapter):
            return start(own)

    adapters = list(map(adapter_of, rows))
    is_stock = type(model).__module__.startswith("transformers.") and model.config.model_type in _MIXABLE_TYPES
    if is_stock and len(set(adapters)) > 1:
        try:
            with selecting(Mixed(adapters)):
                return start(rows).then(lambda outputs: _with_own_labels(outputs, adapters, model))
        except _CannotMixError:
            pass
    return start_in_groups(rows, adapters, start_one)


def start_in_groups(
    rows: Sequence[Arrays], keys: Sequence[Key], start: Callable[[Key, Sequence[Arrays]], Pending[list[Arrays]]]
) -> Pending[list[Arrays]]:
    """Start the rows of each key together, and give all outputs in the rows' order."""
    parts = [(places, start(key, [rows[place] for place in places])) for key, places in _places_by(keys).items()]

    def result() -> list[Arrays]:
        by_place = {place: own for places, part in parts for place, own in zip(places, part.result(), strict=True)}
        return [by_place[place] for place in range(len(rows))]

    return Pending(lambda: all(part.is_done() for _, part in parts), result)


def _with_own_labels(outputs: list[Arrays], adapters: Sequence[Lora | None], model: Any) -> list[Arrays]:
    """Cut each row's logits to its own labels, as a mixed batch is as wide as the widest head."""
    if "Classification" not in type(model).__name__:
        return outputs
    for own, adapter in zip(outputs, adapters, strict=True):
        with using(adapter):
            own["logits"] = own["logits"][..., : model.config.num_labels]
    return outputs


def _places_by(keys: Sequence[Key]) -> dict[Key, list[int]]:
    places = defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    return places
