"""Send an answer, whole or piece by piece, and notice a caller who hangs up."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response as HttpResponse
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import Response
from sagemaker_hf_inference.server.protocols.invocations import Reply, StreamedBody, as_reply
from sagemaker_hf_inference.workers.worker import Answer

Result = TypeVar("Result")

_WITHOUT_BODY = (204, 205, 304)


async def while_connected(http: HttpRequest, work: Awaitable[Result]) -> Result:
    """Await `work`, once the body has been read, and cancel it if the caller hangs up."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        raise ClientDisconnect
    finally:
        leaving.cancel()
        if working.cancel():
            await asyncio.wait([working])  # so that it has let go of what it held


def reply_with(answer: Answer | Reply) -> HttpResponse:
    if isinstance(reply := as_reply(answer), StreamedBody):
        return StreamedReply(reply.head, reply.chunks, reply.close)
    return HttpResponse(b"" if reply.status in _WITHOUT_BODY else reply.body, reply.status, reply.headers)


def json_reply(value: object, status: int = 200) -> HttpResponse:
    return HttpResponse(msgspec.json.encode(value), status, media_type=media_types.JSON)


class StreamedReply(StreamingResponse):
    def __init__(self, head: Response, chunks: AsyncIterator[bytes], close: Callable[[], Awaitable[None]]) -> None:
        """`close` stops the work behind `chunks`."""
        super().__init__(chunks, head.status, head.headers)
        self._close = close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(HttpRequest(scope, receive), self.stream_response(send))
        except (ClientDisconnect, InferenceError):
            pass  # a reply left unfinished closes the connection, which is how its caller learns of the failure
        finally:
            await self._close()
