"""The model's own forward pass as an engine: the fallback, and the original that other engines are checked against."""

import copy
import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, Signature, length_of, signature_for, stack
from sagemaker_hf_inference.engines.batching import run_all
from sagemaker_hf_inference.engines.checking.agreement import compare
from sagemaker_hf_inference.engines.compile.subprocesses import CompileError, first_line
from sagemaker_hf_inference.errors import InputError, is_out_of_memory, raised_in

logger = logging.getLogger(__name__)

_MOST_ANSWER_BYTES = 400_000_000  # a masked language model gives a vocabulary of them for every token
_PRECISIONS = {"torch.float16": "half", "torch.bfloat16": "half"}


class UnusualModelError(Exception):
    """The model does not take the usual inputs, or gives no named outputs, so that only its own pipeline can run it."""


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
    short = min(samples, key=length_of)
    accepted = inspect.signature(model.forward if is_torch(model) else model.call).parameters
    inputs = [name for name in short if name in accepted] or list(short)
    signature = signature_for(inputs, [], model.config)
    engine = TorchEngine(model, signature) if is_torch(model) else TensorFlowEngine(model, signature)
    try:
        outputs = engine.forward(stack([short], signature))
    except Exception as error:
        if not _is_refusal(error):
            raise
        raise UnusualModelError(first_line(error)) from error
    if not isinstance(outputs, Mapping):
        raise UnusualModelError(f"{type(model).__name__} returns a {type(outputs).__name__}, not named outputs")
    signature.output_class = f"{type(outputs).__module__}:{type(outputs).__qualname__}"
    signature.outputs = [name for name, value in outputs.items() if getattr(value, "ndim", 0) and len(value) == 1]
    probe(engine, samples)
    return engine


def halved_engine(model: Any, samples: Sequence[Arrays], *, count_ties: bool) -> Engine:
    """Cast the model where it lies, once a copy has shown that this keeps its answers."""
    import torch

    original = eager_engine(model, samples)
    rows, answers = reference_answers(original, samples)
    # fp16 is the finer of the two, but overflows in some models, and processors have only bf16.
    for dtype in (torch.float16, torch.bfloat16) if original.on_accelerator else (torch.bfloat16,):
        agreement = compare(answers, run_all(TorchEngine(copy.deepcopy(model).to(dtype), original.signature), rows))
        if agreement.holds_for("half", count_ties=count_ties):
            logger.info("Checked against the original model: %s", agreement)
            return TorchEngine(model.to(dtype), original.signature)
    raise CompileError(f"its answers differ from the original's ({agreement})")


def reference_answers(original: Engine, samples: Sequence[Arrays]) -> tuple[list[Arrays], list[Arrays]]:
    """As many of `samples` as memory allows, sorted by length, and the outputs for each one alone."""
    pairs, size = [], 0
    for row in samples:
        pairs.append((row, original.run_rows([row])[0]))
        if (size := size + sum(values.nbytes for values in pairs[-1][1].values())) > _MOST_ANSWER_BYTES:
            break
    pairs.sort(key=lambda pair: length_of(pair[0]))
    return [row for row, _ in pairs], [answer for _, answer in pairs]


def probe(engine: Engine, samples: Sequence[Arrays]) -> None:
    """Fill in the engine's signature by running it on the shortest of `samples` and on a longer one."""
    signature, by_length = engine.signature, sorted(samples, key=length_of)
    short = by_length[0]
    longer = next((row for row in by_length if length_of(row) > length_of(short) + 2), by_length[-1])
    if TOKENS in short:
        if length_of(longer) == length_of(short):
            longer = {name: np.insert(values, 1, values[1]) for name, values in short.items()}
        first, second = (engine.run(stack([row], signature)) for row in (short, longer))
        signature.per_token = [name for name in signature.outputs if first[name].shape != second[name].shape]
    else:
        signature.shapes = {name: short[name].shape for name in signature.inputs}
    alone = engine.run_rows([short])
    if not _keeps_answer(engine, alone, [short, longer]):
        signature.batching = "equal" if _keeps_answer(engine, alone, [short, short]) else "none"


def _keeps_answer(engine: Engine, alone: list[Arrays], batch: list[Arrays]) -> bool:
    try:
        outputs = engine.run_rows(batch)
    except Exception as error:
        if not _is_refusal(error):
            raise
        return False
    return compare(alone, outputs[:1]).holds_for(engine.precision)


def _is_refusal(error: Exception) -> bool:
    """Whether the model turned its inputs down, as one with no padding token does a batch.

    Each framework has its own errors for that, so it is told by exclusion: not from our code, nor for lack of memory.
    """
    is_ours = raised_in(error).startswith(__package__.partition(".")[0])
    return isinstance(error, InputError) or not (is_ours or is_out_of_memory(error))
