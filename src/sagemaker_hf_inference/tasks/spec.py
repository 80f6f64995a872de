"""`TaskSpec`: all that the server knows of one task.

Any module under tasks/ adds a task by holding a `TaskSpec` in a global. No list names them.
The front reads the specs too, so such a module imports torch and transformers only inside its functions.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.schemas import KindOf, TaskSchema
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.tasks.base import Task
from sagemaker_hf_inference.tasks.batched import BatchedTask
from sagemaker_hf_inference.tasks.generate_parameters import with_template_variables
from sagemaker_hf_inference.tasks.kinds import COMMON, SCALAR, number
from sagemaker_hf_inference.tasks.parameters import Fields, Struct, fields_of, struct

_STOCK_MODULES = ("transformers.pipelines.", f"{__package__}.restored.", f"{__package__}.standalone.")


@dataclass(frozen=True)
class Source:
    """What a task is loaded from."""

    task: str
    folder: Path
    settings: Settings
    options: EngineOptions
    is_from_hub: bool
    is_on_neuron: bool
    adapter_folder: Path | None = None  # of an adapter that cannot be merged
    unmerged: Any = None  # the model with that adapter, already loaded
    stand_in: Any = None  # for the pipeline, if the folder's engine runs without the original model


@dataclass(frozen=True)
class TaskSpec:
    name: str
    schema: TaskSchema
    task_class: type[Task] = Task  # it only calls the pipeline, so it also serves a user's subclass of that
    batched_class: type[BatchedTask] | None = None  # takes over the forward pass of a stock pipeline
    parameters: Struct = COMMON
    aliases: tuple[str, ...] = ()
    architectures: str | None = None  # a pattern for the end of their names; of several tasks the longest match wins
    load: Callable[[Source], Task] | None = None  # if that takes more than transformers' pipeline of this name
    has_kv_cache: bool = False  # for which the front leaves memory when it sizes a pool
    writes_text: bool = False  # so that the routes for chats and completions may call it
    on_neuron: bool = False
    rows: KindOf | None = None  # the type of an answer in a table. Without it, that is JSON text

    @property
    def pipeline(self) -> str:
        """The name of transformers' class for the task, less "Pipeline"."""
        return self.name.title().replace("-", "")

    @property
    def is_compiled(self) -> bool:
        return self.batched_class is not None and self.batched_class.is_compiled

    @cached_property
    def fields(self) -> Fields:
        """The task's parameters, with those that all pipelines have."""
        on_files = {"timeout": number()} if self.task_class.takes_files else {}
        return fields_of(struct(COMMON, self.parameters, **on_files))


@cache
def all_specs() -> dict[str, TaskSpec]:
    """The specs in all modules, less the pipelines in restored/, which import transformers, and in standalone/."""
    modules = pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}.")
    names = [module.name for module in modules if not module.name.startswith(_STOCK_MODULES)]
    members = [member for name in names for member in vars(importlib.import_module(name)).values()]
    return {spec.name: spec for spec in members if isinstance(spec, TaskSpec)}


def canonical(name: str) -> str:
    return next((spec.name for spec in all_specs().values() if name in spec.aliases), name)


def spec_named(name: str | None) -> TaskSpec | None:
    """None for a model's own task, or one of a newer transformers. translation_en_to_de is translation."""
    return all_specs().get(name or "") or all_specs().get(canonical(name or "").partition("_")[0])


def is_stock(pipeline: Any) -> bool:
    """Whether this is a pipeline, and not of a class from a user's code."""
    return type(pipeline).__module__.startswith(_STOCK_MODULES)


def spec_of(pipeline: Any) -> TaskSpec | None:
    """The spec of a pipeline's class, or of the nearest of its bases that has one."""
    stock = (one.__name__ for one in type(pipeline).__mro__ if one.__module__.startswith(_STOCK_MODULES))
    return next(filter(None, map(_by_pipeline().get, stock)), None)


def parameters_of(pipeline: Any) -> Fields:
    """What a caller may give a pipeline. One that is newer than the specs takes the scalars that it names."""
    if spec := spec_of(pipeline):
        return with_template_variables(spec.fields, pipeline) if "tools" in spec.fields else spec.fields
    return _scalars_of(pipeline.__class__) if is_stock(pipeline) else fields_of(COMMON)


@cache
def _by_pipeline() -> dict[str, TaskSpec]:
    return {f"{spec.pipeline}Pipeline": spec for spec in all_specs().values()}


@cache
def _scalars_of(pipeline_class: Any) -> Fields:
    _, *names = inspect.signature(pipeline_class._sanitize_parameters).parameters
    return fields_of(struct(struct(**dict.fromkeys(names, SCALAR)), COMMON))
