"""The table of which engine runs what, and the one place where `--engine` and `--precision` choose from it."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import MissingExtraError, StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.backends import cuda
from sagemaker_hf_inference.engines.backends.cuda_graphs import CudaGraphEngine
from sagemaker_hf_inference.engines.backends.eager import TorchEngine, eager_engine, evaluating, is_fp32, is_torch
from sagemaker_hf_inference.engines.backends.onnx import OnnxRuntimeSession, OpenVinoSession, Session
from sagemaker_hf_inference.engines.backends.prebuilt import open_onnx
from sagemaker_hf_inference.engines.backends.tensorflow import SavedModelEngine
from sagemaker_hf_inference.engines.base import CompileError, Engine
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.compile import neuron
from sagemaker_hf_inference.engines.compile.capture import graph_engine
from sagemaker_hf_inference.engines.compile.compiler import compiled_engine
from sagemaker_hf_inference.engines.compile.half import halved_engine
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from sagemaker_hf_inference.patches.engines import adapter
from sagemaker_hf_inference.patches.engines.suitability import is_stock

logger = logging.getLogger(__name__)


class Kind(Enum):
    """The kinds of model, each as an error message names it."""

    ENCODER = "A PyTorch encoder"
    WRITER = "This model, which generates text,"
    OTHER_TORCH = "A model that is no PyTorch encoder, and does not generate text from text or with Whisper,"
    DIFFUSION = "A text-to-image model"
    KERAS = "A TensorFlow model"
    SAVED_MODEL = "A SavedModel"
    ONNX = "An ONNX model without its original weights"
    NEURON = "A model for Inferentia"


@dataclass(frozen=True)
class Entry:
    """One engine for one kind of model."""

    engine: str
    kind: Kind
    cpu: tuple[str, ...] = ()  # its precisions there
    accelerator: tuple[str, ...] = ()
    # Gives the engine. Entries of one kind take the same arguments. Without it, the model's own pipeline runs it.
    build: Callable[..., Engine] | None = None
    is_compiled: bool = False  # it runs without the model's Python code
    # For an engine that is compiled to a graph and cached: what opens the graph, and whose version is in the key.
    session: type[Session] | None = None

    def open(self, *arguments: Any) -> Engine:
        assert self.build
        return self.build(*arguments)


def _on_torch(model: Any, samples: Samples, options: EngineOptions, precision: str | None) -> Engine:
    if precision == "half" and is_fp32(model):
        return halved_engine(model, samples.rows, count_ties=options.samples is not None)
    return eager_engine(model.float() if precision == "fp32" else model, samples.rows)


def _on_graphs(model: Any, samples: Samples, options: EngineOptions, precision: str | None) -> Engine:
    """The model on CUDA graphs. If capturing fails it stays on torch, at the same precision, unless they were named."""
    eager = _on_torch(model, samples, options, precision)
    try:
        return graph_engine(model, eager.signature, samples.rows, may_move=options.in_script)
    except CompileError as error:
        if options.choice.engine:
            raise
        logger.warning("The model runs on torch, which is slower, as capturing its CUDA graphs failed: %s", error)
        return eager


def _compiled(session: type[Session], *precisions: str) -> Entry:
    build = partial(compiled_engine, session)
    return Entry(session.name, Kind.ENCODER, precisions, build=build, is_compiled=True, session=session)


_FP32, _FLOATS = ("fp32",), ("fp32", "half")
# Under `auto`, the first entry that fits is taken.
ENGINES = (
    _compiled(OnnxRuntimeSession, "fp32", "int8"),
    _compiled(OpenVinoSession, "fp32", "half"),
    Entry(CudaGraphEngine.name, Kind.ENCODER, accelerator=_FLOATS, build=_on_graphs, is_compiled=True),
    Entry("torch", Kind.ENCODER, _FLOATS, _FLOATS, _on_torch),
    Entry("openvino", Kind.WRITER, ("fp32", "int8"), is_compiled=True),
    Entry("ctranslate2", Kind.WRITER, ("fp32", "int8"), is_compiled=True),
    Entry("torch", Kind.WRITER, _FP32, _FLOATS),
    Entry("torch", Kind.OTHER_TORCH, _FP32, _FLOATS),
    Entry("torch", Kind.DIFFUSION, _FLOATS, _FLOATS),
    Entry("tensorflow", Kind.KERAS, _FP32, _FP32, eager_engine),
    Entry("tensorflow", Kind.SAVED_MODEL, _FP32, _FP32, SavedModelEngine),
    Entry("onnx", Kind.ONNX, _FP32, build=partial(open_onnx, OnnxRuntimeSession)),
    Entry("openvino", Kind.ONNX, _FP32, build=partial(open_onnx, OpenVinoSession)),
    Entry("neuron", Kind.NEURON, accelerator=_FLOATS, build=neuron.open_encoder),
)


def resolve(settings: Settings, stored: tuple[str, str] | None = None) -> Choice:
    """Settle the flags. What a folder was optimized for, `stored`, stands in for those that were left out."""
    engine, precision = None if settings.engine == "auto" else settings.engine, settings.precision
    if stored and engine in (None, stored[0]) and precision in (None, stored[1]):
        return Choice(*stored, is_explicit=True)
    return Choice(engine, precision, is_explicit=bool(settings.engine or precision))


def allows(choice: Choice, engine: str) -> bool:
    """Whether an engine was named, or the choice is `auto`."""
    return choice.engine in (None, engine)


def entry_for(kind: Kind, choice: Choice, *, on_cpu: bool = True) -> Entry:
    """The entry that runs a kind of model as chosen. If there is none, start-up stops with those that there are."""
    entries = [entry for entry in ENGINES if entry.kind == kind and (choice.may_compile or not entry.is_compiled)]
    return _first_that_fits(entries, choice, on_cpu=on_cpu)


def generator_entry(converts_to: str | None, choice: Choice, *, on_cpu: bool) -> Entry:
    """The entry for a generating model. `converts_to` is the engine that knows its architecture, if one does."""
    entries = [entry for entry in ENGINES if entry.kind == Kind.WRITER and entry.engine in (converts_to, "torch")]
    return _first_that_fits(entries, choice, on_cpu=on_cpu)


def _first_that_fits(entries: list[Entry], choice: Choice, *, on_cpu: bool) -> Entry:
    offers = {entry: entry.cpu if on_cpu else entry.accelerator for entry in entries}
    for entry, precisions in offers.items():
        if allows(choice, entry.engine) and (choice.precision or "fp32") in precisions:
            return entry
    offered = "; ".join(f"{entry.engine} at {' or '.join(some)}" for entry, some in offers.items() if some)
    raise StartupError(
        f"{entries[0].kind.value} cannot run on {choice.engine or 'any engine'} at {choice.precision or 'fp32'} on "
        f"{'a CPU' if on_cpu else 'this accelerator'}. With --engine and --precision, choose from: {offered}."
    )


def kind_to_load(found: Collection[Kind], choice: Choice) -> Kind:
    """Which of the forms that a folder has its model in is served. ENCODER stands for any PyTorch weights."""
    if choice.engine == "neuron" or (choice.engine is None and Kind.NEURON in found):
        return Kind.NEURON
    if wants_tensorflow(choice) and Kind.SAVED_MODEL in found:
        return Kind.SAVED_MODEL
    by_preference = (Kind.ENCODER, Kind.KERAS, Kind.SAVED_MODEL, Kind.ONNX)
    return next((kind for kind in by_preference if kind in found), Kind.ENCODER)


def wants_tensorflow(choice: Choice) -> bool:
    """Whether even PyTorch's weights are to be loaded into TensorFlow."""
    return choice.engine == "tensorflow"


