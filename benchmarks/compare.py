"""Compare us with AWS's toolkit, LitServe and Triton over HTTP, in one run. Nothing else should be running."""

import argparse
import json
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks import contenders, peers
from benchmarks.contenders import Contender, Running, incumbent, ours
from benchmarks.race import ROUNDS, print_table, race, send, summary
from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.backends.onnx import OnnxRuntimeSession
from sagemaker_hf_inference.engines.compile.graphs.builder import GraphBuilder
from sagemaker_hf_inference.models import hub

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM, MPNET = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"
CLIENTS = 32
PARTS = ("classifier", "scripts", "int8", "tasks", "costs")


def read_texts(path: Path) -> list[str]:
    """One text on each line; of a line with tabs, its longest cell."""
    return [max(line.split("\t"), key=len) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]


def fetched(model_id: str) -> Path:
    return hub.download(model_id, Settings())


def incumbents(model: Path, **environ: str) -> list[Contender]:
    """Its default, with a worker on each core, and one worker with all of them."""
    return [incumbent(model, hardware.cpu_count(), 1, **environ), incumbent(model, 1, hardware.cpu_count(), **environ)]


@contextmanager
def all_started(entrants: Sequence[Contender], request: Any) -> Iterator[list[Running]]:
    with ExitStack() as stack:
        yield [stack.enter_context(contenders.started(one, request)) for one in entrants]


def saturation(title: str, servers: list[Running], requests: list[Any], clients: int, baselines: int = 2) -> None:
    """The best of the first servers is the baseline. Those are usually the incumbent's two."""
    results = race(servers, requests, clients)
    baseline = max(list(results.values())[:baselines], key=lambda result: result.per_second)
    rows = []
    for name, result in results.items():
        same, drift = summary(result.answers, baseline.answers)
        ratio = result.per_second / baseline.per_second
        rows.append([name, f"{result.per_second:.1f}", f"{ratio:.2f}x", f"{same:.1%}", f"{drift:.1g}"])
    header = ["Server", "Requests/s", "Ratio", "Same answer", "Drift"]
    print_table(f"{title}: {len(requests)} requests, {clients} clients", header, rows)


def classifier(requests: list[Any], scratch: Path) -> None:
    model = fetched(SENTIMENT)
    exported = peers.export(model, scratch / "exported")
    entrants = [
        *incumbents(model),
        *(peers.tuned(peer, exported, requests, CLIENTS) for peer in (peers.litserve, peers.triton)),
        ours("MMS, fp32", model, "--server", "mms"),
        *(ours(f"native, {precision}", model, "--precision", precision) for precision in ("fp32", "half", "int8")),
    ]
    with all_started(entrants, requests[0]) as servers:
        saturation("Sentiment", servers, requests, CLIENTS)
        times = {name: result.milliseconds for name, result in race(servers, requests[:100], 1).items()}
        best = min(list(times.values())[:2])
        rows = [[name, f"{ms:.1f}", f"{best / ms:.2f}x"] for name, ms in times.items()]
        print_table("Sentiment: 1 client", ["Server", "Median ms", "Lower by"], rows)

        chosen, rows = [servers[1], *servers[-3:]], []
        for tokens in (8, 16, 32, 64, 128, 256, 512):
            results = race(chosen, [{"inputs": "word " * (tokens - 2)}] * 5, 1)
            rows.append([tokens, *(f"{result.milliseconds:.1f}" for result in results.values())])
        print_table("Median ms by length", ["Tokens", *(server.contender.name for server in chosen)], rows)
        arithmetic(servers[-3], requests, model)


def arithmetic(server: Running, requests: list[Any], model: Path) -> None:
    """How much of the machine's matrix-multiply rate reaches the callers."""
    from transformers import AutoConfig, AutoTokenizer

    config, texts = AutoConfig.from_pretrained(model), [request["inputs"] for request in requests]
    tokens = np.mean([len(ids) for ids in AutoTokenizer.from_pretrained(model)(texts)["input_ids"]])
    layer = 2 * (4 * config.dim**2 + 2 * config.dim * config.hidden_dim)
    # The last layer computes keys and values for every token, and the rest for the first alone.
    work = tokens * layer * (config.n_layers - 1) + layer + (tokens - 1) * 4 * config.dim**2
    peaks, served = [], []
    for _ in range(ROUNDS):
        peaks.append(matrix_rate(config.dim, config.hidden_dim))
        served.append(work * send(server, requests, CLIENTS).per_second / 1e9)
    print(f"\nfp32 GFLOP/s: {median(served):.0f} served, {median(peaks):.0f} in a bare matrix product")


def matrix_rate(width: int, outputs: int) -> float:
    """GFLOP/s of nothing but one large product, in the runtime that we serve with; NumPy's is slower."""
    with tempfile.TemporaryDirectory() as scratch:
        graph, rows = GraphBuilder(Path(scratch, "product.onnx")), {"x": np.ones((2048, width), np.float32)}
        weights = graph.constant(np.ones((width, outputs), np.float32))
        graph.output("y", graph.op("MatMul", graph.input("x", ["rows", width], is_float=True), weights))
        graph.save()
        session = OnnxRuntimeSession(Path(scratch, "product.onnx"), "fp32", hardware.cpu_count())
        seconds = median(timeit.repeat(lambda: session.run(rows, ["y"]), number=1, repeat=50))
    return 2 * rows["x"].size * outputs / seconds / 1e9


