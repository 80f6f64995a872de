"""The built-in tasks on an encoder."""

import base64
import io
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import peft
import torch
import transformers
from PIL import Image

from benchmarks.contenders import Running
from benchmarks.gpu_check import folders
from benchmarks.gpu_check.folders import HAS_GPU
from benchmarks.gpu_check.judging import same_vectors
from benchmarks.gpu_check.serving import (
    ALL_SCORES,
    DEVICE,
    ENCODER_ENGINE,
    LENGTHS,
    Findings,
    Timing,
    answers,
    median_seconds,
    on_cpu,
    scores,
    serving,
)
from benchmarks.race import race
from sagemaker_hf_inference.engines.checking.samples import built_in_texts

_TRAINED = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_TIMED = 4096 if HAS_GPU else 64  # requests
_CLIENTS = 64


def half(scratch: Path) -> Findings:
    return _classifier(folders.bert(scratch), "half")


def fp32(scratch: Path) -> Findings:
    return _classifier(folders.bert(scratch), "fp32")


def _classifier(folder: Path, precision: str) -> Findings:
    texts = folders.texts(LENGTHS + [20] * 50)
    with serving(folder, {"inputs": texts[0]}, ENCODER_ENGINE, "--precision", precision) as server:
        reference = [scores(one) for one in on_cpu("text-classification", folder)(texts, **ALL_SCORES)]
        requests = [{"inputs": [text], "parameters": ALL_SCORES} for text in texts]
        ways = {
            "alone": [one for (one,) in answers(server, requests, 1)],
            "from 64 clients": [one for (one,) in answers(server, requests, 64)],
            "in one request": answers(server, [{"inputs": texts, "parameters": ALL_SCORES}], 1)[0],
        }
        for way, given in ways.items():
            yield f"{way}, {same_vectors(list(map(scores, given)), reference, is_half=precision == 'half')}"
        yield from _timings(server, folder, torch.float16 if HAS_GPU and precision == "half" else torch.float32)


def _timings(server: Running, folder: Path, dtype: torch.dtype) -> Findings:
    """Ours over HTTP, and the pipeline in this process at the same precision."""
    texts = folders.texts([126] * _TIMED)
    pipeline = transformers.pipeline("text-classification", str(folder), device=DEVICE, dtype=dtype)
    seconds = median_seconds(pipeline, texts[:200])
    batched = median_seconds(lambda some: pipeline(some, batch_size=_CLIENTS), [texts[:512]] * 3) / len(texts[:512])
    requests = [{"inputs": text} for text in texts]
    (alone,), (together,) = (race([server], *load).values() for load in [(requests[:200], 1), (requests, _CLIENTS)])
    yield Timing("128 tokens, 1 client", "ms", alone.milliseconds, 1000 * seconds, aim=3)
    yield Timing("128 tokens, 64 clients", "texts/s", together.per_second, 1 / seconds, aim=5)
    yield Timing("128 tokens, 64 clients", "texts/s", together.per_second, 1 / batched, "a pipeline on batches of 64")


def adapters(scratch: Path) -> Findings:
    folder, texts = folders.bert(scratch), folders.texts(LENGTHS + [20] * 6)
    sources = folders.loras(folder, transformers.AutoModelForSequenceClassification, "SEQ_CLS")
    flags = [f"--adapter={name}={source}" for name, source in sources.items()]
    with serving(folder, {"inputs": texts[0]}, ENCODER_ENGINE, *flags) as server:
        requests, reference = [], []
        for place, name in enumerate([None, *sources]):
            pipeline, own = on_cpu("text-classification", folder), texts[place % 2 :: 2]
            if name:
                pipeline.model = peft.PeftModel.from_pretrained(
                    pipeline.model, sources[name], torch_device="cpu"
                ).eval()
            reference += map(scores, pipeline(own, **ALL_SCORES))
            requests += [{"inputs": text, "parameters": ALL_SCORES | _choosing(name)} for text in own]
        for clients in (1, _CLIENTS):
            yield f"{clients} at once, {same_vectors(list(map(scores, answers(server, requests, clients))), reference)}"
        rates = []
        for names in (list(sources), [None]):
            timed = enumerate(folders.texts([126] * (_TIMED // 4)))
            requests = [{"inputs": text, "parameters": _choosing(names[row % len(names)])} for row, text in timed]
            rates += [one.per_second for one in race([server], requests, _CLIENTS).values()]
        yield Timing(f"{len(sources)} adapters mixed, 64 clients", "texts/s", *rates, "the base")


def _choosing(adapter: str | None) -> dict[str, Any]:
    return {"adapter_id": adapter} if adapter else {}


def pictures(scratch: Path) -> Findings:
    folder, draw = folders.vit(scratch), np.random.default_rng(0)
    images = [Image.fromarray(draw.integers(0, 256, (4, 4, 3), np.uint8)).resize((300, 200)) for _ in range(12)]
    requests = [{"inputs": _as_png(image), "parameters": ALL_SCORES} for image in images]
    with serving(folder, requests[0], ENCODER_ENGINE) as server:
        reference = [scores(one) for one in on_cpu("image-classification", folder)(images, **ALL_SCORES)]
        for clients in (1, 12):
            yield f"{clients} at once, {same_vectors(list(map(scores, answers(server, requests, clients))), reference)}"


def _as_png(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def trained(scratch: Path) -> Findings:
    """Trained weights have outliers that random ones lack, and on which half precision may fail."""
    if not isinstance(weights := huggingface_hub.try_to_load_from_cache(_TRAINED, "model.safetensors"), str):
        yield f"nothing to check, as {_TRAINED} is not in the Hub's cache"
        return
    folder, texts = Path(weights).parent, [text for text in built_in_texts(prose_only=True) if "\t" not in text]
    with serving(folder, {"inputs": texts[0]}, ENCODER_ENGINE, "--precision", "half") as server:
        reference = [scores(one) for one in on_cpu("text-classification", folder)(texts, **ALL_SCORES)]
        given = answers(server, [{"inputs": text, "parameters": ALL_SCORES} for text in texts], _CLIENTS)
        yield same_vectors(list(map(scores, given)), reference, is_half=True, tells_apart=False)
