"""OpenAI's Responses API, with no stored state: a call is a chat in another form, and its answer a list of items."""

import time
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import Count, Delta, Finish, ToolCall, set_fields
from sagemaker_hf_inference.core.messages import Description, Request
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.core.validation import convert
from sagemaker_hf_inference.server.calls import Body, Call, Reply, without_nulls
from sagemaker_hf_inference.server.choices import Asked, Indexed, chat_logprobs, new_call_id, reply
from sagemaker_hf_inference.server.models.served_model import ServedModel, Version
from sagemaker_hf_inference.server.protocols.openai import OpenAIError, chats
from sagemaker_hf_inference.server.protocols.openai_requests import WITHOUT_EFFECT, ChatBody, read_chat
from sagemaker_hf_inference.server.routes import Route

_STORED = ("previous_response_id", "conversation", "prompt", "background")
_NEEDS_STATE = 'needs stored state, and this server keeps none. Send the whole history in "input".'
_AS_IN_CHAT = (
    *("model", "stream", "temperature", "top_p", "top_logprobs", "parallel_tool_calls", "seed", "stop"),
    *("top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "chat_template_kwargs"),
)
_REPEATED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature", "text"),
    *("tool_choice", "tools", "top_p", "top_logprobs", "truncation"),
)
_LOGPROBS = "message.output_text.logprobs"


class Part(Struct):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None

    def for_chat(self) -> dict[str, Any]:
        if self.type != "input_image":
            return {"type": "text", "text": self.refusal if self.text is None else self.text}
        if self.image_url is None:
            raise InferenceError('A picture needs an "image_url", as this server stores no files.')
        return {"type": "image_url", "image_url": {"url": self.image_url}}


class Item(Struct):
    type: Literal["message", "reasoning", "function_call", "function_call_output", "item_reference"] = "message"
    role: str | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[Part] | None = None

    def for_chat(self) -> dict[str, Any]:
        if self.type == "reasoning":
            texts = (part["text"] or "" for part in _parts(self.content or self.summary) if "text" in part)
            return {"role": "assistant", "reasoning": "\n\n".join(texts)}
        if self.type == "function_call" and self.name:
            call = {"id": self.call_id, "function": {"name": self.name, "arguments": self.arguments}}
            return {"role": "assistant", "tool_calls": [call]}
        if self.type == "function_call_output" and self.output is not None:
            return {"role": "tool", "tool_call_id": self.call_id, "content": _parts(self.output)}
        if self.type == "message" and self.role and self.content is not None:
            return {"role": self.role, "content": _parts(self.content)}
        if self.type == "item_reference":
            raise InferenceError(f'An "item_reference" {_NEEDS_STATE}')
        raise InferenceError(
            'In "input", a message needs "role" and "content", a call "name", and its result "output".'
        )


class FunctionTool(Struct, omit_defaults=True):
    type: Annotated[Literal["function"], Meta(description='"function", as this server has no tools of its own')]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Body, omit_defaults=True):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Body, omit_defaults=True):
    effort: str | None = None
    summary: Literal["auto"] | None = None  # the reasoning comes whole


class ResponsesBody(Body, kw_only=True):
    """The fields that a chat has too are checked as that chat's."""

    input: str | Annotated[list[Item], Meta(min_length=1)]
    model: str = ""
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[FunctionTool] = []  # noqa: RUF012
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []  # noqa: RUF012
    truncation: Literal["disabled"] = "disabled"
    metadata: dict[str, Any] | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int | None = None
    # These are not OpenAI's, and its client sends them as `extra_body`.
    seed: int | None = None
    stop: str | list[str] | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if name := next((name for name in _STORED if fields.get(name)), None):
            raise InferenceError(f'"{name}" {_NEEDS_STATE}')
        dropped = {*_STORED, *WITHOUT_EFFECT, "stream_options", "max_tool_calls"} - {"metadata"}
        return {name: value for name, value in fields.items() if name not in dropped}


class ResponseObject(Struct):
    """The main fields of an answer, for the OpenAPI document. It also repeats the call's options."""

    id: str
    object: Literal["response"]
    status: Literal["completed", "incomplete"]
    output: list[dict[str, Any]]
    usage: dict[str, Any]


def _parts(content: str | list[Part] | None) -> list[dict[str, Any]]:
    return [part.for_chat() for part in ([Part("text", content)] if isinstance(content, str) else content or [])]


