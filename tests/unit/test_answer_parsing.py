"""Stop texts, reasoning and tool calls are found in an answer however its text arrives."""

import itertools
import json
import random

import pytest

from sagemaker_hf_inference.core.generation import Delta, Finish, GenerationRequest, Thinking, ToolChoice
from sagemaker_hf_inference.generation.chat_format import ChatFormat
from sagemaker_hf_inference.generation.parsing import TextParser

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "flags": {"$ref": "#/$defs/Flags"},
    "zip": {"enum": ["10115"]},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"Flags": {"type": "array"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("sky", "time-now")]
CALL = '{"name": "sky", "arguments": {"city": "Oslo"}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
OSLO, NOW = ("sky", {"city": "Oslo"}), ("time-now", {})
LONG = "x" * 300


def deltas_of(pieces, thinking=None, chat=None, **fields):
    request = GenerationRequest(**{"include_stop": False, "wants_deltas": True, "is_turn": True} | fields)
    parser = TextParser(request, chat or ChatFormat(), thinking)
    return list(map(parser.parse, [*map(Delta, pieces), Delta(finish=Finish("length", 1, 1))]))


def parsed(text, **options):
    """The answer, which must be the same in pieces of any size."""
    first, *others = (
        Delta.joined(deltas_of([text[at : at + size] for at in range(0, len(text), size)], **options))
        for size in (10_000, 1, 2, 3, 7)
    )
    assert all(
        (one.text, one.reasoning, one.tool_calls) == (first.text, first.reasoning, first.tool_calls) for one in others
    )
    return first


def with_tools(text, allows_several=True, **options):
    choice = ToolChoice(["sky", "time-now"], allows_several)
    return parsed(text, tools=TOOLS, tool_choice=choice, **options)


def calls_in(answer):
    assert [call.index for call in answer.tool_calls] == list(range(len(answer.tool_calls)))
    return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]


@pytest.mark.parametrize("include_stop", [False, True])
def test_an_answer_ends_at_its_first_stop_text(include_stop):
    chance = random.Random(0)
    for _ in range(500):
        text, *stops = ("".join(chance.choices("ab", k=size)) for size in (12, chance.randint(1, 5), 4))
        cuts = [0, *sorted(chance.sample(range(12), 4)), 12]
        pieces = [text[start:end] for start, end in itertools.pairwise(cuts)]
        answer = Delta.joined(deltas_of(pieces, stop=stops, include_stop=include_stop))
        through = next((text[:end] for end in range(13) if text[:end].endswith(tuple(stops))), None)
        before = through and min((through.removesuffix(stop) for stop in stops), key=len)
        expected = text if through is None else through if include_stop else before
        assert (answer.text, answer.finish.reason == "length") == (expected, through is None)


