"""Text generation."""

from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from benchmarks.contenders import Running
from benchmarks.gpu_check import folders
from benchmarks.gpu_check.folders import HAS_GPU
from benchmarks.gpu_check.judging import require, same_choices
from benchmarks.gpu_check.serving import DEVICE, Findings, Timing, answers, median_seconds, serving
from benchmarks.race import send

_LENGTHS = [1, 7, 31, 32, 33, 60, 90, 120]
_CLIENTS = 32


def decoder(scratch: Path) -> Findings:
    folder = folders.llama(scratch, is_large=HAS_GPU)
    with serving(folder, _writing("w5", 1), "torch") as server:
        yield _check_writing(server, folder, transformers.AutoModelForCausalLM, is_half=HAS_GPU)
        tokens, prompts = (64, folders.texts([64] * 99)) if HAS_GPU else (4, folders.texts([16] * 35))
        pipeline = transformers.pipeline("text-generation", str(folder), device=DEVICE, dtype="auto")
        for way, options in {"greedy": {}, "sampled": {"do_sample": True, "top_k": 50, "top_p": 0.9}}.items():
            requests = [_writing(prompt, tokens, **options) for prompt in prompts]
            seconds = median_seconds(lambda one: pipeline(one["inputs"], **one["parameters"]), requests[:3])
            alone, together = send(server, requests[:3], 1), send(server, requests[3:], _CLIENTS)
            yield Timing(f"{way}, 1 client", "tokens/s", 1000 * tokens / alone.milliseconds(), tokens / seconds)
            yield Timing(f"{way}, 32 clients", "tokens/s", tokens * together.per_second, tokens / seconds, aim=10)


def adapters(scratch: Path) -> Findings:
    folder, prompts = folders.llama(scratch, is_large=False), folders.texts(_LENGTHS)
    sources = folders.loras(folder, transformers.AutoModelForCausalLM, "CAUSAL_LM")
    flags = [f"--adapter={name}={source}" for name, source in sources.items()]
    with serving(folder, _writing("w5", 1), "torch", *flags) as server:
        requests = [_writing(prompt, 12, details=True, adapter_id=name) for prompt in prompts for name in sources]
        written, ids = _tokens(server, requests), transformers.AutoTokenizer.from_pretrained(folder)(prompts).input_ids
        require(written[:: len(sources)] != written[1 :: len(sources)], "two adapters write the same")
        for place, (name, source) in enumerate(sources.items()):
            base = transformers.AutoModelForCausalLM.from_pretrained(folder)
            model = peft.PeftModel.from_pretrained(base, source, torch_device="cpu")
            yield f"{name} among others, {same_choices(model, ids, written[place :: len(sources)], is_half=False)}"


def encoder_decoder(scratch: Path) -> Findings:
    folder = folders.bart(scratch)
    with serving(folder, _writing("w5", 1), "torch") as server:
        yield _check_writing(server, folder, transformers.AutoModelForSeq2SeqLM, is_half=False)


def _check_writing(server: Running, folder: Path, auto_class: Any, *, is_half: bool) -> str:
    prompts, tokenizer = folders.texts(_LENGTHS), transformers.AutoTokenizer.from_pretrained(folder)
    written = _tokens(server, [_writing(prompt, 12, details=True) for prompt in prompts])
    sampling = [_writing(prompt, 12, do_sample=True, seed=1) for prompt in prompts[:2]]
    require(answers(server, sampling, 1) == answers(server, sampling, 1), "a seed gave two texts")
    model = auto_class.from_pretrained(folder, dtype=torch.float32)
    return f"8 at once, {same_choices(model, tokenizer(prompts).input_ids, written, is_half=is_half)}"


def _tokens(server: Running, requests: list[Any]) -> list[list[int]]:
    given = answers(server, requests, len(requests))
    return [[token["id"] for token in answer["details"]["tokens"]] for (answer,) in given]


def _writing(prompt: str, tokens: int, **more: Any) -> dict[str, Any]:
    return {"inputs": prompt, "parameters": {"do_sample": False, "num_beams": 1, "max_new_tokens": tokens} | more}
