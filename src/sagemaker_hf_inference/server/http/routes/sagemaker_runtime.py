"""The routes of SageMaker's own front door, so that a boto3 client with `endpoint_url` can be tried on a laptop."""

from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import Response as HttpResponse
from starlette.routing import Route

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import Response, error_response
from sagemaker_hf_inference.server.http.model_choice import target_of
from sagemaker_hf_inference.server.http.replies import StreamedReply, json_reply, reply_with, while_connected
from sagemaker_hf_inference.server.http.requests import read_body, registry_of, request_for
from sagemaker_hf_inference.server.protocols import chat
from sagemaker_hf_inference.server.protocols.event_stream import CONTENT_TYPE, payload_part
from sagemaker_hf_inference.server.protocols.invocations import Reply, StreamedBody


async def invoke(http: Request) -> HttpResponse:
    answer = await _ask(http)
    if isinstance(answer, Response) and answer.status >= 400:
        return _model_error(answer)
    return reply_with(answer)


async def invoke_with_stream(http: Request) -> HttpResponse:
    answer = await _ask(http)
    head = answer.head if isinstance(answer, StreamedBody) else answer
    if head.status >= 400:
        return _model_error(head)
    head.headers |= {"x-amzn-sagemaker-content-type": head.headers["content-type"], "content-type": CONTENT_TYPE}
    if isinstance(answer, StreamedBody):
        return StreamedReply(head, _parts(answer), answer.close)
    return HttpResponse(payload_part(answer.body), headers=head.headers)


async def _ask(http: Request) -> Reply:
    registry, endpoint = registry_of(http), http.path_params["endpoint"]
    # A call for a stream has no TargetModel, so the endpoint's name may choose too.
    target = target_of(http) or (endpoint if endpoint in registry.models and not registry.main_name else None)
    try:
        model = registry.named(target) if target else registry.main_model()
        return await while_connected(http, chat.invoke(model, request_for(http, await read_body(http))))
    except InferenceError as error:
        return error_response(error)


def _model_error(response: Response) -> HttpResponse:
    """A container's refusal as SageMaker's callers see it."""
    original = response.body.decode(errors="replace")
    message = f"The model answered {response.status}: {original}"
    reply = json_reply({"Message": message, "OriginalStatusCode": response.status, "OriginalMessage": original}, 424)
    reply.headers["x-amzn-errortype"] = "ModelError"
    return reply


async def _parts(stream: StreamedBody) -> AsyncIterator[bytes]:
    async for chunk in stream.chunks:
        yield payload_part(chunk)


ROUTES = [
    Route("/endpoints/{endpoint}/invocations", invoke, methods=["POST"]),
    Route("/endpoints/{endpoint}/invocations-response-stream", invoke_with_stream, methods=["POST"]),
]
