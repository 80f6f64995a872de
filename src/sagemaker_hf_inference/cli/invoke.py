"""`sagemaker-hf invoke`."""

import sys
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from typer import Argument, Option

from sagemaker_hf_inference.cli import aws_flags, common
from sagemaker_hf_inference.codecs.files import content_type_of_file
from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.messages import Request, Response, refusal
from sagemaker_hf_inference.settings import Settings


def invoke(
    target: Annotated[
        str, Argument(metavar="MODEL_OR_URL", help="A model, a running server's URL, or with --endpoint its name.")
    ],
    body: Annotated[str | None, Argument(help="JSON, or a plain text. Without it or --file, standard input.")] = None,
    file: Annotated[
        Path | None, Option("--file", "-f", exists=True, dir_okay=False, help="The body, in a file.")
    ] = None,
    content_type: Annotated[str | None, Option(show_default="by the file's ending, or the body")] = None,
    accept: Annotated[str | None, Option(help="The type of the answer.", show_default="application/json")] = None,
    task: common.Task = None,
    code: common.Code = None,
    engine: common.Engine = None,
    precision: common.Precision = None,
    endpoint: Annotated[bool, Option("--endpoint", help="Call the SageMaker endpoint of that name.")] = False,
    target_model: Annotated[str | None, Option(help="On a multi-model endpoint, such as one.tar.gz.")] = None,
    region: aws_flags.Region = None,
) -> None:
    """Send one request and print its answer. A model needs no server running."""
    settings = common.start(sys.stderr, quiet=True, task=task, code=code, engine=engine, precision=precision)
    data = _read(body, file)
    headers = {"content-type": content_type or content_type_of_file(file, data), "accept": accept or "*/*"}
    if endpoint:
        from sagemaker_hf_inference.aws import invocation

        _write(invocation.invoke(target, data, headers["content-type"], headers["accept"], target_model, region))
    elif target.startswith(("http://", "https://")):
        _ask_server(target, data, headers | key_header(settings))
    else:
        _ask_model(target, data, headers, settings)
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


def _ask_model(source: str, data: bytes, headers: dict[str, str], settings: Settings) -> None:
    import uvloop

    from sagemaker_hf_inference.tools.local_model import local_model

    async def ask() -> None:
        async with local_model(source, settings) as model:
            answer = await model.answer(Request("invoke", data, headers))
            if not isinstance(answer, Response):
                async for chunk in answer:
                    _write(chunk)
            elif answer.status >= 400:
                raise refusal(answer.status, answer.body)
            else:
                _write(answer.body)

    try:
        uvloop.run(ask())
    except StartupError as error:
        if error.status != 404 or "/" in source:
            raise
        raise StartupError(f"{error} For a SageMaker endpoint of that name, add --endpoint.") from None


def _ask_server(url: str, data: bytes, headers: dict[str, str]) -> None:
    from http.client import HTTPException
    from urllib import request
    from urllib.error import HTTPError

    try:
        with request.urlopen(request.Request(invocations_url(url), data, headers)) as reply:
            while chunk := reply.read1():
                _write(chunk)
    except HTTPError as error:
        raise refusal(error.code, error.read()) from None
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", error)
        raise StartupError(f"{url} did not answer ({reason}). Start a server with `sagemaker-hf serve`.") from None


def key_header(settings: Settings) -> dict[str, str]:
    return {"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else {}


def invocations_url(url: str) -> str:
    return url if urlsplit(url).path.strip("/") else url.rstrip("/") + "/invocations"


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
