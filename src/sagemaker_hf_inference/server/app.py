"""The ASGI application: the routes of all protocols, and what holds for every one of them."""

import logging
import re
import time
import uuid

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sagemaker_hf_inference import logs
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.messages import error_response
from sagemaker_hf_inference.server.http import reply_with
from sagemaker_hf_inference.server.protocols import sagemaker
from sagemaker_hf_inference.server.registry import Registry

logger = logging.getLogger(__name__)

_USABLE_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_CALLER_LEFT = 499  # as nginx logs it; nobody receives it


def create_app(registry: Registry) -> ASGIApp:
    handlers = dict.fromkeys([InferenceError, HTTPException, ClientDisconnect, Exception], _refuse)
    app = Starlette(routes=sagemaker.ROUTES, exception_handlers=handlers)
    app.state.registry = registry
    return _Identified(app)


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CALLER_LEFT)
    headers = getattr(error, "headers", None) or {}
    if isinstance(error, HTTPException):
        advice = f"It takes {headers['Allow']}." if "Allow" in headers else "Send predictions to POST /invocations."
        error = InferenceError(f"There is no {http.method} {http.url.path[:100]}. {advice}", error.status_code)
    elif not isinstance(error, InferenceError):
        error = InferenceError("The server failed. Its log has the traceback.", 500)
    reply = reply_with(error_response(error))
    reply.headers.update(headers)
    return reply


class _Identified:
    """Gives each request an id, for its reply and for each line logged about it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, started = Headers(scope=scope), time.perf_counter()
        given = headers.get("x-request-id") or headers.get("x-amzn-sagemaker-inference-id") or ""
        request_id = given if _USABLE_ID.fullmatch(given) else str(uuid.uuid4())

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                others = [header for header in message["headers"] if header[0] != b"x-request-id"]
                message["headers"] = [*others, (b"x-request-id", request_id.encode())]
                status, milliseconds = message["status"], (time.perf_counter() - started) * 1000
                level = logging.INFO if status >= 400 and scope["method"] != "GET" else logging.DEBUG
                logger.log(
                    level, "%s %r gave %d in %.0f ms", scope["method"], scope["path"][:100], status, milliseconds
                )
            await send(message)

        token = logs.request_id.set(request_id)
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            logs.request_id.reset(token)
