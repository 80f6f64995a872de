"""A script sees one request at a time, from its first hook to its last, unless it cannot tell or has asked."""

import pytest

from tests.support.every_task import load_case
from tests.support.models import with_script
from tests.support.services import request

STATE = "import json, transformers\nstate = {}\n"
LOAD = "def model_fn(folder): return transformers.pipeline('text-classification', folder)\n"
KEEP = "def input_fn(body, kind):\n    state.update(json.loads(body))\n    return state['inputs']\n"
RETURN = "def output_fn(prediction, accept): return state['inputs']\n"
PREDICT = "def predict_fn(data, model): state.update(data)\n"


@pytest.fixture
def script(load, tmp_path):
    return lambda source: load_case(load, "text-classification", with_script(tmp_path, STATE + source))


def bodies_of(service, requests):
    return [one.body for one in service.handle(requests)]


@pytest.mark.parametrize("source", [KEEP + RETURN, LOAD + KEEP + RETURN, PREDICT + RETURN])
def test_what_a_script_keeps_between_hooks_is_its_own_requests(script, source):
    service = script(source)
    assert bodies_of(service, [request({"inputs": text}) for text in "abc"]) == [b"a", b"b", b"c"]
    assert not service.description.mode.batches


def test_and_its_own_lines(script):
    assert script(PREDICT + RETURN).send('{"inputs": "a"}\n{"inputs": "b"}\n').body == b"a\nb\n"


@pytest.mark.parametrize(
    "hook", ["output_fn = parts", "def output_fn(p, accept, context): return parts(p, 0, context)"]
)
def test_a_stream_ends_before_the_next_requests_hook_begins(script, hook):
    parts = """
def parts(prediction, accept, context):
    state["tag"] = context.get_request_header(0, "tag")
    yield "first "
    yield state["tag"]
"""
    requests = [request({"inputs": "a"}, tag=tag) for tag in "xy"]
    assert bodies_of(script(parts + hook), requests) == [b"first x", b"first y"]


@pytest.mark.parametrize(
    ("source", "batches"),
    [
        (KEEP, True),
        (LOAD, True),
        (RETURN, True),
        (LOAD + RETURN, True),
        (KEEP + RETURN + "def predict_batch_fn(batch, model): return batch", True),
        (LOAD + KEEP, False),
    ],
)
def test_which_scripts_are_batched(script, source, batches):
    assert script(source).description.mode.batches == batches
