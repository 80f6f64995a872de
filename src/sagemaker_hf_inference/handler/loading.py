"""Start-up: import the script, load the model, and settle who runs each step."""

import logging
import re
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import MissingExtraError, StartupError, is_out_of_memory
from sagemaker_hf_inference.core.logs import listed
from sagemaker_hf_inference.core.messages import Description, Sharing
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines import devices, half, select
from sagemaker_hf_inference.engines.discovery import models_within, tokenizers_within
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from sagemaker_hf_inference.handler import acceleration, compat, mode, script
from sagemaker_hf_inference.handler.adapter_choice import without_choice
from sagemaker_hf_inference.handler.adapter_store import AdapterStore
from sagemaker_hf_inference.handler.compat import torchserve
from sagemaker_hf_inference.handler.context import Context
from sagemaker_hf_inference.handler.default_use import Use, use_of_default
from sagemaker_hf_inference.handler.facts import describe
from sagemaker_hf_inference.handler.found import ScriptModels, options_for_found
from sagemaker_hf_inference.handler.hooks import Hooks, find_hooks, has_hooks, with_switches
from sagemaker_hf_inference.handler.later import LaterModels
from sagemaker_hf_inference.models import archive, named_adapters
from sagemaker_hf_inference.models.files import torch_weights
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.patches import registry, transformers4, worker
from sagemaker_hf_inference.patches.engines import made
from sagemaker_hf_inference.patches.engines.acceleration import remove_stale_engines
from sagemaker_hf_inference.patches.guards import training
from sagemaker_hf_inference.patches.transformers4.results import move_generation_settings
from sagemaker_hf_inference.patches.transformers4.tokenizers import NoVocabularyError
from sagemaker_hf_inference.tasks import caller, catalogue, weights
from sagemaker_hf_inference.tasks.base import Task
from sagemaker_hf_inference.tasks.spec import canonical, spec_named

logger = logging.getLogger(__name__)

_SHARE_OF_LOAD = 0.5  # of its time limit, after which no more is compiled that the script works without
_OUR_PACKAGE = str(Path(__file__).parents[1])
_IN_COMMON_EXTRA = re.compile(r"\b(timm|torchvision|pandas)\b", re.IGNORECASE)


@dataclass
class Loaded:
    hooks: Hooks
    task: Task  # holds the model, and is the default prediction on it
    description: Description
    namespaces: list[dict[str, Any]]  # the globals of the script and its sibling modules
    found: ScriptModels
    later: LaterModels
    adapters: AdapterStore | None  # if it takes any


