"""OpenAI's chat and completions, on their own routes and on /invocations."""

import asyncio
import json
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.decoding import content_type_of
from sagemaker_hf_inference.codecs.json_format import read_object
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import (
    Alternatives,
    Count,
    Delta,
    GenerationRequest,
    Grammar,
    Message,
    NonNegative,
    Penalty,
    SamplingParams,
    Stop,
    Token,
    as_list,
    pack,
    read_deltas,
    set_fields,
)
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.messages import Description, Request, Response, error_response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.core.validation import convert
from sagemaker_hf_inference.generation.tools import Tools
from sagemaker_hf_inference.server.calls import (
    Body,
    Call,
    Reply,
    StreamedBody,
    as_reply,
    listed,
    offload,
    require_answer,
    without_nulls,
)
from sagemaker_hf_inference.server.models.served_model import ServedModel, Version
from sagemaker_hf_inference.server.protocols.tgi import generates
from sagemaker_hf_inference.server.routes import ErrorBody, Route

_COMPLETION_TOKENS = 16  # OpenAI's default
_MIN_TEMPERATURE = 1e-6  # a lower one makes the scores infinite
_FOR_BILLING = ("user", "safety_identifier", "metadata", "store", "service_tier")
_FOR_SPEED = ("prediction", "prompt_cache_key", "prompt_cache_retention")
# Options that are not supported, with the values that ask for what happens anyway.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["best_of", "length_penalty"], (1,)),
    **dict.fromkeys(["skip_special_tokens", "add_generation_prompt", "include_reasoning"], (True,)),
    **dict.fromkeys(["echo", "ignore_eos", "include_stop_str_in_output", "use_beam_search", "min_tokens"], (0,)),
    **dict.fromkeys(["functions", "suffix", "stop_token_ids", "bad_words", "chat_template_kwargs"], ("", [], {})),
    "continue_final_message": (False,),
    "modalities": (["text"],),
}
_OFF_AT_MINUS_ONE = ("top_k", "min_p", "repetition_penalty", "truncate", "max_length")  # as vLLM's clients write it
_FORMATS = '{"type": "json_object"}, or {"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}'
_Biases = Annotated[
    dict[Annotated[str, Meta(pattern=r"^[0-9]{1,9}\Z")], Annotated[float, Meta(ge=-100, le=100)]],
    Meta(max_length=1000, description="an object that gives up to 1000 token ids a number from -100 to 100"),
]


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
        return cls(ErrorDetail(error.message, kind, None, code))


class ImageUrl(Struct):
    url: str


class ContentPart(Struct):
    type: str = "text"
    text: str | None = None
    image_url: ImageUrl | None = None

    def for_template(self) -> dict[str, str]:
        if self.type == "image_url" and self.image_url:
            return {"type": "image", "image": self.image_url.url}
        if self.text is None:
            raise InferenceError('The content of "messages" must be text and pictures.')
        return {"type": "text", "text": self.text}


class FunctionCall(Struct):
    name: str
    arguments: Any = None  # JSON in a text


class ToolCall(Struct, kw_only=True):
    index: int | UnsetType | None = UNSET  # in a stream
    id: str | None = None
    type: str | None = None
    function: FunctionCall

    def for_template(self) -> dict[str, Any]:
        """Chat templates take the arguments as an object."""
        arguments: Any = self.function.arguments or {}
        with suppress(ValueError, TypeError, RecursionError):
            arguments = json.loads(arguments)
        function = {"name": self.function.name, "arguments": arguments}
        return without_nulls(id=self.id, type=self.type, function=function)


