"""Read an HTTP request: its body, its options, and the request for the model that it stands for."""

from contextlib import AbstractAsyncContextManager
from typing import Any

from msgspec.structs import replace
from starlette.requests import Request as HttpRequest

from sagemaker_hf_inference.codecs.json_format import read_object
from sagemaker_hf_inference.core import logs
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import Request
from sagemaker_hf_inference.server.models.registry import Registry

_MAX_OPTIONS_BYTES = 2**16


def registry_of(http: HttpRequest) -> Registry:
    return http.app.state.registry


def body_of(http: HttpRequest) -> AbstractAsyncContextManager[bytes]:
    """The body, which counts against the limit on all bodies until the block ends."""
    return http.app.state.uploads.body_of(http)


async def read_body(http: HttpRequest) -> bytes:
    """The body, for a route that hands it straight to a queue, where it is counted again."""
    async with body_of(http) as body:
        return body


async def read_options(http: HttpRequest) -> dict[str, Any]:
    """The small JSON object of a call that manages models. An empty body has no options."""
    if len(body := await read_body(http)) > _MAX_OPTIONS_BYTES:
        raise InferenceError(f"This call takes a few options, in up to {_MAX_OPTIONS_BYTES} bytes.", 413)
    return read_object(body, registry_of(http).settings) if body else {}


def request_as_sent(http: HttpRequest, body: bytes, **headers: str) -> Request:
    """Like `request_for`, for a body that no protocol has translated, whose parameters may be in the query."""
    return replace(request_for(http, body, **headers), query=http.scope["query_string"].decode(errors="replace"))


def request_for(http: HttpRequest, body: bytes, **headers: str) -> Request:
    """The request for the model. `headers` replace the caller's; an underscore in a name stands for a hyphen."""
    given = dict(http.headers.items())
    if registry_of(http).settings.api_key:  # so that no hook logs it
        given.pop("authorization", None)
    if "accept" in given:
        given["accept"] = ", ".join(http.headers.getlist("accept"))
    for name in ("content-type", "accept"):  # asynchronous and streaming callers send them under SageMaker's names
        if own := given.get(f"x-amzn-sagemaker-{name}"):
            given[name] = own
    return Request(logs.request_id.get(), body, given | {name.replace("_", "-"): v for name, v in headers.items()})
