"""`sagemaker-hf invoke` and `bench`, which send requests."""

import json
import sys
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from typer import Argument, Option

from sagemaker_hf_inference.cli import common
from sagemaker_hf_inference.codecs.media_types import content_type_of_file
from sagemaker_hf_inference.codecs.text import decode_text, split_lines
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import ADAPTER_HEADER, Request, Response, refusal
from sagemaker_hf_inference.core.settings import Settings

_File = Annotated[
    Path | None,
    Option("--file", "-f", exists=True, dir_okay=False, help="The body. For bench, a text file has one on each line."),
]


@common.with_settings(*common.MODEL_SETTINGS)
def invoke(
    target: Annotated[str, Argument(metavar="MODEL_OR_URL", help="A model, a server's URL, or an endpoint's name.")],
    body: Annotated[str | None, Argument(help="JSON, or a plain text. Without it or --file, standard input.")] = None,
    file: _File = None,
    content_type: Annotated[str | None, Option(show_default="by the file's ending, or the body")] = None,
    accept: Annotated[str, Option(help="The type of the answer.", show_default="application/json")] = "*/*",
    endpoint: Annotated[bool, Option("--endpoint", help="Call the SageMaker endpoint of that name.")] = False,
    target_model: Annotated[str | None, Option(help="On a multi-model endpoint, such as one.tar.gz.")] = None,
    adapter: Annotated[str | None, Option(metavar="NAME[=SOURCE]", help="The adapter to answer with.")] = None,
    region: common.Region = None,
    **flags: Any,
) -> None:
    """Send one request and print its answer. A model needs no server running."""
    settings = common.start(**flags)
    if target_model and not endpoint:
        raise StartupError("--target-model is for a SageMaker endpoint. Add --endpoint, or leave it out.")
    is_url = target.startswith(("http://", "https://"))
    if adapter and (endpoint or (is_url and "=" in adapter)):
        raise StartupError('A server has its own adapters. Name one in "adapter_id" in "parameters", not in --adapter.')
    data = _read(body, file)
    content_type, accept = content_type or content_type_of_file(file, data), accept or "*/*"
    headers = {"content-type": content_type, "accept": accept}
    if endpoint:
        from sagemaker_hf_inference.aws.account import Account
        from sagemaker_hf_inference.aws.endpoints import invocation

        _write_out(invocation.invoke(Account(region), target, data, content_type, accept, target_model))
    elif is_url:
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
        call = request.Request(_invocations_url(url), data, headers)
        call.unredirected_hdrs |= _key_header(settings)  # a redirect may lead to another host
        with request.urlopen(call) as reply:
            while chunk := reply.read1():
                _write_out(chunk)
    except HTTPError as error:
        raise refusal(error.code, error.read()) from None
    except (OSError, HTTPException, ValueError) as error:
        raise _no_answer(url, getattr(error, "reason", error)) from None


def _write_out(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def bench(
    url: Annotated[str, Argument(help="A running server, such as http://127.0.0.1:8080.", show_default=False)],
    body: Annotated[str, Argument(help="JSON, or a plain text.")] = "The parcel came a day early, well packed.",
    file: _File = None,
    clients: Annotated[list[int], Option(min=1, help="Callers at once. May be repeated.")] = [1, 32],  # noqa: B006
    requests: Annotated[int, Option(min=1, help="How many to send, for each number of clients.")] = 200,
) -> None:
    """Measure the latency and throughput of a running server."""
    import uvloop

    from sagemaker_hf_inference.tools.bench import measure, measure_with_tokens

    target, (bodies, content_type) = _invocations_url(url), _bodies(body, file)
    headers = {"Content-Type": content_type, **_key_header(common.start())}
    for first in uvloop.run(measure(target, bodies[:1], headers, 1)).failures:
        raise refusal(first.status, first.body) if first.status else _no_answer(url, first.body.decode())

    print(f"{'Clients':>7}{'Requests/s':>12}{'Median ms':>11}{'p95 ms':>9}{'p99 ms':>9}{'Failed':>8}")
    failures, token_rows = [], []
    for count in clients:
        result, tokens = uvloop.run(measure_with_tokens(target, list(islice(cycle(bodies), requests)), headers, count))
        median, p95, p99 = map(result.milliseconds, (50, 95, 99))
        print(f"{count:>7}{result.per_second:>12.1f}{median:>11.1f}{p95:>9.1f}{p99:>9.1f}{len(result.failures):>8}")
        failures += result.failures
        if tokens:
            token_rows.append("{:>7}{:>13.1f}{:>14.1f}{:>16.1f}{:>12.1f}".format(count, *tokens))
    if token_rows:
        print(f"\n{'Clients':>7}{'Tokens in/s':>13}{'Tokens out/s':>14}{'First token ms':>16}{'Between ms':>12}")
        print(*token_rows, sep="\n")
    for first in failures:
        raise StartupError(f"{len(failures)} requests failed. The first: {refusal(first.status, first.body)}")


def _bodies(body: str, file: Path | None) -> tuple[list[bytes], str]:
    if file and file.suffix.lower() not in ("", ".txt", ".tsv", ".jsonl", ".ndjson"):
        return [file.read_bytes()], content_type_of_file(file, b"")
    lines = split_lines(decode_text(file.read_bytes())) if file else [body]
    texts = [line if line.lstrip().startswith("{") else json.dumps({"inputs": line}) for line in lines if line.strip()]
    if not texts:
        raise StartupError(f"{file or 'The request'} is empty. Give a text or a JSON request, or one on each line.")
    return [text.encode() for text in texts], "application/json"


def _no_answer(url: str, reason: object) -> StartupError:
    return StartupError(f"{url} did not answer ({reason}). Start a server with `sagemaker-hf serve`.")


def _key_header(settings: Settings) -> dict[str, str]:
    return {"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else {}


def _invocations_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0  # reading it checks it
    except ValueError:
        is_valid = False
    if not is_valid:
        raise StartupError(f"{url} is no valid URL. Give that of a running server, such as http://127.0.0.1:8080.")
    return url if parts.path.strip("/") else url.rstrip("/") + "/invocations"
