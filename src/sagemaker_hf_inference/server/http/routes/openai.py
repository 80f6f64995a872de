"""OpenAI's routes for embeddings, chat, completions and speech."""

from dataclasses import replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.server.http.model_calls import invoke_all, json_request, reply_from
from sagemaker_hf_inference.server.http.model_choice import chosen_model, for_each_model, own_path
from sagemaker_hf_inference.server.http.replies import json_reply, reply_with, while_connected
from sagemaker_hf_inference.server.http.requests import body_of, registry_of
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.offload import offload
from sagemaker_hf_inference.server.protocols import chat, transcription
from sagemaker_hf_inference.server.protocols.invocations import task_of
from sagemaker_hf_inference.server.protocols.openai import (
    read_embedding_call,
    write_embeddings,
)


def model_entry(model: ServedModel) -> dict[str, Any]:
    return {"id": model.name, "object": "model", "created": model.loaded_at, "owned_by": "sagemaker-hf-inference"}


async def list_models(http: Request) -> Response:
    return json_reply({"object": "list", "data": [model_entry(model) for model in registry_of(http).models.values()]})


async def embeddings(http: Request) -> Response:
    async with body_of(http) as body:
        body, call = await offload(len(body), read_embedding_call, body, registry_of(http).settings)
        model = chosen_model(http, call.model)
        with model.pinned() as deployment:
            responses = await invoke_all(http, model, deployment.version, [body])
    return await reply_from(responses, write_embeddings, replace(call, model=model.name), responses[0].usage.tokens)


async def complete(http: Request) -> Response:
    is_chat = "/chat/" in own_path(http)
    async with body_of(http) as body:
        call = await offload(len(body), chat.read_call, body, is_chat, registry_of(http).settings)
        answering = chat.answer(chosen_model(http, call.model), json_request(http), call)
        return reply_with(await while_connected(http, answering))


async def transcribe(http: Request) -> Response:
    task = "translate" if "translations" in own_path(http) else "transcribe"
    header, settings = http.headers.get("content-type", ""), registry_of(http).settings
    async with body_of(http) as body:
        bodies, call = await offload(len(body), transcription.read_call, body, header, task, settings)
        model = chosen_model(http, call.model)
        with model.pinned() as deployment:
            if task_of(deployment.description) not in (None, "automatic-speech-recognition"):
                raise InferenceError(
                    f"{model.name} does not transcribe. Serve a speech recognition model for this route."
                )
            responses = await invoke_all(http, model, deployment.version, bodies)
    seconds = responses[0].usage.spent.get(Limit.AUDIO_SECONDS.name, 0)
    return await reply_from(responses, transcription.write_answer, replace(call, model=model.name), seconds)


ROUTES = [
    *for_each_model("/v1/embeddings", embeddings),
    *for_each_model("/v1/chat/completions", complete),
    *for_each_model("/v1/completions", complete),
    *for_each_model("/v1/audio/transcriptions", transcribe),
    *for_each_model("/v1/audio/translations", transcribe),
    Route("/v1/models", list_models),
]
