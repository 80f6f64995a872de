"""What all protocols do with HTTP: read a body, wait for the answer, and send it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response as HttpResponse
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from sagemaker_hf_inference import logs
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import read_object
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.messages import Request, Response
from sagemaker_hf_inference.server.models.registry import Registry
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.workers.streams import Answer, LiveStream

Result = TypeVar("Result")

_LARGEST_OPTIONS = 2**16
_WITHOUT_BODY = (204, 205, 304)


def registry_of(http: HttpRequest) -> Registry:
    return http.app.state.registry


def body_of(http: HttpRequest) -> AbstractAsyncContextManager[bytes]:
    """The body, which counts against the limit on all bodies until the block ends."""
    return registry_of(http).uploads.body_of(http)


async def read_body(http: HttpRequest) -> bytes:
    """The body, for a route that hands it straight to a queue, where it is counted again."""
    async with body_of(http) as body:
        return body


async def read_options(http: HttpRequest) -> dict[str, Any]:
    """The small JSON object of a call that manages models. An empty body has no options."""
    if len(body := await read_body(http)) > _LARGEST_OPTIONS:
        raise InferenceError(f"This call takes a few options, in up to {_LARGEST_OPTIONS} bytes.", 413)
    return read_object(body, registry_of(http).settings) if body else {}


def whole_number(given: Mapping[str, Any], name: str, default: int, *, lowest: int = 0, highest: int = 10**9) -> int:
    """From a query or a JSON object."""
    text = str(default if given.get(name) is None else given[name])
    if not (text.isascii() and text.isdecimal() and len(text) < 20 and lowest <= int(text) <= highest):
        raise InferenceError(f"{name} must be a whole number from {lowest} to {highest}.")
    return int(text)


def request_for(http: HttpRequest, body: bytes, **headers: str) -> Request:
    """`headers` replace the caller's; an underscore in a name stands for a hyphen."""
    given = dict(http.headers.items())
    if registry_of(http).settings.api_key:  # so that no hook logs it
        given.pop("authorization", None)
    if "accept" in given:
        given["accept"] = ", ".join(http.headers.getlist("accept"))
    for name in ("content-type", "accept"):  # asynchronous and streaming callers send them under SageMaker's names
        if own := given.get(f"x-amzn-sagemaker-{name}"):
            given[name] = own
    return Request(logs.request_id.get(), body, given | {name.replace("_", "-"): v for name, v in headers.items()})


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


async def pass_through(http: HttpRequest, model: ServedModel) -> HttpResponse:
    """Give the model the request as it came, and the caller the answer as it comes."""
    request = request_for(http, await read_body(http))
    return reply_with(await while_connected(http, model.answer(request)))


def reply_with(answer: Answer) -> HttpResponse:
    if isinstance(answer, LiveStream):
        return StreamedReply(answer.head, _chunks(answer), answer.aclose)
    return HttpResponse(b"" if answer.status in _WITHOUT_BODY else answer.body, answer.status, answer.headers)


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


async def _chunks(stream: LiveStream) -> AsyncIterator[bytes]:
    try:
        async for chunk in stream:
            yield chunk
    except InferenceError as error:
        if not stream.head.headers["content-type"].startswith(media_types.EVENTS):
            raise
        yield b"data:" + msgspec.json.encode({"error": error.message, "error_type": "generation"}) + b"\n\n"
