"""SageMaker's container contract."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference.server.http import json_reply, pass_through, registry_of


async def ping(http: Request) -> Response:
    if registry_of(http).is_healthy:
        return json_reply({"status": "Healthy"})
    return json_reply({"status": "Unhealthy"}, 503)


async def invocations(http: Request) -> Response:
    return await pass_through(http, registry_of(http).main_model())


ROUTES = [
    Route("/invocations", invocations, methods=["POST"]),
    Route("/ping", ping, methods=["GET", "POST"]),
]
