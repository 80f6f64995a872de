"""A parameter means the same on each route that generates text, and whoever has set it."""

import json

import pytest

from sagemaker_hf_inference.testing import Client
from tests.support import models

pytestmark = pytest.mark.both_transformers

CHAT = [{"role": "user", "content": "Hello"}]
AMPERSAND = 5  # in GPT-2's vocabulary
ONLY_AMPERSANDS = {"sequence_bias": [[[AMPERSAND], 100.0]], "max_new_tokens": 3}
OWN_VALUES = f"""
import json, numpy, torch
def preprocess_fn(body, content_type):
    parameters = {{
        "max_new_tokens": numpy.int64(3),
        "repetition_penalty": numpy.float32(1.5),
        "eos_token_id": torch.tensor([1, 2]),
        "suppress_tokens": range(3),
        "sequence_bias": [(({AMPERSAND},), numpy.float32(1000))],
    }}
    return json.loads(body) | {{"parameters": parameters}}
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.tiny_writer("LlamaForCausalLM", tmp_path_factory.mktemp("llama"), max_position_embeddings=64)


@pytest.fixture(scope="module")
def client(llama):
    defaults = {"details": True, "stop": ["&&"], "do_sample": False}
    with Client(llama, engine="torch", env={"SAGEMAKER_HF_PARAMETERS": json.dumps(defaults)}) as client:
        yield client


def generated(client, **parameters):
    return client.request("POST", "/generate", {"inputs": "Hi", "parameters": ONLY_AMPERSANDS | parameters})


def chatted(client, messages=CHAT, **fields):
    return client.request("POST", "/v1/chat/completions", {"messages": messages, "max_tokens": 2} | fields)


def test_a_request_switches_the_servers_defaults_off(client):
    answer = generated(client).json()
    assert (answer["generated_text"], answer["details"]["finish_reason"]) == ("&&", "stop_sequence")
    assert generated(client, details=False, stop=[]).json() == {"generated_text": "&&&"}


def test_parameters_are_checked_as_on_invocations(client):
    assert generated(client, do_sample=1, details=0).json() == {"generated_text": "&&"}
    refused = generated(client, truncate=2**25)
    assert (refused.status_code, '"truncate"' in refused.json()["error"]) == (400, True)


def test_all_stop_texts_of_a_chat_count(client):
    parameters = ONLY_AMPERSANDS | {"stop_sequences": ["&"]}
    answer = client.invoke({"messages": CHAT, "stop": "never", "parameters": parameters}).json()
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]) == ("stop", 1)


def test_a_chat_may_hold_numbers_beyond_64_bits(client):
    call = {"id": "1", "function": {"name": "pay", "arguments": json.dumps({"wei": 10**20})}}
    messages = [*CHAT, {"role": "assistant", "tool_calls": [call]}]
    assert chatted(client, messages).json()["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("depth", [300, 950])
def test_the_arguments_of_a_call_keep_to_the_limits_on_json(client, depth):
    call = {"id": "1", "function": {"name": "pay", "arguments": "[" * depth + "]" * depth}}
    refused = chatted(client, [*CHAT, {"role": "assistant", "tool_calls": [call]}])
    assert (refused.status_code, "deep" in refused.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("fields", "named"),
    [({"max_tokens": 500, "logit_bias": {"7": 100}}, '"max_tokens"'), ({"temperature": 1e-9}, '"temperature"')],
)
def test_a_callers_fault_is_a_400_however_late_it_shows(client, fields, named):
    refused = chatted(client, **fields)
    assert (refused.status_code, named in refused.json()["error"]["message"]) == (400, True)


def test_a_script_may_give_values_that_json_lacks(llama, tmp_path):
    with Client(models.with_script(tmp_path, OWN_VALUES, llama), engine="torch") as client:
        assert client.invoke({"inputs": "Hi"}).json() == [{"generated_text": "Hi&&&"}]


def test_a_chat_has_no_empty_chunks_while_a_hook_holds_text_back(llama):
    with Client(llama, models.EXAMPLES / "redaction" / "code", engine="torch") as client:
        chunks = chatted(client, logit_bias={AMPERSAND: 100}, max_tokens=3, stream=True).events()
    assert [chunk["choices"][0]["delta"]["content"] for chunk in chunks] == ["&&&"]
