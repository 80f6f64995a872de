"""Each check starts a server, and yields a line for each thing that it has found right, and for each timing."""

import base64
import io
import json
import re
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import uvloop
from PIL import Image

from benchmarks import contenders
from benchmarks.contenders import JSON, Running
from benchmarks.gpu_check import folders
from benchmarks.gpu_check.judging import require, same_choices, same_vectors
from benchmarks.race import race, send
from sagemaker_hf_inference.tools.bench import measure

HAS_GPU = torch.cuda.is_available()
_DEVICE = "cuda" if HAS_GPU else "cpu"
_ENCODER_ENGINE = "cuda-graphs" if HAS_GPU else "torch"
_LENGTHS = [1, 5, 29, 30, 31, 62, 63, 100, 126, 127, 200, 254, 300, 510]  # on both sides of the graphs' widths
_ALL_SCORES = {"top_k": 32, "function_to_apply": "none"}


@dataclass(frozen=True)
class Timing:
    what: str
    plain: float
    ours: float
    aim: float
    is_time: bool = False

    @property
    def gain(self) -> float:
        return self.plain / self.ours if self.is_time else self.ours / self.plain


Findings = Iterator[str | Timing]


def encoder(scratch: Path) -> Findings:
    folder = folders.bert(scratch, HAS_GPU)
    texts = folders.texts(_LENGTHS + [20] * 50)
    reference = [_scores(one) for one in _on_cpu("text-classification", folder)(texts, **_ALL_SCORES)]
    for precision in ("fp32", "half"):
        with _serving(folder, {"inputs": texts[0]}, _ENCODER_ENGINE, "--precision", precision) as server:
            requests = [{"inputs": [text], "parameters": _ALL_SCORES} for text in texts]
            ways = {
                "alone": [one for (one,) in _answers(server, requests, 1)],
                "from 64 clients": [one for (one,) in _answers(server, requests, 64)],
                "in one request": _answers(server, [{"inputs": texts, "parameters": _ALL_SCORES}], 1)[0],
            }
            for way, answers in ways.items():
                figures = same_vectors(list(map(_scores, answers)), reference, is_half=precision == "half")
                yield f"{precision}, {way}: {figures}"
            if precision == "half":
                yield from _time_encoder(server, folder)


def _time_encoder(server: Running, folder: Path) -> Findings:
    texts = folders.texts([126] * (4000 if HAS_GPU else 64))
    dtype = torch.float16 if HAS_GPU else torch.float32
    pipeline = transformers.pipeline("text-classification", str(folder), device=_DEVICE, dtype=dtype)
    seconds = _median_seconds(pipeline, texts[:200])
    requests = [{"inputs": text} for text in texts]
    (alone,), (together,) = (race([server], *load).values() for load in [(requests[:200], 1), (requests, 64)])
    yield Timing("Encoder, 128 tokens, 1 client: ms", 1000 * seconds, alone.milliseconds, 3, is_time=True)
    yield Timing("Encoder, 128 tokens, 64 clients: requests/s", 1 / seconds, together.per_second, 10)


def pictures(scratch: Path) -> Findings:
    folder, draw = folders.vit(scratch, HAS_GPU), np.random.default_rng(0)
    images = [Image.fromarray(draw.integers(0, 256, (4, 4, 3), np.uint8)).resize((300, 200)) for _ in range(12)]
    reference = [_scores(one) for one in _on_cpu("image-classification", folder)(images, **_ALL_SCORES)]
    requests = [{"inputs": _as_png(image), "parameters": _ALL_SCORES} for image in images]
    with _serving(folder, requests[0], _ENCODER_ENGINE) as server:
        for clients in (1, 12):
            scores = list(map(_scores, _answers(server, requests, clients)))
            yield f"{clients} at once: {same_vectors(scores, reference)}"


def script(scratch: Path) -> Findings:
    folder, texts = folders.bert(scratch, HAS_GPU), folders.texts(_LENGTHS + [20] * 18)
    reference = [np.mean(tokens[0], axis=0) for tokens in _on_cpu("feature-extraction", folder)(texts)]
    (folder / "code").mkdir()
    shutil.copy(Path(__file__).with_name("inference.py"), folder / "code")
    requests = [{"inputs": text} for text in texts]

    def beside(server: Running, faulty: list[Any]) -> tuple[list[int], str, set[int]]:
        """The statuses of faulty requests that are sent among the others, how right those are, and who answered."""
        bodies = [json.dumps(one).encode() for one in [*requests[:8], *faulty, *requests[8:]]]
        replies = uvloop.run(measure(server.url, bodies, JSON, 32)).replies
        statuses = [replies.pop(8).status for _ in faulty]
        require(all(reply.status == 200 for reply in replies), f"others got {[reply.status for reply in replies]}")
        answers = [json.loads(reply.body) for reply in replies]
        return (
            statuses,
            same_vectors([one["vector"] for one in answers], reference),
            {one["process"] for one in answers},
        )

    with _serving(folder, requests[0], _ENCODER_ENGINE, "--batch-hooks") as server:
        _, figures, first = beside(server, [])
        yield f"overlapped: {figures}"
        statuses, figures, processes = beside(server, [{"ids": [10**6]}, {"ids": [-1]}, {"ids": [5] * 600}])
        # On a CPU the model itself refuses them, and a text that is too long is then the script's fault.
        require(statuses[:2] == [400, 400] and statuses[2] in ([400] if HAS_GPU else [400, 500]), f"got {statuses}")
        require(processes == first, "ids that the model lacks have ended the worker")
        yield f"beside ids and positions that the model lacks: {figures}"
        statuses, figures, _ = beside(server, [{"break": True}])
        require(statuses == [500], f"the request that broke the context got {statuses}")
        require(not beside(server, [])[2] & first, "the worker with the broken context still answers")
        yield f"beside a request that breaks the context: {figures}"


