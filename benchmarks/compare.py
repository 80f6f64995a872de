"""Send a text file's lines over HTTP to us and to the incumbent, in one run."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from benchmarks import contenders
from benchmarks.race import likeness, print_table, race
from sagemaker_hf_inference import hardware
from sagemaker_hf_inference.models import hub
from sagemaker_hf_inference.settings import Settings

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CLIENTS = 32


def read_texts(path: Path) -> list[str]:
    """One text on each line; of a line with tabs, its longest cell."""
    return [max(line.split("\t"), key=len) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help=read_texts.__doc__)
    requests = [{"inputs": text} for text in read_texts(parser.parse_args().texts)]
    model = hub.download(SENTIMENT, Settings())
    entrants = [contenders.incumbent(model, hardware.cpu_count(), 1), contenders.ours("native, fp32", model)]
    with ExitStack() as stack:
        results = race(
            [stack.enter_context(contenders.started(one, requests[0])) for one in entrants], requests, CLIENTS
        )
    baseline = results[entrants[0].name]
    rows = []
    for name, result in results.items():
        same, drift = likeness(result.answers, baseline.answers)
        rows.append(
            [
                name,
                f"{result.per_second:.1f}",
                f"{result.per_second / baseline.per_second:.2f}x",
                f"{same:.1%}",
                f"{drift:.1g}",
            ]
        )
    print_table(
        f"{len(requests)} texts, {CLIENTS} clients", ["Server", "Requests/s", "Ratio", "Same label", "Drift"], rows
    )


if __name__ == "__main__":
    main()
