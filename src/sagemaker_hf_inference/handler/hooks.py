"""Find the hooks in a script, and refuse those that could not be called."""

import difflib
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.handler.event_loop import EventLoop

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Kind:
    names: tuple[str, ...]
    parameters: tuple[str, ...]
    required: int


_KINDS = {
    "load": _Kind(("load_fn", "model_fn"), ("model_dir",), 1),
    "preprocess": _Kind(("preprocess_fn", "input_fn"), ("input_data", "content_type"), 1),
    "predict": _Kind(("predict_fn",), ("processed_data", "model"), 2),
    "predict_batch": _Kind(("predict_batch_fn",), ("batch", "model"), 2),
    "postprocess": _Kind(("postprocess_fn", "output_fn"), ("prediction", "accept"), 1),
    "transform": _Kind(("transform_fn",), ("model", "input_data", "content_type", "accept"), 4),
}
_NAMES = [name for kind in _KINDS.values() for name in kind.names]
# Where a script has both, the hook on the left is used.
_REPLACES = {
    "model_fn": ["load_fn"],
    "input_fn": ["preprocess_fn"],
    "output_fn": ["postprocess_fn"],
    "transform_fn": ["preprocess_fn", "predict_batch_fn", "postprocess_fn"],
    "predict_batch_fn": ["predict_fn"],
}
_NEVER_BESIDE_TRANSFORM = ("input_fn", "predict_fn", "output_fn")


@dataclass(frozen=True)
class Hook:
    name: str
    function: Callable[..., Any]
    positional: int  # how many of the arguments it takes, the context being the last
    context_by_keyword: bool = False
    is_async: bool = False  # by its definition. A plain wrapper of such a function shows it only by what it returns

    def __call__(self, *arguments: Any, context: object) -> Any:
        keywords = {"context": context} if self.context_by_keyword else {}
        return self.function(*(*arguments, context)[: self.positional], **keywords)


@dataclass(frozen=True)
class Hooks:
    load: Hook | None = None
    preprocess: Hook | None = None
    predict: Hook | None = None
    predict_batch: Hook | None = None
    postprocess: Hook | None = None
    transform: Hook | None = None
    asks_overlap: bool = False  # --batch-hooks, or BATCH_HOOKS where the setting says nothing
    chat_aware: bool = False  # CHAT_HOOKS
    loop: EventLoop = field(default_factory=EventLoop)

    @property
    def own_prediction(self) -> Hook | None:
        return self.transform or self.predict_batch or self.predict

    @property
    def first_async(self) -> Hook | None:
        """Of those that a request passes through."""
        return next(
            (one for one in (self.preprocess, self.own_prediction, self.postprocess) if one and one.is_async), None
        )

    @property
    def steps(self) -> dict[str, str]:
        """The name of the function that runs each step."""
        by_step = {
            "load": self.load,
            "preprocess": self.transform or self.preprocess,
            "predict": self.own_prediction,
            "postprocess": self.transform or self.postprocess,
        }
        return {step: hook.name if hook else "default" for step, hook in by_step.items()}


def has_hooks(script: ModuleType) -> bool:
    return any(hasattr(script, name) for name in (*_NAMES, "EndpointHandler"))


def with_switches(hooks: Hooks, script: ModuleType, settings: Settings) -> Hooks:
    in_script = _switch_in(script, "BATCH_HOOKS")
    asks_overlap = in_script if settings.batch_hooks is None else settings.batch_hooks
    return replace(hooks, asks_overlap=asks_overlap, chat_aware=_switch_in(script, "CHAT_HOOKS"))


def _switch_in(script: ModuleType, name: str) -> bool:
    if not isinstance(value := getattr(script, name, False), bool):
        raise StartupError(f"{name} in {script.__file__} is {value!r}, but must be True or False.")
    return value


