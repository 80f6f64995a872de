"""What all protocols do with HTTP: read a body within its limit, wait for the answer, and send it."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response as HttpResponse
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from sagemaker_hf_inference import logs
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import read_json
from sagemaker_hf_inference.codecs.text import decode_text
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.messages import Request, Response
from sagemaker_hf_inference.server.registry import Registry
from sagemaker_hf_inference.server.served_model import ServedModel
from sagemaker_hf_inference.workers.streams import Answer, LiveStream

Result = TypeVar("Result")

_COMPRESSIONS = ("gzip", "x-gzip", "deflate")
_EXPANDER = ThreadPoolExecutor(1)  # one body at a time, as each may swell to the limit
_LARGEST_INLINE = 2**18  # bytes that the event loop parses itself
_WITHOUT_BODY = (204, 205, 304)


def registry_of(http: HttpRequest) -> Registry:
    return http.app.state.registry


async def read_body(http: HttpRequest) -> bytes:
    registry = registry_of(http)
    limit = registry.settings.max_request_bytes
    too_large = InferenceError(
        f"The body is over the limit of {limit} bytes. Send less at a time, or raise MMS_MAX_REQUEST_SIZE.", 413
    )
    compression = http.headers.get("content-encoding", "identity").strip().lower()
    if compression not in ("identity", "", *_COMPRESSIONS):
        raise InferenceError(f"The Content-Encoding {compression[:30]!r} cannot be read. Use gzip or deflate.", 415)
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    parts, size = [], 0

    def count(more: int) -> None:
        """The queue's limit on bytes also holds for bodies on their way to it."""
        nonlocal size
        size, registry.bytes_arriving = size + more, registry.bytes_arriving + more
        if registry.bytes_arriving > max(registry.settings.queue_bytes, size):
            raise InferenceError("Too much is arriving at once. Try again, or raise SAGEMAKER_HF_QUEUE_BYTES.", 503)

    try:
        async for part in http.stream():
            parts.append(part)
            count(len(part))
            if size > limit:
                raise too_large
    finally:
        registry.bytes_arriving -= size
    body = b"".join(parts)
    if compression in _COMPRESSIONS:
        body = await asyncio.get_running_loop().run_in_executor(_EXPANDER, _expand, body, limit + 1)
    if len(body) > limit:
        raise too_large
    return body


def _expand(data: bytes, most: int) -> bytes:
    body = bytearray()
    try:
        while data and len(body) < most:  # a gzip file may have several members
            expander = zlib.decompressobj(zlib.MAX_WBITS | 32)
            body += expander.decompress(data, most - len(body))
            if not expander.eof and len(body) < most:
                raise zlib.error("it is cut short")
            data = expander.unused_data
    except zlib.error as error:
        raise InferenceError(f"The body cannot be expanded as its Content-Encoding says: {error}.") from None
    return bytes(body)


async def read_object(http: HttpRequest, body: bytes | None = None) -> dict[str, Any]:
    """The body, or this part of it, as a JSON object."""
    body = await read_body(http) if body is None else body

    value = await parsed(body, lambda: read_json(decode_text(body), registry_of(http).settings.max_json_depth))
    if not isinstance(value, dict):
        raise InferenceError("The body must be a JSON object.")
    return value


async def parsed(body: bytes, parse: Callable[[], Result]) -> Result:
    """A large body is parsed in a thread, so that /ping is still answered."""
    return parse() if len(body) < _LARGEST_INLINE else await asyncio.to_thread(parse)


def whole_number(given: Mapping[str, Any], name: str, default: int, *, lowest: int = 0, highest: int = 10**9) -> int:
    """From a query or a JSON object."""
    text = str(default if given.get(name) is None else given[name])
    if not (text.isdecimal() and len(text) < 20 and lowest <= int(text) <= highest):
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
