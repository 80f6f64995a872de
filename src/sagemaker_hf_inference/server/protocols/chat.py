"""OpenAI's calls and replies for chat and completions, on their own routes and on /invocations."""

import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.decoding import content_type_of
from sagemaker_hf_inference.codecs.json_format import read_object, write_json
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.messages import Alternative, Description, Request, Response, Token, error_response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.calls import Call, Reply, StreamedBody, as_reply, offload
from sagemaker_hf_inference.server.models.deployment import Version
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.protocols.completion import CompletionCall, Delta, Deltas, generate
from sagemaker_hf_inference.server.protocols.fields import whole_number
from sagemaker_hf_inference.server.protocols.openai import OpenAIError, texts_in
from sagemaker_hf_inference.server.protocols.openai_options import logprobs_in, messages_in, options_in
from sagemaker_hf_inference.server.protocols.tgi import generates
from sagemaker_hf_inference.server.protocols.tool_calls import tools_in
from sagemaker_hf_inference.server.routes import Route

_AS_JSON = {"content-type": media_types.JSON, "accept": media_types.JSON}


class _Sampling(msgspec.Struct, kw_only=True):
    model: str = ""
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool = False


class ChatBody(_Sampling):
    messages: list[dict[str, Any]]


class CompletionBody(_Sampling):
    prompt: str | list[str]


class ChatAnswer(msgspec.Struct):
    choices: list[dict[str, Any]]


def _chats(model: Description) -> bool:
    return (model.task == "text-generation" and model.facts.has_chat_template) or model.task == "image-text-to-text"


_route = partial(
    Route, "POST", errors=OpenAIError, per_model=True, answer_media_types=[media_types.JSON, media_types.EVENTS]
)


@_route("/v1/chat/completions", "Chat, as OpenAI does", ChatBody, ChatAnswer, suits=_chats)
async def chat(call: Call) -> Reply:
    return await _complete(call, is_chat=True)


@_route("/v1/completions", "Complete a text, as OpenAI does", CompletionBody, ChatAnswer, suits=generates)
async def complete(call: Call) -> Reply:
    return await _complete(call, is_chat=False)


async def _complete(call: Call, *, is_chat: bool) -> Reply:
    body = await call.body()
    asked = await offload(len(body), read_call, body, is_chat, call.settings)
    return await call.while_connected(answer(call.find_model(asked.model), call.json_request(), asked))


def read_call(body: bytes, is_chat: bool, settings: Settings) -> CompletionCall:
    return _call_in(read_object(body, settings), is_chat, settings)


def _chat_call_in(body: bytes, settings: Settings) -> CompletionCall | None:
    """The chat call that a body for /invocations is, if it is one. Its "parameters" are a pipeline's."""
    try:
        given = read_object(body, settings)
    except InferenceError:  # which the worker will say, unless it is JSON Lines
        return None
    if "messages" not in given or "inputs" in given:
        return None
    if not isinstance(parameters := given.pop("parameters", None) or {}, dict):
        raise InferenceError('"parameters" must be an object such as {"max_new_tokens": 10}.')
    call = _call_in({name: parameters.get(name) for name in ("stop", "seed")} | given, True, settings)
    call.options = {name: value for name, value in parameters.items() if name not in ("stop", "seed")} | call.options
    return call


def _call_in(given: dict[str, Any], is_chat: bool, settings: Settings) -> CompletionCall:
    prompts: list[Any] = [messages_in(given)] if is_chat else texts_in(given, "prompt", settings)
    each = whole_number(given, "n", 1, lowest=1)
    Limit.BEAMS.check(each, settings)
    Limit.SEQUENCES.check(len(prompts) * each, settings)
    if given.get("tools") and not is_chat:
        raise InferenceError('"tools" go with messages. Send them to /v1/chat/completions.')
    return CompletionCall(
        str(given.get("model") or ""),
        is_chat,
        list(map(json.dumps, prompts)),
        each,
        options_in(given, is_chat=is_chat),
        tools_in(given),
        has_logprobs=logprobs_in(given, is_chat=is_chat) is not None,
        stream=bool(given.get("stream")),
        with_usage=isinstance(options := given.get("stream_options"), dict) and bool(options.get("include_usage")),
        has_pictures=is_chat and isinstance(prompts[0][0]["content"], list),
    )