def compare(title: str, entrants: list[Contender], asked: list[Any], clients: int = CLIENTS) -> None:
    with all_started(entrants, asked[0]) as servers:
        saturation(title, servers, asked, clients)


def with_script(model: Path, script: str, scratch: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for file in model.iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "code").symlink_to(contenders.ROOT / "benchmarks" / script)
    return folder


def scripts(requests: list[Any], scratch: Path) -> None:
    """The toolkit and we run the same script; beside them, we serve the same model with none."""
    for model_id, script in ((MINILM, "mean-pooling"), (SENTIMENT, "pipeline-call")):
        scripted = with_script(model := fetched(model_id), script, scratch)
        entrants = incumbents(scripted)
        for server in ("native", "mms"):
            entrants += [
                ours(f"{server}, the script", scripted, "--server", server),
                ours(f"{server}, with --batch-hooks", scripted, "--server", server, "--batch-hooks"),
                ours(f"{server}, no script", model, "--server", server),
            ]
        compare(f"{model_id} through {script}", entrants, requests)

    scripted = with_script(fetched(MINILM), "mean-pooling", scratch)
    padded = [request | {"padding": "max_length"} for request in requests[:96]]
    compare(f"{MINILM}, padded to 512 tokens", [*incumbents(scripted), ours("native, the script", scripted)], padded)

    scripted = with_script(model := fetched(MPNET), "mean-pooling", scratch)
    unscripted = [ours(f"{server}, no script", model, "--server", server) for server in ("native", "mms")]
    compare(f"{MPNET}; the toolkit through mean-pooling", [*incumbents(scripted), *unscripted], requests[:400])


def int8(requests: list[Any]) -> None:
    entrants = [ours(precision, fetched(SENTIMENT), "--precision", precision) for precision in ("fp32", "int8")]
    with all_started(entrants, requests[0]) as servers:
        saturation("Sentiment by precision", servers, requests, CLIENTS, baselines=1)


def tasks(requests: list[Any], questions: Path | None) -> None:
    model, task = fetched("facebook/bart-large-mnli"), {"HF_TASK": "zero-shot-classification"}
    asked = [
        request | {"parameters": {"candidate_labels": ["praise", "complaint", "plot"]}} for request in requests[:16]
    ]
    compare("Zero-shot", [*incumbents(model, **task), ours("native, fp32", model, **task)], asked, 8)

    if questions:
        model, rows = fetched("distilbert/distilbert-base-cased-distilled-squad"), questions.read_text().splitlines()
        asked = [{"inputs": {name: json.loads(row)[name] for name in ("question", "context")}} for row in rows]
        compare("Question answering", [*incumbents(model), ours("native, fp32", model)], asked)


def costs(requests: list[Any], scratch: Path) -> None:
    model, optimized = fetched(SENTIMENT), scratch / "optimized"
    subprocess.run([contenders.PROGRAM, "optimize", model, "--output", optimized], check=True, stdout=sys.stderr)
    entrants = [
        incumbents(model)[0],
        ours("native, optimized", optimized),
        ours("MMS, optimized", optimized, "--server", "mms"),
    ]
    rows = []
    for entrant in entrants:
        starts, memories = [], []
        for _ in range(ROUNDS):
            with contenders.started(entrant, requests[0]) as server:
                send(server, requests[:128], CLIENTS)
                starts.append(server.first_answer_seconds)
                memories.append(server.memory_mb())
        rows.append([entrant.name, f"{median(starts):.1f}", f"{median(memories):.0f}"])
    print_table("Start and memory", ["Server", "First answer, s", "PSS after load, MB"], rows)

    texts = [requests[number % len(requests)]["inputs"] for number in range(1000)]
    with contenders.started(ours("native, int8", model, "--precision", "int8"), requests[0]) as server:
        pairs = [[send(server, [{"inputs": texts * n}], 1).seconds for n in (1, 10)] for _ in range(ROUNDS)]
    small, large = map(median, zip(*pairs, strict=True))
    print(
        f"\nOne request at int8: {small:.1f} s for 1,000 rows, {large:.1f} s for 10,000, which is {large / small:.1f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help=read_texts.__doc__)
    parser.add_argument("--questions", type=Path, help="JSON Lines, each with a question and a context")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    requests = [{"inputs": text} for text in read_texts(arguments.texts)]
    with tempfile.TemporaryDirectory() as scratch:
        if "classifier" in arguments.only:
            classifier(requests, Path(scratch))
        if "scripts" in arguments.only:
            scripts(requests, Path(scratch))
        if "int8" in arguments.only:
            int8(requests)
        if "tasks" in arguments.only:
            tasks(requests, arguments.questions)
        if "costs" in arguments.only:
            costs(requests, Path(scratch))


if __name__ == "__main__":
    main()
