"""What holds for every route: who may call, the request's id, and the reports of its status and its time."""

import logging
import re
import uuid
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sagemaker_hf_inference.core import logs
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.server.http.access import PROBES, Access
from sagemaker_hf_inference.server.http.errors import CALLER_LEFT, error_reply
from sagemaker_hf_inference.server.models.registry import Registry
from sagemaker_hf_inference.server.spans import SpanExporter
from sagemaker_hf_inference.server.trace import Trace, current_trace

logger = logging.getLogger(__name__)

_USABLE_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)


class Middleware:
    def __init__(self, app: ASGIApp, registry: Registry, access: Access, spans: SpanExporter | None) -> None:
        self._app, self._registry, self._access, self._spans = app, registry, access, spans

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, trace, status = Headers(scope=scope), Trace(), CALLER_LEFT
        given = headers.get("x-request-id") or headers.get("x-amzn-sagemaker-inference-id") or ""
        request_id = given if _USABLE_ID.fullmatch(given) else str(uuid.uuid4())

        async def send_with_ours(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                others = [header for header in message["headers"] if header[0] != b"x-request-id"]
                message["headers"] = [*others, (b"x-request-id", request_id.encode())]
                if trace.model:
                    message["headers"].append((b"server-timing", trace.server_timing().encode()))
                self._report_status(scope, status := message["status"], trace)
            await send(message)

        id_token, trace_token = logs.request_id.set(request_id), current_trace.set(trace)
        try:
            refusal = self._access.refusal(scope, headers)
            app = partial(_refuse, refusal) if refusal else self._app
            await app(scope, receive, send_with_ours)
        finally:
            if trace.model:
                self._report_time(scope, status, trace)
                if self._spans:
                    self._spans.export(trace, _route_of(scope), status, request_id, headers)
            current_trace.reset(trace_token)
            logs.request_id.reset(id_token)

    def _report_status(self, scope: Scope, status: int, trace: Trace) -> None:
        is_work = scope["method"] in ("POST", "PUT") and scope["path"] not in PROBES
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


def _route_of(scope: Scope) -> str:
    """The method and the path, with a placeholder for each of its parameters, such as the model's name."""
    path = scope["path"]
    for name, value in scope["path_params"].items():
        path = re.sub(f"/{re.escape(value)}(?=[/:]|$)", f"/{{{name}}}", path, count=1)
    return f"{scope['method']} {path}"


async def _refuse(refusal: InferenceError, scope: Scope, receive: Receive, send: Send) -> None:
    reply = await error_reply(Request(scope), refusal)
    if refusal.status == 401:
        reply.headers["www-authenticate"] = "Bearer"
    await reply(scope, receive, send)