def wants_cpu(choice: Choice) -> bool:
    """Whether a model must be loaded onto the CPU, as nothing that was chosen runs on a GPU."""
    precision = choice.precision or "fp32"
    return not any(allows(choice, entry.engine) and precision in entry.accelerator for entry in ENGINES)


def patches_models(options: EngineOptions) -> bool:
    """Whether the PyTorch models inside a pipeline, or a user's own object, are put on the chosen engine."""
    is_wanted = options.choice.is_explicit or options.from_load_fn or options.batches_hooks
    on_torch = (entry for entry in ENGINES if entry.kind in (Kind.ENCODER, Kind.WRITER))
    return is_wanted and any(allows(options.choice, entry.engine) for entry in on_torch)


def is_plain_torch(choice: Choice) -> bool:
    """Whether the choice is a model's own forward pass, which needs no check."""
    return choice.engine == "torch" and choice.precision in (None, "fp32")


def usable_precision(asked: str | None, *, on_cpu: bool) -> str | None:
    if asked == "half" and on_cpu and not hardware.has_bf16():
        logger.warning("This processor has no bf16, so --precision half runs at fp32")
        return "fp32"
    return asked


def choose_engine(model: Any, samples: Samples, options: EngineOptions) -> Engine:
    """The fastest engine that keeps an encoder's answers. A compiled or shared one also replaces its `forward`."""
    stored = getattr(model, "stored_engine", None)
    if not is_torch(model):
        return stored or entry_for(Kind.KERAS, options.choice).open(model, samples.rows)
    if installed := adapter.engine_of(model):
        return installed
    adapter.uninstall(model)
    with evaluating(model):
        engine = stored or _open_encoder(model, samples, options)
        is_models_forward = stored or isinstance(engine, TorchEngine)
        if is_models_forward and not options.batches_hooks:
            return engine
        return adapter.install(model, engine, options)


