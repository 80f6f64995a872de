"""The process behind `check --samples`: answer the user's requests twice, alone or overlapped, and time them."""

import sys
import time
from contextlib import nullcontext
from itertools import cycle, islice

import msgspec

from sagemaker_hf_inference.core.messages import Description, EngineUse, Request, Response
from sagemaker_hf_inference.tools.shared_state import StateWatch
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.process import startup
from sagemaker_hf_inference.workers.process.loop import answer_whole

_TIMED_REQUESTS = 128
_MIN_REPEATS = 8  # enough to tell a counter from a score that has risen by chance


class Answers(msgspec.Struct):
    description: Description
    count: int  # of the samples
    responses: list[Response] = []  # to the samples, and then to them again, round and round
    per_second: float = 0
    shared: list[str] = []  # the variables that changed under a waiting request
    changes_model: bool = False
    waits: int = 0  # the model calls that gave way
    in_training: list[str] = []  # the layers that are in training mode, where that changes answers
    has_sampled: bool = False  # tokens
    has_drawn: bool = False  # any of torch's random numbers

    @property
    def engines(self) -> list[EngineUse]:
        """What ran the model calls."""
        uses = {use: None for one in self.responses if one.usage.running for use in one.usage.running.engines}
        return [use for use in uses if use.name] or list(uses)


def answer_all(assignment: link.Assignment, bodies: list[tuple[bytes, str]], is_timed: bool) -> Answers:
    """An overlapped run is always timed."""
    service = startup.load_service(assignment, {})
    from sagemaker_hf_inference.handler import script
    from sagemaker_hf_inference.handler.scheduler import Scheduler
    from sagemaker_hf_inference.patches import registry, sampling
    from sagemaker_hf_inference.patches.guards.training import in_training

    scheduler, batcher, timeout = Scheduler(service), service.batcher, assignment.settings.timeout
    answers = Answers(service.description, len(bodies))
    requests = [Request(f"sample-{n}", body, {"content-type": kind}) for n, (body, kind) in enumerate(bodies, start=1)]
    registry.install(sampling.note_sampling)
    if batcher:
        watch = StateWatch(service.task.model, service.namespaces)
        batcher.around_wait = watch.around_wait
    answers.responses = answer_whole(scheduler, requests, timeout)
    if batcher:
        batcher.around_wait = nullcontext
        answers.shared, answers.waits = list(watch.changed), watch.waits
    count = max(len(requests), _TIMED_REQUESTS if is_timed or batcher else _MIN_REPEATS)
    random_state, started = _random_state(), time.perf_counter()
    answers.responses += answer_whole(scheduler, list(islice(cycle(requests), count)), timeout)
    answers.per_second = count / (time.perf_counter() - started)
    answers.has_drawn = _random_state() != random_state
    answers.has_sampled = any(response.usage.generation.has_sampled for response in answers.responses)
    answers.changes_model = bool(batcher and batcher.changed_mode)
    answers.in_training = in_training([service.task.model, *map(vars, script.own_modules())])
    return answers


def _random_state() -> bytes | None:
    torch = sys.modules.get("torch")
    return torch.get_rng_state().numpy().tobytes() if torch else None
