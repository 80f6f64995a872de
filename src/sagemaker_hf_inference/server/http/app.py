"""A port's ASGI application: the protocols' routes, behind what holds for all of them.

That is who may call, the request's id, the shape of an error, and the reports of a call's status and time.
"""

import logging
import re
import uuid
from contextlib import closing
from functools import partial
from typing import cast

import msgspec
from starlette import routing
from starlette.applications import Starlette
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response as HttpResponse
from starlette.responses import StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.core import logs
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.messages import Response, error_response
from sagemaker_hf_inference.server.calls import Call, StreamedBody, as_reply, json_response, until_disconnect
from sagemaker_hf_inference.server.http.access import Access
from sagemaker_hf_inference.server.http.uploads import Uploads
from sagemaker_hf_inference.server.models.registry import Registry
from sagemaker_hf_inference.server.routes import (
    MODEL_PREFIX,
    Api,
    ErrorBody,
    NoRouteError,
    Route,
    SageMakerError,
    routes_of,
)
from sagemaker_hf_inference.server.telemetry import SpanExporter, Trace, current_trace

logger = logging.getLogger(__name__)

_CALLER_LEFT = 499  # as nginx logs it; nobody receives it
_WITHOUT_BODY = (204, 205, 304)
_USABLE_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_PLACEHOLDER = re.compile(r"{.*?}")


class _ModelName(PathConvertor):
    regex = ".+"  # it may have slashes, as a Hub id does, but is never empty


register_url_convertor("model_name", _ModelName())


def create_app(
    registry: Registry,
    api: Api = Api.SERVING,
    access: Access | None = None,
    uploads: Uploads | None = None,
    spans: SpanExporter | None = None,
) -> ASGIApp:
    """The ports of one server share their `uploads` and `spans`."""
    settings = registry.settings
    access = access or Access(settings)
    app = _App(registry, routes_of(api, settings), access, uploads or Uploads(settings), spans)
    if not access.origins:
        return app
    # Outside the key's check, as a browser asks first without the key.
    return CORSMiddleware(app, access.origins, ["GET", "POST", "PUT", "DELETE"], ["*"], expose_headers=["*"])


class _Endpoint(routing.Route):
    """One path of a declared route."""

    def __init__(self, path: str, route: Route, registry: Registry, uploads: Uploads) -> None:
        async def handle(http: HttpRequest) -> HttpResponse:
            http.scope["declared"] = self
            with closing(Call(http, route.body, registry, uploads)) as call:
                reply = as_reply(await route.handler(call))
            if isinstance(reply, StreamedBody):
                return _StreamedResponse(reply)
            reply = reply if isinstance(reply, Response) else json_response(reply)
            return HttpResponse(b"" if reply.status in _WITHOUT_BODY else reply.body, reply.status, reply.headers)

        super().__init__(path, handle, methods=route.methods.split())
        self.route = route


class _StreamedResponse(StreamingResponse):
    def __init__(self, body: StreamedBody) -> None:
        super().__init__(body.chunks, body.head.status, body.head.headers)
        self._close = body.close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await until_disconnect(receive, self.stream_response(send))
        except (ClientDisconnect, InferenceError):
            pass  # a reply left unfinished closes the connection, which is how its caller learns of the failure
        finally:
            await self._close()