def decoder(scratch: Path) -> Findings:
    folder = folders.llama(scratch, HAS_GPU)
    with _serving(folder, _writing("w5", 1), "torch") as server:
        require("continuous batching failed" not in (log := server.log.read_text()), log[-1000:])
        yield _check_writing(server, folder, transformers.AutoModelForCausalLM, is_half=HAS_GPU)
        tokens, prompts = (64, folders.texts([64] * 99)) if HAS_GPU else (4, folders.texts([16] * 35))
        pipeline = transformers.pipeline("text-generation", str(folder), device=_DEVICE, dtype="auto")
        seconds = _median_seconds(lambda text: pipeline(text, do_sample=False, max_new_tokens=tokens), prompts[:3])
        # Once only, as a second round would find its prompts in the cache.
        rate = send(server, [_writing(prompt, tokens) for prompt in prompts[3:]], 32).per_second
        yield Timing("Decoder, 32 clients: tokens/s", tokens / seconds, tokens * rate, 10)


def encoder_decoder(scratch: Path) -> Findings:
    folder = folders.bart(scratch, HAS_GPU)
    with _serving(folder, _writing("w5", 1), "torch") as server:
        yield _check_writing(server, folder, transformers.AutoModelForSeq2SeqLM, is_half=False)


def _check_writing(server: Running, folder: Path, auto_class: Any, *, is_half: bool) -> str:
    prompts, tokenizer = (
        folders.texts([1, 7, 31, 32, 33, 60, 90, 120]),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    answers = _answers(server, [_writing(prompt, 12, details=True) for prompt in prompts], len(prompts))
    written = [[token["id"] for token in answer["details"]["tokens"]] for (answer,) in answers]
    sampling = [_writing(prompt, 12, do_sample=True, seed=1) for prompt in prompts[:2]]
    require(_answers(server, sampling, 1) == _answers(server, sampling, 1), "a seed gave two texts")
    model = auto_class.from_pretrained(folder, dtype=torch.float32)
    return f"8 at once: {same_choices(model, tokenizer(prompts)['input_ids'], written, is_half=is_half)}"


def _writing(prompt: str, tokens: int, **more: Any) -> dict[str, Any]:
    return {"inputs": prompt, "parameters": {"do_sample": False, "num_beams": 1, "max_new_tokens": tokens} | more}


@contextmanager
def _serving(folder: Path, request: Any, engine: str, *flags: str) -> Iterator[Running]:
    """One worker, which must have come to the engine by itself on a GPU. On a CPU it is named, to take the same way."""
    flags = ("--workers", "1", *flags, *(() if HAS_GPU else ("--engine", engine)))
    contender = contenders.ours("The server", folder, *flags, SAGEMAKER_HF_CPU_FALLBACK=str(not HAS_GPU))
    with contenders.started(contender, request) as server:
        log = server.log.read_text()
        require(
            ("The workers' GPUs" in log) == HAS_GPU, f"torch and nvidia-smi differ on whether there is a GPU:\n{log}"
        )
        require(bool(re.search(rf"\bon {engine}, ", log)), f"it does not run on {engine}:\n{log}")
        yield server


def _answers(server: Running, requests: Sequence[Any], clients: int) -> list[Any]:
    return [json.loads(reply.body) for reply in send(server, requests, clients).replies]


def _on_cpu(task: str, folder: Path) -> Any:
    return transformers.pipeline(task, str(folder), device="cpu", dtype=torch.float32)


def _scores(answer: list[dict[str, Any]]) -> list[float]:
    return [one["score"] for one in sorted(answer, key=lambda one: one["label"])]


def _as_png(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _median_seconds(call: Callable[[str], object], texts: Sequence[str]) -> float:
    times = []
    for text in [texts[0], *texts]:
        began = time.perf_counter()
        call(text)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])
