"""Fit a chat to a model's template. OpenAI's clients send any order of turns, and most templates take only some."""

import hashlib
import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from sagemaker_hf_inference.core.generation import GenerationRequest, Message, as_list
from sagemaker_hf_inference.generation.chat_format import ChatFormat

Tools = list[dict[str, Any]] | None

_BEFORE_TOOLS = "You can use these tools:"
_AFTER_TOOLS = (
    "To use one, answer with only this: "
    '<tool_call>{"name": the name of the tool, "arguments": an object with its arguments}</tool_call>'
)
CALL_ID_LENGTH = 9  # Mistral's templates take no other


def forms_of(
    messages: list[Message], request: GenerationRequest, chat: ChatFormat
) -> Iterator[tuple[list[Message], Tools]]:
    """The chat with nothing that the template would silently drop, then in ever plainer forms for one that refuses it.

    Unless it is a chat of OpenAI's there is only the first form, and the turns stay as they are, as in a pipeline.
    """
    tools, tool_prompt, may_reorder = request.tools, request.tool_prompt, request.is_turn
    if may_reorder:
        messages = _with_systems_placed(_with_results_placed(messages, chat), chat)
    if tools and not chat.lists_tools:
        messages, tools = _with_tools_described(messages, tools, tool_prompt), None
    elif tools and tool_prompt:
        last = max((place for place, one in enumerate(messages) if one["role"] == "user"), default=0)
        messages = [*messages[:last], _joined(messages[last], {"content": tool_prompt}), *messages[last + 1 :]]
    if any(one.get("tool_calls") or (may_reorder and one["role"] == "tool") for one in messages):
        messages = messages if chat.calls_in_a_turn else _with_calls_as_text(messages)
    yield messages, tools
    if may_reorder:
        complete = tools and list(map(_completed, tools))
        goes_on = request.begun_answer is not None
        yield _alternating(list(map(_with_short_ids, messages)), goes_on=goes_on), complete
        yield (plain := _alternating(_with_calls_as_text(messages), goes_on=goes_on)), complete
        if tools:  # whose schemas it may fail on
            yield _with_tools_described(plain, tools, None), None


def _with_results_placed(messages: list[Message], chat: ChatFormat) -> list[Message]:
    """Each result after its call, in the calls' order and with the function's name, as few templates write the ids."""
    turns: list[tuple[Message, dict[int, list[Message]]]] = []
    latest: dict[Any, tuple[dict[int, list[Message]], int, Any]] = {}  # of the calls with an id
    for message in messages:
        if message["role"] == "tool" and (found := latest.get(message.get("tool_call_id"))):
            results, place, name = found
            results.setdefault(place, []).append(message | {"name": name})
            continue
        turns.append((message, results := {}))
        calls = list(enumerate(message.get("tool_calls") or ()))
        if len({call.get("id") for _, call in calls} - {None}) == len(calls):  # else only their order tells them apart
            latest |= {call["id"]: (results, place, call["function"]["name"]) for place, call in calls}
        else:
            latest = {}
    placed = []
    for message, results in turns:
        calls = message.get("tool_calls") or []
        if len(calls) > 1 and results and chat.calls_in_a_turn == 1:
            for place, call in enumerate(calls):
                own = {"role": message["role"], "content": ""} if place else message
                placed += [own | {"tool_calls": [call]}, *results.get(place, [])]
        else:
            placed += [message, *(one for place in sorted(results) for one in results[place])]
    if chat.calls_in_a_turn == 1 and any(len(one.get("tool_calls") or ()) > 1 for one in placed):
        return _with_calls_as_text(placed)
    return placed


def _with_systems_placed(messages: list[Message], chat: ChatFormat) -> list[Message]:
    """Instructions where the template has no place for them become the user's words."""
    count = next((place for place, one in enumerate(messages) if one["role"] != "system"), len(messages))
    first = "alone" if count == len(messages) else "before results" if messages[-1]["role"] == "tool" else "first"
    kept = count if first in chat.system_places else 0
    has_later = count > 1 or any(one["role"] == "system" for one in messages[count:])
    if kept == count and (not has_later or "later" in chat.system_places):
        return messages
    return _merged([*messages[:kept], *map(_not_system, messages[kept:])])


