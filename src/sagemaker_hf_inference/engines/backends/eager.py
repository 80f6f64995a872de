"""A model's own forward pass as an engine: the fallback, and the original that other engines are checked against."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from sagemaker_hf_inference.core.settings import MIB
from sagemaker_hf_inference.engines.adapters.mixing import AdaptedRow, start_mixed
from sagemaker_hf_inference.engines.base import (
    Arrays,
    CompileError,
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
from sagemaker_hf_inference.engines.checking.agreement import check
from sagemaker_hf_inference.engines.checking.probing import is_refusal, probe

_MAX_PINNED_BYTES = 64 * MIB  # for one output; torch keeps pinned memory for good


class TorchEngine(Engine):
    name = "torch"
    takes_any_shape = True

    def __init__(self, model: Any, signature: Signature, call: Callable[..., Any] | None = None) -> None:
        """`call` is called in the model's place, such as its `forward` from before an engine replaced that."""
        self.signature, self._model, self._call = signature, model, call or model
        self.precision = "half" if str(placed(model).dtype) in ("torch.float16", "torch.bfloat16") else "fp32"
        self.is_asynchronous = is_on_gpu(model)
        self.on_accelerator = self.is_asynchronous or placed(model).device.type != "cpu"
        self._keywords = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}

    def forward(self, batch: Mapping[str, Any]) -> Any:
        """All that the model returns, for arrays or for tensors that are on its device already."""
        import torch

        device, dtype = placed(self._model).device, placed(self._model).dtype
        tensors = {name: torch.as_tensor(values, device=device) for name, values in batch.items()}
        inputs = {name: one.to(dtype) if one.is_floating_point() else one for name, one in tensors.items()}
        with torch.no_grad():
            return self._call(**inputs, **self._keywords)

    def outputs_for(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The signature's outputs, which stay on the device."""
        outputs = self.forward(batch)
        return {name: outputs[name] for name in self.signature.outputs}

    def run(self, batch: Arrays) -> Arrays:
        return {name: one.float().cpu().numpy() for name, one in self.outputs_for(batch).items()}

    def start(self, batch: Arrays) -> Pending[Arrays]:
        """Launch a batch's kernels on a GPU, which is then left to work through them."""
        return download(self.outputs_for(batch), self._model.device)

    def run_rows(self, rows: Sequence[Arrays]) -> list[Arrays]:
        return self.start_rows(rows).result() if isinstance(rows[0], AdaptedRow) else super().run_rows(rows)

    def start_rows(self, rows: Sequence[Arrays]) -> Pending[list[Arrays]]:
        if isinstance(rows[0], AdaptedRow):
            return start_mixed(lambda some: self.start_rows(list(map(dict, some))), rows, self._model)
        if not self.is_asynchronous:
            return super().start_rows(rows)
        return self.start(stack(rows, self.signature)).then(lambda outputs: split(outputs, rows, self.signature))


class TensorFlowEngine(Engine):
    name, precision = "tensorflow", "fp32"

    def __init__(self, model: Any, signature: Signature) -> None:
        self.signature, self._model = signature, model

    def forward(self, batch: Arrays) -> Any:
        return self._model(**batch, training=False)

    def run(self, batch: Arrays) -> Arrays:
        outputs = self.forward(batch)
        return {name: outputs[name].numpy() for name in self.signature.outputs}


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


def halved_engine(model: Any, samples: Sequence[Arrays], *, count_ties: bool) -> Engine:
    """Cast a model to half precision where it lies, once a copy has shown that this keeps its answers."""
    import torch

    original = eager_engine(model, samples)

    def cast_to(dtype: Any) -> Engine:
        trial = TorchEngine(cast(copy.deepcopy(model), dtype), original.signature)
        check(trial, original, samples, count_ties=count_ties)
        return TorchEngine(cast(model, dtype), original.signature)

    if original.on_accelerator:  # fp16 is the finer of the two, but overflows in some models, and CPUs have only bf16
        with suppress(CompileError):
            return cast_to(torch.float16)
    return cast_to(torch.bfloat16)


def download(tensors: Mapping[str, Any], device: Any) -> Pending[Arrays]:
    """Queue the copy of outputs to the host. Work that is queued later may overwrite them."""
    import torch

    copies = {}
    for name, tensor in tensors.items():
        tensor = tensor.float().contiguous()
        is_pinned = tensor.is_cuda and tensor.nbytes <= _MAX_PINNED_BYTES
        copies[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=is_pinned)
        copies[name].copy_(tensor, non_blocking=is_pinned)
    copied = torch.cuda.Event()
    copied.record(torch.cuda.current_stream(device))

    def result() -> Arrays:
        copied.synchronize()
        return {
            name: one.numpy().copy() if one.nbytes <= _MAX_PINNED_BYTES else one.numpy() for name, one in copies.items()
        }

    return Pending(copied.query, result)


def placed(model: Any) -> Any:
    """What has a model's `device` and `dtype`: itself, or for a bare module its first weight."""
    return model if hasattr(model, "device") or not is_torch(model) else next(model.parameters(), model)


def is_on_gpu(model: Any) -> bool:
    return bool(placed(model).device.type == "cuda")


def is_torch(model: Any) -> bool:
    return hasattr(model, "named_parameters")


def is_fp32(model: Any) -> bool:
    return str(model.dtype) == "torch.float32"  # by name, so that torch need not be imported


def gpu_has_bf16() -> bool:
    import torch

    return bool(torch.cuda.is_bf16_supported(including_emulation=False))


def cast(model: Any, dtype: Any) -> Any:
    """Cast a model where it lies. Rotary frequencies stay, as far positions would multiply their rounding."""
    kept = [(layer, name, one) for layer in model.modules() for name, one in layer.named_buffers(recurse=False)]
    model.to(dtype)
    for layer, name, one in kept:
        if name.endswith("inv_freq"):
            setattr(layer, name, one)
    return model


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
