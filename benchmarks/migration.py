"""Record the real toolkit's answers as SageMaker's data capture would, and run `sagemaker-hf compare` on them.

Each model must pass, and must fail by the name of one event once that event's answer is spoiled.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import uvloop

from benchmarks import contenders
from benchmarks.compare import MINILM, SENTIMENT, fetched, read_texts, with_script
from sagemaker_hf_inference.tools.bench import measure
from tests.support.captures import event, write_capture

_JSON, _CSV = "application/json", "text/csv"
# The toolkit's transformers 4 cleans up unasked, which docs/migrating.md lists as a difference.
_GREEDY = {"do_sample": False, "max_new_tokens": 12, "clean_up_tokenization_spaces": True}


def _captured(url: str, requests: list[Any], content_type: str, accept: str) -> list[dict[str, Any]]:
    bodies = [one if isinstance(one, bytes) else json.dumps(one).encode() for one in requests]
    result = uvloop.run(measure(url, bodies, {"Content-Type": content_type, "Accept": accept}, 1))
    for failure in result.failures:
        sys.exit(f"The toolkit refused a request: {failure}")
    return [event(body, reply.body, content_type, accept) for body, reply in zip(bodies, result.replies, strict=True)]


def _compare(model: Path, task: str, events: list[dict[str, Any]]) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as folder:
        command = [*contenders.PROGRAM, "compare", model, write_capture(Path(folder), events), "--task", task]
        return subprocess.run(command, capture_output=True, text=True)


def check(title: str, model: Path, task: str, requests: list[Any], tables: list[bytes]) -> bool:
    with contenders.started(contenders.incumbent(model, 1, 2, HF_TASK=task), requests[0]) as toolkit:
        events = _captured(toolkit.url, requests, _JSON, _JSON)
        events += _captured(toolkit.url, tables, _CSV, _JSON)
    whole = _compare(model, task, events)
    spoiled, other = (events[number]["captureData"]["endpointOutput"] for number in (7, 8))
    spoiled["data"] = other["data"]
    named = re.findall(r"^  (\S+) \(", (then := _compare(model, task, events)).stdout, re.MULTILINE)
    is_found = then.returncode == 1 and named == [events[7]["eventMetadata"]["eventId"]]
    print(
        f"## {title}\n{whole.stdout or whole.stderr}The spoiled event, and only that, is named: {is_found}\n",
        flush=True,
    )
    return is_found and not whole.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="a file with a text on each line")
    parser.add_argument("--count", type=int, default=200, help="of requests for each model")
    arguments = parser.parse_args()
    texts = read_texts(arguments.texts)[1 : arguments.count + 1]
    plain = [{"inputs": text} for text in texts]
    lists = [{"inputs": texts[start : start + 3], "parameters": {"top_k": 2}} for start in range(10)]
    tables = [
        f'inputs,id\n"{one}",1\n"{other}",2\n'.encode() for one, other in zip(texts[:10], texts[10:], strict=False)
    ]
    masked = [{"inputs": f"{text} it is [MASK] ."} for text in texts]
    questions = [{"inputs": {"question": "What is it like?", "context": text}} for text in texts]
    entities = [{"inputs": f"Ada Lovelace said in London: {text}"} for text in texts]
    prompts = [one | {"parameters": _GREEDY} for one in plain[:30]]
    prompts += [one | {"parameters": {"max_new_tokens": 12}} for one in plain[:10]]  # which this model samples
    with tempfile.TemporaryDirectory() as scratch:
        cases = {
            "Sentiment": (fetched(SENTIMENT), "text-classification", plain + lists, tables),
            "A script that pools": (
                with_script(fetched(MINILM), "mean-pooling", Path(scratch)),
                "feature-extraction",
                plain,
                [],
            ),
            "Fill-mask": (fetched("distilbert/distilbert-base-uncased"), "fill-mask", masked, []),
            "Questions": (
                fetched("distilbert/distilbert-base-cased-distilled-squad"),
                "question-answering",
                questions,
                [],
            ),
            "Entities": (fetched("dslim/bert-base-NER"), "token-classification", entities, []),
            "Generation": (fetched("distilbert/distilgpt2"), "text-generation", prompts, []),
        }
        results = [check(title, *case) for title, case in cases.items()]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
