"""OpenAI's Responses API, with its own client."""

import itertools
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support import scripted

ASK = {"model": "any", "temperature": 0}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "name": "sky", "parameters": CITY, "strict": False}]
CALLS = "".join(
    f'<tool_call>{{"name": "sky", "arguments": {{"city": "{one}"}}}}</tool_call>' for one in ("Oslo", "Rome")
)
TURN = f"<think>Two.</think>Wait.{CALLS}<|end|>"


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted.speaker(tmp_path_factory.mktemp("speaker")) as speaker:
        yield speaker


def test_a_text_with_instructions(model):
    create = model.says("Hi there<|end|>").responses.create
    answer = create(input="Hello", instructions="Be brief.", store=False, metadata={"a": "b"}, top_logprobs=2, **ASK)
    assert (answer.output_text, answer.status, answer.metadata) == ("Hi there", "completed", {"a": "b"})
    assert model.prompt == "<|turn|>system:Be brief.<|end|><|turn|>user:Hello<|end|><|turn|>assistant:"
    assert (answer.usage.input_tokens, answer.usage.output_tokens) == (len(scripted.voice.prompts[0]), 3)
    assert [(one.token, len(one.top_logprobs)) for one in answer.output[0].content[0].logprobs] == [
        ("Hi", 2),
        (" there", 2),
    ]
    cut = create(input="Hello", max_output_tokens=1, **ASK)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == ("Hi", "incomplete", "max_output_tokens")


def test_a_whole_loop(model):
    create, asked = model.says(TURN, "Both.<|end|>").responses.create, [{"role": "user", "content": "Hello"}]
    turn = create(input=asked, tools=TOOLS, **ASK)
    thought, _, *calls = turn.output
    assert (thought.content[0].text, turn.output_text, turn.usage.output_tokens_details.reasoning_tokens) == (
        "Two.",
        "Wait.",
        4,
    )
    assert [json.loads(call.arguments)["city"] for call in calls] == ["Oslo", "Rome"]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": sky}
        for call, sky in zip(calls, ["snow", "sun"], strict=True)
    ]
    assert create(input=[*asked, *turn.output, *results[::-1]], tools=TOOLS, **ASK).output_text == "Both."
    assert model.prompt.endswith(f"assistant:{TURN}<|turn|>tool:snow<|end|><|turn|>tool:sun<|end|><|turn|>assistant:")


def test_a_stream_has_openais_events_and_ends_with_the_whole_answer(model):
    body = ASK | {"input": "Hello", "tools": TOOLS}
    with model.says(TURN).responses.stream(**body) as stream:
        assert [item.type for item in stream.get_final_response().output] == [
            "reasoning",
            "message",
            *["function_call"] * 2,
        ]
    events = model.client.request("POST", "/v1/responses", body | {"stream": True}).events()
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    names = [name.removeprefix("response.") for name, _ in itertools.groupby(event["type"] for event in events)]
    texts = [
        ["content_part.added", f"{one}.delta", f"{one}.done", "content_part.done"]
        for one in ("reasoning_text", "output_text")
    ]
    items = [*texts, *[["function_call_arguments.delta", "function_call_arguments.done"]] * 2]
    inner = [name for item in items for name in ("output_item.added", *item, "output_item.done")]
    assert names == ["created", "in_progress", *inner, "completed"]

    whole = Response.model_validate(model.client.request("POST", "/v1/responses", body).json())
    joined = ["".join(one.get("delta", "") for one in events if one.get("output_index") == at) for at in range(4)]
    assert joined == [getattr(item, "arguments", None) or item.content[0].text for item in whole.output]


def test_a_schema_and_a_forced_tool(model):
    parse = model.says('{"city": "Oslo"}<|end|>').responses.parse
    assert parse(input="Where?", text_format=Place, **ASK).output_parsed == Place(city="Oslo")
    create = model.says('{"name": "sky", "arguments": {"city": "Rome"}}<|end|>').responses.create
    (call,) = create(input="Hi", tools=TOOLS, tool_choice={"type": "function", "name": "sky"}, **ASK).output
    assert (call.name, call.arguments) == ("sky", '{"city": "Rome"}')


def test_words_right_after_a_long_call(model):
    arguments = json.dumps({"city": "far " * 60})
    create = model.says(f'{{"name": "sky", "arguments": {arguments}}}}}<|end|>').responses.create
    answer = create(input="Hello", tools=TOOLS, **ASK)
    assert (answer.output[0].arguments, answer.output_text) == (arguments, "}")


def test_a_call_on_invocations(model):
    model.says("Hi<|end|>")
    assert Response.model_validate(model.client.invoke({"input": "Hello"}).json()).output_text == "Hi"
    assert model.client.invoke({"input": "Hello", "stream": True}).events()[-1]["type"] == "response.completed"


def test_a_failure_ends_the_stream_as_failed(model):
    body = ASK | {"input": "a " * 1005, "max_output_tokens": 100, "stream": True}
    model.says("b " * 50)
    last = model.client.request("POST", "/v1/responses", body).events()[-1]
    assert (last["type"], "1024 tokens" in last["response"]["error"]["message"]) == ("response.failed", True)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "stored state"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stored state"),
        ({"tools": [{"type": "web_search"}]}, "no tools of its own"),
        ({"truncation": "auto"}, "truncation"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "1"}]}]}, "input_text"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_refusals(model, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        model.says("Hi<|end|>").responses.create(**ASK | {"input": "Hello"} | fields)
