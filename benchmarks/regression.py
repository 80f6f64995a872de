"""Compare this checkout with an earlier commit, in turns in one run. Nothing else should be running."""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import uvloop

from benchmarks import contenders
from benchmarks.compare import CLIENTS, SENTIMENT, all_started, fetched, read_texts
from benchmarks.race import print_table, race
from sagemaker_hf_inference.tools.bench import measure

PARTS = ("classifier", "fairness", "translation")
_TRANSLATION = "google-t5/t5-small"
_MIN_RATIO = 0.95
_LARGE_TEXTS, _SMALL_REQUESTS = 20_000, 20


def both(earlier: Path, model: str, *flags: str) -> list[contenders.Contender]:
    folder = fetched(model)
    return [contenders.ours("earlier", folder, *flags, PYTHONPATH=str(earlier)), contenders.ours("now", folder, *flags)]


def rate(title: str, entrants: list[contenders.Contender], texts: list[str], clients: int, rounds: int) -> float:
    requests = [{"inputs": text} for text in texts]
    with all_started(entrants, requests[0]) as servers:
        busy, alone = race(servers, requests, clients, rounds), race(servers, requests[: len(requests) // 10], 1)
    ratio = busy["now"].per_second / busy["earlier"].per_second
    rows = [[name, f"{busy[name].per_second:.2f}", f"{alone[name].milliseconds:.0f}"] for name in busy]
    print_table(f"{title}: {ratio:.2f}x", ["Commit", f"Requests/s, {clients} clients", "Median ms, 1 client"], rows)
    return ratio


async def beside_a_large_request(url: str, texts: list[str]) -> list[str]:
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


def fairness(title: str, entrants: list[contenders.Contender], texts: list[str]) -> None:
    with all_started(entrants, {"inputs": texts[0]}) as servers:
        rows = [[one.contender.name, *uvloop.run(beside_a_large_request(one.url, texts))] for one in servers]
    print_table(title, ["Commit", "Median s", "Slowest s", "After the large one's caller left, s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("texts", type=Path, help="one on each line")
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--server", choices=["native", "mms"], default="native")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    texts, parts, server = read_texts(arguments.texts), arguments.only or PARTS, ("--server", arguments.server)
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", arguments.commit, "src"], cwd=contenders.ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        earlier = Path(folder, "src")
        if "classifier" in parts:
            ratios.append(rate("Sentiment", both(earlier, SENTIMENT, *server), texts, CLIENTS, arguments.rounds))
        if "fairness" in parts:
            fairness(f"One text beside {_LARGE_TEXTS}", both(earlier, SENTIMENT, *server), texts)
        if "translation" in parts:
            entrants = both(earlier, _TRANSLATION, *server, "--task", "translation_en_to_de")
            ratios.append(rate("Translation", entrants, texts[:32], 16, 3))
    sys.exit(any(ratio < _MIN_RATIO for ratio in ratios))


if __name__ == "__main__":
    main()
