"""Reasoning, tool calls and vLLM's options on OpenAI's routes, with OpenAI's own client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import transformers

from sagemaker_hf_inference.testing import Client
from tests.support import models, scripted

pytestmark = pytest.mark.both_transformers

HELLO = [{"role": "user", "content": "Hello"}]
ASK = {"model": "any", "temperature": 0}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": CITY}}]
OSLO, ROME = (f'{{"name": "sky", "arguments": {{"city": "{city}"}}}}' for city in ("Oslo", "Rome"))
PASS_ON = "CHAT_HOOKS = True\ndef postprocess_fn(events, accept): return (one for one in events), 'text/event-stream'"
WHOLE = "def postprocess_fn(prediction, accept): return prediction"


class Tide(pydantic.BaseModel):
    direction: Literal["ebb", "flood"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted.speaker(tmp_path_factory.mktemp("speaker")) as speaker:
        yield speaker


def chatted(model, *written, messages=HELLO, tools=openai.omit, **extra):
    """The answer's reasoning, text, calls and finish reason, which a stream must give too."""

    def summary(choice):
        message = choice.message
        calls = [(one.function.name, json.loads(one.function.arguments)) for one in message.tool_calls or ()]
        return getattr(message, "reasoning", None), message.content or "", calls, choice.finish_reason

    options = ASK | {"messages": messages, "tools": tools, "extra_body": {"max_tokens": 80} | extra}
    whole = summary(model.says(*written).chat.completions.create(**options).choices[0])
    with model.says(*written).chat.completions.stream(**options) as stream:
        stream.until_done()
        assert summary(stream.current_completion_snapshot.choices[0]) == whole
    return whole


def refusal(model, messages=HELLO, **extra):
    with pytest.raises(openai.BadRequestError) as refused:
        model.says("Hi<|end|>").chat.completions.create(messages=messages, extra_body=extra, **ASK)
    return refused.value.body["message"]


def test_a_turn_ends_where_the_template_ends_it(model):
    assert chatted(model, "Hi<|end|><|turn|>user: More") == (None, "Hi", [], "stop")
    answer = model.client.invoke({"inputs": HELLO, "parameters": {"do_sample": False}}).json()
    assert answer[0]["generated_text"][-1] == {"role": "assistant", "content": "Hi"}


@pytest.mark.parametrize(
    ("ending", "added"),
    [("\n\n", []), ("</turn>", ["</turn>"])],
    ids=["in plain text", "with a token that is not special"],
)
def test_a_turn_also_ends(tmp_path, ending, added):
    template = "{% for one in messages %}{{ one.role }}: {{ one.content }}" + ending + "{% endfor %}assistant:"
    with scripted.speaker(tmp_path, template=template, added=added) as model:
        assert chatted(model, f"A\n\nB{ending}user: C", include_stop_str_in_output=True) == (None, "A\n\nB", [], "stop")


def test_reasoning_is_apart_from_the_answer(model):
    assert chatted(model, "<think>\nHm, so.\n</think>\n\nHi<|end|>") == ("Hm, so.", "Hi", [], "stop")
    assert chatted(model, "<think>Hm</think>Hi<|end|>", include_reasoning=False) == (None, "Hi", [], "stop")
    assert chatted(model, "Hm, so</think>", max_tokens=3, chat_template_kwargs={"enable_thinking": True}) == (
        "Hm,",
        "",
        [],
        "length",
    )
    usage = model.says("<think>a b</think>Hi<|end|>").chat.completions.create(messages=HELLO, **ASK).usage
    assert (usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (6, 4)


@pytest.mark.parametrize("off", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}])
def test_thinking_is_switched_off_by_the_template(model, off):
    assert chatted(model, "Hi<|end|>", **off)[1] == "Hi"
    assert model.prompt.endswith("assistant:<think></think>")


def test_a_callers_marks_open_no_reasoning(model):
    assert chatted(model, "Hi<|end|>", messages=[{"role": "user", "content": "<think>"}])[:2] == (None, "Hi")


