"""Send tagged requests through kills, reloads, scalings and hang-ups; or hold a steady load and watch the memory."""

import argparse
import asyncio
import itertools
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil
import uvloop

from benchmarks import contenders
from benchmarks.compare import CLIENTS, SENTIMENT, fetched, read_texts
from sagemaker_hf_inference.core.http_connection import Connection
from sagemaker_hf_inference.tools.bench import measure

_STREAMING = """
def pieces(prediction):
    for index in range(prediction["pieces"]):
        time.sleep(0.001)
        yield prediction | {"index": index}
def postprocess_fn(prediction, accept):
    return pieces(prediction) if "pieces" in prediction else prediction
"""
_BATCHED = """
import os, time
def load_fn(model_dir): pass
def predict_batch_fn(batch, model):
    time.sleep(0.02)
    about = {"pid": os.getpid(), "version": VERSION}
    return [ValueError(data["tag"]) if "bad" in data else data | about for data in batch]
"""
# It gives a wrong tag back unless its thread, its context and the shared model's answer are all still its own.
_OVERLAPPED = """
import copy, os, threading, time, torch, transformers
BATCH_HOOKS = True
mine = threading.local()
torch.set_grad_enabled(False)
def load_fn(model_dir):
    global unshared
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 24}
    model = transformers.BertModel(transformers.BertConfig(**sizes, initializer_range=0.5)).eval()
    unshared = copy.deepcopy(model)
    return model
def predict_fn(data, model, context):
    mine.tag, request = data["tag"], context.get_request_id()
    ids = torch.tensor([list(f"{data['tag']} {data.get('index', '')}".encode())])
    tokens = model(ids)[0]
    if "bad" in data:
        raise ValueError(mine.tag)
    is_own = torch.allclose(tokens, unshared(ids)[0], atol=1e-3) and context.get_request_id() == request
    return data | {"tag": mine.tag if is_own else "another", "pid": os.getpid(), "version": VERSION}
"""
_KINDS = {"plain": 59, "refused": 15, "malformed": 15, "stream": 10, "large": 1}  # in a hundred
_PIECES, _LINES = 8, 200
_KILL_SECONDS, _CHANGE_SECONDS = 2, 3
_PACE_WITH_TORCH = 8  # so many times as long between troubles, as a worker then takes seconds to start
_TIMEOUT_SECONDS = 120
_FAULTS = ("CROSSED", "LOST", "STALE")


async def call_beside(
    troubles: Iterable[Callable[[], Coroutine[Any, Any, None]]],
    caller: Callable[[Iterator[int]], Awaitable[None]],
    count: int,
) -> None:
    """Have callers share out the numbers of `count` requests. The troubles go on until they are done."""
    tasks, numbers = [asyncio.create_task(work()) for work in troubles], iter(range(count))
    await asyncio.gather(*(caller(numbers) for _ in range(CLIENTS)))
    for task in tasks:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


