"""Send mixed streams for minutes, with callers who leave, and see that memory stays flat and answers stay right."""

import argparse
import json
import random
import sys
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import contenders
from benchmarks.compare import fetched, read_texts
from benchmarks.generation import CHAT

CLIENTS = 12
MAX_GROWTH = 0.05  # over the second half, by when the caches have filled
PROBE = {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 20}}
SCHEMA = {"type": "object", "properties": {"liked": {"type": "boolean"}}, "required": ["liked"]}
OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1, "seed": 3, "n": 2},
    {"stop": ["."], "logprobs": True},
]
RARE_OPTIONS: list[dict[str, Any]] = [  # these run on torch
    {"frequency_penalty": 0.5, "logprobs": True, "top_logprobs": 3},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "verdict", "schema": SCHEMA}}},
]


def post(url: str, body: dict[str, Any]) -> Any:
    return urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), contenders.JSON), timeout=600)


def client(url: str, texts: list[str], seed: int, until: float, expected: bytes) -> Counter[str]:
    chance, counts = random.Random(seed), Counter[str]()
    while time.monotonic() < until:
        if chance.random() < 0.1:
            counts["right" if post(f"{url}/generate", PROBE).read() == expected else "wrong"] += 1
            continue
        text, leaves = " ".join(chance.sample(texts, chance.choice([1, 1, 2, 12]))), chance.random() < 0.3
        options = chance.choice(RARE_OPTIONS if chance.random() < 0.1 else OPTIONS)
        body = {"messages": [{"role": "user", "content": text}], "stream": True, **options}
        body |= {} if leaves else {"max_tokens": chance.choice([8, 40, 150])}
        with post(url + chance.choice(["/invocations", "/v1/chat/completions"]), body) as stream:
            if leaves:
                stream.readlines(chance.randrange(1, 5000))
                counts["left"] += 1
            else:
                counts["whole" if stream.read().endswith(b"[DONE]\n\n") else "wrong"] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help=read_texts.__doc__)
    parser.add_argument("--server", choices=("native", "mms"), default="native")
    parser.add_argument("--minutes", type=int, default=10)
    arguments = parser.parse_args()
    texts, entrant = read_texts(arguments.texts), contenders.ours("ours", fetched(CHAT), "--server", arguments.server)
    with contenders.started(entrant, PROBE) as server, ThreadPoolExecutor(CLIENTS) as pool:
        url, until = server.url.removesuffix(entrant.path), time.monotonic() + 60 * arguments.minutes
        expected = post(f"{url}/generate", PROBE).read()
        clients = [pool.submit(client, url, texts, seed, until, expected) for seed in range(CLIENTS)]
        memory = []
        for minute in range(1, arguments.minutes + 1):
            time.sleep(60)
            memory.append(server.memory_mb())
            print(f"Minute {minute}: {memory[-1]:.0f} MB", flush=True)
        counts = sum((one.result() for one in clients), Counter[str]())
    growth = memory[-1] / memory[(len(memory) - 1) // 2] - 1
    print(f"{dict(counts)}; memory grew by {growth:.1%} in the second half")
    sys.exit(bool(counts["wrong"]) or growth > MAX_GROWTH)


if __name__ == "__main__":
    main()