class ChatMessage(Struct):
    role: str
    content: str | list[ContentPart] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def for_template(self) -> Message:
        if self.content is None and not self.tool_calls:
            raise InferenceError('Each of the "messages" needs a "content", unless it has "tool_calls".')
        parts = self.content if isinstance(self.content, list) else [ContentPart(text=self.content or "")]
        message: Message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": [part.for_template() for part in parts],
        }
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        if self.role == "tool":
            message |= without_nulls(tool_call_id=self.tool_call_id, name=self.name)
        return message


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "json"]
    json_schema: dict[str, Any] | None = None
    value: dict[str, Any] | None = None  # where Text Generation Inference's clients put the schema

    def grammar(self) -> Grammar | None:
        schema = (self.json_schema or {}).get("schema") if self.type == "json_schema" else self.value
        if self.type == "json_object" and schema is None:
            schema = {"type": "object"}
        if self.type != "text" and not isinstance(schema, dict):
            raise InferenceError(f'"response_format" must be {_FORMATS}.')
        return None if self.type == "text" or schema is None else Grammar("json", schema)


class StreamOptions(Struct):
    include_usage: bool | None = None


class _Options(Body, kw_only=True):
    """A field with the name of one in `SamplingParams` is copied there."""

    model: str = ""
    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: NonNegative | None = None
    top_p: NonNegative | None = None
    seed: int | None = None
    stop: Stop = []  # noqa: RUF012
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: _Biases = {}  # noqa: RUF012
    response_format: Annotated[ResponseFormat, Meta(description=_FORMATS)] | None = None
    top_logprobs: Alternatives = 0
    # These are not OpenAI's, and its client sends them as `extra_body`.
    max_new_tokens: Count | None = None
    do_sample: bool | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    truncate: Count | None = None
    truncation: bool | str | None = None
    max_length: Count | None = None

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Drop the fields that change no answer."""
        if names := [name for name, usual in _UNSUPPORTED.items() if fields.get(name) not in (None, *usual)]:
            raise InferenceError(f'"{names[0]}" is not supported. Leave it out.')
        off = [name for name in _OFF_AT_MINUS_ONE if fields.get(name) == -1]
        dropped = {*_UNSUPPORTED, *_FOR_BILLING, *_FOR_SPEED, *off}
        return {name: value for name, value in fields.items() if name not in dropped}

    def request(self, logprobs: int | None, default_length: int | None = None) -> GenerationRequest:
        """All of the request but its prompt."""
        given = {name: value for name, value in set_fields(self).items() if name in SamplingParams.__struct_fields__}
        if self.temperature == 0 or self.top_p == 0:
            given = {"do_sample": False} | given | {"temperature": None, "top_p": None}
        elif (self.temperature or 1) < _MIN_TEMPERATURE:
            raise InferenceError(f'"temperature" must be 0, or at least {_MIN_TEMPERATURE}.')
        elif self.temperature or self.top_p:
            given = {"do_sample": True} | given
        given |= {
            "max_new_tokens": self.max_new_tokens or self.max_completion_tokens or self.max_tokens or default_length,
            "seed": None if self.seed is None else self.seed % 2**64,  # it may be negative
            "presence_penalty": self.presence_penalty or None,
            "frequency_penalty": self.frequency_penalty or None,
            "sequence_bias": [([int(token)], bias) for token, bias in self.logit_bias.items()] or None,
            "grammar": self.response_format and self.response_format.grammar(),
        }
        return GenerationRequest(
            sampling=convert(given, SamplingParams),
            stop=as_list(self.stop),
            truncate=self.truncate,
            logprobs=logprobs,
            pipeline_options=without_nulls(truncation=self.truncation, max_length=self.max_length),
            stream=True,  # a whole answer is the stream, joined
            wants_deltas=True,
            include_stop=False,
            fills_context=default_length is None,
        )


class ChatBody(_Options, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    tools: Annotated[list[dict[str, Any]], Meta(max_length=128)] = []  # noqa: RUF012
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False


class CompletionBody(_Options, kw_only=True):
    prompt: Annotated[
        str | Annotated[list[str], Meta(min_length=1)],
        Meta(description="a text or a list of texts. Token ids would be of another tokenizer"),
    ]
    logprobs: Alternatives | bool = False

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A client that shares its options with chats may send an empty list of tools, which changes no answer."""
        if fields.get("tools"):
            raise InferenceError('"tools" go with messages. Send them to /v1/chat/completions.')
        without_effect = ("tools", "parallel_tool_calls")
        return super().respell({name: value for name, value in fields.items() if name not in without_effect})


