"""One HTTP call, and the steps that routes share: choose the model, read the body, ask the model, stream, cancel.

A protocol turns a call into the requests that /invocations would get, so all share the queue, hooks and limits.
"""

import asyncio
import functools
import gc
import json
import signal
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio
import anyio.to_process
import msgspec
from msgspec.structs import replace
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import read_object, write_event, write_json
from sagemaker_hf_inference.codecs.query import truncation_headers
from sagemaker_hf_inference.core import logs
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.messages import Description, Request, Response, message_in, value_in
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.core.validation import convert
from sagemaker_hf_inference.server.http.uploads import Uploads
from sagemaker_hf_inference.server.models.registry import Registry
from sagemaker_hf_inference.server.models.served_model import Deployment, ServedModel
from sagemaker_hf_inference.workers.worker import Answer, LiveStream

T = TypeVar("T")

_MAX_INLINE_BYTES = 2**17  # which take the event loop a few milliseconds
_MAX_HELPERS = 4
_MAX_OPTIONS_BYTES = 2**16


class Body(msgspec.Struct, forbid_unknown_fields=True):
    """A JSON body. A field that nothing would read is refused, as its sender expects it to change the answer."""

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Override this to accept other spellings of the fields."""
        return fields


def read_body(body: bytes, kind: type[T], settings: Settings) -> T:
    """Parse JSON within the limits on its cost, and check it against a struct."""
    fields = read_object(body, settings)
    return convert(kind.respell(fields) if issubclass(kind, Body) else fields, kind)


@dataclass
class StreamedBody:
    head: Response
    chunks: AsyncIterator[bytes]
    close: Callable[[], Awaitable[None]]  # stops the work behind the chunks


Reply = Response | StreamedBody


class Call:
    """What a route's handler gets. The version that it pins and the body that it reads are held until it returns."""

    model: ServedModel  # these two are set by `choose`
    deployment: Deployment

    def __init__(self, http: HttpRequest, body_type: Any, registry: Registry, uploads: Uploads) -> None:
        self.registry, self.settings = registry, registry.settings
        self.headers, self.path_params = http.headers, http.path_params
        self._http, self._body_type, self._uploads = http, body_type, uploads
        self._pin, self._upload = ExitStack(), ExitStack()
        self._named: str | None = None  # by the "model" that it was chosen with

    def close(self) -> None:
        self._pin.close()
        self._upload.close()

    @property
    def path(self) -> str:
        return self._http.scope["path"]

    @property
    def peer(self) -> str | None:
        """The caller's address, if it came through a socket."""
        return self._http.client.host if self._http.client else None

    @property
    def description(self) -> Description:
        assert self.deployment.description, "a deployment that can answer has loaded"
        return self.deployment.description

    @property
    def target_model(self) -> str | None:
        """The name in boto3's TargetModel. On SageMaker that is an archive's, so the ending may stay."""
        target = self.headers.get("x-amzn-sagemaker-target-model")
        return target if not target or target in self.registry.models else target.removesuffix(".tar.gz")

    def find_model(self, name: str | None = None, suits: Callable[[Description], bool] | None = None) -> ServedModel:
        """The model that the path, TargetModel or `name` names. Or else the only one, or the only one that `suits`.

        A server's only model answers to any name but that in a path, so that clients need not change theirs.
        """
        registry = self.registry
        if (in_path := self.path_params.get("model")) is not None:
            return registry.named(in_path if in_path in registry.models else in_path.removesuffix("/"))
        if (in_path := self.path_params.get("name")) is not None:
            return registry.named(in_path, self.path_params.get("version"))
        if target := self.target_model:
            return (
                registry.named(target)
                if target in registry.models or not registry.main_name
                else registry.default_model()
            )
        if name and (name in registry.models or not registry.main_name):
            return registry.models.get(name) or registry.with_adapter(name) or registry.named(name)
        return registry.default_model(suits)

    def choose(self, name: str | None = None, suits: Callable[[Description], bool] | None = None) -> None:
        """Find the model, and keep its current version running, so that one version answers all of the call."""
        self.model, self._named = self.find_model(name, suits), name
        self.deployment = self._pin.enter_context(self.model.pinned())
        self.settings = self.deployment.settings

    async def body(self) -> bytes:
        """The body's bytes, within the limits on its size, its time and the sum of all bodies."""
        return await self._uploads.read(self._http, self._upload)

    def release_body(self) -> None:
        """Stop counting a body that goes straight to the queue, which counts it again."""
        self._upload.close()

    async def read(self, translate: Callable[..., T], *arguments: Any) -> T:
        """`translate(body, settings, *arguments)`, with the body as the route's struct. See `offload`."""
        body = await self.body()
        return await offload(len(body), _read_and_translate, body, self._body_type, translate, self.settings, arguments)

    async def options(self, *, in_body: bool = True) -> Any:
        """The route's struct, from the query and a small JSON body, for a call that manages models."""
        if len(body := await self.body() if in_body else b"") > _MAX_OPTIONS_BYTES:
            raise InferenceError(f"This call takes a few options, in up to {_MAX_OPTIONS_BYTES} bytes.", 413)
        fields = read_object(body, self.settings) if body else {}
        return convert(fields | dict(self._http.query_params), self._body_type, strict=False)

    def request(self, body: bytes) -> Request:
        """The request for the model, with the caller's own headers and query."""
        headers = dict(self.headers.items())
        if self.registry.settings.api_key:  # so that no hook logs it
            headers.pop("authorization", None)
        if "accept" in headers:
            headers["accept"] = ", ".join(self.headers.getlist("accept"))
        for name in ("content-type", "accept"):  # asynchronous and streaming callers send them under SageMaker's names
            if own := headers.get(f"x-amzn-sagemaker-{name}"):
                headers[name] = own
        query = self._http.scope["query_string"].decode(errors="replace")
        request = Request(logs.request_id.get(), body, headers, query=query)
        return self.model.choosing(request, self._named) if self._named else request

    def json_request(self, body: bytes = b"") -> Request:
        """The request for JSON that a protocol has written, and whose answer it will read."""
        request = self.request(body)
        request.headers |= {"content-type": media_types.JSON, "accept": media_types.JSON}
        request.query = ""
        return request

    async def while_connected(self, work: Awaitable[T]) -> T:
        """Await `work`, once the body has been read, and cancel it if the caller hangs up."""
        return await until_disconnect(self._http.receive, work)

    async def invoke(self, request: Request) -> Answer:
        """The chosen model's answer: whole, or a stream."""
        return await self.while_connected(self.model.answer(request, self.deployment.version))

    async def invoke_all(self, bodies: Sequence[bytes], template: Request | None = None) -> list[Response]:
        """The chosen model's whole answers to JSON bodies. They share a budget, and the first refusal ends them all."""
        template = replace(template or self.json_request(), parts=len(bodies))
        requests = (replace(template, body=body) for body in bodies)

        async def gather() -> list[Response]:
            responses: list[Response] = []
            budget, size = Budget(self.settings), 0
            async with aclosing(self.model.answer_all(requests, self.deployment.version)) as answers:
                async for response in answers:
                    require_answer(response, f"Input {len(responses)}: " if len(bodies) > 1 else "")
                    budget.add(response.usage.spent)
                    Limit.ANSWER_BYTES.check(size := size + len(response.body), self.settings)
                    responses.append(response)
            return responses

        return await self.while_connected(gather())


