"""Put an engine in the place of a torch model's `forward`. A call that it cannot honour runs on the original."""

import functools
import importlib
import inspect
from typing import Any

import numpy as np

from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, default_input

# With these values the arguments ask for nothing beyond the usual outputs.
_DEFAULT_KEYWORDS = {"return_dict": True, "use_cache": False, "output_attentions": False, "output_hidden_states": False}
_OPTIONAL_INPUTS = ("attention_mask", "token_type_ids")


def engine_of(model: Any) -> Engine | None:
    """The engine that runs the model's usual calls, if it has one and is still the model that was compiled."""
    adapter = getattr(getattr(model, "forward", None), "adapter", None)
    return adapter.engine if isinstance(adapter, _Adapter) and adapter.is_current() else None


def install(model: Any, engine: Engine) -> None:
    adapter, original = _Adapter(model, engine), model.forward

    @functools.wraps(original)  # pipelines read its signature
    def forward(*arguments: Any, **keywords: Any) -> Any:
        batch = adapter.batch_for(arguments, keywords)
        return original(*arguments, **keywords) if batch is None else adapter.run(batch)

    forward.adapter = adapter  # type: ignore[attr-defined]
    model.forward = forward


class _Adapter:
    def __init__(self, model: Any, engine: Engine) -> None:
        self.engine = engine
        self._model = model
        self._names = list(inspect.signature(model.forward).parameters)
        self._modules = list(model.modules())[1:]  # hooks on the model itself run around any forward
        self._weights = [weight for weight in model.parameters() if not weight.is_inference()]
        self._state = self._current_state()
        module, _, name = engine.signature.output_class.partition(":")
        self._output_class = getattr(importlib.import_module(module), name, dict)

    def _current_state(self) -> tuple[Any, ...]:
        # torch counts the changes to each tensor, as load_state_dict and merged adapters make them.
        return sum(weight._version for weight in self._weights), self._weights[0].device, self._weights[0].dtype

    def is_current(self) -> bool:
        config = self._model.config
        if self._model.training or config.output_attentions or config.output_hidden_states or not config.return_dict:
            return False
        hooks = (hook for m in self._modules for hook in (*m._forward_hooks.values(), *m._forward_pre_hooks.values()))
        # transformers leaves hooks of its own behind once it has been asked for hidden states.
        is_watched = any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
        return not is_watched and self._current_state() == self._state

    def batch_for(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Arrays | None:
        import torch

        given = dict(zip(self._names, arguments, strict=False)) | keywords
        given = {
            name: value
            for name, value in given.items()
            if value is not None and value is not _DEFAULT_KEYWORDS.get(name)
        }
        if "token_type_ids" not in self._names:  # tokenizers give it even to models that ignore it
            given.pop("token_type_ids", None)
        inputs = self.engine.signature.inputs
        required = {name for name in inputs if name not in _OPTIONAL_INPUTS}
        if not required <= given.keys() <= set(inputs) or not self.is_current():
            return None
        if not all(
            isinstance(value, torch.Tensor) and value.is_cpu and not value.requires_grad for value in given.values()
        ):
            return None
        if TOKENS not in given:
            batch = {name: value.float().numpy() for name, value in given.items()}
            return (
                batch
                if all(values.shape[1:] == self.engine.signature.shapes[name] for name, values in batch.items())
                else None
            )
        batch = {name: value.long().numpy() for name, value in given.items()}
        batch |= {name: default_input(name, batch[TOKENS]) for name in inputs if name not in batch}
        return batch if self._fits(batch) else None

    def _fits(self, batch: Arrays) -> bool:
        """Whether a batch is ordinary. Any other is left to the original, which has the better error for it."""
        ids, mask, config = batch[TOKENS], batch.get("attention_mask"), self._model.config
        if ids.ndim != 2 or not ids.size or any(values.shape != ids.shape for values in batch.values()):
            return False
        if (
            ids.min() < 0
            or ids.max() >= config.vocab_size
            or ids.shape[1] > getattr(config, "max_position_embeddings", np.inf)
        ):
            return False
        return mask is None or bool(mask.any(axis=1).all())

    def run(self, batch: Arrays) -> Any:
        import torch

        outputs = self.engine.run(batch)
        return self._output_class(
            **{name: torch.from_numpy(values).to(self._state[2]) for name, values in outputs.items()}
        )