class AnswerMessage(Struct, omit_defaults=True):
    content: str | None
    role: str | None = None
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


class Completion(Struct):
    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: TokenUsage | UnsetType = UNSET


@dataclass
class _Asked:
    """A call, checked. Its prompts are packed, as they may be large and come from a helper process."""

    model: str
    prompts: list[bytes]
    each: int  # choices for a prompt
    request: GenerationRequest
    is_chat: bool
    stream: bool
    with_usage: bool
    tools: Tools | None = None

    @staticmethod
    def of(body: _Options, prompts: list[Any], request: GenerationRequest, settings: Settings) -> "_Asked":
        Limit.BEAMS.check(body.n, settings)
        Limit.SEQUENCES.check(len(prompts) * body.n, settings)
        is_chat, with_usage = isinstance(body, ChatBody), bool(body.stream_options.include_usage)
        return _Asked(body.model, list(map(pack, prompts)), body.n, request, is_chat, body.stream, with_usage)

    def packed(self, index: int, tools: Tools | None) -> bytes:
        """The request for one choice."""
        request = tools.added_to(self.request) if tools else self.request
        seed = None if request.sampling.seed is None else (request.sampling.seed + index) % 2**64
        rest = pack(replace(request, sampling=replace(request.sampling, seed=seed)))
        return b'{"prompt": ' + self.prompts[index // self.each] + b", " + rest.removeprefix(b"{")


def _chats(model: Description) -> bool:
    return (model.task == "text-generation" and model.facts.has_chat_template) or model.task == "image-text-to-text"


_route = partial(
    Route, "POST", errors=OpenAIError, per_model=True, answer_media_types=[media_types.JSON, media_types.EVENTS]
)


@_route("/v1/chat/completions", "Chat, as OpenAI does", ChatBody, Completion, suits=_chats)
async def chat(call: Call) -> Reply:
    asked = await call.read(_read_chat)
    return await call.while_connected(_answer(call.find_model(asked.model), call.json_request(), asked))


@_route("/v1/completions", "Complete a text, as OpenAI does", CompletionBody, Completion, suits=generates)
async def complete(call: Call) -> Reply:
    asked = await call.read(_read_completion)
    return await call.while_connected(_answer(call.find_model(asked.model), call.json_request(), asked))


async def invoke(model: ServedModel, request: Request, pin: Version | None = None) -> Reply:
    """The answer to a request for /invocations, which may be a chat call."""
    body, description = request.body, model.description
    if description and description.takes_chat_calls and b'"messages"' in body:
        try:
            is_json = content_type_of(request.headers.get("content-type"), body).kind == media_types.JSON
            if is_json and (asked := await offload(len(body), _read_if_chat, body, model.settings)):
                as_json = dict.fromkeys(["content-type", "accept"], media_types.JSON)
                return await _answer(model, replace(request, body=b"", headers=request.headers | as_json), asked)
        except InferenceError as error:
            return error_response(error)
    return as_reply(await model.answer(request, pin))


def _read_chat(body: ChatBody, settings: Settings) -> _Asked:
    if body.top_logprobs and not body.logprobs:
        raise InferenceError('"top_logprobs" needs "logprobs": true.')
    chat = [message.for_template() for message in body.messages]
    if all(part["type"] == "text" for message in chat for part in message["content"]):  # else processors want parts
        chat = [one | {"content": "".join(part["text"] for part in one["content"])} for one in chat]
    asked = _Asked.of(body, [chat], body.request(body.top_logprobs if body.logprobs else None), settings)
    asked.tools = Tools.chosen(body.tools, body.tool_choice, allows_several=body.parallel_tool_calls)
    return asked


def _read_completion(body: CompletionBody, settings: Settings) -> _Asked:
    if body.top_logprobs:
        raise InferenceError('Leave out "top_logprobs". For a completion, "logprobs" is that number.')
    logprobs = None if body.logprobs is False else int(body.logprobs)
    return _Asked.of(body, listed(body.prompt, settings), body.request(logprobs, _COMPLETION_TOKENS), settings)


def _read_if_chat(body: bytes, settings: Settings) -> _Asked | None:
    """The chat call that a body for /invocations is, if it is one. Its "parameters" are a pipeline's."""
    try:
        fields = read_object(body, settings)
    except InferenceError:  # which the worker will say, unless it is JSON Lines
        return None
    if "messages" not in fields or "inputs" in fields:
        return None
    if not isinstance(parameters := fields.pop("parameters", None) or {}, dict):
        raise InferenceError('"parameters" must be an object such as {"max_new_tokens": 10}.')
    fields = {name: parameters.pop(name, None) for name in ("stop", "seed")} | fields
    asked = _read_chat(convert(ChatBody.respell(fields), ChatBody), settings)
    if grammar := parameters.pop("grammar", None):  # which the tools are joined with
        asked.request.sampling.grammar = asked.request.sampling.grammar or convert(grammar, Grammar)
    asked.request.pipeline_options = parameters | asked.request.pipeline_options
    return asked


_Deltas = AsyncGenerator[Delta, None]
_Indexed = AsyncGenerator[tuple[int, Delta], None]  # each with the index of its choice


async def _answer(model: ServedModel, empty: Request, asked: _Asked) -> Reply:
    """`empty` has the headers to send."""
    deltas, writer = _all_choices(model, empty, asked), _Writer(asked, model.name, empty.id)
    if not asked.stream:
        return Response(200, await writer.whole(deltas), {"content-type": media_types.JSON})
    first = await anext(deltas)  # so that a refusal still gets its status
    head = Response(200, b"", {"content-type": media_types.EVENTS})
    return StreamedBody(head, writer.events(first, deltas), deltas.aclose)


async def _all_choices(model: ServedModel, empty: Request, asked: _Asked) -> _Indexed:
    """The deltas of all choices, from one version, as they come."""
    with model.pinned() as deployment:
        count = len(asked.prompts) * asked.each
        empty = replace(empty, parts=count, is_generation=True)
        ask = partial(_ask, model, deployment.version, empty, Budget(deployment.settings))
        arrived: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue(1)

        async def work_on(remaining: Iterator[int]) -> None:
            try:
                for index in remaining:
                    async with aclosing(_one_choice(ask, asked, index)) as deltas:
                        async for delta in deltas:
                            await arrived.put((index, delta))
            except Exception as error:
                await arrived.put(error)

        settings, remaining = deployment.settings, iter(range(count))
        at_once = min(count, settings.batch_size, max(settings.queue_size // 4, 1))
        workers = [asyncio.create_task(work_on(remaining)) for _ in range(at_once)]
        try:
            while count:
                if isinstance(latest := await arrived.get(), Exception):
                    raise latest
                count -= latest[1].finish is not None
                yield latest
        finally:
            for worker in workers:
                worker.cancel()


async def _one_choice(ask: Callable[[bytes], _Deltas], asked: _Asked, index: int) -> _Deltas:
    async with aclosing(ask(asked.packed(index, tools := asked.tools))) as deltas:
        async for delta in deltas:
            is_free = delta.finish and not asked.request.sampling.grammar
            if tools and is_free and (strict := tools.to_repeat(delta.tool_calls)):
                again = Delta.joined([one async for one in ask(asked.packed(index, strict))])
                assert delta.finish and again.finish
                again.finish.new_tokens += delta.finish.new_tokens
                delta.tool_calls, delta.finish = again.tool_calls, again.finish
            if delta.text or delta.finish or asked.request.logprobs is not None:  # a hook may hold text back
                yield delta


async def _ask(model: ServedModel, version: Version, empty: Request, budget: Budget, body: bytes) -> _Deltas:
    """Each choice of a call is a request of its own. They share one budget."""
    answer = await model.answer(replace(empty, body=body), version)
    if isinstance(answer, Response):
        require_answer(answer)
        budget.add(answer.usage.spent)
        yield Delta.joined(read_deltas(answer.body))
        return
    with closing(answer):
        require_answer(answer.head)
        budget.add(answer.head.usage.spent)
        async for piece in answer:
            for delta in read_deltas(piece):
                yield delta
                if delta.finish:
                    return
    raise InferenceError("The stream ended before its last token.", 500)


class _Writer:
    def __init__(self, asked: _Asked, model: str, request_id: str) -> None:
        self._asked, self._usage = asked, TokenUsage()
        prefix, kind = ("chatcmpl", "chat.completion") if asked.is_chat else ("cmpl", "text_completion")
        kind += ".chunk" if asked.is_chat and asked.stream else ""
        self._completion = partial(Completion, f"{prefix}-{request_id}", kind, int(time.time()), model)
        self._offsets: dict[int, int] = {}  # of the next token, for each choice that has begun

    async def whole(self, deltas: _Indexed) -> bytes:
        parts: dict[int, list[Delta]] = defaultdict(list)
        async with aclosing(deltas):
            async for index, delta in deltas:
                parts[index].append(delta)
        choices = [self._choice(index, Delta.joined(parts[index])) for index in sorted(parts)]
        return msgspec.json.encode(self._completion(choices, self._usage))

    async def events(self, first: tuple[int, Delta], rest: _Indexed) -> AsyncIterator[bytes]:
        try:
            yield _event(self._completion([self._choice(*first)]))
            async for latest in rest:
                yield _event(self._completion([self._choice(*latest)]))
        except InferenceError as error:
            yield _event(OpenAIError.of(error))
            return
        if self._asked.with_usage:
            yield _event(self._completion([], self._usage))
        yield b"data: [DONE]\n\n"

    def _choice(self, index: int, delta: Delta) -> Choice:
        asked, is_first = self._asked, index not in self._offsets
        self._offsets.setdefault(index, 0)
        logprobs = None if asked.request.logprobs is None else self._logprobs(index, delta)
        choice = Choice(index=index, logprobs=logprobs, finish_reason=None)
        if finish := delta.finish:
            self._usage.prompt_tokens += finish.prompt_tokens if index % asked.each == 0 else 0
            self._usage.completion_tokens += finish.new_tokens
            self._usage.total_tokens = self._usage.prompt_tokens + self._usage.completion_tokens
            choice.finish_reason = (
                "tool_calls" if delta.tool_calls else "length" if finish.reason == "length" else "stop"
            )
        calls = [
            ToolCall(
                index=place if asked.stream else UNSET,
                id=uuid.uuid4().hex[:9],  # Mistral's templates take no other length
                type="function",
                function=FunctionCall(call.name, call.arguments),
            )
            for place, call in enumerate(delta.tool_calls)
        ]
        if not asked.is_chat:
            choice.text = delta.text
        elif asked.stream:
            choice.delta = AnswerMessage(delta.text, "assistant" if is_first else None, calls)
        else:
            choice.message = AnswerMessage(delta.text or (None if calls else ""), "assistant", calls)
        return choice

    def _logprobs(self, index: int, delta: Delta) -> dict[str, Any]:
        tokens = [token for token in delta.tokens if not token.special]
        if self._asked.is_chat:
            return {"content": [_about(one) | {"top_logprobs": list(map(_about, one.top))} for one in tokens]}
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{one.text: one.logprob for one in reversed(token.top)} for token in tokens],
            "text_offset": offsets,
        }


def _about(token: Token) -> dict[str, Any]:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}


def _event(value: Struct) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"