class Chaos:
    """Callers who check each reply, beside one who kills workers and one who reloads and scales."""

    def __init__(self, server: contenders.Running, script: Path, management_port: int, source: str) -> None:
        self.outcomes: Counter[str] = Counter()
        self.versions = {0}  # that have answered
        self._server, self._script, self._management_port = server, script, management_port
        self._source, self._pace = source, _PACE_WITH_TORCH if "torch" in source else 1
        self._dice = random.Random(0)
        self._last_pid: int | None = None
        self._killed_at = 0.0

    async def run(self, count: int, *, kills: bool) -> Counter[str]:
        await call_beside([self._change, self._kill] if kills else [self._change], self._call, count)
        return self.outcomes

    async def _call(self, numbers: Iterator[int]) -> None:
        with closing(Connection(self._server.url)) as connection:
            for number in numbers:
                tag, (kind,) = f"tag-{number}", self._dice.choices(list(_KINDS), list(_KINDS.values()))
                hangs_up, sent_at, newest = self._dice.random() < 0.05, time.monotonic(), max(self.versions)
                call = connection.call("POST", "/invocations", _body(kind, tag), contenders.JSON)
                try:
                    status, text = await asyncio.wait_for(
                        call, self._dice.random() / 10 if hangs_up else _TIMEOUT_SECONDS
                    )
                except asyncio.TimeoutError:
                    self.outcomes["hung up" if hangs_up else "LOST"] += 1
                    continue
                except OSError:
                    status, text = None, b""
                # Only a kill may cost an answer: of a stream that had begun, or of a request alone on its worker.
                if (status is None and kind == "stream") or (status == 500 and b"worker died" in text):
                    was_killed = self._killed_at > sent_at - 0.1
                    self.outcomes[f"{status or 'stream broken'} by a kill" if was_killed else "LOST"] += 1
                else:
                    self.outcomes[self._judge(kind, tag, status, text, newest)] += 1

    def _judge(self, kind: str, tag: str, status: int | None, text: bytes, newest: int) -> str:
        if status != (400 if kind in ("refused", "malformed") else 200):
            return "LOST"
        lines = [json.loads(line) for line in text.splitlines()]
        if status == 400:
            message = lines[0]["message"]
            return kind if (message == tag if kind == "refused" else "Not valid JSON" in message) else "CROSSED"
        order = {"stream": list(range(_PIECES)), "large": list(range(_LINES)), "plain": [None]}[kind]
        if [line.get("index") for line in lines] != order or {line["tag"] for line in lines} != {tag}:
            return "CROSSED"
        versions = {line["version"] for line in lines}
        self._last_pid = lines[0]["pid"]
        self.versions |= versions
        return kind if len(versions) == 1 and min(versions) >= newest else "STALE"

    async def _kill(self) -> None:
        while True:
            await asyncio.sleep(_KILL_SECONDS * self._pace)
            with suppress(psutil.Error):
                for process in self._server.process.children(recursive=True):
                    if process.pid == self._last_pid:
                        process.kill()
                        self._killed_at = time.monotonic()
                        self.outcomes["workers killed"] += 1

    async def _change(self) -> None:
        """In turn: reload, scale, reload a script that fails, scale. That one is on disk while workers restart."""
        for step in itertools.count(1):
            await asyncio.sleep(_CHANGE_SECONDS * self._pace)
            if step % 2:
                is_good = step % 4 == 1
                self._script.write_text(f"VERSION = {step}{self._source}" if is_good else "raise ImportError")
                self._server.process.send_signal(signal.SIGHUP)
                self.outcomes["reloads" if is_good else "reloads that must fail"] += 1
                continue
            with closing(Connection(f"http://127.0.0.1:{self._management_port}")) as connection:
                target = f"/models/model?min_worker={1 + step // 2 % 3}&synchronous=true"
                status, _ = await connection.call("PUT", target)
                self.outcomes[{200: "scalings", 409: "scalings that met a reload"}.get(status, "LOST")] += 1


def _body(kind: str, tag: str) -> bytes:
    if kind == "large":
        return "\n".join(json.dumps({"tag": tag, "index": index}) for index in range(_LINES)).encode()
    body = json.dumps({"tag": tag} | {"refused": {"bad": 1}, "stream": {"pieces": _PIECES}}.get(kind, {})).encode()
    return body[:-1] if kind == "malformed" else body


async def soak(server: contenders.Running, texts: list[str], minutes: int) -> bool:
    bodies, dice = [json.dumps({"inputs": text}).encode() for text in texts], random.Random(0)
    memories, pings, failed = [], [], 0

    async def probe() -> None:
        with closing(Connection(server.url)) as connection:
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
    parser.add_argument("--no-kills", action="store_true", help="so that no failure at all is excused")
    parser.add_argument("--overlapped", action="store_true", help="through a predict_fn with BATCH_HOOKS and a model")
    parser.add_argument("--soak", type=Path, metavar="TEXTS", help="hold a load of these lines on a real model instead")
    parser.add_argument("--minutes", type=int, default=10)
    arguments = parser.parse_args()
    if arguments.soak:
        entrant = contenders.ours("soak", fetched(SENTIMENT), "--server", arguments.server)
        with contenders.started(entrant, {"inputs": "Ready?"}) as server:
            sys.exit(not uvloop.run(soak(server, read_texts(arguments.soak), arguments.minutes)))
    with tempfile.TemporaryDirectory() as folder:
        script, port = Path(folder, "inference.py"), contenders.free_port()
        source = (_OVERLAPPED if arguments.overlapped else _BATCHED) + _STREAMING
        script.write_text(f"VERSION = 0{source}")
        flags = ["--server", arguments.server, "--workers", "2", "--management-port", str(port)]
        with contenders.started(contenders.ours("chaos", Path(folder), *flags), {"tag": ""}) as server:
            chaos = Chaos(server, script, port, source)
            outcomes = uvloop.run(chaos.run(arguments.requests, kills=not arguments.no_kills))
    print(*(f"{name}: {count}" for name, count in sorted(outcomes.items())), sep="\n")
    print(f"versions that answered, after the first: {len(chaos.versions) - 1}")
    sys.exit(any(outcomes[fault] for fault in _FAULTS) or len(chaos.versions) < outcomes["reloads"])


if __name__ == "__main__":
    main()
