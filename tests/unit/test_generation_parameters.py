"""Text Generation Inference's parameters, grammars, and tools, on the default task."""

import json
import re

import pytest

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.generation.tools import Tools
from tests.support import models
from tests.support.generation import GREEDY, bodies, events_of, joined, typed
from tests.support.services import load_service, request

pytestmark = pytest.mark.both_transformers

SCHEMA = {
    "type": "object",
    "properties": {"tide": {"enum": ["ebb", "flood"]}, "safe": {"$ref": "#/$defs/flag"}},
    "required": ["tide", "safe"],
    "additionalProperties": False,
    "$defs": {"flag": {"type": "boolean"}},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("log", "warn")]
NEW_TEXT = {"return_full_text": False}


@pytest.fixture(scope="module")
def writer():
    return load_service(models.from_hub(models.GENERATION))


@pytest.fixture(scope="module")
def chatter(tmp_path_factory):
    return load_service(models.tiny_writer("LlamaForCausalLM", tmp_path_factory.mktemp("llama")))


def test_details(writer):
    (answer,) = writer.ask("1, 2, 3,", details=True, stop_sequences=[", 5"], watermark=False, temperature=0)
    details = answer["details"]
    assert (answer["generated_text"], details["finish_reason"]) == ("1, 2, 3, 4, 5", "stop_sequence")
    assert ([token["text"] for token in details["tokens"]], details["generated_tokens"]) == ([" 4", ",", " 5"], 3)
    assert writer.ask(["1,", "a,"], details=True, **GREEDY)[1][0]["details"]["finish_reason"] == "length"


def test_a_stop_text_in_the_prompt_stops_nothing(writer):
    assert writer.ask("1, 2, 3,", stop=["3,", "7"], **GREEDY) == [{"generated_text": "1, 2, 3, 4, 5, 6, 7"}]


def test_a_stop_text_does_not_begin_in_the_prompt(writer):
    assert writer.ask("1, 2, 3,", stop=[", 4", "6"], **GREEDY) == [{"generated_text": "1, 2, 3, 4, 5, 6"}]
    answer = joined(*writer.handle([typed("1, 2, 3,", stop=[", 4", "6"])]))
    assert (answer.text, answer.finish.reason) == (" 4, 5, ", "stop_sequence")


def test_truncate_keeps_the_end(writer):
    long = "word " * 2000 + "1, 2, 3,"
    assert writer.ask(long, truncate=6, **GREEDY | NEW_TEXT) == writer.ask(" 1, 2, 3,", **GREEDY | NEW_TEXT)
    assert writer.ask(long, truncate=6, **GREEDY)[0]["generated_text"].startswith(long + " 4")


def test_a_stream_may_repeat_its_prompt(writer):
    body = {"inputs": "1, 2,", "parameters": GREEDY | {"return_full_text": True}, "stream": True}
    assert events_of(writer.send(body).body)[-1]["generated_text"] == writer.ask("1, 2,", **GREEDY)[0]["generated_text"]


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"watermark": True}, "watermark"),
        ({"best_of": 2}, "best_of"),
        ({"details": True, "num_beams": 2}, "num_beams"),
        ({"grammar": {"type": "lark", "value": "start: /a/"}}, "grammar"),
        ({"grammar": {"type": "regex", "value": "(a"}}, "cannot be enforced"),
        ({"grammar": {"type": "json", "value": "{"}}, "must be a JSON schema"),
        ({"grammar": {"type": "json", "value": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"grammar": {"type": "json", "value": {"$ref": "file:///no/such/schema.json"}}}, "cannot be enforced"),
        ({"grammar": {"type": "regex", "value": "a"}, "min_new_tokens": 5}, "min_new_tokens"),
    ],
)
def test_refusals(writer, parameters, named):
    assert named in writer.refusal("Once", **GREEDY | parameters)


def test_each_answer_keeps_to_its_own_grammar(chatter):
    grammars = [{"type": "json", "value": SCHEMA}, {"type": "regex", "value": r"\d{3}-[a-c]"}, None] * 2
    sampled = NEW_TEXT | {"max_new_tokens": 50, "do_sample": True}
    answers = bodies(
        chatter.handle([request({"inputs": "Say", "parameters": sampled | {"grammar": one}}) for one in grammars])
    )
    texts = [answer[0]["generated_text"] for answer in answers]
    assert all(
        json.loads(text)["tide"] in ("ebb", "flood") and type(json.loads(text)["safe"]) is bool for text in texts[::3]
    )
    assert all(re.fullmatch(r"\d{3}-[a-c]", text) for text in texts[1::3])
    assert all(len(text) > 60 for text in texts[2::3])


def test_an_answer_without_a_length_may_fill_the_context(chatter):
    chat = [{"role": "user", "content": "Go on."}]
    finish = joined(*chatter.handle([typed(chat, {"do_sample": False, "eos_token_id": 9}, fills_context=True)])).finish
    assert (finish.reason, finish.prompt_tokens + finish.new_tokens) == ("length", 257)


@pytest.mark.parametrize("content", ["Go on.", [{"type": "text", "text": "Go on."}], None])
def test_tools_reach_a_template_that_knows_none(chatter, content):
    chat = [{"role": "user", "content": content}]
    plain, with_tools = (
        chatter.send({"inputs": chat, "parameters": GREEDY | one}) for one in ({}, {"tools": TOOLS[:1]})
    )
    assert with_tools.usage.generation.prompt_tokens > plain.usage.generation.prompt_tokens + 50
    assert json.loads(with_tools.body)[0]["generated_text"][0] == chat[0]


@pytest.mark.parametrize(("tools", "choice"), [([{"type": "function"}], "auto"), ([], "required"), (TOOLS, {})])
def test_tools_that_cannot_be_read(tools, choice):
    with pytest.raises(InferenceError, match="tool"):
        Tools.chosen(tools, choice, allows_several=True)
