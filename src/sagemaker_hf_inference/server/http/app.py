"""The ASGI applications: the routes of all protocols, behind the middleware."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.server import metrics
from sagemaker_hf_inference.server.http.access import Access
from sagemaker_hf_inference.server.http.errors import error_reply
from sagemaker_hf_inference.server.http.middleware import Middleware
from sagemaker_hf_inference.server.http.requests import registry_of
from sagemaker_hf_inference.server.http.routes import (
    about,
    inference_endpoints,
    multi_model,
    open_inference,
    openai,
    page,
    sagemaker,
    sagemaker_runtime,
    tei,
    tf_serving,
    tgi,
    torchserve,
)
from sagemaker_hf_inference.server.http.uploads import Uploads
from sagemaker_hf_inference.server.models.registry import Registry
from sagemaker_hf_inference.server.spans import SpanExporter


async def _scrape(http: Request) -> Response:
    return Response(registry_of(http).metrics.render(), media_type=metrics.CONTENT_TYPE)


METRICS_ROUTES = [Route("/metrics", _scrape)]


def serving_routes(registry: Registry) -> list[Route]:
    protocols = (sagemaker, page, about, sagemaker_runtime, open_inference, torchserve, tf_serving, openai, tgi, tei)
    routes = [*(route for protocol in protocols for route in protocol.ROUTES), *METRICS_ROUTES]
    routes += inference_endpoints.ROUTES  # last, as it takes any other POST below /models/
    return [*routes, *multi_model.ROUTES] if registry.settings.multi_model else routes


def create_app(
    registry: Registry,
    uploads: Uploads,
    routes: list[Route],
    access: Access | None = None,
    spans: SpanExporter | None = None,
) -> ASGIApp:
    handlers = dict.fromkeys([InferenceError, StartupError, HTTPException, ClientDisconnect, Exception], error_reply)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.state.registry, app.state.uploads, app.state.batch_delays = registry, uploads, {}
    access = access or Access(registry.settings)
    guarded = Middleware(app, registry, access, spans)
    if not access.origins:
        return guarded
    # Outside the key's check, as a browser asks first without the key.
    return CORSMiddleware(guarded, access.origins, ["GET", "POST", "PUT", "DELETE"], ["*"], expose_headers=["*"])
