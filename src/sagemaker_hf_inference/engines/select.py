"""The table of which engine runs what, and the one place where `--engine` and `--precision` choose from it."""

import logging
from collections.abc import Collection, Mapping
from enum import Enum
from importlib.util import find_spec
from typing import Any, NamedTuple

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import MissingExtraError, StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines import half
from sagemaker_hf_inference.engines.adapters.engine import AdaptedEngine
from sagemaker_hf_inference.engines.adapters.selection import using
from sagemaker_hf_inference.engines.backends import cuda, eager
from sagemaker_hf_inference.engines.backends.onnx import RUNTIMES
from sagemaker_hf_inference.engines.base import CompileError, Engine
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.compile.compiler import Compiler
from sagemaker_hf_inference.engines.discovery import has_engine_towers, is_encoder, models_within, writes_text
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from sagemaker_hf_inference.engines.stock import is_stock
from sagemaker_hf_inference.engines.substitutes import engine_of

logger = logging.getLogger(__name__)


class Kind(Enum):
    """The kinds of model, each as an error message names it."""

    ENCODER = "A PyTorch encoder"
    GENERATOR = "This model, which generates text,"
    OTHER_TORCH = "A model that is no PyTorch encoder, and does not generate text from text or with Whisper,"
    DIFFUSION = "A text-to-image model"
    KERAS = "A TensorFlow model"
    ONNX = "An ONNX model without its original weights"
    NEURON = "A model for Inferentia"


class Entry(NamedTuple):
    """One engine for one kind of model."""

    engine: str
    kind: Kind
    cpu: tuple[str, ...] = ()  # its precisions there
    accelerator: tuple[str, ...] = ()


_FP32, _FLOATS, _INT8 = ("fp32",), ("fp32", "half"), ("fp32", "int8")
_MIN_TIMED_WEIGHTS = 1_000_000  # a smaller model takes less time on any engine than its request does
# Under `auto`, the first entry that fits is taken, unless `rivals` names others and one of those is faster.
ENGINES = (
    Entry("onnx", Kind.ENCODER, _INT8),
    Entry("openvino", Kind.ENCODER, (*_FLOATS, "int8")),
    Entry("cuda-graphs", Kind.ENCODER, accelerator=_FLOATS),
    Entry("torch", Kind.ENCODER, _FLOATS, _FLOATS),
    Entry("openvino", Kind.GENERATOR, _INT8),
    Entry("ctranslate2", Kind.GENERATOR, _INT8),
    Entry("torch", Kind.GENERATOR, _FP32, _FLOATS),
    Entry("torch", Kind.OTHER_TORCH, _FP32, _FLOATS),
    Entry("torch", Kind.DIFFUSION, _FLOATS, _FLOATS),
    Entry("tensorflow", Kind.KERAS, _FP32, _FP32),
    Entry("onnx", Kind.ONNX, _FP32),
    Entry("openvino", Kind.ONNX, _FP32),
    Entry("neuron", Kind.NEURON, accelerator=_FLOATS),
)


def resolve(settings: Settings, note: Mapping[str, Any] | None = None) -> Choice:
    """Settle the flags. What a folder was optimized for, by its `note`, stands in for those that were left out.

    An engine that was only measured to be the fastest does not, on a processor with other instructions.
    """
    engine, precision = None if settings.engine == "auto" else settings.engine, settings.precision
    if not (note and engine in (None, note["engine"]) and precision in (None, note["precision"])):
        return Choice(engine, precision)
    is_elsewhere = note.get("measured_on") not in (None, hardware.fast_instructions(note["precision"]))
    return Choice(engine if is_elsewhere else note["engine"], note["precision"])


def allows(choice: Choice, engine: str) -> bool:
    """Whether an engine was named, or the choice is `auto`."""
    return choice.engine in (None, engine)


