"""OpenAI's calls and replies for embeddings, chat and completions."""

import base64
import json
import struct
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference import logs
from sagemaker_hf_inference.codecs.json_format import read_object, write_json
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.limits import Limit
from sagemaker_hf_inference.messages import value_in
from sagemaker_hf_inference.server.protocols import completion
from sagemaker_hf_inference.server.protocols.completion import Delta
from sagemaker_hf_inference.server.protocols.fields import whole_number
from sagemaker_hf_inference.server.protocols.invocations import Written, body_with, members_of
from sagemaker_hf_inference.settings import Settings


def _texts(call: dict[str, Any], field: str, settings: Settings) -> list[str]:
    texts = [call[field]] if isinstance(call.get(field), str) else call.get(field)
    if not isinstance(texts, list) or not texts or not all(isinstance(text, str) for text in texts):
        raise InferenceError(f'"{field}" must be a text or a list of texts. Token ids would be of another tokenizer.')
    Limit.INPUTS.check(len(texts), settings)
    return texts


@dataclass
class _EmbeddingCall:
    model: str
    count: int
    in_base64: bool


def read_embedding_call(body: bytes, settings: Settings) -> tuple[bytes, _EmbeddingCall]:
    call = read_object(body, settings)
    texts, form = _texts(call, "input", settings), call.get("encoding_format") or "float"
    if form not in ("float", "base64"):
        raise InferenceError('"encoding_format" must be float or base64.')
    shortened = {"dimensions": call["dimensions"], "normalize": True} if call.get("dimensions") is not None else {}
    asked = _EmbeddingCall(str(call.get("model")), len(texts), form == "base64")
    return body_with(json.dumps(texts), members_of(shortened)), asked


def write_embeddings(bodies: list[bytes], call: _EmbeddingCall, tokens: int) -> Written:
    answer = value_in(bodies[0])
    vectors: Any = answer.get("embeddings") if isinstance(answer, dict) else answer
    if not _are_vectors(vectors, call.count):
        raise InferenceError(
            f"{call.model} does not give a vector for each text. Serve one with --task sentence-embeddings."
        )
    if call.in_base64:
        vectors = [base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode() for vector in vectors]
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], tokens)
    return write_json({"object": "list", "model": call.model, "data": data, "usage": usage}), {}


def _are_vectors(value: Any, count: int) -> bool:
    rows = value if isinstance(value, list) and len(value) == count else [None]
    return all(isinstance(row, list) and row and isinstance(row[0], int | float) for row in rows)


@dataclass
class _CompletionCall:
    model: str
    prompts: list[str]  # each as JSON
    each: int  # choices for a prompt
    options: dict[str, Any]
    stream: bool
    with_usage: bool


def read_completion_call(body: bytes, is_chat: bool, settings: Settings) -> _CompletionCall:
    call = read_object(body, settings)
    prompts: list[Any] = [completion.messages_in(call)] if is_chat else _texts(call, "prompt", settings)
    each = whole_number(call, "n", 1, lowest=1)
    Limit.BEAMS.check(each, settings)
    Limit.SEQUENCES.check(len(prompts) * each, settings)
    options = completion.options_in(call, is_chat=is_chat)
    with_usage = isinstance(call.get("stream_options"), dict) and bool(call["stream_options"].get("include_usage"))
    name, stream = str(call.get("model")), bool(call.get("stream"))
    return _CompletionCall(name, list(map(json.dumps, prompts)), each, options, stream, with_usage)


class Writer:
    def __init__(self, model: str, *, is_chat: bool, each: int) -> None:
        self._is_chat, self._each = is_chat, each
        name = ("chatcmpl-" if is_chat else "cmpl-") + logs.request_id.get()
        self._head = {
            "id": name,
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}

    async def whole(self, deltas: completion.Deltas) -> dict[str, Any]:
        choices, text = [], ""
        async with aclosing(deltas):
            async for delta in deltas:
                text += delta.text
                if delta.finish_reason:
                    choices.append(self._choice(delta, "message", {"role": "assistant", "content": text}))
                    text = ""
        return {**self._head, "choices": choices, "usage": self._usage}

    async def events(self, first: Delta, rest: completion.Deltas, *, with_usage: bool) -> AsyncIterator[bytes]:
        head = self._head | ({"object": "chat.completion.chunk"} if self._is_chat else {})
        delta: Delta | None = first
        starts = True
        try:
            while delta:
                message = ({"role": "assistant"} if starts else {}) | {"content": delta.text}
                yield _event(head | {"choices": [self._choice(delta, "delta", message)]})
                starts, delta = bool(delta.finish_reason), await anext(rest, None)
        except InferenceError as error:
            yield _event(error_body("/v1/", error))
            return
        if with_usage:
            yield _event(head | {"choices": [], "usage": self._usage})
        yield b"data: [DONE]\n\n"

    def _choice(self, delta: Delta, field: str, message: dict[str, str]) -> dict[str, Any]:
        read = delta.prompt_tokens if delta.choice % self._each == 0 else 0
        for name, count in zip(self._usage, (read, delta.new_tokens, read + delta.new_tokens), strict=True):
            self._usage[name] += count
        content = {field: message} if self._is_chat else {"text": message["content"]}
        return {"index": delta.choice, **content, "logprobs": None, "finish_reason": delta.finish_reason}


def _event(value: Any) -> bytes:
    return b"data: " + write_json(value) + b"\n\n"


def error_body(path: str, error: InferenceError) -> Any:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    code = {401: "invalid_api_key", 404: "model_not_found"}.get(error.status)
    return (
        {"error": {"message": error.message, "type": kind, "param": None, "code": code}}
        if path.startswith("/v1/")
        else None
    )
