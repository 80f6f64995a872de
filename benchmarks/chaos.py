"""Send tagged requests while workers are killed and callers hang up; or hold a steady load and watch the memory."""

import argparse
import asyncio
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import uvloop

from benchmarks import contenders
from benchmarks.compare import CLIENTS, SENTIMENT, fetched, read_texts
from sagemaker_hf_inference.http_connection import Connection
from sagemaker_hf_inference.tools.bench import measure

_SCRIPT = """
import os, time
def load_fn(model_dir): pass
def predict_batch_fn(batch, model):
    time.sleep(0.02)
    return [ValueError(data["tag"]) if "bad" in data else {"tag": data["tag"], "pid": os.getpid()} for data in batch]
"""
_KILL_SECONDS = 2
_PATIENCE_SECONDS = 120


async def chaos(url: str, count: int) -> Counter[str]:
    address, dice = ("127.0.0.1", urlsplit(url).port), random.Random(0)
    outcomes: Counter[str] = Counter()
    answering: list[int] = []

    async def caller(numbers: Iterator[int]) -> None:
        with closing(Connection(address)) as connection:
            for number in numbers:
                tag, roll, hangs_up = f"tag-{number}", dice.random(), dice.random() < 0.05
                body = json.dumps({"tag": tag} | ({"bad": 1} if roll < 0.15 else {})).encode()
                call = connection.call(
                    "POST", "/invocations", body[:-1] if 0.15 <= roll < 0.3 else body, contenders.JSON
                )
                try:
                    status, text = await asyncio.wait_for(call, dice.random() * 0.02 if hangs_up else _PATIENCE_SECONDS)
                except (asyncio.TimeoutError, OSError):
                    outcomes["hung up" if hangs_up else "UNANSWERED"] += 1
                    continue
                reply = json.loads(text)
                if status == 500:  # alone on a worker when that was killed
                    is_own = "worker died" in reply["message"]
                elif roll < 0.3:
                    is_own = status == 400 and reply["message"].startswith(tag if roll < 0.15 else "Not valid JSON")
                    is_own = is_own and (roll >= 0.15 or reply["message"] == tag)
                else:
                    is_own = reply.get("tag") == tag
                    answering[:] = [reply["pid"]] if is_own else []
                outcomes[str(status) if is_own else "CROSSED"] += 1

    async def killer() -> None:
        while True:
            await asyncio.sleep(_KILL_SECONDS)
            with suppress(IndexError, ProcessLookupError):
                os.kill(answering.pop(), signal.SIGKILL)
                outcomes["workers killed"] += 1

    killing, numbers = asyncio.create_task(killer()), iter(range(count))
    await asyncio.gather(*(caller(numbers) for _ in range(CLIENTS)))
    killing.cancel()
    return outcomes


async def soak(server: contenders.Running, texts: list[str], minutes: int) -> bool:
    bodies, dice = [json.dumps({"inputs": text}).encode() for text in texts], random.Random(0)
    memories, pings, failed = [], [], 0

    async def probe() -> None:
        with closing(Connection(("127.0.0.1", urlsplit(server.url).port))) as connection:
            while True:
                await asyncio.sleep(0.1)
                sent = time.perf_counter()
                await connection.call("GET", "/ping")
                pings.append(time.perf_counter() - sent)

    probing, started = asyncio.create_task(probe()), time.monotonic()
    for minute in range(1, minutes + 1):
        while time.monotonic() < started + 60 * minute:
            failed += len((await measure(server.url, dice.choices(bodies, k=400), contenders.JSON, CLIENTS)).failures)
        memories.append(await asyncio.to_thread(server.memory_mb))
    probing.cancel()
    print("PSS by minute, MB:", *(f"{memory:.0f}" for memory in memories))
    print(f"Failed requests: {failed}. Slowest of {len(pings)} pings: {max(pings) * 1000:.0f} ms")
    return not failed and memories[-1] <= 1.05 * memories[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", choices=["native", "mms"], default="native")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--soak", type=Path, metavar="TEXTS", help="hold a load of these lines on a real model instead")
    parser.add_argument("--minutes", type=int, default=10)
    arguments = parser.parse_args()
    if arguments.soak:
        entrant = contenders.ours("soak", fetched(SENTIMENT), "--server", arguments.server)
        with contenders.started(entrant, {"inputs": "Ready?"}) as server:
            sys.exit(not uvloop.run(soak(server, read_texts(arguments.soak), arguments.minutes)))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "inference.py").write_text(_SCRIPT)
        entrant = contenders.ours("chaos", Path(folder), "--server", arguments.server, "--workers", "2")
        with contenders.started(entrant, {"tag": ""}) as server:
            outcomes = uvloop.run(chaos(server.url, arguments.requests))
    print(*(f"{name}: {count}" for name, count in sorted(outcomes.items())), sep="\n")
    sys.exit(bool(outcomes["CROSSED"] or outcomes["UNANSWERED"]))


if __name__ == "__main__":
    main()