def invocation(inputs: Any, parameters: dict[str, Any]) -> bytes:
    """A body for /invocations."""
    return body_with(json.dumps(inputs), members_of(parameters))


def members_of(fields: dict[str, Any]) -> str:
    """An object's JSON without its braces, to be written once and put into many bodies."""
    return json.dumps(fields)[1:-1]


def body_with(inputs: str, *parameters: str) -> bytes:
    """Like `invocation`, from the JSON of the inputs and the `members_of` the parameters."""
    members = ", ".join(filter(None, parameters))
    return (f'{{"inputs": {inputs}, "parameters": {{{members}}}}}' if members else f'{{"inputs": {inputs}}}').encode()


def check_fan_out(count: int, shared: str, settings: Settings) -> None:
    """Refuse a call that would become too many requests, or too large ones, as each repeats what is `shared`."""
    Limit.INPUTS.check(count, settings)
    Limit.BODY_BYTES.check(count * len(shared), settings)


def listed(inputs: str | list[str], settings: Settings) -> list[str]:
    texts = [inputs] if isinstance(inputs, str) else inputs
    Limit.INPUTS.check(len(texts), settings)
    return texts


def without_nulls(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


async def reply_from(responses: Sequence[Response], write: Callable[..., Any], *arguments: Any) -> Response:
    """The reply `write(answers, *arguments)`, with the model's headers, such as the flag for truncation.

    `write` gets each answer's JSON value, and gives a value or a struct for JSON, or a Response. See `offload`.
    """
    bodies = [response.body for response in responses]
    reply = await offload(sum(map(len, bodies)), _write, bodies, write, arguments)
    headers = {name: text for response in responses for name, text in response.headers.items()}
    if len(responses) > 1 and (truncated := [place for place, one in enumerate(responses) if one.usage.truncated]):
        headers |= truncation_headers(headers, truncated)
    return replace(reply, headers=headers | {"content-type": media_types.JSON} | reply.headers)


def json_response(value: Any, status: int = 200) -> Response:
    return Response(status, msgspec.json.encode(value), {"content-type": media_types.JSON})


def require_answer(response: Response, place: str = "") -> None:
    if response.status >= 400:
        raise InferenceError(place + message_in(response.body), response.status)


def as_reply(answer: Answer | Reply) -> Reply:
    return StreamedBody(answer.head, _write_stream(answer), answer.aclose) if isinstance(answer, LiveStream) else answer


async def _write_stream(stream: LiveStream) -> AsyncIterator[bytes]:
    """A stream's bytes. Among server-sent events a failure is one more event; elsewhere it is raised."""
    try:
        async for piece in stream:
            yield piece
    except InferenceError as error:
        if not stream.head.headers["content-type"].startswith(media_types.EVENTS):
            raise
        yield write_event({"error": error.message, "error_type": "generation"})


async def until_disconnect(receive: Callable[[], Awaitable[Any]], work: Awaitable[T]) -> T:
    """Await `work`, or cancel it and raise ClientDisconnect. After the body, ASGI's `receive` gives nothing else."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        raise ClientDisconnect
    finally:
        leaving.cancel()
        if working.cancel():
            await asyncio.wait([working])  # so that it has let go of what it held


def _read_and_translate(
    body: bytes, kind: type[Any], translate: Callable[..., T], settings: Settings, arguments: tuple[Any, ...]
) -> T:
    return translate(read_body(body, kind, settings), settings, *arguments)


def _write(bodies: list[bytes], write: Callable[..., Any], arguments: tuple[Any, ...]) -> Response:
    written = write(list(map(value_in, bodies)), *arguments)
    return written if isinstance(written, Response) else Response(200, write_json(msgspec.to_builtins(written)))


async def offload(size: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call a module's `function`, which works on `size` bytes, in a helper process if that is much.

    A thread would still hold up /ping, as the parsers keep the GIL. The arguments and the result are pickled, so
    they should be bytes rather than many small objects.
    """
    if size < _MAX_INLINE_BYTES:
        return function(*arguments)
    try:
        return await anyio.to_process.run_sync(_in_helper, function, arguments, cancellable=True, limiter=_helpers())
    except (MemoryError, anyio.BrokenWorkerProcess):
        raise InferenceError("Reading this body or its answer ran out of memory. Send less at a time.", 507) from None


@functools.cache
def _helpers() -> anyio.CapacityLimiter:
    return anyio.CapacityLimiter(_MAX_HELPERS)


def _in_helper(function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # sent to our whole group, they would end it too
        signal.signal(number, signal.SIG_IGN)
    gc.disable()  # a parser makes millions of objects and no cycles, and collecting among them triples its time
    try:
        return function(*arguments)
    except (InferenceError, MemoryError):
        raise
    except Exception:  # pickling would lose the traceback
        raise RuntimeError(f"A helper process failed:\n{traceback.format_exc()}") from None
    finally:
        gc.enable()
