"""Load a model that was compiled for Neuron, or compile it, in one worker for all, and check it."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.progress import announced
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.backends import neuron
from sagemaker_hf_inference.engines.backends.eager import eager_engine
from sagemaker_hf_inference.engines.backends.neuron import Head
from sagemaker_hf_inference.engines.base import Arrays, Engine
from sagemaker_hf_inference.engines.batching import run_all
from sagemaker_hf_inference.engines.checking.agreement import Agreement, compare, reference_answers
from sagemaker_hf_inference.engines.options import EngineOptions

logger = logging.getLogger(__name__)

RowsOf = Callable[[int | None], list[Arrays]]  # samples of at most so many tokens


def open_encoder(
    head: Head, folder: Path, settings: Settings, options: EngineOptions, rows_of: RowsOf, is_pooled: bool
) -> Engine:
    """An encoder's engine. `is_pooled` says that its graph, exported from sentence-transformers, also pools."""

    def compile_and_check() -> Any:
        if "pixel_values" in (first := rows_of(settings.neuron_sequence_length)[0]):
            shapes = dict(zip(("num_channels", "height", "width"), first["pixel_values"].shape, strict=True))
        else:
            shapes = {"sequence_length": _length(settings, "tokens")}
        model = _traced(model_class, folder, settings, options, shapes)
        engine = neuron.engine_for(model, head)
        samples = rows_of(engine.max_tokens)
        original = eager_engine(_original(head.name, folder), samples)
        original.signature.outputs = engine.signature.outputs
        rows, answers = reference_answers(original, samples)
        _require(compare(answers, run_all(engine, rows)), engine.precision)
        return model

    model_class = getattr(neuron.sdk(), "NeuronSentenceTransformers" if is_pooled else f"NeuronModel{head.name}")
    return neuron.engine_for(_loaded(model_class, folder, options, compile_and_check), head)


def open_sound_model(head_name: str, folder: Path, settings: Settings, options: EngineOptions) -> Any:
    import torch

    def compile_and_check() -> Any:
        shapes = {"audio_sequence_length": _length(settings, "samples of sound")}
        model = _traced(model_class, folder, settings, options, shapes)
        noise = torch.randn(model.input_static_shapes["input_values"], generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            expected = [{"logits": row} for row in _original(head_name, folder)(noise).logits.numpy()]
            actual = [{"logits": row} for row in model(noise).logits.numpy()]
        _require(compare(expected, actual), neuron.precision_of(model))
        return model

    model_class = getattr(neuron.sdk(), f"NeuronModel{head_name}")
    return _loaded(model_class, folder, options, compile_and_check)


def open_decoder(folder: Path, settings: Settings, options: EngineOptions) -> Any:
    """A decoder, compiled for all this worker's cores. It is not checked, as the host may not hold the original."""

    def compile_decoder() -> Any:
        shapes = {"batch_size": settings.neuron_batch_size, "sequence_length": _length(settings, "tokens")}
        config = model_class.get_neuron_config(str(folder), **shapes)
        return model_class.export(str(folder), neuron_config=config, load_weights=True)

    model_class = neuron.sdk().NeuronModelForCausalLM
    return _loaded(model_class, folder, options, compile_decoder)


def _loaded(model_class: Any, folder: Path, options: EngineOptions, compile_model: Callable[[], Any]) -> Any:
    """The folder's own compiled model, or else one that the first worker compiles and leaves in the scratch folder."""
    if neuron.is_compiled(folder):
        return model_class.from_pretrained(str(folder))
    compiled = (options.scratch or options.cache) / "neuron"
    with FileLock(compiled.with_suffix(".lock")):
        if not (options.scratch and compiled.exists()):
            with announced("Compiling the model for Neuron, which can take many minutes"):
                model = compile_model()
            if options.scratch:
                model.save_pretrained(str(compiled.with_suffix(".draft")))
                shutil.move(compiled.with_suffix(".draft"), compiled)
            return model
    return model_class.from_pretrained(str(compiled))


def _traced(model_class: Any, folder: Path, settings: Settings, options: EngineOptions, shapes: dict[str, int]) -> Any:
    casting = {"auto_cast": "matmul", "auto_cast_type": "bf16"} if options.choice.precision == "half" else {}
    return model_class.from_pretrained(
        str(folder),
        export=True,
        disable_neuron_cache=True,  # which would look the model up on the Hub
        batch_size=settings.neuron_batch_size,
        **shapes,
        **casting,
    )


def _length(settings: Settings, unit: str) -> int:
    if not settings.neuron_sequence_length:
        raise StartupError(
            "The model is not compiled for Neuron, which needs a fixed shape. Set HF_OPTIMUM_SEQUENCE_LENGTH, in "
            f"{unit}, or compile it beforehand with `optimum-cli export neuron`, which starts faster."
        )
    return settings.neuron_sequence_length


def _original(head_name: str, folder: Path) -> Any:
    import transformers

    return getattr(transformers, "AutoModel" + head_name.removeprefix("ForFeatureExtraction")).from_pretrained(folder)


def _require(agreement: Agreement, precision: str) -> None:
    if not agreement.holds_for(precision):
        raise StartupError(
            f"On Neuron the model's answers differ from the original's ({agreement}). To accept that, compile it "
            "beforehand with `optimum-cli export neuron`."
        )
    logger.info("Checked against the original model: %s%s", agreement, agreement.reason_at(precision))
