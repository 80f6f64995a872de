"""Send requests from several clients, each waiting for its answer before it sends the next, and time them."""

import asyncio
import math
import statistics
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from sagemaker_hf_inference.core.http_connection import Connection
from sagemaker_hf_inference.tools.targets import Reply, Server, Target


@dataclass
class Measurement:
    replies: list[Reply]  # in the order of the requests
    seconds: float
    own_seconds: float = 0  # of this process's CPU time

    @property
    def failures(self) -> list[Reply]:
        return [reply for reply in self.replies if reply.status != 200]

    @property
    def per_second(self) -> float:
        """Answers per second. Refusals are quick, so they do not count."""
        return (len(self.replies) - len(self.failures)) / self.seconds

    @property
    def mean_seconds(self) -> float:
        return statistics.fmean(reply.seconds for reply in self.replies)

    def milliseconds(self, percentile: int = 50) -> float:
        times = [reply.seconds * 1000 for reply in self.replies if reply.status == 200]
        if len(times) < 2:
            return times[0] if times else math.nan
        return statistics.quantiles(times, n=100, method="inclusive")[percentile - 1]


class TokenFigures(NamedTuple):
    prompt_tokens_per_second: float
    generated_tokens_per_second: float
    first_token_milliseconds: float  # this and the next are means
    between_tokens_milliseconds: float


async def measure_with_tokens(
    url: str, bodies: Sequence[bytes], headers: Mapping[str, str], clients: int
) -> tuple[Measurement, TokenFigures | None]:
    """Also give what the server's metrics say of tokens, if it generated any. They cover whole answers and streams."""
    before, result = await _metrics(url, headers), await measure(url, bodies, headers, clients)
    added = await _metrics(url, headers) - before
    rates = [added[f"{name}_tokens_total"] / result.seconds for name in ("prompt", "generated")]
    delays = [
        1000 * added[f"{name}_seconds_sum"] / (added[f"{name}_seconds_count"] or math.nan)
        for name in ("first_token", "between_tokens")
    ]
    return result, TokenFigures(*rates, *delays) if added["generated_tokens_total"] else None


async def _metrics(url: str, headers: Mapping[str, str]) -> Counter[str]:
    """A server's metrics, each summed over its labels."""
    totals = Counter[str]()
    with closing(Connection(url)) as connection, suppress(OSError, ValueError):
        status, body = await connection.call("GET", "/metrics", b"", headers)
        for family in text_string_to_metric_families(body.decode()) if status == 200 else ():
            for sample in family.samples:
                totals.update({sample.name.removeprefix("sagemaker_hf_"): sample.value})
    return totals


async def measure(url: str, bodies: Sequence[bytes], headers: Mapping[str, str], clients: int) -> Measurement:
    with closing(Server(url, {})) as server:
        return await measure_target(server, [(body, headers) for body in bodies], clients)


async def measure_target(
    target: Target, requests: Sequence[tuple[bytes, Mapping[str, str]]], clients: int
) -> Measurement:
    """Each request is a body and its headers."""
    replies: dict[int, Reply] = {}

    async def client() -> None:
        for index, request in work:
            replies[index] = await target.send(*request)

    work, started, busy = enumerate(requests), time.perf_counter(), time.process_time()
    await asyncio.gather(*(client() for _ in range(clients)))
    in_order = [replies[index] for index in range(len(requests))]
    return Measurement(in_order, time.perf_counter() - started, time.process_time() - busy)
