"""Turn an exception into a reply, in the shape of its route's protocol."""

import logging

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.messages import error_response
from sagemaker_hf_inference.server.http.model_choice import own_path
from sagemaker_hf_inference.server.http.replies import reply_with
from sagemaker_hf_inference.server.http.requests import registry_of
from sagemaker_hf_inference.server.protocols import open_inference, openai, tei, tf_serving, tgi

logger = logging.getLogger(__name__)

CALLER_LEFT = 499  # as nginx logs it; nobody receives it


async def error_reply(http: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CALLER_LEFT)
    headers, path = getattr(error, "headers", None) or {}, own_path(http)
    if isinstance(error, HTTPException):
        advice = f"It takes {headers['Allow']}." if "Allow" in headers else _where_to_send(http)
        error = InferenceError(f"There is no {http.method} {http.scope['path'][:100]}. {advice}", error.status_code)
    elif isinstance(error, StartupError):
        logger.error("%s", error)
        error = InferenceError(registry_of(http).settings.without_secrets(str(error)), error.status)
    elif not isinstance(error, InferenceError):
        error = InferenceError("The server failed. Its log has the traceback.", 500)
    response = error_response(error)
    bodies = (protocol.error_body(path, error) for protocol in (open_inference, tf_serving, openai, tgi, tei))
    if own_shape := next(filter(None, bodies), None):
        response.body = write_json(own_shape)
    reply = reply_with(response)
    reply.headers.update(headers)
    if error.status == 408:
        reply.headers["connection"] = "close"
    return reply


def _where_to_send(http: Request) -> str:
    if http.scope["path"] == "/models":
        return (
            "GET /info on the serving port lists the models. To load others while it runs, start the server with "
            "--multi-model (SAGEMAKER_HF_MULTI_MODEL=true), and list those to start with in --models."
        )
    route = "/invocations" if registry_of(http).main_name else "/models/NAME/invoke"
    return f"Send predictions to POST {route}, on the serving port."
