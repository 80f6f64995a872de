"""A PyTorch model's own forward pass."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sagemaker_hf_inference.engines.base import Arrays, Engine, Signature

_PRECISIONS = {"torch.float16": "half", "torch.bfloat16": "half"}


class TorchEngine(Engine):
    name = "torch"

    def __init__(self, model: Any, signature: Signature, call: Callable[..., Any] | None = None) -> None:
        self.signature = signature
        self.precision = _PRECISIONS.get(str(model.dtype), "fp32")
        self.on_accelerator = model.device.type != "cpu"
        self._model, self._call = model, call or model
        self._keywords = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}

    def forward(self, batch: Arrays) -> Any:
        import torch

        device, dtype = self._model.device, self._model.dtype
        tensors = {
            name: torch.from_numpy(values).to(device, dtype if values.dtype.kind == "f" else None)
            for name, values in batch.items()
        }
        with torch.no_grad():
            return self._call(**tensors, **self._keywords)

    def run(self, batch: Arrays) -> Arrays:
        outputs = self.forward(batch)
        return {name: outputs[name].float().cpu().numpy() for name in self.signature.outputs}


def is_torch(model: Any) -> bool:
    return hasattr(model, "named_parameters")


def half_dtype(*, on_cpu: bool) -> Any:
    """The half precision for a model that is cast without a check: bf16 where there is that, as it cannot overflow."""
    import torch

    return torch.bfloat16 if on_cpu or torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Switch training off for a while, as a script may call `eval` only in its predict_fn."""
    training = [module for module in model.modules() if module.training]
    if training:
        model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
