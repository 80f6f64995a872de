"""What tests of generation share."""

import contextlib
import json

from sagemaker_hf_inference.core.messages import Answered, Streamed
from sagemaker_hf_inference.patches.engines.generate import generators_of

GREEDY = {"do_sample": False, "max_new_tokens": 8}
PROMPTS = ["The harbour", "Once upon a time, in a town by the sea,", "1, 2, 3,", "A " * 40, "Why?"]


def events_of(body):
    return [json.loads(frame.removeprefix(b"data:")) for frame in body.split(b"\n\n") if frame]


def bodies(responses):
    assert [response.status for response in responses] == [200] * len(responses), responses
    return [json.loads(response.body) for response in responses]


def run_until(scheduler, condition, events=None):
    events = [] if events is None else events
    for _ in range(5000):
        if condition(events):
            return events
        events += scheduler.step()
    raise AssertionError("it never happened")


def tokens_in(events, number):
    return [event.piece for event in events if isinstance(event, Streamed) and event.number == number]


def answered(events):
    return [event.number for event in events if isinstance(event, Answered)]


@contextlib.contextmanager
def counting_passes(model):
    """The number of rows in each of torch's own passes, without a hook, which would count as a change of the model."""
    import torch

    head, rows = model.get_output_embeddings(), []
    linear = torch.nn.functional.linear

    def counted(values, weight, bias=None):
        if weight is head.weight:
            rows.append(values.shape[0] * values.shape[1])
        return linear(values, weight, bias)

    torch.nn.functional.linear = counted
    try:
        yield rows
    finally:
        torch.nn.functional.linear = linear


def held_jobs(model):
    generators = generators_of(model)
    return sum(len(one._jobs) for one in [*generators.ready, generators.stepwise])
