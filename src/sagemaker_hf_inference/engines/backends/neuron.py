"""Text encoders on Inferentia 2, through optimum-neuron. No part of this has run on the hardware."""

import importlib
import logging
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from sagemaker_hf_inference.engines.backends.eager import eager_engine
from sagemaker_hf_inference.engines.backends.fixed_shape import FixedShapeEngine
from sagemaker_hf_inference.engines.base import Arrays, Engine, signature_for
from sagemaker_hf_inference.engines.batching import run_all
from sagemaker_hf_inference.engines.checking.agreement import compare
from sagemaker_hf_inference.engines.checking.reference import reference_answers
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.errors import MissingExtraError, StartupError
from sagemaker_hf_inference.settings import Settings

logger = logging.getLogger(__name__)

# For each pipeline: the end of optimum-neuron's class name, the outputs, and whether they have an axis of tokens.
HEADS = {
    "text-classification": ("ForSequenceClassification", ["logits"], False),
    "zero-shot-classification": ("ForSequenceClassification", ["logits"], False),
    "token-classification": ("ForTokenClassification", ["logits"], True),
    "fill-mask": ("ForMaskedLM", ["logits"], True),
    "question-answering": ("ForQuestionAnswering", ["start_logits", "end_logits"], True),
    "feature-extraction": ("ForFeatureExtraction", ["last_hidden_state"], True),
}


def is_compiled(folder: Path) -> bool:
    """Whether a folder holds a model compiled for Neuron. Decoders have no .neuron file."""
    return any(folder.glob("*.neuron")) or (folder / "neuron_config.json").exists()


def sdk() -> Any:
    try:
        return importlib.import_module("optimum.neuron")
    except ImportError:
        raise MissingExtraError("A model on Inferentia 2", "neuron") from None


def export_shapes(settings: Settings) -> dict[str, int]:
    if not settings.neuron_sequence_length:
        raise StartupError(
            "The model is not compiled for Neuron, which needs a fixed shape. Set HF_OPTIMUM_SEQUENCE_LENGTH and "
            "HF_OPTIMUM_BATCH_SIZE, or compile it beforehand with `optimum-cli export neuron`, which starts faster."
        )
    return {"batch_size": settings.neuron_batch_size, "sequence_length": settings.neuron_sequence_length}


def open_neuron(
    task: str, folder: Path, settings: Settings, options: EngineOptions, rows_of: Callable[[int], list[Arrays]]
) -> Engine:
    """Load a compiled model, or compile and check one. `rows_of` gives samples of at most so many tokens."""
    model_class = getattr(sdk(), "NeuronModel" + HEADS[task][0])
    if is_compiled(folder):
        return _engine(task, model_class.from_pretrained(str(folder)))
    compiled = (options.scratch or options.cache) / "neuron"
    with FileLock(compiled.with_suffix(".lock")):  # one worker compiles for all
        if options.scratch and compiled.exists():
            return _engine(task, model_class.from_pretrained(str(compiled)))
        casting = (
            {"auto_cast": "matmul", "auto_cast_type": "bf16"}
            if options.choice.precision == "half"
            else {"auto_cast": None}
        )
        # Its cache would look the model up on the Hub.
        model = model_class.from_pretrained(
            str(folder), export=True, disable_neuron_cache=True, **casting, **export_shapes(settings)
        )
        engine = _engine(task, model)
        _check(engine, task, folder, rows_of(engine.max_tokens or 0))
        if options.scratch:
            model.save_pretrained(str(compiled.with_suffix(".draft")))
            shutil.move(compiled.with_suffix(".draft"), compiled)
    return engine


def _engine(task: str, model: Any) -> Engine:
    _, outputs, is_per_token = HEADS[task]
    shapes = model.input_static_shapes  # it passes on whatever it is given, so only these inputs may be
    signature = signature_for(list(shapes), outputs, model.config)
    signature.per_token = outputs if is_per_token else []
    rows, tokens = shapes["input_ids"]
    precision = "half" if model.config.neuron.get("auto_cast") else "fp32"
    return FixedShapeEngine("neuron", precision, partial(_forward, model, outputs), signature, (rows, tokens))


def _forward(model: Any, names: list[str], batch: Arrays) -> Arrays:
    import torch

    outputs = model(**{name: torch.from_numpy(values) for name, values in batch.items()})
    return {name: outputs[name].detach().float().numpy() for name in names}


def _check(engine: Engine, task: str, folder: Path, samples: list[Arrays]) -> None:
    import transformers

    auto_class = getattr(transformers, "AutoModel" + HEADS[task][0].removeprefix("ForFeatureExtraction"))
    original = eager_engine(auto_class.from_pretrained(folder), samples)
    original.signature.outputs = engine.signature.outputs
    rows, answers = reference_answers(original, samples)
    agreement = compare(answers, run_all(engine, rows))
    if not agreement.holds_for(engine.precision):
        raise StartupError(
            f"On Neuron the model's answers differ from the original's ({agreement}). To accept that, compile it "
            "beforehand with `optimum-cli export neuron`."
        )
    logger.info("Checked against the original model: %s", agreement)
