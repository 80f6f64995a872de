"""`sagemaker-hf bench`."""

import json
import sys
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sagemaker_hf_inference.cli import common
from sagemaker_hf_inference.codecs.media_types import content_type_of_file
from sagemaker_hf_inference.codecs.text import decode_text, split_lines
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import refusal
from sagemaker_hf_inference.tools import client


def bench(
    url: Annotated[str, Argument(help="A running server, such as http://127.0.0.1:8080.", show_default=False)],
    body: Annotated[
        str | None, Argument(help="One request, as JSON or a plain text.", show_default="a sentence")
    ] = None,
    file: Annotated[
        Path | None,
        Option("--file", "-f", exists=True, dir_okay=False, help="A text or JSON request on each line, or one file."),
    ] = None,
    clients: Annotated[
        list[int] | None, Option(min=1, help="Callers at once; may be repeated.", show_default="1, 32")
    ] = None,
    requests: Annotated[int, Option(min=1, help="How many to send, for each number of clients.")] = 200,
) -> None:
    """Measure the latency and throughput of a running server."""
    import uvloop

    from sagemaker_hf_inference.tools.bench import measure, token_figures, token_totals

    settings = common.start(sys.stderr, quiet=True)
    if not url.startswith(("http://", "https://")):
        raise StartupError(f"{url} is no URL. Start `sagemaker-hf serve MODEL`, and give http://127.0.0.1:8080.")
    bodies, content_type = _bodies(body, file)
    target, headers = client.invocations_url(url), {"Content-Type": content_type, **client.key_header(settings)}
    if refused := uvloop.run(measure(target, bodies[:1], headers, 1)).failures:
        if refused[0].status == 0:
            raise StartupError(
                f"{url} did not answer ({refused[0].body.decode()}). Start it with `sagemaker-hf serve`."
            )
        raise refusal(refused[0].status, refused[0].body)

    print(f"{'Clients':>7}{'Requests/s':>12}{'Median ms':>11}{'p95 ms':>9}{'p99 ms':>9}{'Failed':>8}")
    failures, token_rows = [], []
    for count in clients or [1, 32]:
        before = uvloop.run(token_totals(target, headers))
        result = uvloop.run(measure(target, list(islice(cycle(bodies), requests)), headers, count))
        median, p95, p99 = map(result.milliseconds, (50, 95, 99))
        print(f"{count:>7}{result.per_second:>12.1f}{median:>11.1f}{p95:>9.1f}{p99:>9.1f}{len(result.failures):>8}")
        failures += result.failures
        if tokens := token_figures(uvloop.run(token_totals(target, headers)) - before, result.seconds):
            rates = f"{tokens.read_per_second:>13.1f}{tokens.written_per_second:>14.1f}"
            token_rows.append(
                f"{count:>7}{rates}{tokens.first_milliseconds:>16.1f}{tokens.between_milliseconds:>12.1f}"
            )
    if token_rows:
        print(f"\n{'Clients':>7}{'Tokens in/s':>13}{'Tokens out/s':>14}{'First token ms':>16}{'Between ms':>12}")
        print(*token_rows, sep="\n")
    if failures:
        raise StartupError(
            f"{len(failures)} requests failed. The first: {refusal(failures[0].status, failures[0].body)}"
        )


def _bodies(body: str | None, file: Path | None) -> tuple[list[bytes], str]:
    if file and file.suffix.lower() not in ("", ".txt", ".tsv", ".jsonl", ".ndjson"):
        return [file.read_bytes()], content_type_of_file(file, b"")
    lines = (
        split_lines(decode_text(file.read_bytes())) if file else [body or "The parcel came a day early, well packed."]
    )
    texts = [line if line.lstrip().startswith("{") else json.dumps({"inputs": line}) for line in lines if line.strip()]
    if not texts:
        raise StartupError(f"{file} is empty. Put a text or a JSON request on each line.")
    return [text.encode() for text in texts], "application/json"