def entry_for(kind: Kind, choice: Choice, *, on_cpu: bool = True, among: Collection[str | None] = ()) -> Entry:
    """The entry that runs a kind of model as chosen. If there is none, start-up stops with those that there are.

    `among` are the engines that can take this model, if not all can.
    """
    entries = (entry for entry in ENGINES if entry.kind == kind and (not among or entry.engine in among))
    offers = {entry: entry.cpu if on_cpu else entry.accelerator for entry in entries}
    for entry, precisions in offers.items():
        if allows(choice, entry.engine) and (choice.precision or "fp32") in precisions:
            return entry
    offered = "; ".join(f"{entry.engine} at {' or '.join(some)}" for entry, some in offers.items() if some)
    raise StartupError(
        f"{kind.value} cannot run on {choice.engine or 'any engine'} at {choice.precision or 'fp32'} on "
        f"{'a CPU' if on_cpu else 'this accelerator'}. With --engine and --precision, choose from: {offered}."
    )


def generator_entry(converts_to: str | None, choice: Choice, *, on_cpu: bool) -> Entry:
    """The entry for a generating model. `converts_to` is the engine that knows its architecture, if one does."""
    return entry_for(Kind.GENERATOR, choice, on_cpu=on_cpu, among=(converts_to, "torch"))


def wants_tensorflow(choice: Choice) -> bool:
    """Whether even PyTorch's weights are to be loaded into TensorFlow."""
    return choice.engine == "tensorflow"


def wants_cpu(choice: Choice) -> bool:
    """Whether a model must be loaded onto the CPU, as nothing that was chosen runs on a GPU."""
    precision = choice.precision or "fp32"
    return not any(allows(choice, entry.engine) and precision in entry.accelerator for entry in ENGINES)


def patches_models(options: EngineOptions) -> bool:
    """Whether the PyTorch models inside a pipeline, or a user's own object, are put on the chosen engine."""
    is_wanted = options.choice.is_named or options.from_load_fn or options.batches_hooks
    on_torch = (entry for entry in ENGINES if entry.kind in (Kind.ENCODER, Kind.GENERATOR))
    return is_wanted and any(allows(options.choice, entry.engine) for entry in on_torch)


def is_plain_torch(choice: Choice) -> bool:
    """Whether the choice is a model's own forward pass, which needs no check."""
    return choice.engine == "torch" and choice.precision in (None, "fp32")


def usable_precision(asked: str | None, *, on_cpu: bool) -> str | None:
    if asked == "half" and on_cpu and not hardware.has_bf16():
        logger.warning("This processor has no bf16, so --precision half runs at fp32")
        return "fp32"
    return asked


def named_encoders(holder: Any, choice: Choice) -> list[Any]:
    """The encoders in `holder` that must run on an engine, as one was named. The choice is then meant only for them."""
    models = models_within(holder) if choice.is_named and not is_plain_torch(choice) else []
    return [model for model in models if is_encoder(model) or has_engine_towers(model, choice)]


def cast_models(holder: Any, options: EngineOptions) -> None:
    """Give a named precision to the other models in `holder`. A choice that none can take stops start-up."""
    if not (choice := options.choice).is_named:
        return
    encoders = named_encoders(holder, choice)
    others = [model for model in models_within(holder) if model not in encoders]
    on_gpu = [model for model in others if model.device.type != "cpu"]
    if not (encoders or any(map(writes_text, others))):
        entry_for(Kind.OTHER_TORCH, choice, on_cpu=not on_gpu)
    if choice.precision == "fp32" or (choice.precision == "int8" and not encoders):
        for model in others:
            model.float()
    elif choice.precision == "half" and on_gpu:
        logger.warning("Only encoders are checked against the original; this model is cast to half without a check")
        for model in on_gpu:
            half.halve(model, holder, options)