async def invoke(model: ServedModel, request: Request, pin: Version | None = None) -> Reply:
    """The answer to a request for /invocations, which may be one of OpenAI's chat calls."""
    body, description = request.body, model.description
    if description and description.takes_chat_calls and b'"messages"' in body:
        try:
            is_json = content_type_of(request.headers.get("content-type"), body).kind == media_types.JSON
            if is_json and (call := await offload(len(body), _chat_call_in, body, model.settings)):
                return await answer(model, request, call)
        except InferenceError as error:
            return error_response(error)
    return as_reply(await model.answer(request, pin))


async def answer(model: ServedModel, request: Request, call: CompletionCall) -> Reply:
    deltas = generate(model, replace(request, body=b"", headers=request.headers | _AS_JSON), call)
    writer = _Writer(call, model.name, request.id)
    if not call.stream:
        return Response(200, write_json(await writer.whole(deltas)), {"content-type": media_types.JSON})
    first = await anext(deltas)  # so that a refusal still gets its status
    return StreamedBody(
        Response(200, b"", {"content-type": media_types.EVENTS}), writer.events(first, deltas), deltas.aclose
    )


class _Writer:
    def __init__(self, call: CompletionCall, model: str, request_id: str) -> None:
        self._call = call
        self._head = {
            "id": ("chatcmpl-" if call.is_chat else "cmpl-") + request_id,
            "object": "chat.completion" if call.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        self._offsets: dict[int, int] = defaultdict(int)  # of each choice's next token

    async def whole(self, deltas: Deltas) -> dict[str, Any]:
        parts: dict[int, list[Delta]] = defaultdict(list)
        async with aclosing(deltas):
            async for delta in deltas:
                parts[delta.choice].append(delta)
        choices = []
        for _, some in sorted(parts.items()):
            last = some[-1]
            last.text, last.tokens = "".join(one.text for one in some), [token for one in some for token in one.tokens]
            message: dict[str, Any] = {"role": "assistant", "content": last.text}
            if last.calls:
                message |= {"content": last.text or None, "tool_calls": [call.written() for call in last.calls]}
            choices.append(self._choice(last, "message", message))
        return {**self._head, "choices": choices, "usage": self._usage}

    async def events(self, first: Delta, rest: Deltas) -> AsyncIterator[bytes]:
        head = self._head | ({"object": "chat.completion.chunk"} if self._call.is_chat else {})
        delta: Delta | None = first
        begun = set[int]()
        try:
            while delta:
                message: dict[str, Any] = {} if delta.choice in begun else {"role": "assistant"}
                message["content"] = delta.text
                if delta.calls:
                    message["tool_calls"] = [{"index": n, **call.written()} for n, call in enumerate(delta.calls)]
                begun.add(delta.choice)
                yield _event(head | {"choices": [self._choice(delta, "delta", message)]})
                delta = await anext(rest, None)
        except InferenceError as error:
            yield _event(msgspec.to_builtins(OpenAIError.of(error)))
            return
        if self._call.with_usage:
            yield _event(head | {"choices": [], "usage": self._usage})
        yield b"data: [DONE]\n\n"

    def _choice(self, delta: Delta, field: str, message: dict[str, Any]) -> dict[str, Any]:
        read = delta.prompt_tokens if delta.choice % self._call.each == 0 else 0
        for name, count in zip(self._usage, (read, delta.new_tokens, read + delta.new_tokens), strict=True):
            self._usage[name] += count
        content = {field: message} if self._call.is_chat else {"text": delta.text}
        logprobs = self._logprobs(delta) if self._call.has_logprobs else None
        return {"index": delta.choice, **content, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        if self._call.is_chat:
            return {"content": [_about(one) | {"top_logprobs": list(map(_about, one.top))} for one in delta.tokens]}
        offsets = []
        for token in delta.tokens:
            offsets.append(self._offsets[delta.choice])
            self._offsets[delta.choice] += len(token.text)
        return {
            "tokens": [token.text for token in delta.tokens],
            "token_logprobs": [token.logprob for token in delta.tokens],
            "top_logprobs": [{one.text: one.logprob for one in reversed(token.top)} for token in delta.tokens],
            "text_offset": offsets,
        }


def _about(token: Token | Alternative) -> dict[str, Any]:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode(errors="replace"))}


def _event(value: Any) -> bytes:
    return b"data: " + write_json(value) + b"\n\n"
