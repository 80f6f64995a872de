"""`sagemaker-hf invoke`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sagemaker_hf_inference.cli import aws_flags, common
from sagemaker_hf_inference.codecs.media_types import content_type_of_file
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.tools.client import invoke_model, invoke_server, key_header, write_out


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
    revision: common.Revision = None,
    task: common.Task = None,
    code: common.Code = None,
    engine: common.Engine = None,
    precision: common.Precision = None,
    endpoint: Annotated[bool, Option("--endpoint", help="Call the SageMaker endpoint of that name.")] = False,
    target_model: Annotated[str | None, Option(help="On a multi-model endpoint, such as one.tar.gz.")] = None,
    region: aws_flags.Region = None,
) -> None:
    """Send one request and print its answer. A model needs no server running."""
    settings = common.start(
        sys.stderr, quiet=True, revision=revision, task=task, code=code, engine=engine, precision=precision
    )
    data = _read(body, file)
    headers = {"content-type": content_type or content_type_of_file(file, data), "accept": accept or "*/*"}
    if endpoint:
        from sagemaker_hf_inference.aws import invocation
        from sagemaker_hf_inference.aws.account import Account

        types = headers["content-type"], headers["accept"]
        write_out(invocation.invoke(Account(region), target, data, *types, target_model))
    elif target.startswith(("http://", "https://")):
        invoke_server(target, data, headers | key_header(settings))
    else:
        invoke_model(target, data, headers, settings)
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
