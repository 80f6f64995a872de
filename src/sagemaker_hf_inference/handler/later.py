"""Give engines to the models that a script loads once it is serving, while its requests go on.

A child process compiles into the cache. The worker then only opens the result, between two requests.
"""

import gc
import logging
import sys
import time
import weakref
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import FoundModel
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.base import CompileError, first_line
from sagemaker_hf_inference.engines.compile.subprocesses import Child, run_in_child
from sagemaker_hf_inference.engines.discovery import models_within, preprocessors_beside
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from sagemaker_hf_inference.engines.parts import writers_of
from sagemaker_hf_inference.handler.found import ScriptModels, accelerate, substitutes_within
from sagemaker_hf_inference.patches.engines import made
from sagemaker_hf_inference.patches.engines.acceleration import (
    may_gain,
    reason_for,
    reasons,
    refuse_calls,
    remove_substitutes,
)
from sagemaker_hf_inference.patches.transformers4.results import move_generation_settings
from sagemaker_hf_inference.tasks import weights

if TYPE_CHECKING:  # it imports torch
    from sagemaker_hf_inference.engines.watch import Watch

logger = logging.getLogger(__name__)

MAX_COMPILES = 32  # in a worker's life, as a script may go on loading models for ever
_SHARE_OF_TIMEOUT = 1 / 3  # for which opening an engine may hold requests up
_SHARE_FOR_COLLECTING = 0.05  # of the time, where that frees nothing


@dataclass
class _Compile:
    model: weakref.ref[Any]
    watch: "Watch"  # of the model as the child has it
    child: Child["_Outcome"]
    started: float


@dataclass
class _Outcome:
    seconds: float = 0  # that opening takes
    obstacle: str | None = None
    refusal: str | None = None


