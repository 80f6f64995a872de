"""A model's own forward pass as an engine: the fallback, and the original that other engines are checked against."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from sagemaker_hf_inference.engines.backends import cuda
from sagemaker_hf_inference.engines.backends.tensorflow import TensorFlowEngine
from sagemaker_hf_inference.engines.base import (
    Arrays,
    Engine,
    Pending,
    Signature,
    UnusualModelError,
    first_line,
    length_of,
    signature_for,
    split,
    stack,
)
from sagemaker_hf_inference.engines.checking.probing import is_refusal, probe

_PRECISIONS = {"torch.float16": "half", "torch.bfloat16": "half"}


class TorchEngine(Engine):
    name = "torch"
    takes_any_shape = True

    def __init__(self, model: Any, signature: Signature, call: Callable[..., Any] | None = None) -> None:
        self.signature = signature
        self.precision = _PRECISIONS.get(str(model.dtype), "fp32")
        self.is_asynchronous = cuda.is_on_gpu(model)
        self.on_accelerator = self.is_asynchronous or model.device.type != "cpu"
        self._model = model
        self._call = call or model
        self._keywords = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}

    def forward(self, batch: Arrays) -> Any:
        """All that the model returns."""
        return self._called_with(self._on_device(batch))

    def outputs_for(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """The signature's outputs, for inputs that are on the device, where they stay."""
        outputs = self._called_with(tensors)
        return {name: outputs[name] for name in self.signature.outputs}

    def run(self, batch: Arrays) -> Arrays:
        return {name: one.float().cpu().numpy() for name, one in self.outputs_for(self._on_device(batch)).items()}

    def start(self, batch: Arrays) -> Pending[Arrays]:
        """Launch a batch's kernels on a GPU, which is then left to work through them."""
        return cuda.download(self.outputs_for(self._on_device(batch)), self._model.device)

    def start_rows(self, rows: Sequence[Arrays]) -> Pending[list[Arrays]]:
        if not self.is_asynchronous:
            return super().start_rows(rows)
        return self.start(stack(rows, self.signature)).then(partial(split, rows=rows, signature=self.signature))

    def _on_device(self, batch: Arrays) -> dict[str, Any]:
        import torch

        device = self._model.device
        return {name: torch.from_numpy(values).to(device) for name, values in batch.items()}

    def _called_with(self, tensors: dict[str, Any]) -> Any:
        import torch

        inputs = {name: one.to(self._model.dtype) if one.is_floating_point() else one for name, one in tensors.items()}
        with torch.no_grad():
            return self._call(**inputs, **self._keywords)


def is_torch(model: Any) -> bool:
    return hasattr(model, "named_parameters")


def is_fp32(model: Any) -> bool:
    return str(model.dtype) == "torch.float32"  # by name, so that torch need not be imported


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


def eager_engine(model: Any, samples: Sequence[Arrays]) -> Engine:
    """The model as an engine, with a signature found by running it. Raises UnusualModelError if that fails."""
    short = min(samples, key=length_of)
    accepted = inspect.signature(model.forward if is_torch(model) else model.call).parameters
    inputs = [name for name in short if name in accepted] or list(short)
    signature = signature_for(inputs, [], model.config)
    engine = TorchEngine(model, signature) if is_torch(model) else TensorFlowEngine(model, signature)
    try:
        outputs = engine.forward(stack([short], signature))
    except Exception as error:
        if not is_refusal(error):
            raise
        raise UnusualModelError(first_line(error)) from error
    if not isinstance(outputs, Mapping):
        raise UnusualModelError(f"{type(model).__name__} returns a {type(outputs).__name__}, not named outputs")
    signature.output_class = f"{type(outputs).__module__}:{type(outputs).__qualname__}"
    signature.outputs = [name for name, value in outputs.items() if getattr(value, "ndim", 0) and len(value) == 1]
    others = outputs.keys() - {*signature.outputs, "past_key_values"}
    signature.is_complete = not others and all("float" in str(outputs[name].dtype) for name in signature.outputs)
    probe(engine, samples)
    return engine
