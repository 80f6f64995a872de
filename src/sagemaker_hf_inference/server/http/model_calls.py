"""How a route calls a model: with the requests that /invocations would get, so through the same queue and hooks."""

from collections.abc import Callable, Sequence
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace
from starlette.requests import Request as HttpRequest
from starlette.responses import Response as HttpResponse

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.query import truncation_headers
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.messages import Request, Response
from sagemaker_hf_inference.server.http.replies import reply_with, while_connected
from sagemaker_hf_inference.server.http.requests import read_body, request_as_sent, request_for
from sagemaker_hf_inference.server.models.deployment import Version
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.offload import offload
from sagemaker_hf_inference.server.protocols import chat
from sagemaker_hf_inference.server.protocols.invocations import Written, require_answer


def json_request(http: HttpRequest) -> Request:
    """A request with no body yet, for the JSON that a protocol has made of a call."""
    return request_for(http, b"", content_type=media_types.JSON, accept=media_types.JSON)


async def invoke_all(
    http: HttpRequest, model: ServedModel, pin: Version, bodies: Sequence[bytes], empty: Request | None = None
) -> list[Response]:
    """The answers to one call's bodies. The call has one status and one budget, so the first refusal ends it."""
    empty = replace(empty or json_request(http), parts=len(bodies))

    async def gather() -> list[Response]:
        responses: list[Response] = []
        budget, size = Budget(model.settings), 0
        async with aclosing(model.answer_all((replace(empty, body=body) for body in bodies), pin)) as answers:
            async for response in answers:
                require_answer(response, f"Input {len(responses)}: " if len(bodies) > 1 else "")
                budget.add(response.usage.spent)
                Limit.ANSWER_BYTES.check(size := size + len(response.body), model.settings)
                responses.append(response)
        return responses

    return await while_connected(http, gather())


async def reply_from(responses: Sequence[Response], write: Callable[..., Written], *arguments: Any) -> HttpResponse:
    """The reply that `write` makes of the answers' bodies, with their headers, such as the flag for truncation."""
    bodies = [response.body for response in responses]
    body, own = await offload(sum(map(len, bodies)), write, bodies, *arguments)
    headers = {name: text for response in responses for name, text in response.headers.items()}
    if len(responses) > 1 and (truncated := [place for place, one in enumerate(responses) if one.usage.truncated]):
        headers |= truncation_headers(headers, truncated)
    return HttpResponse(body, headers=headers | {"content-type": media_types.JSON} | own)


async def pass_through(http: HttpRequest, model: ServedModel) -> HttpResponse:
    """Give the model the request as it came, and the caller the answer as it comes."""
    request = request_as_sent(http, await read_body(http))
    return reply_with(await while_connected(http, chat.invoke(model, request)))
