"""What holds for every route: the key, the request's id, its count and its log line."""

import hmac
import logging
import re
import time
import uuid

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sagemaker_hf_inference import logs
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.server.http.errors import error_reply
from sagemaker_hf_inference.server.http.routes import open_inference
from sagemaker_hf_inference.server.models.registry import Registry

logger = logging.getLogger(__name__)

_USABLE_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_PROBES = ("/ping", *open_inference.PROBES)  # load balancers have no key


class Middleware:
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
                reply = await error_reply(Request(scope), refusal)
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
