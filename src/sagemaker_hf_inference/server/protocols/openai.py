"""OpenAI's routes for embeddings, chat and completions."""

import base64
import struct
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference import logs, messages
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.server.http import (
    StreamedReply,
    json_reply,
    read_object,
    registry_of,
    while_connected,
    whole_number,
)
from sagemaker_hf_inference.server.protocols import completion
from sagemaker_hf_inference.server.protocols.asking import ask, reply_from, request_with
from sagemaker_hf_inference.server.protocols.completion import Piece
from sagemaker_hf_inference.server.served_model import ServedModel

_MOST_CHOICES = 128


def model_entry(model: ServedModel) -> dict[str, Any]:
    return {"id": model.name, "object": "model", "created": model.loaded_at, "owned_by": "sagemaker-hf-inference"}


async def list_models(http: Request) -> Response:
    return json_reply({"object": "list", "data": [model_entry(model) for model in registry_of(http).models.values()]})


def _model_for(http: Request, call: dict[str, Any]) -> ServedModel:
    """A server with a model of its own answers to any name, so that clients need not change theirs."""
    registry, name = registry_of(http), str(call.get("model"))
    return registry.main_model() if registry.main_name and name not in registry.models else registry.named(name)


def _texts(call: dict[str, Any], field: str) -> list[str]:
    texts = [call[field]] if isinstance(call.get(field), str) else call.get(field)
    if not isinstance(texts, list) or not texts or not all(isinstance(text, str) for text in texts):
        raise InferenceError(f'"{field}" must be a text or a list of texts. Token ids would be of another tokenizer.')
    return texts


async def embeddings(http: Request) -> Response:
    call = await read_object(http)
    model, texts, form = _model_for(http, call), _texts(call, "input"), call.get("encoding_format") or "float"
    if form not in ("float", "base64"):
        raise InferenceError('"encoding_format" must be float or base64.')
    shortened = {"dimensions": call["dimensions"], "normalize": True} if call.get("dimensions") is not None else {}
    responses = await ask(http, model, [request_with(http, texts, shortened)])
    answer = responses[0].value()
    vectors: Any = answer.get("embeddings") if isinstance(answer, dict) else answer
    if not _are_vectors(vectors, len(texts)):
        raise InferenceError(
            f"{model.name} does not give a vector for each text. Serve one with --task sentence-embeddings."
        )
    if form == "base64":
        vectors = [base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode() for vector in vectors]
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], responses[0].usage.tokens)
    return reply_from({"object": "list", "model": model.name, "data": data, "usage": usage}, responses)


def _are_vectors(value: Any, count: int) -> bool:
    rows = value if isinstance(value, list) and len(value) == count else [None]
    return all(isinstance(row, list) and row and isinstance(row[0], int | float) for row in rows)


async def complete(http: Request) -> Response:
    call, is_chat = await read_object(http), "/chat/" in http.scope["path"]
    model = _model_for(http, call)
    prompts: list[Any] = [completion.messages_in(call)] if is_chat else _texts(call, "prompt")
    each = whole_number(call, "n", 1, lowest=1, highest=_MOST_CHOICES)
    options = completion.options_in(call, is_chat=is_chat)
    pieces = completion.generate(http, model, [prompt for prompt in prompts for _ in range(each)], options)
    writer = _Writer(model.name, is_chat=is_chat, each=each)
    if not call.get("stream"):
        return json_reply(await while_connected(http, writer.whole(pieces)))
    first = await while_connected(http, anext(pieces))  # so that a refusal still gets its status
    with_usage = isinstance(call.get("stream_options"), dict) and bool(call["stream_options"].get("include_usage"))
    head = messages.Response(200, b"", {"content-type": media_types.EVENTS})
    return StreamedReply(head, writer.events(first, pieces, with_usage=with_usage), pieces.aclose)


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
