"""OpenAI's routes for embeddings, chat and completions."""

import base64
import json
import struct
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference import logs, messages
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import read_object, write_json
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.limits import Limit
from sagemaker_hf_inference.messages import value_in
from sagemaker_hf_inference.server.http.requests import (
    StreamedReply,
    body_of,
    json_reply,
    registry_of,
    while_connected,
    whole_number,
)
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.offload import offload
from sagemaker_hf_inference.server.protocols import completion
from sagemaker_hf_inference.server.protocols.calls import Written, ask, body_with, members_of, reply_from
from sagemaker_hf_inference.server.protocols.completion import Piece
from sagemaker_hf_inference.settings import Settings


def model_entry(model: ServedModel) -> dict[str, Any]:
    return {"id": model.name, "object": "model", "created": model.loaded_at, "owned_by": "sagemaker-hf-inference"}


async def list_models(http: Request) -> Response:
    return json_reply({"object": "list", "data": [model_entry(model) for model in registry_of(http).models.values()]})


def _model_for(http: Request, name: str) -> ServedModel:
    """A server with a model of its own answers to any name, so that clients need not change theirs."""
    registry = registry_of(http)
    return registry.main_model() if registry.main_name and name not in registry.models else registry.named(name)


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


async def embeddings(http: Request) -> Response:
    async with body_of(http) as body:
        body, call = await offload(len(body), _read_embedding_call, body, registry_of(http).settings)
        model = _model_for(http, call.model)
        responses = await ask(http, model, [body])
    return await reply_from(responses, _write_embeddings, replace(call, model=model.name), responses[0].usage.tokens)


def _read_embedding_call(body: bytes, settings: Settings) -> tuple[bytes, _EmbeddingCall]:
    call = read_object(body, settings)
    texts, form = _texts(call, "input", settings), call.get("encoding_format") or "float"
    if form not in ("float", "base64"):
        raise InferenceError('"encoding_format" must be float or base64.')
    shortened = {"dimensions": call["dimensions"], "normalize": True} if call.get("dimensions") is not None else {}
    asked = _EmbeddingCall(str(call.get("model")), len(texts), form == "base64")
    return body_with(json.dumps(texts), members_of(shortened)), asked


def _write_embeddings(bodies: list[bytes], call: _EmbeddingCall, tokens: int) -> Written:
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


async def complete(http: Request) -> Response:
    is_chat = "/chat/" in http.scope["path"]
    async with body_of(http) as body:
        call = await offload(len(body), _read_completion_call, body, is_chat, registry_of(http).settings)
        model = _model_for(http, call.model)
        prompts = [prompt for prompt in call.prompts for _ in range(call.each)]
        pieces = completion.generate(http, model, prompts, call.options)
        writer = _Writer(model.name, is_chat=is_chat, each=call.each)
        if not call.stream:
            return Response(write_json(await while_connected(http, writer.whole(pieces))), media_type=media_types.JSON)
        first = await while_connected(http, anext(pieces))  # so that a refusal still gets its status
    head = messages.Response(200, b"", {"content-type": media_types.EVENTS})
    return StreamedReply(head, writer.events(first, pieces, with_usage=call.with_usage), pieces.aclose)


def _read_completion_call(body: bytes, is_chat: bool, settings: Settings) -> _CompletionCall:
    call = read_object(body, settings)
    prompts: list[Any] = [completion.messages_in(call)] if is_chat else _texts(call, "prompt", settings)
    each = whole_number(call, "n", 1, lowest=1)
    Limit.BEAMS.check(each, settings)
    Limit.SEQUENCES.check(len(prompts) * each, settings)
    options = completion.options_in(call, is_chat=is_chat)
    with_usage = isinstance(call.get("stream_options"), dict) and bool(call["stream_options"].get("include_usage"))
    name, stream = str(call.get("model")), bool(call.get("stream"))
    return _CompletionCall(name, list(map(json.dumps, prompts)), each, options, stream, with_usage)


class _Writer:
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

    async def whole(self, pieces: completion.Pieces) -> dict[str, Any]:
        choices, text = [], ""
        async with aclosing(pieces):
            async for piece in pieces:
                text += piece.text
                if piece.finish_reason:
                    choices.append(self._choice(piece, "message", {"role": "assistant", "content": text}))
                    text = ""
        return {**self._head, "choices": choices, "usage": self._usage}

    async def events(self, first: Piece, rest: completion.Pieces, *, with_usage: bool) -> AsyncIterator[bytes]:
        head = self._head | ({"object": "chat.completion.chunk"} if self._is_chat else {})
        piece: Piece | None = first
        starts = True
        try:
            while piece:
                delta = ({"role": "assistant"} if starts else {}) | {"content": piece.text}
                yield _event(head | {"choices": [self._choice(piece, "delta", delta)]})
                starts, piece = bool(piece.finish_reason), await anext(rest, None)
        except InferenceError as error:
            yield _event(error_body("/v1/", error))
            return
        if with_usage:
            yield _event(head | {"choices": [], "usage": self._usage})
        yield b"data: [DONE]\n\n"

    def _choice(self, piece: Piece, field: str, message: dict[str, str]) -> dict[str, Any]:
        read = piece.prompt_tokens if piece.choice % self._each == 0 else 0
        for name, count in zip(self._usage, (read, piece.new_tokens, read + piece.new_tokens), strict=True):
            self._usage[name] += count
        content = {field: message} if self._is_chat else {"text": message["content"]}
        return {"index": piece.choice, **content, "logprobs": None, "finish_reason": piece.finish_reason}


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


ROUTES = [
    Route("/v1/embeddings", embeddings, methods=["POST"]),
    Route("/v1/chat/completions", complete, methods=["POST"]),
    Route("/v1/completions", complete, methods=["POST"]),
    Route("/v1/models", list_models),
]
