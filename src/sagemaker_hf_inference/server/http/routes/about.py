"""The routes on which a server says what it serves."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference.server.http.model_choice import chosen_model, for_each_model, target_of
from sagemaker_hf_inference.server.http.replies import json_reply
from sagemaker_hf_inference.server.http.requests import registry_of
from sagemaker_hf_inference.server.protocols.info import about_model, about_server
from sagemaker_hf_inference.server.protocols.openapi import document


def _is_about_all(http: Request) -> bool:
    """Whether a call names no model, on a server that has several, or none."""
    registry = registry_of(http)
    return registry.has_started and not (registry.main_name or http.path_params or target_of(http))


async def info(http: Request) -> Response:
    server = about_server(registry_of(http))
    return json_reply(server if _is_about_all(http) else about_model(chosen_model(http)) | server)


async def health(http: Request) -> Response:
    is_healthy = chosen_model(http).is_healthy if http.path_params else registry_of(http).is_healthy
    return json_reply({"status": "Healthy" if is_healthy else "Unhealthy"}, 200 if is_healthy else 503)


async def openapi(http: Request) -> Response:
    registry = registry_of(http)
    models = {f"/models/{name}": one for name, one in registry.models.items()}
    if not _is_about_all(http):
        models = {"": chosen_model(http)}
    described = {prefix: model.description for prefix, model in models.items() if model.description}
    return json_reply(document(described, needs_key=bool(registry.settings.api_key)))


ROUTES = [
    Route("/ping", health, methods=["GET", "POST"]),
    *for_each_model("/health", health, "GET"),
    *for_each_model("/info", info, "GET"),
    *for_each_model("/openapi.json", openapi, "GET"),
]
