"""OpenAI's chat and completions, on their own routes and on /invocations."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import Delta, Finish
from sagemaker_hf_inference.core.messages import Description, Request
from sagemaker_hf_inference.server.calls import Call, Reply
from sagemaker_hf_inference.server.choices import Asked, Indexed, chat_logprobs, new_call_id, reply
from sagemaker_hf_inference.server.models.served_model import ServedModel, Version
from sagemaker_hf_inference.server.protocols.openai_requests import ChatBody, CompletionBody, read_chat, read_completion
from sagemaker_hf_inference.server.protocols.tgi import generates
from sagemaker_hf_inference.server.routes import ErrorBody, NoRouteError, Route


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(ErrorBody):
    prefix: ClassVar = "/v1/"
    error: ErrorDetail

    @classmethod
    def of(cls, error: InferenceError) -> "OpenAIError":
        kind = "invalid_request_error" if error.status < 500 else "server_error"
        code = {401: "invalid_api_key", 404: "model_not_found"}.get(error.status)
        return cls(ErrorDetail(error.message, kind, None, "unknown_url" if isinstance(error, NoRouteError) else code))


class FunctionCall(Struct, kw_only=True, omit_defaults=True):
    name: str | None = None
    arguments: str  # JSON in a text


class ToolCall(Struct, kw_only=True, omit_defaults=True):
    """In a stream, only a call's first piece has more than the index and some of the arguments."""

    index: int | None = None
    id: str | None = None
    type: str | None = None
    function: FunctionCall


class AnswerMessage(Struct, omit_defaults=True):
    content: str | None
    role: str | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = []


class Choice(Struct, kw_only=True):
    index: int
    message: AnswerMessage | UnsetType = UNSET  # of a chat
    delta: AnswerMessage | UnsetType = UNSET  # of a chat's stream
    text: str | UnsetType = UNSET  # of a completion
    logprobs: dict[str, Any] | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None


class TokenUsage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0
    completion_tokens_details: dict[str, int] | UnsetType = UNSET

    def add(self, finish: Finish, *, with_prompt: bool) -> None:
        self.prompt_tokens += finish.prompt_tokens if with_prompt else 0
        self.completion_tokens += finish.new_tokens
        self.total_tokens = self.prompt_tokens + self.completion_tokens
        if reasoning := finish.reasoning_tokens + (self.completion_tokens_details or {}).get("reasoning_tokens", 0):
            self.completion_tokens_details = {"reasoning_tokens": reasoning}


class Completion(Struct):
    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: TokenUsage | UnsetType = UNSET


def chats(model: Description) -> bool:
    return (model.task == "text-generation" and model.facts.has_chat_template) or model.task == "image-text-to-text"


_route = partial(
    Route, "POST", errors=OpenAIError, per_model=True, answer_media_types=[media_types.JSON, media_types.EVENTS]
)


@_route("/v1/chat/completions", "Chat, as OpenAI does", ChatBody, Completion, suits=chats)
async def chat(call: Call) -> Reply:
    asked = await call.read(read_chat)
    return await call.while_connected(answer(call.find_model(asked.model), call.json_request(), asked))


@_route("/v1/completions", "Complete a text, as OpenAI does", CompletionBody, Completion, suits=generates)
async def complete(call: Call) -> Reply:
    asked = await call.read(read_completion)
    return await call.while_connected(answer(call.find_model(asked.model), call.json_request(), asked))


async def answer(model: ServedModel, empty: Request, asked: Asked, pin: Version | None = None) -> Reply:
    """Answer a chat or a completion. `pin` is not needed, as `reply` keeps one version for all the choices."""
    empty = model.choosing(empty, asked.model)
    return await reply(model, empty, asked, _Writer(asked, model.name_for(empty), empty.id))


class _Writer:
    def __init__(self, asked: Asked, model: str, request_id: str) -> None:
        self._asked, self._usage = asked, TokenUsage()
        prefix, kind = ("chatcmpl", "chat.completion") if asked.request.is_turn else ("cmpl", "text_completion")
        kind += ".chunk" if asked.request.is_turn and asked.stream else ""
        self._completion = partial(Completion, f"{prefix}-{request_id}", kind, int(time.time()), model)
        self._offsets: dict[int, int] = {}  # of the next token, for each choice that has begun
        self._with_calls: set[int] = set()  # the choices that have one

    async def whole(self, deltas: Indexed) -> bytes:
        parts: dict[int, list[Delta]] = defaultdict(list)
        async with aclosing(deltas):
            async for index, delta in deltas:
                parts[index].append(delta)
        choices = [self._choice(index, Delta.joined(parts[index])) for index in sorted(parts)]
        return msgspec.json.encode(self._completion(choices, self._usage))

    async def events(self, first: tuple[int, Delta], rest: Indexed) -> AsyncIterator[bytes]:
        try:
            yield self._chunks(*first)
            async for latest in rest:
                yield self._chunks(*latest)
        except InferenceError as error:
            yield _event(OpenAIError.of(error))
            return
        if self._asked.with_usage:
            yield _event(self._completion([], self._usage))
        yield b"data: [DONE]\n\n"

    def _chunks(self, index: int, delta: Delta) -> bytes:
        """Each piece of a call has a chunk to itself, as some clients read only the first of a list."""
        parts = [delta]
        if calls := delta.tool_calls:
            words, end = replace(delta, tool_calls=[], finish=None), Delta(finish=delta.finish)
            parts = [one for one in (words, *(Delta(tool_calls=[call]) for call in calls), end) if not one.is_empty()]
        return b"".join(_event(self._completion([self._choice(index, one)])) for one in parts)

    def _choice(self, index: int, delta: Delta) -> Choice:
        asked, is_first = self._asked, index not in self._offsets
        self._offsets.setdefault(index, 0)
        logprobs = None if asked.request.logprobs is None else self._logprobs(index, delta)
        choice = Choice(index=index, logprobs=logprobs, finish_reason=None)
        if delta.tool_calls:
            self._with_calls.add(index)
        if finish := delta.finish:
            self._usage.add(finish, with_prompt=index % asked.each == 0)
            choice.finish_reason = (
                "length" if finish.reason == "length" else "tool_calls" if index in self._with_calls else "stop"
            )
        calls = [
            ToolCall(
                index=call.index if asked.stream else None,
                id=new_call_id() if call.name else None,
                type="function" if call.name else None,
                function=FunctionCall(name=call.name or None, arguments=call.arguments),
            )
            for call in delta.tool_calls
        ]
        if not asked.request.is_turn:
            choice.text = delta.text
        elif asked.stream:
            choice.delta = AnswerMessage(delta.text, "assistant" if is_first else None, delta.reasoning, calls)
        else:
            choice.message = AnswerMessage(delta.text or (None if calls else ""), "assistant", delta.reasoning, calls)
        return choice

    def _logprobs(self, index: int, delta: Delta) -> dict[str, Any]:
        if self._asked.request.is_turn:
            return {"content": chat_logprobs(delta)}
        tokens, offsets = [token for token in delta.tokens if not token.special], []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{one.text: one.logprob for one in reversed(token.top)} for token in tokens],
            "text_offset": offsets,
        }


def _event(value: Struct) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"
