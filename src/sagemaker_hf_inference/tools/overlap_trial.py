"""The process behind `check --samples`: answer the user's requests, alone or overlapped, and time them."""

import time
from contextlib import nullcontext
from itertools import cycle, islice

import msgspec

from sagemaker_hf_inference.messages import Description, Request, Response
from sagemaker_hf_inference.tools.shared_state import StateWatch
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.process import startup
from sagemaker_hf_inference.workers.process.loop import answer_whole

_TIMED_REQUESTS = 128


class Answers(msgspec.Struct):
    description: Description
    first: list[Response] = []
    again: list[Response] = []  # to the first few, which shows what differs from one time to the next
    per_second: float = 0
    shared: list[str] = []  # the variables that changed under a waiting request
    changes_model: bool = False
    waits: int = 0  # the model calls that gave way


def answer_all(assignment: link.Assignment, bodies: list[tuple[bytes, str]]) -> Answers:
    service = startup.load_service(assignment, {})
    from sagemaker_hf_inference.handler.scheduler import Scheduler

    settings, batcher = assignment.settings, service.batcher
    answers = Answers(service.description)
    if settings.batch_hooks and not batcher:
        return answers
    requests = [Request(f"sample-{n}", body, {"content-type": kind}) for n, (body, kind) in enumerate(bodies, start=1)]
    if batcher:
        watch = StateWatch(service.task.model, batcher.namespaces)
        batcher.around_wait = watch.around_wait
    answers.first = answer_whole(Scheduler(service), requests, settings.timeout)
    if batcher:
        batcher.around_wait = nullcontext
        answers.shared = list(watch.changed)
        answers.changes_model = not batcher.is_sharing
        answers.waits = watch.waits
    started = time.perf_counter()
    again = answer_whole(Scheduler(service), list(islice(cycle(requests), _TIMED_REQUESTS)), settings.timeout)
    answers.per_second = _TIMED_REQUESTS / (time.perf_counter() - started)
    answers.again = again[: len(requests)]
    return answers
