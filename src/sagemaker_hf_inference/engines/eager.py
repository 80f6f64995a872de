"""The model's own forward pass as an engine: the fallback, and the original that other engines are checked against."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sagemaker_hf_inference.engines.agreement import compare
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, Signature, length_of

_PRECISIONS = {"torch.float16": "half", "torch.bfloat16": "half"}


class TorchEngine(Engine):
    name = "torch"

    def __init__(self, model: Any, signature: Signature) -> None:
        self.signature = signature
        self.precision = _PRECISIONS.get(str(model.dtype), "fp32")
        self.on_accelerator = model.device.type != "cpu"
        self._model = model
        self._keywords = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}

    def forward(self, batch: Arrays) -> Any:
        import torch

        device, dtype = self._model.device, self._model.dtype
        tensors = {
            name: torch.from_numpy(values).to(device, dtype if values.dtype.kind == "f" else None)
            for name, values in batch.items()
        }
        with torch.no_grad():
            return self._model(**tensors, **self._keywords)

    def run(self, batch: Arrays) -> Arrays:
        outputs = self.forward(batch)
        return {name: outputs[name].float().cpu().numpy() for name in self.signature.outputs}


class TensorFlowEngine(Engine):
    name = "tensorflow"
    precision = "fp32"

    def __init__(self, model: Any, signature: Signature) -> None:
        self.signature = signature
        self._model = model

    def forward(self, batch: Arrays) -> Any:
        return self._model(**batch, training=False)

    def run(self, batch: Arrays) -> Arrays:
        outputs = self.forward(batch)
        return {name: outputs[name].numpy() for name in self.signature.outputs}


def is_torch(model: Any) -> bool:
    return hasattr(model, "named_parameters")


def eager_engine(model: Any, samples: Sequence[Arrays]) -> Engine:
    """Learn the model's signature by running it on the shortest of `samples` and on a longer one."""
    by_length = sorted(samples, key=length_of)
    short = by_length[0]
    longer = next((row for row in by_length if length_of(row) > length_of(short) + 2), by_length[-1])
    accepted = inspect.signature(model.forward if is_torch(model) else model.call).parameters
    inputs = [name for name in short if name in accepted] or list(short)
    signature = Signature(inputs, [], pad_id=getattr(model.config, "pad_token_id", None) or 0)
    engine = TorchEngine(model, signature) if is_torch(model) else TensorFlowEngine(model, signature)

    first, second = (engine.forward({name: row[name][np.newaxis] for name in inputs}) for row in (short, longer))
    if not isinstance(first, Mapping):
        raise TypeError(f"{type(model).__name__} returns a {type(first).__name__}, not named outputs")
    signature.output_class = f"{type(first).__module__}:{type(first).__qualname__}"
    signature.outputs = [name for name, value in first.items() if getattr(value, "ndim", 0) and len(value) == 1]
    if TOKENS in short:
        signature.per_token = [name for name in signature.outputs if first[name].shape != second[name].shape]
    else:
        signature.shapes = {name: short[name].shape for name in inputs}

    alone = engine.run_rows([short])
    if not _keeps_answer(engine, alone, [short, longer]):
        signature.batching = "equal" if _keeps_answer(engine, alone, [short, short]) else "none"
    return engine


def _keeps_answer(engine: Engine, alone: list[Arrays], batch: list[Arrays]) -> bool:
    try:
        return compare(alone, engine.run_rows(batch)[:1]).holds_for(engine.precision)
    except Exception:  # models refuse batches in many ways, as when they have no padding token
        return False
