"""OpenAI's routes for embeddings, chat and completions."""

from dataclasses import replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference import messages
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.server.http.model_calls import invoke_all, json_request, reply_from
from sagemaker_hf_inference.server.http.replies import StreamedReply, json_reply, while_connected
from sagemaker_hf_inference.server.http.requests import body_of, registry_of
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.offload import offload
from sagemaker_hf_inference.server.protocols import completion
from sagemaker_hf_inference.server.protocols.openai import (
    Writer,
    read_completion_call,
    read_embedding_call,
    write_embeddings,
)


def model_entry(model: ServedModel) -> dict[str, Any]:
    return {"id": model.name, "object": "model", "created": model.loaded_at, "owned_by": "sagemaker-hf-inference"}


async def list_models(http: Request) -> Response:
    return json_reply({"object": "list", "data": [model_entry(model) for model in registry_of(http).models.values()]})


def _model_for(http: Request, name: str) -> ServedModel:
    """The model that a call names. A server's own model answers to any name, so clients need not change theirs."""
    registry = registry_of(http)
    return registry.main_model() if registry.main_name and name not in registry.models else registry.named(name)


async def embeddings(http: Request) -> Response:
    async with body_of(http) as body:
        body, call = await offload(len(body), read_embedding_call, body, registry_of(http).settings)
        model = _model_for(http, call.model)
        with model.pinned() as deployment:
            responses = await invoke_all(http, model, deployment.version, [body])
    return await reply_from(responses, write_embeddings, replace(call, model=model.name), responses[0].usage.tokens)


async def complete(http: Request) -> Response:
    is_chat = "/chat/" in http.scope["path"]
    async with body_of(http) as body:
        call = await offload(len(body), read_completion_call, body, is_chat, registry_of(http).settings)
        model = _model_for(http, call.model)
        prompts = [prompt for prompt in call.prompts for _ in range(call.each)]
        deltas = completion.generate(model, json_request(http), prompts, call.options)
        writer = Writer(model.name, is_chat=is_chat, each=call.each)
        if not call.stream:
            return Response(write_json(await while_connected(http, writer.whole(deltas))), media_type=media_types.JSON)
        first = await while_connected(http, anext(deltas))  # so that a refusal still gets its status
    head = messages.Response(200, b"", {"content-type": media_types.EVENTS})
    return StreamedReply(head, writer.events(first, deltas, with_usage=call.with_usage), deltas.aclose)


ROUTES = [
    Route("/v1/embeddings", embeddings, methods=["POST"]),
    Route("/v1/chat/completions", complete, methods=["POST"]),
    Route("/v1/completions", complete, methods=["POST"]),
    Route("/v1/models", list_models),
]
