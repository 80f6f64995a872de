"""Send requests from several clients, each waiting for its answer before it sends the next, and time them."""

import asyncio
import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlsplit

from sagemaker_hf_inference.http_connection import Connection


@dataclass
class Reply:
    status: int  # 0 if there was none
    body: bytes
    seconds: float


@dataclass
class Measurement:
    replies: list[Reply]  # in the order of the requests
    seconds: float

    @property
    def failures(self) -> list[Reply]:
        return [reply for reply in self.replies if reply.status != 200]

    @property
    def per_second(self) -> float:
        """Answers per second. Refusals are quick, so they do not count."""
        return (len(self.replies) - len(self.failures)) / self.seconds

    def milliseconds(self, percentile: int = 50) -> float:
        times = [reply.seconds * 1000 for reply in self.replies if reply.status == 200]
        return (
            statistics.quantiles(times, n=100, method="inclusive")[percentile - 1]
            if len(times) > 1
            else next(iter(times), math.nan)
        )


async def measure(url: str, bodies: Sequence[bytes], headers: Mapping[str, str], clients: int) -> Measurement:
    parts = urlsplit(url)
    tls = parts.scheme == "https"
    target = parts.path + (f"?{parts.query}" if parts.query else "")
    replies: dict[int, Reply] = {}

    async def client(work: Iterator[tuple[int, bytes]]) -> None:
        with closing(Connection((parts.hostname or "", parts.port or (443 if tls else 80)), tls=tls)) as connection:
            for index, body in work:
                sent = time.perf_counter()
                try:
                    status, answer = await connection.call("POST", target, body, headers)
                except OSError as error:
                    status, answer = 0, str(error).encode()
                replies[index] = Reply(status, answer, time.perf_counter() - sent)

    work, started = enumerate(bodies), time.perf_counter()
    await asyncio.gather(*(client(work) for _ in range(clients)))
    return Measurement([replies[index] for index in range(len(bodies))], time.perf_counter() - started)
