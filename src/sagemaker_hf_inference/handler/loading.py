"""Start-up: import the script, load the model, and settle who runs each step."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import MissingExtraError, StartupError, is_out_of_memory
from sagemaker_hf_inference.core.messages import Description
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines import devices, select
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.handler import acceleration, script, training_mode
from sagemaker_hf_inference.handler.compat import aliases, torchserve
from sagemaker_hf_inference.handler.context import Context
from sagemaker_hf_inference.handler.facts import facts_of, settle_engine
from sagemaker_hf_inference.handler.hooks import Hook, Hooks, asks_batched_hooks, find_hooks, has_hooks, switch_in
from sagemaker_hf_inference.models import archive
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.patches import guards, transformers4
from sagemaker_hf_inference.patches import pipelines as compat
from sagemaker_hf_inference.patches.engines.adapter import engines_within
from sagemaker_hf_inference.patches.engines.discovery import is_encoder, models_within, writes_text
from sagemaker_hf_inference.patches.engines.generators import generators_within
from sagemaker_hf_inference.patches.guards.neuron import samples_on_device
from sagemaker_hf_inference.patches.pipelines.vocabularies import NoVocabularyError
from sagemaker_hf_inference.tasks import catalogue, weights
from sagemaker_hf_inference.tasks.base import Task
from sagemaker_hf_inference.tasks.generation.base import Generation

_OUR_PACKAGE = str(Path(__file__).parents[1])
_IN_COMMON_EXTRA = re.compile(r"\b(timm|torchvision|pandas)\b", re.IGNORECASE)
_MAY_BE_BATCHED = (
    "To see whether --batch-hooks would keep its answers and gain speed, run `sagemaker-hf check MODEL --samples FILE`."
)
_NOTHING_TO_BATCH = (
    "--batch-hooks needs a PyTorch encoder or a stock generating model in what load_fn returns. "
    "For another model, write a predict_batch_fn."
)


@dataclass
class Loaded:
    hooks: Hooks
    task: Task  # holds the model, and is the default prediction on it
    description: Description
    namespaces: list[dict[str, Any]]  # the globals of the script and its sibling modules


def load(model: LocalModel, settings: Settings, options: EngineOptions, context: Context) -> Loaded:
    acceleration.current = options
    compat.install()
    guards.install(model, settings, has_gpu=options.has_gpu)
    script.enter(model)
    hooks, asks_overlap, knows_chat = Hooks(), False, False
    incomplete = weights.Incomplete()
    if model.script:
        aliases.install()
        transformers4.install()
        with _blaming(f"Importing {model.script}"), incomplete.collecting():
            module = script.import_script(model.script, model.sources)
            hooks = _hooks_in(module, Path(model.folder), context, settings)
        asks_overlap = asks_batched_hooks(module, settings) and not hooks.predict_batch
        knows_chat = switch_in(module, "CHAT_HOOKS")
    options = replace(
        options,
        in_script=bool(hooks.load or _own_prediction(hooks)),
        batches_hooks=asks_overlap and (bool(hooks.load) or not hooks.may_overlap),
        overlaps=asks_overlap or (hooks.may_overlap and not hooks.predict_batch),
    )
    # Only now, as a script may set what CUDA reads as it starts.
    options = acceleration.current = _with_usable_gpu(options, settings, context)
    own_model = None
    if hooks.load:
        with _blaming(hooks.load.name), incomplete.collecting():
            own_model = hooks.load(model.folder, context=context)
        _require_prediction(own_model, hooks)
    modules = list(dict.fromkeys([module, *script.own_modules()])) if model.script else []
    namespaces = list(map(vars, modules))
    with _blaming("Checking the script's models"):
        weights.require_trained([*incomplete.models(), own_model, *namespaces], settings, from_script=True)
        training_mode.require_eval(own_model, modules, hooks.load.name if hooks.load else None)
    if hooks.load:
        with _blaming(f"Preparing what {hooks.load.name} returned"):
            transformers4.finish_loading(own_model)
            task = catalogue.for_own_model(own_model, settings, options, predicts=not _own_prediction(hooks))
    else:
        with _blaming(f"Loading the model in {model.folder}", from_script=False):
            task = catalogue.load_default(Path(model.folder), settings, options, is_from_hub=model.is_from_hub)
    if options.has_gpu and hooks.load:
        devices.warn_if_unused(task.model, "The GPU is", 'move it with .to("cuda")')
    elif hooks.load and hardware.neuron_core_count():
        devices.warn_if_unused(task.model, "The NeuronCores are", "load one that was compiled for them")
    description = _describe(model, hooks, task, knows_chat=knows_chat)
    settle_engine(description, task, hooks, namespaces)
    if model.script and not description.batches:
        _settle_overlap(description, hooks, task, namespaces, is_asked=options.batches_hooks)
    elif asks_overlap and description.generates and hooks.postprocess:  # which holds its streams' turns otherwise
        description.overlaps = True
    return Loaded(hooks, task, description, namespaces)


def _with_usable_gpu(options: EngineOptions, settings: Settings, context: Context) -> EngineOptions:
    may_fall_back = settings.cpu_fallback or select.wants_cpu(options.choice)
    if not options.has_gpu or devices.is_usable(may_fall_back=may_fall_back):
        return options
    context.system_properties["gpu_id"] = None
    return replace(options, has_gpu=False)


def _hooks_in(module: ModuleType, folder: Path, context: Context, settings: Settings) -> Hooks:
    if has_hooks(module) or archive.mar_manifest(folder) is None:
        return find_hooks(module)
    torchserve.prepare(context, folder)
    return torchserve.hooks_for(module, folder, settings)


def _own_prediction(hooks: Hooks) -> Hook | None:
    return hooks.transform or hooks.predict_batch or hooks.predict


def _require_prediction(own_model: Any, hooks: Hooks) -> None:
    if hooks.load and not _own_prediction(hooks) and not callable(own_model):
        raise StartupError(
            f"{hooks.load.name} returned a {type(own_model).__name__}, which the default prediction cannot call. "
            "Return a pipeline, or add `def predict_fn(processed_data, model):`."
        )


def _describe(model: LocalModel, hooks: Hooks, task: Task, *, knows_chat: bool) -> Description:
    by_step = {
        "load": hooks.load,
        "preprocess": hooks.transform or hooks.preprocess,
        "predict": _own_prediction(hooks),
        "postprocess": hooks.transform or hooks.postprocess,
    }
    steps = {step: hook.name if hook else "default" for step, hook in by_step.items()}
    batches = hooks.may_overlap and (hooks.predict_batch is not None or task.batches)
    description = Description(model.script, steps, task.name, task.engine_name, batches, tensors=task.tensors())
    description.facts = facts_of(task)
    if isinstance(task, Generation) and steps["predict"] == "default":
        description.streams = task.can_stream and (knows_chat or not hooks.postprocess)
        description.reads_parameters = task.reads_parameters
        description.lacks_scores = samples_on_device(task.model.model)
        description.takes_chat_calls = task.kind == "TextGeneration" and (knows_chat or not hooks.preprocess)
    description.generates = batches and task.generates and steps["predict"] == "default"
    return description


def _settle_overlap(
    description: Description, hooks: Hooks, task: Task, namespaces: list[dict[str, Any]], *, is_asked: bool
) -> None:
    """Note that requests overlap in the script, or else what would batch it."""
    engines = engines_within([task.model, *namespaces]) if is_asked else []  # `accelerate` may have been given a global
    description.generates = is_asked and any(one.stepwise for one in generators_within([task.model, *namespaces]))
    if description.generates or any(engine.signature.batching != "none" for engine in engines):
        description.batches = description.overlaps = True
    elif not is_asked and any(is_encoder(one) or writes_text(one) for one in models_within(task.model)):
        description.why_unbatched = _MAY_BE_BATCHED
    elif is_asked or not hooks.may_overlap:
        description.why_unbatched = _NOTHING_TO_BATCH


@contextmanager
def _blaming(what: str, *, from_script: bool = True) -> Iterator[None]:
    """Turn any failure into a StartupError that carries the traceback, less our own frames."""
    try:
        yield
    except StartupError:
        raise
    except NoVocabularyError as error:
        raise StartupError(str(error)) from None
    except (Exception, SystemExit) as error:
        report = traceback.TracebackException.from_exception(error)
        theirs = [frame for frame in report.stack if not frame.filename.startswith((_OUR_PACKAGE, "<frozen"))]
        if theirs or isinstance(error, SyntaxError):
            report.stack[:] = theirs
        missing, advice = isinstance(error, ModuleNotFoundError) and error.name, ""
        if from_script and transformers4.may_be_the_cause(error):
            advice = f"\n{transformers4.ADVICE}"
        elif missing:
            advice = f"\nInstall {missing}, or list its package in code/requirements.txt."
        elif isinstance(error, ImportError) and (wanted := _IN_COMMON_EXTRA.search(str(error))):
            advice = f"\n{MissingExtraError(wanted[0].lower(), 'common')} Or list it in code/requirements.txt."
        text = "".join(report.format()).rstrip()
        raise StartupError(f"{what} failed:\n{text}{advice}", 507 if is_out_of_memory(error) else 500) from None