class _App:
    def __init__(
        self, registry: Registry, routes: list[Route], access: Access, uploads: Uploads, spans: SpanExporter | None
    ) -> None:
        self._registry, self._access, self._spans = registry, access, spans
        paths = [(path, route) for route in routes for path in route.all_paths]
        paths += [(MODEL_PREFIX + path.removesuffix("/"), one) for path, one in paths if one.per_model]
        # The first match wins. So the busiest path comes first, then those with no placeholder, then the most specific.
        paths.sort(key=lambda pair: (pair[0] != "/invocations", "{" in pair[0], -len(_PLACEHOLDER.sub("", pair[0]))))
        self._endpoints = [_Endpoint(path, route, registry, uploads) for path, route in paths]
        keyless = [one for one in self._endpoints if not (one.route.needs_key or one.param_convertors)]
        self._keyless = {(method, one.path) for one in keyless for method in one.methods or ()}
        errors = [InferenceError, StartupError, HTTPException, ClientDisconnect, Exception]
        self._router = Starlette(routes=self._endpoints, exception_handlers=dict.fromkeys(errors, self._error_reply))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, trace, status = Headers(scope=scope), Trace(), _CALLER_LEFT
        given = headers.get("x-request-id") or headers.get("x-amzn-sagemaker-inference-id") or ""
        request_id = given if _USABLE_ID.fullmatch(given) else str(uuid.uuid4())
        needs_key = (scope["method"], scope["path"]) not in self._keyless

        async def send_with_ours(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                others = [header for header in message["headers"] if header[0] != b"x-request-id"]
                message["headers"] = [*others, (b"x-request-id", request_id.encode())]
                if trace.model:
                    message["headers"].append((b"server-timing", trace.server_timing().encode()))
                is_work = needs_key and scope["method"] in ("POST", "PUT")  # a probe is none
                self._report_status(scope, status := message["status"], trace, is_work=is_work)
            await send(message)

        id_token, trace_token = logs.request_id.set(request_id), current_trace.set(trace)
        try:
            refusal = self._access.refusal(headers, needs_key=needs_key)
            await (partial(self._refuse, refusal) if refusal else self._router)(scope, receive, send_with_ours)
        finally:
            if trace.model:
                self._report_time(scope, status, trace)
                if self._spans:
                    route = f"{scope['method']} {scope['declared'].path_format}"
                    self._spans.export(trace, route, status, request_id, headers)
            current_trace.reset(trace_token)
            logs.request_id.reset(id_token)

    async def _refuse(self, refusal: InferenceError, scope: Scope, receive: Receive, send: Send) -> None:
        reply = await self._error_reply(HttpRequest(scope), refusal)
        if refusal.status == 401:
            reply.headers["www-authenticate"] = "Bearer"
        await reply(scope, receive, send)

    async def _error_reply(self, http: HttpRequest, error: Exception) -> HttpResponse:
        if isinstance(error, ClientDisconnect):
            return HttpResponse(status_code=_CALLER_LEFT)
        headers, path = dict(getattr(error, "headers", None) or {}), http.scope["path"]
        if isinstance(error, HTTPException):
            advice = f"It takes {headers['Allow']}." if "Allow" in headers else self._where_to_send(path)
            error = NoRouteError(f"There is no {http.method} {path[:100]}. {advice}", error.status_code)
        elif isinstance(error, StartupError):
            logger.error("%s", error)
            error = InferenceError(self._registry.settings.without_secrets(str(error)), error.status)
        elif not isinstance(error, InferenceError):
            error = InferenceError("The server failed. Its log has the traceback.", 500)
        if error.status == 408:
            headers["connection"] = "close"
        body = write_json(msgspec.to_builtins(self._error_shape(http.scope).of(error)))
        return HttpResponse(body, error.status, error_response(error).headers | headers)

    def _error_shape(self, scope: Scope) -> type[ErrorBody]:
        """The shape of the call's route, or else of the protocol whose path it is. It may not have been routed yet."""
        if "declared" in scope:
            return cast(_Endpoint, scope["declared"]).route.errors
        matches = [(one.matches(scope)[0], one.route) for one in self._endpoints]
        shapes = [route.errors for match, route in matches if match is routing.Match.FULL]
        prefixed = {prefix: route.errors for _, route in matches if (prefix := vars(route.errors).get("prefix"))}
        shapes += [prefixed[prefix] for prefix in sorted(prefixed, reverse=True) if scope["path"].startswith(prefix)]
        shapes += [route.errors for match, route in matches if match is routing.Match.PARTIAL and route.paths != "/"]
        return shapes[0] if shapes else SageMakerError

    def _where_to_send(self, path: str) -> str:
        if path == "/models":
            return (
                "GET /info on the serving port lists the models. To load others while it runs, start the server with "
                "--multi-model (SAGEMAKER_HF_MULTI_MODEL=true), and list those to start with in --models."
            )
        route = "/invocations" if self._registry.main_name else "/models/NAME/invoke"
        return f"Send predictions to POST {route}, on the serving port."

    def _report_status(self, scope: Scope, status: int, trace: Trace, *, is_work: bool) -> None:
        if is_work:
            self._registry.metrics.requests.labels(status).inc()
        level = logging.INFO if status >= 400 and is_work else logging.DEBUG
        logger.log(level, "%s %r gave %d in %.0f ms", scope["method"], scope["path"][:100], status, trace.seconds * 1e3)

    def _report_time(self, scope: Scope, status: int, trace: Trace) -> None:
        seconds = trace.seconds
        if trace.model in self._registry.models:  # else its series have been removed
            self._registry.metrics.request_seconds.labels(trace.model).observe(seconds)
        if seconds > self._registry.settings.slow_request_seconds:
            parts = ", ".join(f"{name} {phase.seconds:.2f} s" for name, phase in trace.phases().items())
            call = f"{scope['method']} {scope['path'][:100]!r}"
            logger.warning("Slow request: %s on %r gave %d in %.2f s (%s)", call, trace.model, status, seconds, parts)
