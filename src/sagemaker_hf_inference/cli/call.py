"""`sagemaker-hf invoke`, and how a command names what it sends requests to."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

from typer import Argument, Option

from sagemaker_hf_inference.cli import common
from sagemaker_hf_inference.codecs.media_types import content_type_of_file
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import ADAPTER_HEADER, Request, Response, refusal
from sagemaker_hf_inference.core.settings import Settings

if TYPE_CHECKING:
    from sagemaker_hf_inference.aws.endpoints.invocation import Endpoint

file_option = partial(Option, "--file", "-f", exists=True, dir_okay=False)
IsEndpoint = Annotated[bool, Option("--endpoint", help="Call the SageMaker endpoint of that name.")]
TargetModel = Annotated[str | None, Option(help="On a multi-model endpoint, such as one.tar.gz.")]


@common.with_settings(*common.MODEL_SETTINGS)
def invoke(
    target: Annotated[str, Argument(metavar="MODEL_OR_URL", help="A model, a server's URL, or an endpoint's name.")],
    body: Annotated[str | None, Argument(help="JSON, or a plain text. Without it or --file, standard input.")] = None,
    file: Annotated[Path | None, file_option(help="A file with the body.")] = None,
    content_type: Annotated[str | None, Option(show_default="by the file's ending, or the body")] = None,
    accept: Annotated[str, Option(help="The type of the answer.", show_default="application/json")] = "*/*",
    endpoint: IsEndpoint = False,
    component: common.Component = None,
    target_model: TargetModel = None,
    adapter: Annotated[str | None, Option(metavar="NAME[=SOURCE]", help="The adapter to answer with.")] = None,
    region: common.Region = None,
    **flags: Any,
) -> None:
    """Send one request and print its answer. A model needs no server running."""
    settings = common.start(**flags)
    if not endpoint:
        refuse_endpoint_flags(component, target_model)
    if adapter and (endpoint or (is_url(target) and "=" in adapter)):
        raise StartupError('A server has its own adapters. Name one in "adapter_id" in "parameters", not in --adapter.')
    data = _read(body, file)
    content_type, accept = content_type or content_type_of_file(file, data), accept or "*/*"
    headers = {"content-type": content_type, "accept": accept}
    if endpoint:
        _write_out(open_endpoint(target, component, target_model, region).invoke(data, content_type, accept))
    elif is_url(target):
        _invoke_server(target, data, headers | ({ADAPTER_HEADER: adapter} if adapter else {}), settings)
    else:
        _invoke_model(target, data, headers, common.with_chosen_adapter(settings, [adapter] if adapter else []))
    if sys.stdout.isatty():
        print()


def _read(body: str | None, file: Path | None) -> bytes:
    if body is not None and file:
        raise StartupError("Give the request as an argument or with --file, not both.")
    if file:
        return file.read_bytes()
    if body not in (None, "-"):
        return str(body).encode(errors="surrogateescape")
    if sys.stdin.isatty():
        raise StartupError("""There is no request. Add one, such as '{"inputs": "some text"}', or use --file.""")
    return sys.stdin.buffer.read()


def _invoke_model(source: str, data: bytes, headers: dict[str, str], settings: Settings) -> None:
    import uvloop

    from sagemaker_hf_inference.server.protocols import invocations
    from sagemaker_hf_inference.tools.local_model import local_model

    async def ask() -> None:
        async with local_model(source, settings) as model:
            answer = await invocations.invoke(model, Request("invoke", data, headers))
            if not isinstance(answer, Response):
                async for chunk in answer.chunks:
                    _write_out(chunk)
            elif answer.status >= 400:
                raise refusal(answer.status, answer.body)
            else:
                _write_out(answer.body)

    try:
        uvloop.run(ask())
    except StartupError as error:
        if error.status != 404 or "/" in source:
            raise
        raise StartupError(f"{error} For a SageMaker endpoint of that name, add --endpoint.") from None


def _invoke_server(url: str, data: bytes, headers: dict[str, str], settings: Settings) -> None:
    """With urllib, which follows the proxy variables. Our own connection is only for where each call's cost shows."""
    from http.client import HTTPException
    from urllib import request
    from urllib.error import HTTPError

    try:
        call = request.Request(invocations_url(url), data, headers)
        call.unredirected_hdrs |= key_header(settings)  # a redirect may lead to another host
        with request.urlopen(call) as reply:
            while chunk := reply.read1():
                _write_out(chunk)
    except HTTPError as error:
        raise refusal(error.code, error.read()) from None
    except (OSError, HTTPException, ValueError) as error:
        raise no_answer(url, getattr(error, "reason", error)) from None


def _write_out(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def is_url(target: str) -> bool:
    return target.startswith(("http://", "https://"))


def refuse_endpoint_flags(component: str | None, target_model: str | None) -> None:
    if flag := (component and "--component") or (target_model and "--target-model"):
        raise StartupError(f"{flag} is for a SageMaker endpoint. Add --endpoint, or leave it out.")


def open_endpoint(name: str, component: str | None, target_model: str | None, region: str | None) -> "Endpoint":
    from sagemaker_hf_inference.aws.account import Account
    from sagemaker_hf_inference.aws.endpoints.invocation import Endpoint

    return Endpoint(Account(region), name, component, target_model)


def no_answer(url: str, reason: object) -> StartupError:
    return StartupError(f"{url} did not answer ({reason}). Start a server with `sagemaker-hf serve`.")


def key_header(settings: Settings) -> dict[str, str]:
    return {"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else {}


def invocations_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0  # reading it checks it
    except ValueError:
        is_valid = False
    if not is_valid:
        raise StartupError(f"{url} is no valid URL. Give that of a running server, such as http://127.0.0.1:8080.")
    return url if parts.path.strip("/") else url.rstrip("/") + "/invocations"