class LaterModels:
    def __init__(self, found: ScriptModels, options: EngineOptions, settings: Settings) -> None:
        self.version = 0  # rises whenever the list of the models and their engines changes
        self._found, self._options, self._settings = found, options, settings
        self._waiting = dict.fromkeys(found.postponed, 0.0)  # each with the time at which it was first seen
        self._running: _Compile | None = None
        self._compiles = 0
        self._collects_after, self._may_have_dropped = 0.0, False
        made.before_load = weakref.WeakMethod(self.free_dropped)

    def advance(self, request_began: float) -> None:
        """Do what is due after an answer.

        A model is compiled only if it outlives a request that began after it was loaded, and so is not made for one.
        """
        if (new := made.take()) or self._may_have_dropped:
            self.free_dropped()
        if new:
            self._admit(new)
        if self._running and (self._running.child.is_done or self._seconds_left(self._running) <= 0):
            self._finish(self._running)
        if not self._running and self._waiting:
            self._waiting = {one: seen for one, seen in self._waiting.items() if one() is not None}
            if kept := next((one for one, seen in self._waiting.items() if seen < request_began), None):
                del self._waiting[kept]
                gc.collect()  # it may be garbage, in a cycle
                self._start(kept)

    def listing(self) -> list[FoundModel]:
        return self._found.listing(self._options)

    def settle(self) -> None:
        """Wait until every model that is alive has its engine, or a reason for having none."""
        while self._running or self._waiting:
            if self._running:
                self._finish(self._running)
            self.advance(time.monotonic())

    def free_dropped(self) -> None:
        """Free the models that the script has dropped. An engine and its model are a cycle, which may be frozen."""
        self._may_have_dropped = (started := time.monotonic()) < self._collects_after  # so it is tried again
        if self._may_have_dropped or not substitutes_within(self._found.models):
            return
        if hidden := [weakref.ref(one) for one in self._found.out_of_sight() if substitutes_within(one)]:
            is_frozen = gc.get_freeze_count() > 0
            gc.unfreeze()
            gc.collect()
            if is_frozen:
                gc.freeze()
            if all(one() is not None for one in hidden):
                self._collects_after = started + (time.monotonic() - started) / _SHARE_FOR_COLLECTING
            else:
                self.version += 1

    def _admit(self, made_models: list[weakref.ref[Any]]) -> None:
        self.version += 1
        for model in self._found.add(one() for one in made_models):
            try:
                move_generation_settings(model)
                weights.require_trained([model, self._found.pipelines_of(model)], self._settings, from_script=True)
            except StartupError as error:
                refuse_calls(model, str(error))
                continue
            options = self._options_for(model)
            if select.patches_models(options) and may_gain(model, options) and not substitutes_within(model):
                reasons[model] = "it gets an engine only if the script keeps it for another request"
                self._waiting[weakref.ref(model)] = time.monotonic()

    def _options_for(self, model: Any) -> EngineOptions:
        """As at start-up, a named engine or precision is meant only for encoders if there are any."""
        choice = self._options.choice
        is_for_others = select.named_encoders(self._found.holder, choice) and not select.named_encoders(model, choice)
        return replace(self._options, choice=Choice()) if is_for_others else self._options

    def _start(self, reference: weakref.ref[Any]) -> None:
        from sagemaker_hf_inference.engines.watch import Watch

        if (model := reference()) is None:
            return
        self.version += 1
        self._compiles += 1
        if self._compiles > MAX_COMPILES:
            self._leave(model, f"the worker has compiled {MAX_COMPILES} models since it started")
            return
        options = self._options_for(model)
        if model.device.type != "cpu" or options.choice.engine == "torch":  # so nothing is compiled
            self._open(model)
            return
        try:
            select.cast_models(model, options)
            watch, work = Watch(model), partial(_compile, self._holder_of(model), options)
            self._running = _Compile(
                reference, watch, Child(work, may_fork=_may_fork(model, options.choice)), time.monotonic()
            )
            reasons[model] = "its engine is being compiled"
        except (CompileError, StartupError, OSError) as error:
            self._fail(model, str(error))

    def _seconds_left(self, running: _Compile) -> float:
        return running.started + self._options.timeout - time.monotonic()

    def _finish(self, running: _Compile) -> None:
        self._running = None
        self.version += 1
        try:
            outcome = running.child.result(max(self._seconds_left(running), 0))
        except CompileError as error:
            outcome = _Outcome(refusal=f"Compiling the model failed: {error}.")
        change = running.watch.change()
        if (model := running.model()) is None:
            return
        if outcome.refusal:
            self._fail(model, outcome.refusal)
        elif outcome.obstacle or change:
            self._leave(model, outcome.obstacle or f"{change} since it was loaded")
        elif outcome.seconds > _SHARE_OF_TIMEOUT * self._settings.timeout:
            self._fail(
                model, f"Opening its engine would stop requests for {outcome.seconds:.0f} s. Load it in load_fn."
            )
        else:
            self._open(model, running.watch)

    def _open(self, model: Any, watch: "Watch | None" = None) -> None:
        reasons.pop(model, None)
        try:
            accelerate(self._holder_of(model), self._options_for(model))
        except Exception as error:
            self._fail(model, str(error) if isinstance(error, StartupError) else first_line(error))
            return
        # Another of the script's threads may have changed it between the engine's check and the engine's own watch.
        if change := watch and next(filter(None, (one.change() for one in (watch, *substitutes_within(model)))), None):
            remove_substitutes(model)
            self._leave(model, f"{change} since it was loaded")
        else:
            logger.info("Found %s", self._found.describe(model, self._options))

    def _holder_of(self, model: Any) -> list[Any]:
        """All that compiling needs, as a child may have to be sent it."""
        return [model, *preprocessors_beside(self._found.holder)]

    def _fail(self, model: Any, message: str) -> None:
        """Start-up would have stopped if the engine was named, and so now the model's calls fail."""
        if self._options_for(model).choice.may_fall_back:
            self._leave(model, f"it got no engine ({message.rstrip('.')})")
        else:
            logger.error("%s is refused: %s", type(model).__name__, message)
            refuse_calls(model, message)

    def _leave(self, model: Any, reason: str) -> None:
        reasons[model] = reason
        logger.warning("Found %s", self._found.describe(model, self._options))


def _may_fork(model: Any, choice: Choice) -> bool:
    """A forked child that used OpenVINO or CTranslate2 would wait for the threads that they have started here."""
    may_use_them = writers_of(model) or (select.allows(choice, "openvino") and not choice.may_fall_back)
    return not may_use_them or sys.modules.keys().isdisjoint(("openvino", "openvino_genai", "ctranslate2"))


def _compile(holder: list[Any], options: EngineOptions) -> _Outcome:
    """Fill the cache in one more child, and then time what the worker is going to do."""
    logging.disable(logging.ERROR)
    first = run_in_child(partial(_try, holder, options), options.timeout)
    return first if first.obstacle or first.refusal else _try(holder, options)


def _try(holder: list[Any], options: EngineOptions) -> _Outcome:
    (model,), started = models_within(holder), time.monotonic()
    reasons.pop(model, None)
    try:
        accelerate(holder, options)
    except StartupError as error:
        return _Outcome(refusal=str(error))
    return _Outcome(time.monotonic() - started, None if substitutes_within(model) else reason_for(model, options))