def _open_encoder(model: Any, samples: Samples, options: EngineOptions) -> Engine:
    asked = options.choice
    on_cpu = model.device.type == "cpu" and not cuda.is_on_gpu(model)
    precision = usable_precision(asked.precision, on_cpu=on_cpu)
    may_compile = _may_compile_on_cpu(model, options, precision) if on_cpu else _may_capture(model, options)
    entry = entry_for(Kind.ENCODER, Choice(asked.engine, precision, may_compile=may_compile), on_cpu=on_cpu)
    try:
        return entry.open(model, samples, options, precision)
    except (CompileError, MissingExtraError, OSError) as error:
        refuse_or_warn(entry, asked, precision, error)
        return _on_torch(model, samples, options, precision)


def _may_compile_on_cpu(model: Any, options: EngineOptions, precision: str | None) -> bool:
    # By default, weights saved in half precision stay so, as another precision would change answers.
    stays_half = options.choice.engine is None and precision is None and not is_fp32(model)
    return not stays_half and (not options.is_implicit or is_stock(model))


def _may_capture(model: Any, options: EngineOptions) -> bool:
    """Whether to try CUDA graphs. A model with a script's own layers gets them only if the engine was named."""
    is_on_one_gpu = cuda.is_on_gpu(model) and len({weight.device for weight in model.parameters()}) == 1
    return is_on_one_gpu and (options.choice.engine is not None or not options.from_load_fn or is_stock(model))


def refuse_or_warn(entry: Entry, asked: Choice, precision: str | None, error: Exception) -> None:
    """Stop start-up if the engine that has failed was asked for, and else say that torch takes its place."""
    if not asked.may_fall_back:
        raise StartupError(
            f"The model cannot run on {entry.engine} at {precision or 'fp32'}: {str(error).rstrip('.')}. "
            "Serve it with --engine torch and no --precision, or see what else works with "
            "`sagemaker-hf optimize MODEL --output DIR`."
        ) from None
    logger.warning("The model runs on torch, which is slower, as compiling it for %s failed: %s", entry.engine, error)
