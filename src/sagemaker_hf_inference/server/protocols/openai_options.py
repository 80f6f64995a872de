"""From the messages and options of OpenAI's calls to the inputs and parameters of a generation request."""

import json
from contextlib import suppress
from typing import Any

from sagemaker_hf_inference.core.checks import STOP_TEXTS, number
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.server.protocols.fields import refuse_unknown, whole_number

_LENGTHS = ("max_new_tokens", "max_completion_tokens", "max_tokens")
# These and the first length are not OpenAI's, and its client sends them as `extra_body`.
_OF_OTHER_SERVERS = ("top_k", "min_p", "repetition_penalty", "do_sample", "truncate", "truncation", "max_length")
_FIELDS = (
    *("model", "n", "stream", "stream_options", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("logprobs", "top_logprobs", *_LENGTHS, *_OF_OTHER_SERVERS),
    # For billing, storing and speed, so they change no answer.
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
# Options that are not supported, with the values that ask for what happens anyway.
_USUAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["best_of", "length_penalty"], (1,)),
    **dict.fromkeys(["skip_special_tokens", "add_generation_prompt", "include_reasoning"], (True,)),
    **dict.fromkeys(["echo", "ignore_eos", "include_stop_str_in_output", "use_beam_search", "min_tokens"], (0,)),
    **dict.fromkeys(["functions", "suffix", "stop_token_ids", "bad_words", "chat_template_kwargs"], ("", [], {})),
    "continue_final_message": (False,),
    "modalities": (["text"],),
}
_COMPLETION_TOKENS = 16  # OpenAI's default
_MAX_ALTERNATIVES, _MAX_BIASES = 20, 1000


def messages_in(call: dict[str, Any]) -> list[dict[str, Any]]:
    """The chat. Each content is a text, unless there is a picture; then all are lists of parts, as processors want."""
    try:
        chat = list(map(_message, call["messages"]))
        if all(part["type"] == "text" for message in chat for part in message["content"]):
            chat = [one | {"content": "".join(part["text"] for part in one["content"])} for one in chat]
    except (KeyError, TypeError, AttributeError):
        chat = []
    if not chat:
        raise InferenceError('"messages" must be a list of {"role", "content"}, with text and pictures as content.')
    return chat


def _part(given: dict[str, Any]) -> dict[str, str]:
    if given.get("type") == "image_url":
        return {"type": "image", "image": given["image_url"]["url"]}
    return {"type": "text", "text": given["text"]}


def _message(given: dict[str, Any]) -> dict[str, Any]:
    content = (given.get("content") or "") if given.get("tool_calls") else given["content"]
    message: dict[str, Any] = {
        "role": {"developer": "system"}.get(given["role"], given["role"]),
        "content": list(map(_part, [{"text": content}] if isinstance(content, str) else content)),
    }
    if given.get("tool_calls"):
        message["tool_calls"] = [call | {"function": _function(call["function"])} for call in given["tool_calls"]]
    if given["role"] == "tool":
        message |= {name: given[name] for name in ("tool_call_id", "name") if isinstance(given.get(name), str)}
    return message


def _function(given: dict[str, Any]) -> dict[str, Any]:
    """A call as chat templates take it, with its arguments as an object."""
    arguments: Any = given.get("arguments") or {}
    with suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)
    return {"name": given["name"], "arguments": arguments}


def options_in(call: dict[str, Any], *, is_chat: bool) -> dict[str, Any]:
    if unsupported := [name for name, usual in _USUAL.items() if call.get(name) not in (None, *usual)]:
        raise InferenceError(f'"{unsupported[0]}" is not supported. Leave it out.')
    others = {name: value for name, value in call.items() if name not in _USUAL}
    refuse_unknown(others, ["messages" if is_chat else "prompt", *_FIELDS])
    options = _sampling_in(call) | _penalties_in(call)
    options |= {name: call[name] for name in _OF_OTHER_SERVERS if call.get(name) not in (None, -1)}
    length = next((name for name in _LENGTHS if call.get(name) is not None), None)
    if length or not is_chat:
        options["max_new_tokens"] = whole_number(call, length or "max_tokens", _COMPLETION_TOKENS, lowest=1)
    stops = [call["stop"]] if isinstance(call.get("stop"), str) else call.get("stop") or []
    STOP_TEXTS.check("stop", stops)
    if (schema := _schema_in(call.get("response_format"))) is not None:
        options["grammar"] = {"type": "json", "value": schema}
    if alternatives := logprobs_in(call, is_chat=is_chat):
        options["top_n_tokens"] = alternatives
    return options | ({"stop": stops} if stops else {})


def logprobs_in(call: dict[str, Any], *, is_chat: bool) -> int | None:
    """For how many alternatives to each token, if log probabilities are wanted at all."""
    if not is_chat and call.get("top_logprobs"):
        raise InferenceError('Leave out "top_logprobs". For a completion, "logprobs" is that number.')
    if call.get("logprobs") is None or call["logprobs"] is False:
        if call.get("top_logprobs"):
            raise InferenceError('"top_logprobs" needs "logprobs": true.')
        return None
    return whole_number(call, "top_logprobs" if is_chat else "logprobs", 0, highest=_MAX_ALTERNATIVES)


def _sampling_in(call: dict[str, Any]) -> dict[str, Any]:
    options = {name: call[name] for name in ("temperature", "top_p", "seed") if call.get(name) is not None}
    if type(options.get("seed")) is int:  # which may be negative
        options["seed"] %= 2**64
    if not all(type(value) in (int, float) and 0 <= value < 2**64 for value in options.values()):
        raise InferenceError('"temperature" and "top_p" must be numbers from 0 up, and "seed" a whole number.')
    sampling: dict[str, Any] = {name: float(options.pop(name)) for name in ("temperature", "top_p") if name in options}
    if sampling:
        options |= {"do_sample": True, **sampling} if all(sampling.values()) else {"do_sample": False}
    return options


def _penalties_in(call: dict[str, Any]) -> dict[str, Any]:
    options = {name: call[name] for name in ("presence_penalty", "frequency_penalty") if call.get(name)}
    for name, value in options.items():
        number(-2, 2).check(name, value)
    if biases := call.get("logit_bias"):
        are_ids = isinstance(biases, dict) and all(
            key.isascii() and key.isdecimal() and len(key) < 10 for key in biases
        )
        if not are_ids or len(biases) > _MAX_BIASES or not all(map(number(-100, 100).accepts, biases.values())):
            raise InferenceError(f'"logit_bias" must give up to {_MAX_BIASES} token ids a number from -100 to 100.')
        options["sequence_bias"] = [[[int(token)], float(bias)] for token, bias in biases.items()]
    return options


def _schema_in(form: Any) -> dict[str, Any] | None:
    match form:
        case None | {"type": "text"}:
            return None
        # The second is how Text Generation Inference's clients write it.
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json" | "json_object",
            "value": dict(schema),
        }:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise InferenceError(
        '"response_format" must be {"type": "json_object"}, '
        'or {"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}.'
    )
