"""Send requests for many adapters while those are added and removed, workers are killed and the model is reloaded.

Each answer must be peft's, for weights that its adapter's name stood for at some moment of the call.
"""

import argparse
import asyncio
import json
import math
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import uvloop

from benchmarks import contenders
from benchmarks.chaos import call_beside
from benchmarks.compare import MINILM, fetched
from benchmarks.race import summary
from sagemaker_hf_inference.core.http_connection import Connection
from sagemaker_hf_inference.engines.checking.samples import built_in_texts

_NAMES, _WEIGHTS, _TEXTS = [f"tenant-{number}" for number in range(8)], 16, 20
_CHANGE_SECONDS, _KILL_SECONDS, _KILLS_TO_A_RELOAD = 0.05, 12, 3
_CACHE_BYTES = 50_000  # a few adapters' worth, so that they keep leaving memory
_FAULTS = ("CROSSED", "LOST")


def write_models(folder: Path, texts: list[str]) -> dict[int | None, list[Any]]:
    """A small base and sets of weights for it, of several ranks, layers and labels. Gives peft's answers for each."""
    import peft
    import torch
    import transformers

    transformers.logging.set_verbosity_error()  # each new head would get a report
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, initializer_range=0.3)).save_pretrained(
        folder / "base"
    )
    (tokenizer := transformers.AutoTokenizer.from_pretrained(fetched(MINILM))).save_pretrained(folder / "base")
    answers = {}
    for number in [None, *range(_WEIGHTS)]:
        labels = {} if number is None else {"id2label": {n: f"{number}-{n}" for n in range(2 + number % 3)}}
        model = transformers.BertForSequenceClassification.from_pretrained(
            folder / "base", ignore_mismatched_sizes=True, **labels
        )
        if number is not None:
            targets = "all-linear" if number % 4 == 0 else ["query", "value"]
            config = peft.LoraConfig(
                task_type="SEQ_CLS", r=1 + number % 5, target_modules=targets, init_lora_weights=False
            )
            peft.get_peft_model(model, config).save_pretrained(folder / f"store/{number}")
            model.config.save_pretrained(folder / f"store/{number}")
        answers[number] = transformers.pipeline("text-classification", model.eval(), tokenizer=tokenizer)(
            texts, top_k=None
        )
    return answers


@dataclass
class Period:
    """In which a name may have stood for some weights, or with None for none."""

    weights: int | None
    start: float
    end: float = math.inf


class Chaos:
    def __init__(self, server: contenders.Running, texts: list[str], answers: dict[int | None, list[Any]]) -> None:
        self.outcomes: Counter[str] = Counter()
        self._server, self._texts, self._answers, self._dice = server, texts, answers, random.Random(0)
        self._periods = {name: [Period(None, 0)] for name in _NAMES}
        self._killed_at = 0.0

    async def run(self, count: int) -> Counter[str]:
        await call_beside([self._change, self._kill], self._call, count)
        return self.outcomes

    async def _call(self, numbers: Iterator[int]) -> None:
        with closing(Connection(self._server.url)) as connection:
            for number in numbers:
                name, text = self._dice.choice([None, *_NAMES]), self._dice.randrange(_TEXTS)
                in_header = {"X-Amzn-SageMaker-Adapter-Identifier": name} if name and number % 2 else {}
                body = {
                    "inputs": self._texts[text],
                    "parameters": {"top_k": None, "adapter_id": None if in_header else name},
                }
                sent = time.monotonic()
                status, reply = await connection.call(
                    "POST", "/invocations", json.dumps(body).encode(), contenders.JSON | in_header
                )
                self.outcomes[self._judge(name, text, sent, status, json.loads(reply))] += 1

    def _judge(self, name: str | None, text: int, sent: float, status: int, answer: Any) -> str:
        possible = {one.weights for one in self._periods[name] if one.end >= sent} if name else {None}
        if status == 404 and name and None in possible:
            return "404 for an adapter that was gone"
        if status != 200:  # only a request that was alone on a worker when that was killed may be lost
            return "500 by a kill" if "worker died" in str(answer) and self._killed_at > sent - 0.1 else "LOST"
        drifts = (summary([answer], [self._answers[one][text]])[1] for one in (possible - {None} if name else possible))
        return "peft's answer" if min(drifts, default=math.inf) <= 1e-3 else "CROSSED"

    async def _change(self) -> None:
        with closing(Connection(self._server.url)) as connection:
            while True:
                await asyncio.sleep(_CHANGE_SECONDS)
                last = (periods := self._periods[name := self._dice.choice(_NAMES)])[-1]
                weights = (
                    None if last.weights is not None and self._dice.random() < 0.2 else self._dice.randrange(_WEIGHTS)
                )
                periods.append(Period(weights, time.monotonic()))
                call = (
                    ("DELETE", f"/adapters/{name}")
                    if weights is None
                    else ("POST", f"/adapters?name={name}&src={weights}")
                )
                status, reply = await connection.call(*call)
                if status == 200:
                    last.end = time.monotonic()
                    self.outcomes["removed" if weights is None else "added or replaced"] += 1
                else:
                    periods.pop()
                    self.outcomes["500 by a kill" if b"worker died" in reply else "LOST"] += 1

    async def _kill(self) -> None:
        while True:
            await asyncio.sleep(_KILL_SECONDS)
            with suppress(psutil.Error, ValueError):
                workers = [one for one in self._server.process.children(recursive=True) if _has_model(one)]
                min(workers, key=psutil.Process.create_time).kill()
                self._killed_at = time.monotonic()
                self.outcomes["workers killed"] += 1
                if self.outcomes["workers killed"] % _KILLS_TO_A_RELOAD == 1:
                    self._server.process.send_signal(signal.SIGHUP)
                    self.outcomes["reloads"] += 1


def _has_model(process: psutil.Process) -> bool:
    return any(one.path.endswith("weights.bin") or "onnxruntime" in one.path for one in process.memory_maps())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", choices=["native", "mms"], default="native")
    parser.add_argument("--requests", type=int, default=20_000)
    arguments, texts = parser.parse_args(), built_in_texts(prose_only=True)[:_TEXTS]
    with tempfile.TemporaryDirectory() as name:
        answers = write_models(folder := Path(name), texts)
        flags = ["--server", arguments.server, "--workers", "2", "--model-store", str(folder / "store")]
        entrant = contenders.ours("chaos", folder / "base", *flags, SAGEMAKER_HF_ADAPTER_CACHE_BYTES=str(_CACHE_BYTES))
        with contenders.started(entrant, {"inputs": "Ready?"}) as server:
            outcomes = uvloop.run(Chaos(server, texts, answers).run(arguments.requests))
    print(*(f"{name}: {count}" for name, count in sorted(outcomes.items())), sep="\n")
    sys.exit(any(outcomes[fault] for fault in _FAULTS) or not outcomes["workers killed"])


if __name__ == "__main__":
    main()