FORMS = {
    "hermes": (f"{TAGGED}\n{TAGGED}\n", "", [OSLO, OSLO]),
    "words around": (f"Wait.{TAGGED}\nAnd {TAGGED} then done.", "Wait.\nAnd  then done.", [OSLO, OSLO]),
    "words after": (f"\n{TAGGED}\n\nI asked.", "I asked.", [OSLO]),
    "no closing tag": (f'<tool_call>{CALL}; {{"name": "time-now"}} Done', "Done", [OSLO, NOW]),
    "name last": ('<tool_call>{"arguments": {"city": "Oslo"}, "name": "sky"}</tool_call>', "", [OSLO]),
    "arguments as a text": ('{"name": "sky", "arguments": "{\\"city\\": \\"Oslo\\"}"}', "", [OSLO]),
    "tags in a string": (
        '<tool_call>{"name": "sky", "arguments": {"city": "</tool_call> } \\" \\\\"}}</tool_call>',
        "",
        [("sky", {"city": '</tool_call> } " \\'})],
    ),
    "a raw line break": ('{"name": "sky", "arguments": {"city": "a\nb"}}', "", [("sky", {"city": "a\nb"})]),
    "a broken one between": (
        f"{TAGGED}<tool_call>{{oops}}</tool_call>{TAGGED}",
        "<tool_call>{oops}</tool_call>",
        [OSLO] * 2,
    ),
    "qwen3-coder": (
        "Look.\n<tool_call>\n<function=sky>\n<parameter=city>\n 12\n\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
        "<parameter=note>\nNone\n</parameter>\n<parameter=flags>\n[True, 'a']\n</parameter>\n"
        "<parameter=zip>\n10115\n</parameter>\n</function>\n</tool_call>\n<function=time-now>\n</function>",
        "Look.\n",
        [("sky", {"city": " 12\n", "days": 3, "note": None, "flags": [True, "a"], "zip": "10115"}), NOW],
    ),
    "llama": (' {"type": "function", "name": "sky", "parameters": {"city": "Oslo"}}', "", [OSLO]),
    "llama with a tag": (f'<|python_tag|>{CALL}; {{"name": "time-now", "parameters": {{}}}}', "", [OSLO, NOW]),
    "llama in prose": (f"First {CALL} and then {CALL}.", "First  and then .", [OSLO, OSLO]),
    "llama's function": ('<function=sky>{"city": "Oslo"}</function>', "", [OSLO]),
    "llama's python": ("[sky(city='Oslo'), time-now()] Done", "Done", [OSLO, NOW]),
    "mistral": (f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abcdefghi"}}, {CALL}]\n\nSent.', "Sent.", [OSLO, OSLO]),
    "newer mistral": (
        'On it.[TOOL_CALLS]sky[ARGS]{"city": "Oslo"}[TOOL_CALLS]time-now[CALL_ID]abc123def[ARGS]{}',
        "On it.",
        [OSLO, NOW],
    ),
    "gemma 4": (
        '<|tool_call>call:sky{city:<|"|>a "b", c:{\\<|"|>,flags:[1,{on:true}]}<tool_call|>'
        "<|tool_call>call:time-now{}<tool_call|>",
        "",
        [("sky", {"city": 'a "b", c:{\\', "flags": [1, {"on": True}]}), NOW],
    ),
    "functiongemma": ("<start_function_call>call:sky{city:<escape>Oslo<escape>}<end_function_call>", "", [OSLO]),
    "gemma 3": ('Sure.\n```tool_code\nprint(sky(city="Oslo"))\ntime-now()\n```', "Sure.\n", [OSLO, NOW]),
    "a block of json": (f"```json\n{CALL}\n```", "", [OSLO]),
}


@pytest.mark.parametrize(("written", "text", "calls"), FORMS.values(), ids=FORMS)
def test_calls_in_each_form(written, text, calls):
    answer = with_tools(written)
    assert (answer.text, calls_in(answer)) == (text, calls)
    assert calls_in(with_tools(written, allows_several=False)) == calls[:1]
    assert parsed(written).text == written


@pytest.mark.parametrize(
    "written",
    [
        '{"name": "other", "arguments": {}}',
        '{"name": "sky"}',
        '{"name": "sky", "description": "A tool", "parameters": {}}',
        f'{{"example": {CALL}}}',
        '<tool_call>{"name": "sky", "argu',
        '<tool_call>{"name": "sky", "arguments": {"city": Oslo}}</tool_call>',
        '<tool_call>{"name": "sky", "arguments": {"days": NaN}}</tool_call>',
        '<tool_call>{"name": "sky", "arguments": {"city": "Oslo"</tool_call> Oh.',
        "[sky('Oslo')] [sky(city=open('f'))] [sky] [1]",
        "1 < 2, and <tool is a word <",
        " \n",
        "[" * 3000,
    ],
    ids=range(12),
)
def test_what_is_no_call_stays_as_it_was(written):
    answer = with_tools(written)
    assert (answer.text, answer.tool_calls) == (written, [])


@pytest.mark.parametrize("value", ["1)+(2", "1)(a=2", "1, a=2", f"{10**400}+1j"], ids=range(4))
def test_a_value_in_xml_that_is_not_of_its_type_stays_a_text(value):
    answer = with_tools(f"<function=sky><parameter=days>{value}</parameter></function>")
    assert calls_in(answer) == [("sky", {"days": value})]


def test_no_mix_of_marks_breaks_the_parser_or_loses_text():
    parts = [
        *("{", "}", "[", "]", '"', "\\", ":", ",", ";", " ", "\n", "(", ")", "sky", '"name"', '"sky"', "call:", ">")
    ]
    parts += ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<function=", "```", "json", "<|tool_call>", "a", CALL]
    chance = random.Random(0)
    for _ in range(600):
        written = "".join(chance.choices(parts, k=chance.randint(1, 12)))
        answer = with_tools(written)
        assert calls_in(answer) or answer.text == written


def test_a_model_that_tags_its_calls_may_quote_one():
    chat = ChatFormat()
    chat.has_call_tags = True
    assert with_tools(f"Write {CALL} for that.", chat=chat).tool_calls == []


def test_a_long_call_is_sent_while_it_is_written():
    start = f'<tool_call>{{"name": "sky", "arguments": {{"city": "{LONG}'
    *early, last = deltas_of([*start, '"}}</tool_call>'], tools=TOOLS, tool_choice=ToolChoice(["sky"]))[:-1]
    (call,) = Delta.joined(early).tool_calls
    assert (call.name, call.arguments, last.tool_calls[0].arguments) == ("sky", f'{{"city": "{LONG}', '"}')
    assert with_tools(start).tool_calls == [call]


@pytest.mark.parametrize(
    ("written", "is_open", "reasoning", "text"),
    [
        ("\n<think>\nA\n\nB\n</think>\n\nC <think>D</think>\n", False, "A\n\nB", "C <think>D</think>\n"),
        ("A</think> C", True, "A", "C"),
        ("<think>A</think>C", True, "A", "C"),
        ("<think>cut off at </thi", False, "cut off at </thi", ""),
        (" <thin", False, "", " <thin"),
        ("C</think>", False, "", "C</think>"),
    ],
)
def test_reasoning_is_split_off(written, is_open, reasoning, text):
    answer = parsed(written, thinking=Thinking("<think>", "</think>", is_open))
    assert (answer.reasoning, answer.text) == (reasoning, text)


def test_a_call_within_the_reasoning_is_only_a_thought():
    answer = with_tools(f'<think>{TAGGED}</think>\n{{"name": "time-now", "arguments": {{}}}}')
    assert (answer.reasoning, answer.text, calls_in(answer)) == (TAGGED, "", [NOW])