def _alternating(messages: list[Message], *, goes_on: bool) -> list[Message]:
    """At most one system message, then the user and the assistant by turns. A last one that goes on may be empty."""
    said = [one for one in messages if one["role"] != "assistant" or one["content"] or one.get("tool_calls")]
    said += messages[-1:] if goes_on and not (said and said[-1] is messages[-1]) else []
    first, *others = _merged(said or messages)
    system, turns = ([first], others) if first["role"] == "system" else ([], [first, *others])
    turns = _merged([one if one["role"] in ("assistant", "tool") else one | {"role": "user"} for one in turns])
    opening = [] if turns and turns[0]["role"] == "user" else [{"role": "user", "content": ""}]
    return [*system, *opening, *turns]


def _not_system(message: Message) -> Message:
    return message | {"role": "user"} if message["role"] == "system" else message


def _merged(messages: list[Message]) -> list[Message]:
    """Neighbours with one role as one message. Results stay apart, and nothing is put after a call."""
    runs: list[list[Message]] = []
    for one in messages:
        if runs and one["role"] == runs[-1][-1]["role"] != "tool" and not runs[-1][-1].get("tool_calls"):
            runs[-1].append(one)
        else:
            runs.append([one])
    return [_joined(*run) for run in runs]


def _joined(*messages: Message) -> Message:
    contents = [one["content"] for one in messages if one["content"]]
    if len(messages) == 1:
        return messages[0]
    fields = {name: value for one in messages for name, value in one.items()}
    if all(isinstance(one, str) for one in contents):
        return fields | {"content": "\n\n".join(contents)}
    parts = [[{"type": "text", "text": one}] if isinstance(one, str) else one for one in contents]
    return fields | {"content": [part for one in parts for part in ({"type": "text", "text": "\n\n"}, *one)][1:]}


def _with_tools_described(messages: list[Message], tools: list[dict[str, Any]], heading: str | None) -> list[Message]:
    """The tools after a system's own words, or before anyone else's."""
    listed = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    first, described = messages[0], {"content": "\n".join([heading or _BEFORE_TOOLS, *listed, _AFTER_TOOLS])}
    return [_joined(first, described) if first["role"] == "system" else _joined(described, first), *messages[1:]]


def _with_calls_as_text(messages: list[Message]) -> list[Message]:
    """Calls and results in Hermes's form. The results of one turn are one message of the user's."""
    written: list[Message] = []
    for is_result, run in groupby(messages, lambda one: one["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>{_text_of(one)}</tool_response>" for one in run)
            written.append({"role": "user", "content": "\n".join(results)})
        else:
            written += map(_with_own_calls_as_text, run)
    return written


def _with_own_calls_as_text(message: Message) -> Message:
    if not isinstance(calls := message.get("tool_calls"), list):
        return message
    functions = (call.get("function", call) if isinstance(call, dict) else call for call in calls)
    text = "".join(f"<tool_call>{json.dumps(one, ensure_ascii=False)}</tool_call>" for one in functions)
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": _text_of(message) + text}


def _text_of(message: Message) -> str:
    """On /invocations a content may still be a list of parts."""
    parts = as_list(message["content"])
    return "".join(str(one.get("text", one) if isinstance(one, dict) else one) for one in parts)


def _with_short_ids(message: Message) -> Message:
    def short(given: Any) -> str:
        is_short = isinstance(given, str) and len(given) == CALL_ID_LENGTH and given.isalnum()
        return given if is_short else hashlib.sha256(repr(given).encode()).hexdigest()[:CALL_ID_LENGTH]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    calls = [call | {"id": short(call.get("id"))} for call in message.get("tool_calls") or ()]
    return message | {"tool_calls": calls} if calls else message


def _completed(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool with the fields that OpenAI lets a caller leave out."""
    function = {name: value for name, value in tool["function"].items() if value is not None}
    function.setdefault("description", "")
    function["parameters"] = {"type": "object", "properties": {}} | function.get("parameters", {})
    return {"type": "function"} | tool | {"function": function}
