"""The process behind `check --samples`: answer the user's requests twice, time them, and watch the script's state."""

import inspect
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sagemaker_hf_inference.core.messages import Request
from sagemaker_hf_inference.handler import script
from sagemaker_hf_inference.handler.service import HandlerService
from sagemaker_hf_inference.patches import registry, worker
from sagemaker_hf_inference.patches.guards.training import in_training
from sagemaker_hf_inference.tools.differences import Answers
from sagemaker_hf_inference.workers.loop import answer_whole

_TIMED_REQUESTS = 128
_MIN_REPEATS = 8  # enough to tell a counter from a score that has risen by chance
_MAX_DEPTH, _MAX_ITEMS = 3, 200
_COUNTED_BY_PIPELINES = "call_count"


def answer_all(service: HandlerService, bodies: list[tuple[bytes, str]], is_timed: bool) -> Answers:
    """An overlapped run is always timed."""
    requests = [Request(f"sample-{n}", body, {"content-type": kind}) for n, (body, kind) in enumerate(bodies, start=1)]
    batcher, watch = service.batcher, _StateWatch(service.task.model, service.namespaces)
    registry.install(worker.note_sampling)
    service.models.settle(partial(answer_whole, service, requests))
    if batcher:
        batcher.around_wait = watch.around_wait
    # An async script's answers to requests that come alone are what its concurrent ones are then compared with.
    groups = [[one] for one in requests] if service.mode.awaits and not batcher else [requests]
    responses = [response for group in groups for response in answer_whole(service, group)]
    if batcher:
        batcher.around_wait = nullcontext
    count = max(len(requests), _TIMED_REQUESTS if is_timed or batcher else _MIN_REPEATS)
    random_state, started = _random_state(), time.perf_counter()
    responses += answer_whole(service, list(islice(cycle(requests), count)))
    return Answers(
        service.description,
        len(bodies),
        responses,
        per_second=count / (time.perf_counter() - started),
        shared=list(watch.changed),
        changed_mode=batcher.changed_mode if batcher else None,
        waits=watch.waits,
        in_training=in_training([service.task.model, *map(vars, script.own_modules())]),
        has_drawn=_random_state() != random_state,
    )


def _random_state() -> bytes | None:
    torch = sys.modules.get("torch")
    return torch.get_rng_state().numpy().tobytes() if torch else None


class _StateWatch:
    """Names the variables of a script that another request changed while one was waiting at its model call."""

    def __init__(self, model: Any, namespaces: list[dict[str, Any]]) -> None:
        self.changed: dict[str, None] = {}  # in order
        self.waits = 0
        self._model, self._namespaces = model, namespaces
        self._own_modules = {namespace["__name__"] for namespace in namespaces}

    @contextmanager
    def around_wait(self) -> Iterator[None]:
        self.waits += 1
        before = self._read()
        yield
        self.changed |= {name: None for name, value in self._read().items() if before.get(name, ()) != value}

    def _read(self) -> dict[str, Any]:
        variables = {
            f"{name} in {Path(namespace['__file__']).name}": value
            for namespace in self._namespaces
            for name, value in namespace.items()
            if not name.startswith("__")
        }
        if isinstance(self._model, dict | list | tuple):
            variables["what load_fn returned"] = self._model
        for name, value in getattr(self._model, "__dict__", {}).items():
            if name != _COUNTED_BY_PIPELINES:
                variables[f"the model's attribute {name}"] = value
        return {name: self._summary(value, _MAX_DEPTH) for name, value in variables.items()}

    def _summary(self, value: Any, depth: int) -> Any:
        """Something that compares equal for as long as `value` stays as it is."""
        if isinstance(value, str | bytes | int | None):
            return value
        if isinstance(value, float):
            return repr(value)
        parts = self._parts_of(value) if depth else ()
        return id(value), len(parts), [self._summary(part, depth - 1) for part in islice(parts, _MAX_ITEMS)]

    def _parts_of(self, value: Any) -> Any:
        if isinstance(value, dict | list | tuple | set):
            return value.values() if isinstance(value, dict) else value
        owner = value if inspect.isclass(value) or inspect.isfunction(value) else type(value)
        from_script = owner.__module__ in self._own_modules or owner is SimpleNamespace
        return getattr(value, "__dict__", {}).values() if from_script else ()
