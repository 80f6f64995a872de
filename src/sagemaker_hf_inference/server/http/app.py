"""The ASGI applications: the routes of all protocols, and what holds for every one of them."""

import hmac
import logging
import re
import time
import uuid

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sagemaker_hf_inference import logs
from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.errors import InferenceError, StartupError
from sagemaker_hf_inference.messages import error_response
from sagemaker_hf_inference.server import metrics
from sagemaker_hf_inference.server.http.requests import registry_of, reply_with
from sagemaker_hf_inference.server.http.routes import multi_model, sagemaker, sagemaker_runtime
from sagemaker_hf_inference.server.models.registry import Registry
from sagemaker_hf_inference.server.protocols import open_inference, openai, tf_serving, torchserve

logger = logging.getLogger(__name__)

_USABLE_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_CALLER_LEFT = 499  # as nginx logs it; nobody receives it
_PROBES = ("/ping", *open_inference.PROBES)  # load balancers have no key


async def _scrape(http: Request) -> Response:
    return Response(registry_of(http).metrics.render(), media_type=metrics.CONTENT_TYPE)


METRICS_ROUTES = [Route("/metrics", _scrape)]


def serving_routes(registry: Registry) -> list[Route]:
    protocols = (sagemaker, sagemaker_runtime, open_inference, torchserve, tf_serving, openai)
    routes = [*(route for protocol in protocols for route in protocol.ROUTES), *METRICS_ROUTES]
    return [*routes, *multi_model.ROUTES] if registry.settings.multi_model else routes


def create_app(registry: Registry, routes: list[Route]) -> ASGIApp:
    handlers = dict.fromkeys([InferenceError, StartupError, HTTPException, ClientDisconnect, Exception], _refuse)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.state.registry, app.state.notes = registry, {}
    return _Gate(app, registry)


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CALLER_LEFT)
    headers, path = getattr(error, "headers", None) or {}, http.scope["path"]
    if isinstance(error, HTTPException):
        advice = f"It takes {headers['Allow']}." if "Allow" in headers else "Send predictions to POST /invocations."
        error = InferenceError(f"There is no {http.method} {path[:100]}. {advice}", error.status_code)
    elif isinstance(error, StartupError):
        logger.error("%s", error)
        error = InferenceError(registry_of(http).settings.without_secrets(str(error)), error.status)
    elif not isinstance(error, InferenceError):
        error = InferenceError("The server failed. Its log has the traceback.", 500)
    response = error_response(error)
    bodies = (protocol.error_body(path, error) for protocol in (open_inference, tf_serving, openai))
    if own_shape := next(filter(None, bodies), None):
        response.body = write_json(own_shape)
    reply = reply_with(response)
    reply.headers.update(headers)
    if error.status == 408:
        reply.headers["connection"] = "close"
    return reply


class _Gate:
    """Asks for the key, gives each request an id for its reply and its log lines, and counts it."""

    def __init__(self, app: ASGIApp, registry: Registry) -> None:
        self._app, self._key, self._requests = app, registry.settings.api_key, registry.metrics.requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, started = Headers(scope=scope), time.perf_counter()
        given = headers.get("x-request-id") or headers.get("x-amzn-sagemaker-inference-id") or ""
        request_id = given if _USABLE_ID.fullmatch(given) else str(uuid.uuid4())

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                others = [header for header in message["headers"] if header[0] != b"x-request-id"]
                message["headers"] = [*others, (b"x-request-id", request_id.encode())]
                self._note(scope, message["status"], time.perf_counter() - started)
            await send(message)

        token = logs.request_id.set(request_id)
        try:
            if self._admits(scope["path"], headers):
                await self._app(scope, receive, send_with_id)
            else:
                refusal = InferenceError("This server needs its key, in the header Authorization: Bearer KEY.", 401)
                reply = await _refuse(Request(scope), refusal)
                reply.headers["www-authenticate"] = "Bearer"
                await reply(scope, receive, send_with_id)
        finally:
            logs.request_id.reset(token)

    def _admits(self, path: str, headers: Headers) -> bool:
        if not self._key or path in _PROBES:
            return True
        scheme, _, given = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), self._key.encode())

    def _note(self, scope: Scope, status: int, seconds: float) -> None:
        is_work = scope["method"] in ("POST", "PUT") and scope["path"] not in _PROBES
        if is_work:
            self._requests.labels(status).inc()
        level = logging.INFO if status >= 400 and is_work else logging.DEBUG
        logger.log(level, "%s %r gave %d in %.0f ms", scope["method"], scope["path"][:100], status, seconds * 1000)
