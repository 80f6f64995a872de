"""Compare us with AWS's toolkit and other servers over HTTP, in one run. Nothing else should be running."""

import argparse
import compileall
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import arithmetic, contenders, peers
from benchmarks.contenders import Contender, Running, incumbent, ours
from benchmarks.race import print_table, race, send, summary
from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import hub

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM, MPNET = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"
CLIENTS = 32
MMS = ("--server", "mms")


@dataclass
class Run:
    requests: list[Any]  # each with a text
    questions: list[dict[str, str]]  # each with a context
    scratch: Path

    def some(self, count: int) -> list[Any]:
        """Requests from all over the file. Short rounds, taken in turn, leave less room for the machine to drift."""
        return self.requests[:: max(1, len(self.requests) // count)][:count]


def read_texts(path: Path) -> list[str]:
    """One text on each line; of a line with tabs, its longest cell."""
    return [max(line.split("\t"), key=len) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]


def fetched(model_id: str) -> Path:
    return hub.download(model_id, Settings())


def with_script(model: Path, script: str, scratch: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for file in model.iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "code").symlink_to(contenders.ROOT / "benchmarks" / script)
    return folder


def incumbents(model: Path, **environ: str) -> list[Contender]:
    """Its default, with a worker on each core, and one worker with all of them."""
    return [incumbent(model, hardware.cpu_count(), 1, **environ), incumbent(model, 1, hardware.cpu_count(), **environ)]


@contextmanager
def all_started(entrants: Sequence[Contender], request: Any) -> Iterator[list[Running]]:
    with ExitStack() as stack:
        yield [stack.enter_context(contenders.started(one, request)) for one in entrants]


def saturation(title: str, servers: list[Running], requests: list[Any], clients: int, baselines: int = 2) -> None:
    """The best of the first servers is the baseline. Those are usually the incumbent's two."""
    results = race(servers, requests, clients, 5)
    baseline = max(list(results.values())[:baselines], key=lambda result: result.per_second)
    rows = []
    for name, result in results.items():
        same, drift = summary(result.answers, baseline.answers)
        ratio = result.per_second / baseline.per_second
        rows.append([name, f"{result.per_second:.1f}", f"{ratio:.2f}x", f"{same:.1%}", f"{drift:.1g}"])
    header = ["Server", "Requests/s", "Ratio", "Same answer", "Drift"]
    print_table(f"{title}: {len(requests)} requests, {clients} clients", header, rows)


def latency(title: str, servers: list[Running], requests: list[Any]) -> None:
    times = {name: result.milliseconds for name, result in race(servers, requests, 1).items()}
    best = min(list(times.values())[:2])
    rows = [[name, f"{ms:.1f}", f"{best / ms:.2f}x"] for name, ms in times.items()]
    print_table(f"{title}: 1 client", ["Server", "Median ms", "Lower by"], rows)


def compare(
    title: str, entrants: list[Contender], asked: list[Any], clients: int = CLIENTS, baselines: int = 2
) -> None:
    with all_started(entrants, asked[0]) as servers:
        saturation(title, servers, asked, clients, baselines)


def precisions(model: Path) -> list[Contender]:
    offered = ["fp32", *(["half"] if hardware.has_bf16() else []), "int8"]
    return [ours(f"native, {precision}", model, "--precision", precision) for precision in offered]


def worker_on_each_core(model: Path, precision: str) -> Contender:
    """As the toolkit is tuned for throughput. Our default is fewer workers, which answer one client sooner."""
    flags = ("--precision", precision, "--workers", str(hardware.cpu_count()))
    return ours(f"native, {precision}, a worker on each core", model, *flags)


def classifier(run: Run) -> None:
    model, requests = fetched(SENTIMENT), run.some(218)
    exported = peers.export(model, run.scratch / "exported")
    others = incumbents(model)
    others += [peers.tuned(peer, exported, run.some(128), CLIENTS) for peer in (peers.litserve, peers.triton)]
    with all_started([*others, ours("MMS, fp32", model, *MMS), *precisions(model)], requests[0]) as servers:
        saturation("Sentiment", servers, requests, CLIENTS)
        latency("Sentiment", servers, run.some(20))
        chosen, rows = [servers[1], *servers[5:]], []
        for tokens in (8, 32, 128, 512):
            results = race(chosen, [{"inputs": "word " * (tokens - 2)}] * 3, 1)
            rows.append([tokens, *(f"{result.milliseconds:.1f}" for result in results.values())])
        print_table("Median ms by length", ["Tokens", *(server.contender.name for server in chosen)], rows)
        arithmetic.print_share(servers[5], requests, CLIENTS, model)
        labels = [race([server], run.requests, CLIENTS, 1)[server.contender.name].answers for server in servers[5:]]
        for server, answers in zip(servers[6:], labels[1:], strict=True):
            print(f"{server.contender.name}: fp32's label for {summary(answers, labels[0])[0]:.1%} of all the texts")


def scripts(run: Run) -> None:
    """The toolkit and we run the same script."""
    for model_id, script in ((MINILM, "mean-pooling"), (MINILM, "own-head"), (SENTIMENT, "pipeline-call")):
        scripted = with_script(fetched(model_id), script, run.scratch)
        entrants = [
            *incumbents(scripted),
            ours("native", scripted),
            ours("MMS", scripted, *MMS),
            ours("MMS, --batch-hooks", scripted, *MMS, "--batch-hooks"),
            ours("MMS, --engine torch", scripted, *MMS, "--engine", "torch"),
        ]
        with all_started(entrants, run.requests[0]) as servers:
            saturation(script, servers, run.some(436 if model_id == MINILM else 145), CLIENTS)
            latency(script, servers, run.some(20))
            if script == "mean-pooling":
                padded = [request | {"padding": "max_length"} for request in run.some(32)]
                saturation(f"{script}, padded to 512 tokens", servers[:4], padded, CLIENTS)


def waiting(run: Run) -> None:
    """A hook that sleeps against one that awaits. The first serves a caller for each worker, the second all."""
    folders = {script: with_script(fetched(MINILM), script, run.scratch) for script in ("lookup", "async-lookup")}
    for workers in dict.fromkeys([1, hardware.cpu_count()]):
        entrants = [ours(script, folder, *MMS, "--workers", str(workers)) for script, folder in folders.items()]
        with all_started(entrants, run.requests[0]) as servers:
            sleeping, awaiting = (
                race([server], run.some(count), 16, 3)[server.contender.name].per_second
                for server, count in zip(servers, (16, 160), strict=True)
            )
        print(f"\n200 ms hooks, 16 clients, {workers} workers: {sleeping:.1f}/s, and async {awaiting:.1f}/s", end="; ")
        print(f"{awaiting / sleeping:.1f}x")


def embeddings(run: Run) -> None:
    for model_id, count in ((MINILM, 436), (MPNET, 109)):
        model, requests = fetched(model_id), run.some(count)
        entrants = [
            *incumbents(with_script(model, "mean-pooling", run.scratch)),
            peers.infinity(model, run.scratch / Path(model_id).name, requests, CLIENTS),
            ours("MMS, fp32", model, *MMS),
            *precisions(model),
        ]
        compare(f"{model_id}; the toolkit through mean-pooling", entrants, requests)


def reranking(run: Run) -> None:
    """Each request has a question, and eight paragraphs."""
    model, texts = fetched("cross-encoder/ms-marco-MiniLM-L6-v2"), [one["context"] for one in run.questions]
    asked = [{"query": one["question"], "texts": texts[n::15][:8]} for n, one in enumerate(run.questions[:15])]
    entrants = [*incumbents(with_script(model, "rerank", run.scratch)), ours("native", model), ours("MMS", model, *MMS)]
    entrants = [replace(one, from_body=lambda ranks: {str(r["index"]): r["score"] for r in ranks}) for one in entrants]
    entrants.insert(2, peers.infinity(model, run.scratch / "reranker", asked[:8], 8))
    compare("Reranking; the toolkit through a script", entrants, asked, 8)


def questions(run: Run) -> None:
    model, asked = fetched("distilbert/distilbert-base-cased-distilled-squad"), [{"inputs": q} for q in run.questions]
    tuned = [worker_on_each_core(model, precision) for precision in ("fp32", "int8")]
    with all_started([*incumbents(model), *tuned, *precisions(model)], asked[0]) as servers:
        saturation("Question answering", servers, asked[::2], CLIENTS)
        for server in (servers[2], servers[4]):
            arithmetic.print_share(server, asked[::2], CLIENTS, model)


def zero_shot(run: Run) -> None:
    model, task = fetched("facebook/bart-large-mnli"), {"HF_TASK": "zero-shot-classification"}
    asked = [request | {"parameters": {"candidate_labels": ["praise", "complaint", "plot"]}} for request in run.some(8)]
    compare("Zero-shot", [*incumbents(model, **task), ours("native, fp32", model, **task)], asked, 8)


def costs(run: Run) -> None:
    model, optimized, requests = fetched(SENTIMENT), run.scratch / "optimized", run.requests
    subprocess.run([*contenders.PROGRAM, "optimize", model, "--output", optimized], check=True, stdout=sys.stderr)
    compileall.compile_dir(contenders.ROOT / "src", quiet=1)  # as installing does, and has done for the toolkit

    def start(entrant: Contender) -> tuple[float, float]:
        with contenders.started(entrant, requests[0]) as server:
            send(server, requests[:128], CLIENTS)
            return server.first_answer_seconds, server.memory_mb()

    entrants = [*incumbents(model), ours("native, optimized", optimized), ours("MMS, optimized", optimized, *MMS)]
    rounds, rows = [list(map(start, entrants)) for _ in range(3)], []
    for entrant, starts in zip(entrants, zip(*rounds, strict=True), strict=True):
        seconds, megabytes = map(median, zip(*starts, strict=True))
        rows.append([entrant.name, f"{seconds:.2f}", f"{megabytes:.0f}"])
    print_table("Start and memory", ["Server", "First answer, s", "PSS after load, MB"], rows)


def growth(run: Run) -> None:
    texts = [run.requests[number % len(run.requests)]["inputs"] for number in range(1000)]
    with contenders.started(ours("int8", fetched(SENTIMENT), "--precision", "int8"), run.requests[0]) as server:
        small, large = (send(server, [{"inputs": texts * n}], 1).seconds for n in (1, 10))
    print(f"\nOne request at int8: {small:.1f} s for 1,000 rows, {large:.1f} s for 10,000; {large / small:.1f}x")


_ALL = (scripts, waiting, embeddings, reranking, questions, costs, classifier, zero_shot, growth)
PARTS = {part.__name__: part for part in _ALL}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help=read_texts.__doc__)
    parser.add_argument("--questions", type=Path, help="JSON Lines, each with a question and a context")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    lines = arguments.questions.read_text(encoding="utf-8").splitlines() if arguments.questions else []
    asked = [{name: row[name] for name in ("question", "context")} for row in map(json.loads, lines)]
    with tempfile.TemporaryDirectory() as scratch:
        run = Run([{"inputs": text} for text in read_texts(arguments.texts)], asked, Path(scratch))
        for name in arguments.only:
            if asked or PARTS[name] not in (reranking, questions):
                PARTS[name](run)
            else:
                print(f"\n{name} needs --questions, and is left out")


if __name__ == "__main__":
    main()