def _messages(body: ResponsesBody) -> list[dict[str, Any]]:
    """The reasoning, the words and the calls of one turn are separate items here, and one message in a chat."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for item in [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input:
        message = item.for_chat()
        last = messages[-1] if messages else {}
        is_new_turn = "reasoning" in message or (
            "content" in message and "content" in last and "tool_calls" not in last
        )
        if message["role"] == last.get("role") == "assistant" and not is_new_turn:
            for name in message.keys() - {"role"}:
                last.setdefault(name, []).extend(message[name])
        else:
            messages.append(message)
    return messages


def _chat_choice(choice: Any) -> Any:
    match choice:
        case {"type": "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "tools": list(tools)}:
            return {"allowed_tools": {"mode": choice.get("mode"), "tools": list(map(_chat_choice, tools))}}
    return choice


def _read(body: ResponsesBody, settings: Settings) -> tuple[Asked, bytes]:
    """The chat that a call is, and the JSON of the fields that its answer repeats."""
    wanted = body.text.format if body.text else None
    functions = [{name: value for name, value in set_fields(tool).items() if name != "type"} for tool in body.tools]
    fields = {name: getattr(body, name) for name in _AS_IN_CHAT} | {
        "messages": _messages(body),
        "max_tokens": body.max_output_tokens,
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": _chat_choice(body.tool_choice),
        "response_format": wanted and {"type": wanted.type, "json_schema": {"schema": wanted.schema}},
        "reasoning_effort": body.reasoning and body.reasoning.effort,
        "logprobs": _LOGPROBS in body.include or bool(body.top_logprobs),
    }
    if wanted and wanted.type == "json_schema" and wanted.schema is None:
        raise InferenceError('"text.format" of the type json_schema needs a "schema".')
    asked = read_chat(convert(ChatBody.respell(fields), ChatBody), settings)
    return asked, write_json(msgspec.to_builtins({name: getattr(body, name) for name in _REPEATED}))


@Route(
    "POST", "/v1/responses", "Chat, as OpenAI's Responses API does", ResponsesBody, ResponseObject, OpenAIError,
    per_model=True, suits=chats, answer_media_types=[media_types.JSON, media_types.EVENTS],
)  # fmt: skip
async def respond(call: Call) -> Reply:
    read = await call.read(_read)
    return await call.while_connected(answer(call.find_model(read[0].model), call.json_request(), read))


def read_invocation(fields: dict[str, Any], query: str, settings: Settings, model: Description) -> tuple[Asked, bytes]:
    return _read(convert(ResponsesBody.respell(fields), ResponsesBody), settings)


async def answer(model: ServedModel, empty: Request, read: tuple[Asked, bytes], pin: Version | None = None) -> Reply:
    asked, repeated = read
    empty = model.choosing(empty, asked.model)
    return await reply(model, empty, asked, _Writer(repeated, model.name_for(empty), empty.id))


class _Writer:
    """A whole answer is the response in the stream's last event."""

    def __init__(self, repeated: bytes, model: str, request_id: str) -> None:
        self._items: list[dict[str, Any]] = []
        self._is_open, self._count = False, 0
        self._response: dict[str, Any] = {
            **msgspec.json.decode(repeated, type=dict[str, msgspec.Raw]),
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "store": False,
            "output": self._items,
            **dict.fromkeys(["error", "incomplete_details", "previous_response_id", "usage"]),
        }

    async def whole(self, deltas: Indexed) -> bytes:
        async with aclosing(deltas):
            async for _, delta in deltas:
                list(self._events_for(delta))
        return msgspec.json.encode(self._response)

    async def events(self, first: tuple[int, Delta], rest: Indexed) -> AsyncIterator[bytes]:
        yield b"".join(self._event(name, response=self._response) for name in ("created", "in_progress"))
        try:
            yield b"".join(self._events_for(first[1]))
            async for _, delta in rest:
                yield b"".join(self._events_for(delta))
        except InferenceError as error:
            code = "invalid_prompt" if error.status < 500 else "server_error"
            self._response |= {"status": "failed", "error": {"code": code, "message": error.message}}
            yield self._event("failed", response=self._response)

    def _events_for(self, delta: Delta) -> Iterator[bytes]:
        calls = delta.tool_calls
        goes_on = next((place for place, call in enumerate(calls) if call.name), len(calls))
        yield from self._add_calls(calls[:goes_on])  # the rest of the open call, which the text follows
        if delta.reasoning:
            yield from self._add_text("reasoning", delta.reasoning)
        if delta.text or (delta.finish and not self._items and not delta.tool_calls):
            yield from self._add_text("message", delta.text, logprobs=chat_logprobs(delta))
        yield from self._add_calls(calls[goes_on:])
        if delta.finish:
            yield from self._finish(delta.finish)

    def _add_calls(self, calls: list[ToolCall]) -> Iterator[bytes]:
        for call in calls:
            if call.name:
                yield from self._open("function_call", "fc", call_id=new_call_id(), name=call.name, arguments="")
            if call.arguments:
                self._items[-1]["arguments"] += call.arguments
                yield self._about_item("function_call_arguments.delta", delta=call.arguments)

    def _add_text(self, kind: str, text: str, **more: Any) -> Iterator[bytes]:
        if not self._is_open or self._items[-1]["type"] != kind:
            if kind == "message":
                yield from self._open(kind, "msg", role="assistant", content=[])
                part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            else:
                yield from self._open(kind, "rs", summary=[], content=[])
                part = {"type": "reasoning_text", "text": ""}
            self._items[-1]["content"].append(part)
            yield self._about_item("content_part.added", content_index=0, part=part)
        part = self._items[-1]["content"][0]
        for name, value in (more | {"text": text}).items():
            part[name] += value
        yield self._about_item(f"{part['type']}.delta", content_index=0, delta=text, **more)

    def _open(self, kind: str, prefix: str, **fields: Any) -> Iterator[bytes]:
        yield from self._close("completed")
        self._items.append({"id": f"{prefix}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", **fields})
        self._is_open = True
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _close(self, status: str) -> Iterator[bytes]:
        if not self._is_open:
            return
        item, self._is_open = self._items[-1], False
        item["status"] = status
        if item["type"] == "function_call":
            yield self._about_item("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            (part,) = item["content"]
            whole = without_nulls(text=part["text"], logprobs=part.get("logprobs"))
            yield self._about_item(f"{part['type']}.done", content_index=0, **whole)
            yield self._about_item("content_part.done", content_index=0, part=part)
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _finish(self, finish: Finish) -> Iterator[bytes]:
        status = "incomplete" if finish.reason == "length" else "completed"
        yield from self._close(status)
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": finish.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": finish.new_tokens,
                "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
                "total_tokens": finish.prompt_tokens + finish.new_tokens,
            },
        }
        yield self._event(status, response=self._response)

    def _about_item(self, name: str, /, **fields: Any) -> bytes:
        return self._event(name, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        event = {"type": f"response.{name}", "sequence_number": self._count, **fields}
        self._count += 1
        return f"event: response.{name}\ndata: ".encode() + msgspec.json.encode(event) + b"\n\n"
