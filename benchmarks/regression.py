"""Compare this checkout with an earlier commit, in turns in one run. Nothing else should be running.

It takes about ten minutes on two cores. The status is 1 if a case has lost more than 5% of its requests per second.
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice, repeat
from pathlib import Path
from statistics import median
from typing import Any

import uvloop

from benchmarks import contenders
from benchmarks.compare import CLIENTS, MINILM, SENTIMENT, all_started, fetched, read_texts
from benchmarks.contenders import Contender, Running
from benchmarks.generation import CHAT, TRANSLATION
from benchmarks.race import print_table, send, summary
from sagemaker_hf_inference.tools.bench import measure

_MIN_RATIO = 0.95
_GENERATING_CLIENTS, _NEW_TOKENS = 16, 32
_LARGE_TEXTS, _SMALL_REQUESTS = 20_000, 20


def _program_in(source: Path) -> list[str]:
    """The command as that commit declares it, since not all can be run with -m."""
    declared = (source.parent / "pyproject.toml").read_text()
    ((module, function),) = re.findall(r'^sagemaker-hf = "(.+):(.+)"', declared, re.MULTILINE)
    return [sys.executable, "-c", f"from {module} import {function}; {function}()"]


@dataclass
class Comparison:
    sources: dict[str, Path]  # the earlier commit's src/, and then this checkout's
    scratch: Path
    server: str
    texts: list[str]
    rounds: int

    def both(self, model: str, *flags: str) -> list[Contender]:
        """Each has its own cache, so that neither runs an engine that the other compiled."""
        folder, flags = fetched(model), ("--server", self.server, *flags)
        return [
            contenders.ours(
                name,
                folder,
                *flags,
                program=_program_in(source),
                PYTHONPATH=str(source),
                SAGEMAKER_HF_CACHE=str(self.scratch / name),
            )
            for name, source in self.sources.items()
        ]

    def race(
        self,
        title: str,
        servers: list[Running],
        batches: Iterator[list[Any]],
        clients: int,
        read: Callable[[bytes], Any] = json.loads,
    ) -> float:
        """Print both servers' figures, and give the median of the rounds' ratios of requests per second."""
        busy, alone = ({server.contender.name: [] for server in servers} for _ in range(2))
        warm_up = next(batches)[:clients]
        for server in servers:
            send(server, warm_up, clients)
        for number in range(self.rounds):
            requests = next(batches)
            few = next(batches)[: max(1, len(requests) // 16)]
            for server in reversed(servers) if number % 2 else servers:
                busy[server.contender.name].append(send(server, requests, clients))
                alone[server.contender.name].append(send(server, few, 1).milliseconds())
        ratios = [now.per_second / earlier.per_second for earlier, now in zip(*busy.values(), strict=True)]
        same, _ = summary(*([read(reply.body) for reply in runs[-1].replies] for runs in busy.values()))
        rows = [
            [name, f"{median(run.per_second for run in runs):.2f}", f"{median(alone[name]):.1f}"]
            for name, runs in busy.items()
        ]
        figures = (
            f"{median(ratios):.2f}x (rounds of {min(ratios):.2f} to {max(ratios):.2f}), {same:.0%} the same answers"
        )
        print_table(f"{title}: {figures}", ["Commit", f"Requests/s, {clients} clients", "Median ms, 1 client"], rows)
        return median(ratios)

    def race_on_texts(self, title: str, entrants: list[Contender], count: int, clients: int = CLIENTS) -> float:
        requests = [{"inputs": text} for text in self.texts[:count]]
        with all_started(entrants, requests[0]) as servers:
            return self.race(title, servers, repeat(requests), clients)


def classifier(comparison: Comparison) -> Iterator[float]:
    yield comparison.race_on_texts("Sentiment", comparison.both(SENTIMENT), 256)


def script(comparison: Comparison) -> Iterator[float]:
    code = "--code", str(contenders.ROOT / "benchmarks/mean-pooling")
    for flags in ((), ("--batch-hooks",)):
        title = " ".join(["The mean-pooling script", *flags])
        yield comparison.race_on_texts(title, comparison.both(MINILM, *code, *flags), 384)


def translation(comparison: Comparison) -> Iterator[float]:
    entrants = comparison.both(TRANSLATION, "--task", "translation_en_to_de")
    yield comparison.race_on_texts("Translation", entrants, _GENERATING_CLIENTS, _GENERATING_CLIENTS)


def chat(comparison: Comparison) -> Iterator[float]:
    entrants = [replace(one, path="/v1/chat/completions") for one in comparison.both(CHAT, "--precision", "fp32")]
    options = {"model": "model", "temperature": 0, "max_tokens": _NEW_TOKENS}
    chats = (
        {"messages": [{"role": "user", "content": f"Write a long reply to this review: {text}"}], **options}
        for text in cycle(comparison.texts)
    )

    def batches(**fields: Any) -> Iterator[list[Any]]:
        """New prompts each time, as a commit that has prefix caching on would not read a repeated one."""
        while True:
            yield [one | fields for one in islice(chats, _GENERATING_CLIENTS)]

    with all_started(entrants, next(chats)) as servers:
        yield comparison.race("Chat, whole", servers, batches(), _GENERATING_CLIENTS, _whole_text)
        yield comparison.race("Chat, streamed", servers, batches(stream=True), _GENERATING_CLIENTS, _streamed_text)


def _whole_text(body: bytes) -> str:
    return json.loads(body)["choices"][0]["message"]["content"]


def _streamed_text(body: bytes) -> str:
    *chunks, last = (line.removeprefix(b"data:").strip() for line in body.splitlines() if line.startswith(b"data:"))
    if last != b"[DONE]":  # its status was sent before it failed
        sys.exit(f"A stream ended with {last!r}")
    return "".join(json.loads(chunk)["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def fairness(comparison: Comparison) -> Iterator[float]:
    """Gives no ratio: its waits vary too much to pass or fail by."""
    with all_started(comparison.both(SENTIMENT), {"inputs": comparison.texts[0]}) as servers:
        rows = [
            [one.contender.name, *uvloop.run(_beside_a_large_request(one.url, comparison.texts))] for one in servers
        ]
    header = ["Commit", "Median s", "Slowest s", "After the large one's caller left, s"]
    print_table(f"One text beside {_LARGE_TEXTS}", header, rows)
    return iter(())


async def _beside_a_large_request(url: str, texts: list[str]) -> list[str]:
    """The waits of small requests beside a large one, and of one after its caller has left."""

    async def seconds(some: str | list[str]) -> float:
        (reply,) = (await measure(url, [json.dumps({"inputs": some}).encode()], contenders.JSON, 1)).replies
        assert reply.status == 200, reply
        return reply.seconds

    large, waits = asyncio.create_task(seconds(list(islice(cycle(texts), _LARGE_TEXTS)))), []
    for text in texts[:_SMALL_REQUESTS]:
        await asyncio.sleep(0.3)
        if not large.done():
            waits.append(await seconds(text))
    large.cancel()
    await asyncio.sleep(1)
    return [f"{value:.2f}" for value in (median(waits), max(waits), await seconds(texts[0]))]


PARTS = {part.__name__: part for part in (classifier, fairness, script, translation, chat)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("texts", type=Path, help=read_texts.__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--server", choices=["native", "mms"], default="native")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(
            ["git", "archive", arguments.commit, "src", "pyproject.toml"], cwd=contenders.ROOT
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sources = {"earlier": Path(folder, "src"), "now": contenders.ROOT / "src"}
        comparison = Comparison(sources, Path(folder), arguments.server, read_texts(arguments.texts), arguments.rounds)
        ratios = [ratio for name in arguments.only or PARTS for ratio in PARTS[name](comparison)]
    sys.exit(any(ratio < _MIN_RATIO for ratio in ratios))


if __name__ == "__main__":
    main()
