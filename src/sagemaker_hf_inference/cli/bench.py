"""`sagemaker-hf bench`."""

import json
import sys
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from sagemaker_hf_inference.cli import call, common
from sagemaker_hf_inference.codecs.media_types import content_type_of_file
from sagemaker_hf_inference.codecs.text import decode_text, split_lines
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import refusal

if TYPE_CHECKING:
    from sagemaker_hf_inference.aws.endpoints.invocation import Endpoint
    from sagemaker_hf_inference.tools.bench import Measurement

_HEADING = f"{'Clients':>7}{'Requests/s':>12}{'Median ms':>11}{'p95 ms':>9}{'p99 ms':>9}{'Failed':>8}"
_BUSY_SHARE = 0.8  # of the time, above which this process is what holds the requests back


def bench(
    target: Annotated[
        str, Argument(metavar="URL_OR_NAME", help="A running server, such as http://127.0.0.1:8080, or an endpoint.")
    ],
    body: Annotated[str, Argument(help="JSON, or a plain text.")] = "The parcel came a day early, well packed.",
    file: Annotated[Path | None, call.file_option(help="A file with the body, or with one on each line.")] = None,
    clients: Annotated[list[int], Option(min=1, help="Callers at once. May be repeated.")] = [1, 32],  # noqa: B006
    requests: Annotated[int, Option(min=1, help="How many to send, for each number of clients.")] = 200,
    endpoint: call.IsEndpoint = False,
    component: common.Component = None,
    target_model: call.TargetModel = None,
    region: common.Region = None,
) -> None:
    """Measure the latency and throughput of a running server, or those and the cost of a SageMaker endpoint."""
    settings, (bodies, content_type) = common.start(), _bodies(body, file)
    bodies = list(islice(cycle(bodies), requests))
    if endpoint:
        results = _of_endpoint(
            call.open_endpoint(target, component, target_model, region), bodies, content_type, clients
        )
    else:
        call.refuse_endpoint_flags(component, target_model)
        if region:
            raise StartupError("--region is for a SageMaker endpoint. Add --endpoint, or leave it out.")
        results = _of_server(target, bodies, {"Content-Type": content_type, **call.key_header(settings)}, clients)
    failures = [reply for result in results for reply in result.failures]
    for first in failures:
        raise StartupError(f"{len(failures)} requests failed. The first: {refusal(first.status, first.body)}")


def _row(clients: int, result: "Measurement") -> str:
    median, p95, p99 = map(result.milliseconds, (50, 95, 99))
    return f"{clients:>7}{result.per_second:>12.1f}{median:>11.1f}{p95:>9.1f}{p99:>9.1f}{len(result.failures):>8}"


def _of_server(url: str, bodies: list[bytes], headers: dict[str, str], clients: list[int]) -> list["Measurement"]:
    import uvloop

    from sagemaker_hf_inference.tools.bench import measure, measure_with_tokens

    address, results, token_rows = call.invocations_url(url), [], []
    for first in uvloop.run(measure(address, bodies[:1], headers, 1)).failures:
        raise refusal(first.status, first.body) if first.status else call.no_answer(url, first.body.decode())
    print(_HEADING)
    for count in clients:
        result, tokens = uvloop.run(measure_with_tokens(address, bodies, headers, count))
        print(_row(count, result))
        results.append(result)
        if tokens:
            token_rows.append("{:>7}{:>13.1f}{:>14.1f}{:>16.1f}{:>12.1f}".format(count, *tokens))
    if token_rows:
        print(f"\n{'Clients':>7}{'Tokens in/s':>13}{'Tokens out/s':>14}{'First token ms':>16}{'Between ms':>12}")
        print(*token_rows, sep="\n")
    return results


def _of_endpoint(
    endpoint: "Endpoint", bodies: list[bytes], content_type: str, clients: list[int]
) -> list["Measurement"]:
    import uvloop

    from sagemaker_hf_inference.aws import prices
    from sagemaker_hf_inference.aws.account import CallError
    from sagemaker_hf_inference.tools.bench import measure_target
    from sagemaker_hf_inference.tools.targets import Deployed

    endpoint.invoke(bodies[0], content_type, "")
    requests, results, basis = [(body, {"content-type": content_type}) for body in bodies], [], ""
    print(f"{_HEADING}{'A million cost':>16}")
    for count in clients:
        with closing(Deployed(endpoint, count)) as target:
            # Each client first opens its connection, which takes longer than a request.
            uvloop.run(measure_target(target, requests[:count], count))
            results.append(result := uvloop.run(measure_target(target, requests, count)))
        try:
            price, instances = endpoint.price()  # each time, since the load may have added instances
            cost = (
                prices.dollars(price.of_a_million(result.per_second, result.mean_seconds, instances))
                if result.per_second
                else "-"
            )
            basis = price.basis(instances)
        except CallError as error:
            cost, basis = "-", prices.unreadable(error)
        print(f"{_row(count, result)}{cost:>16}")
    print(f"\nThe cost is {basis}")
    if any(result.own_seconds > _BUSY_SHARE * result.seconds for result in results):
        print("This command was busy all the time, so the endpoint may manage more, at a lower cost.", file=sys.stderr)
    return results


def _bodies(body: str, file: Path | None) -> tuple[list[bytes], str]:
    if file and file.suffix.lower() not in ("", ".txt", ".tsv", ".jsonl", ".ndjson"):
        return [file.read_bytes()], content_type_of_file(file, b"")
    lines = split_lines(decode_text(file.read_bytes())) if file else [body]
    texts = [line if line.lstrip().startswith("{") else json.dumps({"inputs": line}) for line in lines if line.strip()]
    if not texts:
        raise StartupError(f"{file or 'The request'} is empty. Give a text or a JSON request, or one on each line.")
    return [text.encode() for text in texts], "application/json"