@using(None)
def choose_engine(model: Any, samples: Samples, options: EngineOptions) -> Engine:
    """The fastest engine that keeps an encoder's answers."""
    stored = getattr(model, "stored_engine", None)
    if not eager.is_torch(model):
        if not stored:
            entry_for(Kind.KERAS, options.choice)  # which refuses any other engine
        return stored or eager.eager_engine(model, samples.rows)
    with eager.evaluating(model):
        if ready := engine_of(model) or stored:
            return ready
        engine = _open_encoder(model, samples, options)
    skips_layers = not isinstance(engine, eager.TorchEngine)  # through which an adapter acts on torch
    return AdaptedEngine(engine, model, samples.rows) if options.is_adaptable and skips_layers else engine


def _open_encoder(model: Any, samples: Samples, options: EngineOptions) -> Engine:
    asked, on_cpu = options.choice, model.device.type == "cpu" and not eager.is_on_gpu(model)
    precision = usable_precision(asked.precision, on_cpu=on_cpu)
    if on_cpu:  # by default, weights saved in half precision stay so, as another precision would change answers
        stays_half = asked.engine is None and precision is None and not eager.is_fp32(model)
        may_compile = not stays_half and (not options.is_implicit or is_stock(model))
    else:  # a model with a script's own layers gets CUDA graphs only if they were named
        is_on_one_gpu = eager.is_on_gpu(model) and len({weight.device for weight in model.parameters()}) == 1
        may_compile = is_on_one_gpu and (asked.engine is not None or not options.from_load_fn or is_stock(model))
    among = () if may_compile else ["torch"]
    entry = entry_for(Kind.ENCODER, Choice(asked.engine, precision), on_cpu=on_cpu, among=among)
    try:
        if entry.engine in RUNTIMES:
            engines = (entry.engine, *(() if asked.engine else rivals(model, precision, options)))
            return Compiler(engines, model, samples, precision or "fp32", options).engine()
        return _on_torch(model, samples, options, precision, with_graphs=entry.engine != "torch")
    except (CompileError, MissingExtraError, OSError) as error:
        refuse_or_warn(entry, asked, precision, error)
        return _on_torch(model, samples, options, precision, with_graphs=False)


def rivals(model: Any, precision: str | None, options: EngineOptions) -> list[str]:
    """The engines that `auto` times against its first one for an encoder on a CPU.

    At fp32 they are too close to be worth a slower start. torch in half would hand a script tensors of another type.
    """
    if model.num_parameters(exclude_embeddings=True) < _MIN_TIMED_WEIGHTS:
        return []
    if precision == "half":
        return [] if options.in_script or not eager.is_fp32(model) else ["torch"]
    return ["openvino"] if precision == "int8" and find_spec("openvino") else []


def _on_torch(model: Any, samples: Samples, options: EngineOptions, precision: str | None, with_graphs: bool) -> Engine:
    """If capturing CUDA graphs fails, the model stays on torch at the same precision, unless they were named."""
    if precision == "half" and eager.is_fp32(model):
        engine = eager.halved_engine(model, samples.rows, count_ties=options.samples is not None)
    else:
        engine = eager.eager_engine(model.float() if precision == "fp32" else model, samples.rows)
    try:
        return cuda.graph_engine(model, engine.signature, samples.rows, options) if with_graphs else engine
    except CompileError as error:
        if options.choice.engine:
            raise
        logger.warning("The model runs on torch, which is slower, as capturing its CUDA graphs failed: %s", error)
        return engine


def refuse_or_warn(entry: Entry, asked: Choice, precision: str | None, error: Exception) -> None:
    """Stop start-up if the engine that has failed was asked for, and else say that torch takes its place."""
    if not asked.may_fall_back:
        raise StartupError(
            f"The model cannot run on {entry.engine} at {precision or 'fp32'}: {str(error).rstrip('.')}. "
            "Serve it with --engine torch and no --precision, or see what else works with "
            "`sagemaker-hf optimize MODEL --output DIR`."
        ) from None
    logger.warning("The model runs on torch, which is slower, as compiling it for %s failed: %s", entry.engine, error)