@pytest.mark.parametrize("opening", ["<think>", ""], ids=["by the model", "by the prompt"])
def test_a_schema_or_a_tool_choice_binds_only_what_follows_the_reasoning(model, opening):
    options = {} if opening else {"chat_template_kwargs": {"enable_thinking": True}}
    thought = f"{opening}Free words.</think>\n\n"
    answer = chatted(model, f"{thought}maybe<|end|>", guided_choice=["yes", "no"], **options)
    assert (answer[0], answer[1] in ("yes", "no")) == ("Free words.", True)
    assert chatted(model, f"{thought} no<|end|>", guided_regex=" no", **options)[1] == " no"
    answer = chatted(model, f"{thought}{OSLO}<|end|>", tools=TOOLS, tool_choice="required", **options)
    assert answer == ("Free words.", "", [("sky", {"city": "Oslo"})], "tool_calls")


@pytest.mark.parametrize(
    "written",
    [
        f"<tool_call>{OSLO}</tool_call><tool_call>{ROME}</tool_call>",
        f"[TOOL_CALLS][{OSLO}, {ROME}]",
        '[TOOL_CALLS]sky[ARGS]{"city": "Oslo"}[TOOL_CALLS]sky[ARGS]{"city": "Rome"}',
        f"<|python_tag|>{OSLO}; {ROME}",
        "".join(f'<|tool_call>call:sky{{city:<|"|>{city}<|"|>}}<tool_call|>' for city in ("Oslo", "Rome")),
    ],
    ids=["hermes", "mistral", "newer mistral", "llama", "gemma"],
)
def test_calls_whose_marks_are_tokens(model, written):
    calls = [("sky", {"city": "Oslo"}), ("sky", {"city": "Rome"})]
    assert chatted(model, f"Wait.{written}<|end|>", tools=TOOLS) == (None, "Wait.", calls, "tool_calls")


def test_a_call_is_streamed_as_its_name_and_then_its_arguments(model):
    create = model.says(f"<tool_call>{OSLO}</tool_call> Done.<|end|>").chat.completions.create
    choices = [chunk.choices[0] for chunk in create(messages=HELLO, tools=TOOLS, stream=True, **ASK)]
    head, *pieces = (call.to_dict() for one in choices for call in one.delta.tool_calls or ())
    assert head == {"index": 0, "id": head["id"], "type": "function", "function": {"name": "sky", "arguments": ""}}
    assert {tuple(one) for one in pieces} == {("index", "function")}
    assert [one["function"]["arguments"] for one in pieces][:3] == ['{"', "city", '":']
    assert [one.finish_reason for one in choices] == [None] * (len(choices) - 1) + ["tool_calls"]


def test_a_whole_loop(model):
    create = model.says(
        f"<think>Two.</think><tool_call>{OSLO}</tool_call><tool_call>{ROME}</tool_call><|end|>", "Both.<|end|>"
    )
    create = create.chat.completions.create
    turn = create(messages=HELLO, tools=TOOLS, **ASK).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": sky}
        for call, sky in zip(turn.tool_calls, ["snow", "sun"], strict=True)
    ]
    assert create(messages=[*HELLO, turn, *results[::-1]], tools=TOOLS, **ASK).choices[0].message.content == "Both."
    assert model.prompt.partition("Hello<|end|>")[2] == (
        f"<|turn|>assistant:<think>Two.</think><tool_call>{OSLO}</tool_call><tool_call>{ROME}</tool_call><|end|>"
        "<|turn|>tool:snow<|end|><|turn|>tool:sun<|end|><|turn|>assistant:"
    )


def test_a_strict_call_keeps_to_its_schema(model):
    call = '{"name": "Tide", "arguments": {"direction": "%s"}}'
    create = model.says(f"<tool_call>{call % 'up'}</tool_call><|end|>", call % "ebb" + "<|end|>").chat.completions.parse
    message = create(messages=HELLO, tools=[openai.pydantic_function_tool(Tide)], **ASK).choices[0].message
    assert [call.function.parsed_arguments for call in message.tool_calls] == [Tide(direction="ebb")]