def find_hooks(script: ModuleType) -> Hooks:
    present = [name for name in _NAMES if getattr(script, name, None) is not None]
    if "transform_fn" in present and (clashes := [name for name in _NEVER_BESIDE_TRANSFORM if hasattr(script, name)]):
        raise StartupError(
            f"{script.__file__} has transform_fn beside {' and '.join(clashes)}. "
            "transform_fn takes the place of those steps: keep either it or them."
        )
    for winner, losers in _REPLACES.items():
        for name in [name for name in losers if name in present and winner in present]:
            logger.warning("The script has both %s and %s; %s is used", name, winner, winner)
            present.remove(name)
    names = {step: name for step, kind in _KINDS.items() for name in kind.names if name in present}
    if not names and inspect.isclass(endpoint_handler := getattr(script, "EndpointHandler", None)):
        is_async = _is_async(endpoint_handler.__call__)
        return Hooks(
            load=Hook("EndpointHandler", endpoint_handler, 1),
            predict=Hook("EndpointHandler", lambda data, handler: handler(data), 2, is_async=is_async),
        )
    _report_near_misses(script, names)
    found: dict[str, Any] = {step: _bind(name, getattr(script, name), _KINDS[step]) for step, name in names.items()}
    hooks = Hooks(**found)
    return replace(
        hooks, load=hooks.load and replace(hooks.load, function=partial(hooks.loop.load, hooks.load.function))
    )


def _report_near_misses(script: ModuleType, found: dict[str, str]) -> None:
    own = [name for name, value in vars(script).items() if getattr(value, "__module__", None) == script.__name__]
    if found:  # every hook takes an argument, so a function with none is a helper, such as a cached `model()`
        own = [name for name in own if _takes_arguments(getattr(script, name))]
    taken = [name for step in found for name in _KINDS[step].names]
    misses = {name: meant for name in own if name not in _NAMES and (meant := _meant_by(name)) and meant not in taken}
    advice = "; ".join(f"rename {name} to {meant}" for name, meant in misses.items())
    if misses and not found:
        raise StartupError(f"{script.__file__} has no hook, so it would do nothing. To use it, {advice}.")
    if misses:
        logger.warning("If the script means these as hooks, %s", advice)
    elif not found:
        logger.warning("%s has none of the hooks (%s)", script.__file__, ", ".join(_NAMES))


def _takes_arguments(function: Any) -> bool:
    try:
        return bool(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return False


def _meant_by(name: str) -> str | None:
    stem = name.lower().removesuffix("_function").removesuffix("_func").removesuffix("_handler")
    guesses = [stem + "_fn", stem.partition("_")[0] + "_fn", *difflib.get_close_matches(stem, _NAMES, 1, 0.8)]
    return next((guess for guess in guesses if guess in _NAMES), None)


def _bind(name: str, function: Any, kind: _Kind) -> Hook:
    form = f"Write it as `def {name}({', '.join(kind.parameters)}):`; one more parameter receives the context."
    if not callable(function):
        raise StartupError(f"{name} is a {type(function).__name__}, not a function. {form}")
    usual = len(kind.parameters)
    try:
        signature = inspect.signature(function)
    except ValueError:  # built-in functions have none
        return Hook(name, function, usual)

    parameters = list(signature.parameters.values())
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    count = min(len(positional), usual + 1)
    if any(p.kind == p.VAR_POSITIONAL for p in parameters):
        count = max(count, usual)
    by_keyword = any(p.kind == p.KEYWORD_ONLY and p.name == "context" for p in parameters)
    try:
        signature.bind(*range(max(count, kind.required)), **({"context": None} if by_keyword else {}))
    except TypeError:
        raise StartupError(f"{name}{signature} has the wrong parameters. {form}") from None
    return Hook(name, function, count, by_keyword, _is_async(function))


def _is_async(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    forms = function, type(function).__call__
    return any(inspect.iscoroutinefunction(one) or inspect.isasyncgenfunction(one) for one in forms)