def load(model: LocalModel, settings: Settings, options: EngineOptions, context: Context) -> Loaded:
    started = time.monotonic()
    settings, options = _for_adapters(model, settings, options)
    worker.install(model, settings, has_gpu=options.has_gpu)
    acceleration.current = replace(options, sharing=Sharing.OVERLAPPED) if _may_ask_overlap(settings) else options
    script.enter(model)
    made.take()  # another script's, in a process of tests
    hooks, incomplete = Hooks(), weights.Incomplete()
    if model.script:
        compat.provide_modules()
        with _blaming(f"Importing {model.script}"), incomplete.collecting():
            module = script.import_script(model.script, model.sources)
            hooks = _hooks_in(module, Path(model.folder), context, settings)
        hooks = with_switches(hooks, module, settings)
    options = replace(options, in_script=bool(hooks.load or hooks.own_prediction), sharing=mode.prepare_for(hooks))
    # Only now, as a script may set what CUDA reads as it starts.
    options = acceleration.current = _with_usable_gpu(options, settings, context)
    own_model = None
    if hooks.load:
        with _blaming(hooks.load.name), incomplete.collecting():
            own_model = hooks.load(model.folder, context=context)
        _require_prediction(own_model, hooks)
    modules = list(dict.fromkeys([module, *script.own_modules()])) if model.script else []
    namespaces = list(map(vars, modules))
    load_hook = hooks.load.name if hooks.load else None
    with _blaming("Checking the script's models"):
        found = ScriptModels(own_model, modules, load_hook)
        for one in found.models if settings.expect_adapters else ():
            weights.leave_head_to_adapters(one)
        weights.require_trained([*incomplete.models(), own_model, *namespaces], settings, from_script=True)
        training.require_eval(own_model, modules, load_hook)
        move_generation_settings(found.models)
    # A named engine or precision is for the models that the script has, if it gives us none to call.
    has_others = bool(found.models or found.is_awaited)
    if hooks.load:
        with _blaming(f"Preparing what {hooks.load.name} returned"):
            remove_stale_engines(own_model)
            its_options = replace(options, choice=Choice()) if has_others and not models_within(own_model) else options
            task = catalogue.for_own_model(own_model, settings, its_options, predicts=not hooks.own_prediction)
            acceleration.accelerate_task(task, its_options)
    else:
        with _blaming(f"Loading the model in {model.folder}", from_script=False):
            task = _default_task(model, use_of_default(hooks), settings, options)
            if task.model is None and len(tokenizers := tokenizers_within(namespaces)) == 1:
                task.sole_tokenizer = tokenizers[0]
    options = options_for_found(options)
    with _blaming("Preparing the script's models"):
        done, until = models_within(task.model), started + _SHARE_OF_LOAD * settings.load_timeout
        found.accelerate([one for one in found.models if one not in done], options, until)
    if options.has_gpu and hooks.load:
        devices.warn_if_unused(task.model, "The GPU is", 'move it with .to("cuda")')
    elif hooks.load and hardware.neuron_core_count():
        devices.warn_if_unused(task.model, "The NeuronCores are", "load one that was compiled for them")
    half.warn_if_emulated([task.model, *found.models])
    registry.require_guards()
    description = describe(model.script, hooks, task, found, options)
    for one in description.models:
        logger.info("Found %s", one)
    adapters = None
    if settings.expect_adapters:
        bases = [one for one in models_within([task.model, *found.models]) if not hasattr(one, "stored_engine")]
        adapters = AdapterStore(model, bases, settings, may_load_later=found.may_load_later)
        logger.info("Adapters: %s", listed(list(model.adapters), 10) or "none yet")
    return Loaded(hooks, task, description, namespaces, found, LaterModels(found, options, settings), adapters)


def _for_adapters(model: LocalModel, settings: Settings, options: EngineOptions) -> tuple[Settings, EngineOptions]:
    if not (settings := named_adapters.expecting(settings, model)).expect_adapters:
        return settings, options
    samples = options.samples and [without_choice(one)[0] for one in options.samples]
    task = settings.task or named_adapters.task_for_heads(model)
    return replace(settings, task=task), replace(options, is_adaptable=True, samples=samples)


def _default_task(model: LocalModel, use: Use, settings: Settings, options: EngineOptions) -> Task:
    """The folder's model, with no more made ready than the script can use."""
    folder = Path(model.folder)
    if use is Use.NOTHING:
        return _without_model(folder, settings)
    if use is Use.TOKENIZER and torch_weights(folder) and select.patches_models(options_for_found(options)):
        options = replace(options, choice=Choice("torch"), sharing=Sharing.ALONE)
    task = catalogue.load_default(folder, settings, options, is_from_hub=model.is_from_hub)
    acceleration.accelerate_task(task, options)
    worker.guard_default_model(task.model)
    return task


def _without_model(folder: Path, settings: Settings) -> Task:
    """A task that only has bodies decoded for the script as the folder's own task would, if it has one."""
    task = Task(None, None, settings, None, is_ours=False)
    with suppress(StartupError):
        if spec := spec_named(canonical(settings.task) if settings.task else catalogue.infer_task(folder)):
            kind = spec.batched_class or spec.task_class
            task.csv_fields, task.takes_files, task.known_parameters = kind.csv_fields, kind.takes_files, spec.fields
    return task


def _may_ask_overlap(settings: Settings) -> bool:
    """A script may call `accelerate` while it is imported, before its BATCH_HOOKS can be read."""
    if settings.batch_hooks is None:
        return bool(caller.operator and caller.operator.names("BATCH_HOOKS"))
    return settings.batch_hooks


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


def _require_prediction(own_model: Any, hooks: Hooks) -> None:
    if hooks.load and not hooks.own_prediction and not callable(own_model):
        raise StartupError(
            f"{hooks.load.name} returned a {type(own_model).__name__}, which the default prediction cannot call. "
            "Return a pipeline, or add `def predict_fn(processed_data, model):`."
        )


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
        registry.require_guards()  # an import that failed for that may have been turned into any error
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