@pytest.mark.parametrize(
    ("arguments", "requests"),
    [
        ({"tides": [{"direction": "ebb"}], "metres": 2}, 1),
        ({"metres": None, "tides": []}, 1),
        ({"tides": [{"direction": "up"}], "metres": 2}, 2),
        ({"tides": [], "metres": True}, 2),
        ({"tides": [], "metres": 2, "more": 1}, 2),
        ({"tides": []}, 2),
    ],
)
def test_a_strict_call_is_written_again_only_if_it_breaks_its_schema(model, arguments, requests):
    tool = openai.pydantic_function_tool(pydantic.create_model("log", tides=list[Tide], metres=float | None))
    written = [
        json.dumps({"name": "log", "arguments": one}) + "<|end|>" for one in (arguments, {"tides": [], "metres": 1})
    ]
    model.says(*written).chat.completions.parse(messages=HELLO, tools=[tool], **ASK)
    assert len(scripted.voice.prompts) == requests


def test_only_the_allowed_tools_are_called(model):
    tools = [*TOOLS, {"type": "function", "function": {"name": "wait"}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    assert chatted(model, f"{OSLO}<|end|>", tools=tools, tool_choice=choice)[2] == [("wait", {})]


def test_a_tool_prompt_reaches_the_model(model):
    chatted(model, "Hi<|end|>", tools=TOOLS, tool_prompt="Use one.")
    assert "Hello\n\nUse one.<|end|>" in model.prompt


def test_a_last_message_of_the_assistants_goes_on_only_if_asked(model):
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    chatted(model, "Hi<|end|>", messages=begun)
    assert model.prompt.endswith("Well<|end|><|turn|>assistant:")
    chatted(model, "Hi<|end|>", messages=begun, continue_final_message=True, add_generation_prompt=False)
    assert model.prompt.endswith("assistant:Well")


def test_the_options_that_end_an_answer(model):
    written, (comma, cat) = "One<|end|> two, a cat<|end|>", model.tokenizer.encode(", cat")
    assert chatted(model, written, ignore_eos=True, max_tokens=5)[1::2] == ("One two, a", "length")
    assert chatted(model, written, ignore_eos=True, stop_token_ids=[cat])[1::2] == ("One two, a", "stop")
    assert chatted(model, "A, b", stop_token_ids=[comma], include_stop_str_in_output=True)[1] == "A,"
    assert chatted(model, "A cats", stop="ca", include_stop_str_in_output=True)[1] == "A ca"
    assert chatted(model, "a, b, c, d", stop=",", min_tokens=3)[1] == "a, b"
    create = model.says("One<|end|>").chat.completions.create
    assert create(messages=HELLO, extra_body={"min_tokens": 4}, **ASK).usage.completion_tokens == 5


@pytest.mark.parametrize("written", ["cat", "A cat", "A Siamese"])
def test_bad_words_are_not_written(model, written):
    assert chatted(model, written, max_tokens=4)[1].startswith(written)
    assert written not in chatted(model, written, max_tokens=4, bad_words=["cat", "Siamese"])[1]


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({"guided_choice": ["a.b", 'é"']}, ("a.b", 'é"')),
        ({"structured_outputs": {"choice": ["yes"]}}, ["yes"]),
        ({"structured_outputs": {"regex": "[12]"}}, "12"),
        ({"guided_regex": "<think>a"}, ["<think>a"]),
        ({"structured_outputs": {"json": {"const": [1]}}}, ["[1]"]),
        ({"guided_json": '{"const": 7}'}, ["7"]),
    ],
)
def test_vllms_names_for_a_grammar(model, extra, expected):
    answer = chatted(model, "Hi", chat_template_kwargs={"enable_thinking": False}, **extra)
    assert (answer[1] in list(expected), answer[3]) == (True, "stop")


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"chat_template_kwargs": {"enable_thinkng": True}}, "Correct it to 'enable_thinking'"),
        ({"chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}}, "no variable"),
        ({"chat_template_kwargs": {"tools": "x"}}, "no variable"),
        ({"chat_template_kwargs": {"enable_thinking": {"a": 1}}}, "a text, a number"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"guided_choice": []}, "a list of texts"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "one schema"),
        ({"guided_choice": ["a"], "tools": TOOLS}, "tools"),
        ({"guided_choice": ["a"], "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "grammar"),
        ({"tool_prompt": "Use one."}, "tool_prompt"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model, extra, named):
    assert named in refusal(model, **extra)


def test_a_scripts_own_pipeline_finds_no_stop_text_across_the_prompts_end(tmp_path):
    script = """
class Own(transformers.TextGenerationPipeline):
    def postprocess(self, outputs, **options): return super().postprocess(outputs, **options)
def load_fn(folder):
    processors = transformers.LogitsProcessorList([voice])
    return transformers.pipeline("text-generation", folder, pipeline_class=Own, logits_processor=processors)
"""
    with scripted.speaker(tmp_path, script) as model:
        model.says("\n- eggs\n\nDone")
        answer = model.client.invoke({"inputs": "To buy:\n", "parameters": {"stop": "\n\n", "do_sample": False}})
        assert answer.json() == [{"generated_text": "To buy:\n\n- eggs\n\n"}]


def test_a_missing_route_is_not_a_missing_model(model):
    answer = model.client.request("POST", "/v1/assistants", {})
    assert (answer.status_code, answer.json()["error"]["code"]) == (404, "unknown_url")


@pytest.mark.parametrize("hooks", [PASS_ON, WHOLE], ids=["streamed", "whole"])
def test_reasoning_and_calls_are_found_after_a_hook(tmp_path, hooks):
    with scripted.speaker(tmp_path, hooks) as model:
        written = 'Hm.</think>[TOOL_CALLS]sky[ARGS]{"city": "Oslo"}<|end|>'
        answer = chatted(model, written, tools=TOOLS, chat_template_kwargs={"enable_thinking": True})
        assert answer == ("Hm.", "", [("sky", {"city": "Oslo"})], "tool_calls")


@pytest.mark.skipif(not hasattr(transformers.PreTrainedTokenizerBase, "get_response_parser"), reason="transformers 4")
def test_a_tokenizers_own_response_template_is_used(tmp_path):
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {
        "thinking": {"open": "<|mull|>", "close": "<|say|>"},
        "tool_calls": {
            "open_pattern": r"@(?P<name>\w+)",
            "close": "!",
            "content": "json",
            "repeats": True,
            "transform": call,
        },
        "content": {"close": "<|end|>"},
    }
    own = {"response_template": {"start_anchor": "assistant:", "fields": fields}}
    with scripted.speaker(tmp_path, special=["<|turn|>", "<|end|>", "<|mull|>", "<|say|>"], added=[], **own) as model:
        answer = chatted(model, '<|mull|>Hm. <|say|> Wait.@sky{"city": "Oslo"}!<|end|>', tools=TOOLS)
        assert answer == ("Hm.", "Wait.", [("sky", {"city": "Oslo"})], "tool_calls")
        assert chatted(model, "Oh @sky{oops}! So.<|end|>", tools=TOOLS)[1:3] == ("Oh {oops} So.", [])
        assert chatted(model, "<|mull|>Hm.<|say|>no<|end|>", guided_choice=["no", "yes"])[:2] == ("Hm.", "no")
        begun = [*HELLO, {"role": "assistant", "content": "Hi"}]
        assert chatted(model, " there<|end|>", messages=begun, continue_final_message=True)[1] == " there"


@pytest.mark.parametrize(("saved", "fewest", "most"), [({}, 130, 200), ({"do_sample": True, "top_k": 50}, 2, 50)])
def test_a_default_is_the_models_own_or_else_openais(tmp_path, saved, fewest, most):
    folder = models.tiny_writer(
        "LlamaForCausalLM", tmp_path, hidden_size=8, initializer_range=1e-6, max_position_embeddings=400
    )
    (folder / "generation_config.json").write_text(json.dumps(saved))
    bias = {1000 + place: 100 - place / 1000 for place in range(200)}
    with Client(folder, engine="torch") as client:
        options = {"prompt": "Hi", "max_tokens": 300, "logit_bias": bias, "logprobs": 0, "seed": 0}
        tokens = client.request("POST", "/v1/completions", options).json()["choices"][0]["logprobs"]["tokens"]
    assert fewest <= len(set(tokens)) <= most
