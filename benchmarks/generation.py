"""Compare generation and speech with AWS's toolkit and llama.cpp over HTTP, in one run. Nothing else should be running.

The toolkit needs ffmpeg for speech, and the recordings are made with espeak-ng.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import Any, Protocol

from benchmarks import contenders
from benchmarks.bare_engine import BareEngine
from benchmarks.compare import fetched, incumbents, with_script
from benchmarks.contenders import Contender, Running, ours
from benchmarks.race import ROUNDS, print_table, send
from sagemaker_hf_inference.core import hardware

CHAT, TRANSLATION, SPEECH = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "openai/whisper-base"
PARTS = ("decoder", "script", "translation", "speech")
NEW_TOKENS, PROMPT_WORDS = 48, 45
GREEDY = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
SERVERS = ("native", "mms")
_PHRASE = {"type": "string", "minLength": 3, "maxLength": 40}
_FIELDS = {
    "title": _PHRASE,
    "topic": {"enum": ["history", "science", "sport", "other"]},
    "year": {"type": "integer", "minimum": 0, "maximum": 2100},
    "keywords": {"type": "array", "items": _PHRASE, "minItems": 12},  # too many to end within NEW_TOKENS
}
SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}

Likeness = Callable[[list[str], list[str]], str]


def same_texts(texts: list[str], reference: list[str]) -> str:
    return f"{sum(map(str.__eq__, texts, reference))} of {len(reference)} texts"


def same_words(texts: list[str], reference: list[str]) -> str:
    words, expected = ([re.findall(r"[\w']+", text.lower()) for text in some] for some in (texts, reference))
    count = sum(map(len, expected))
    return f"{1 - sum(map(_edits, words, expected)) / count:.1%} of {count} words"


def _edits(one: list[str], other: list[str]) -> int:
    row = list(range(len(other) + 1))
    for word in one:
        above, row = row, [row[0] + 1]
        for index, theirs in enumerate(other):
            row.append(min(above[index] + (word != theirs), above[index + 1] + 1, row[-1] + 1))
    return row[-1]


class Entrant(Protocol):
    @property
    def name(self) -> str: ...

    def answer(self, requests: Sequence[Any], clients: int) -> tuple[float, list[str]]:
        """Requests a second, and the texts."""


@dataclass
class Served:
    """A running server, and parameters to add to each request."""

    name: str
    server: Running
    parameters: dict[str, Any] | None = None

    def answer(self, requests: Sequence[Any], clients: int) -> tuple[float, list[str]]:
        if self.parameters:
            requests = [one | {"parameters": one["parameters"] | self.parameters} for one in requests]
        measurement = send(self.server, requests, clients)
        answers = (self.server.contender.from_body(json.loads(reply.body)) for reply in measurement.replies)
        firsts = (answer[0] if isinstance(answer, list) else answer for answer in answers)
        return measurement.per_second, [next(iter(first.values())) for first in firsts]


class Field:
    """Running servers, and new requests for each round."""

    def __init__(self, stack: ExitStack, toolkits: list[Contender], others: list[Contender], requests: list[Any]):
        self._requests: Iterator[Any] = iter(requests)
        (first,) = self._take(1)
        self.toolkits, self.others = (
            [Served(one.name, stack.enter_context(contenders.started(one, first))) for one in some]
            for some in (toolkits, others)
        )

    def race(
        self,
        title: str,
        clients: int,
        each: int,
        likeness: Likeness,
        tokens: int = 0,
        more: Sequence[Entrant] = (),
        rounds: int = ROUNDS,
    ) -> None:
        """The toolkit's rate does not depend on how many wait, so it gets the first `clients` of each round."""
        warm_up, few = self._take(clients), max(clients, 2)
        toolkit = max(self.toolkits, key=lambda one: one.answer(warm_up[:4], clients)[0])
        entrants: list[Entrant] = [toolkit, *self.others, *more]
        for one in entrants[1:]:
            one.answer(warm_up, clients)
        rates, texts = ({one.name: [] for one in entrants} for _ in range(2))
        for _ in range(rounds):
            requests = self._take(each)
            for one in entrants:
                rate, written = one.answer(requests[:few] if one is toolkit else requests, clients)
                rates[one.name].append(rate * (tokens or 1))
                texts[one.name] += written[:few]
        rows = []
        for name, own in rates.items():
            rate, spread = median(own), (max(own) - min(own)) / mean(own)
            figures = f"{rate:.2f}", f"{rate / median(rates[toolkit.name]):.2f}x", f"{spread:.0%}"
            rows.append([name, *figures, likeness(texts[name], texts[toolkit.name])])
        header = ["Server", "Tokens/s" if tokens else "Requests/s", "Ratio", "Spread", "The same"]
        print_table(f"{title}: {clients} clients", header, rows)

    def _take(self, count: int) -> list[Any]:
        return [next(self._requests) for _ in range(count)]


def in_fp32(model_id: str, scratch: Path) -> Path:
    """Saved by the toolkit's own transformers, which would otherwise compute in bf16, and slowly."""
    folder, source = scratch / "fp32", fetched(model_id)
    program = (
        "import sys, transformers as t\n"
        "t.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype='float32').save_pretrained(sys.argv[2])\n"
        "t.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"
    )
    if not folder.exists():
        subprocess.run([contenders.incumbent_python(), "-c", program, source, folder], check=True)
    return folder


def llama_cpp(program: Path, model: Path, scratch: Path) -> Contender:
    file, python = scratch / "model.gguf", contenders.environment("gguf", "gguf", "safetensors")
    subprocess.run([python, contenders.ROOT / "benchmarks/peers/write_gguf.py", model, file], check=True)
    flags = ["--parallel", "16", "--ctx-size", "4096", "--threads", str(hardware.cpu_count()), "--host", "127.0.0.1"]
    return Contender(
        "llama.cpp",
        lambda port, _: [str(program), "--model", str(file), "--port", str(port), *flags],
        path="/completion",
        to_body=lambda one: {"prompt": one["inputs"], "n_predict": NEW_TOKENS, "temperature": 0, "ignore_eos": True},
        from_body=lambda answer: {"generated_text": answer["content"]},
    )


def prompts_from(paragraphs: Sequence[str]) -> list[str]:
    starts = range(0, 4 * PROMPT_WORDS, PROMPT_WORDS)
    parts = (paragraph.split()[start : start + PROMPT_WORDS] for start in starts for paragraph in paragraphs)
    return list(dict.fromkeys(" ".join(words) for words in parts if len(words) == PROMPT_WORDS))


def decoder(prompts: list[str], llama_server: Path | None, scratch: Path) -> None:
    model = in_fp32(CHAT, scratch)
    entrants = [ours(server, model, "--server", server) for server in SERVERS]
    entrants.append(ours("native, int8", model, "--precision", "int8"))
    entrants += [llama_cpp(llama_server, model, scratch)] if llama_server else []
    requests = [{"inputs": prompt, "parameters": GREEDY | {"return_full_text": False}} for prompt in prompts]
    with ExitStack() as stack:
        field = Field(stack, incumbents(model), entrants, requests)
        grammar = {"grammar": {"type": "json", "value": SCHEMA}}
        more = [Served("native, with a schema", field.others[0].server, grammar), BareEngine(model, scratch)]
        field.race(CHAT, 16, 32, same_texts, NEW_TOKENS, more, rounds=5)
        field.race(CHAT, 1, 2, same_texts, NEW_TOKENS)


def script(prompts: list[str], scratch: Path) -> None:
    model = with_script(in_fp32(CHAT, scratch), "generate-call", scratch)
    flags = [("--server", server, *more) for server in SERVERS for more in ((), ("--batch-hooks",))]
    entrants = [ours(" ".join(some[1:]), model, *some) for some in flags]
    with ExitStack() as stack:
        field = Field(stack, incumbents(model), entrants, [{"inputs": one, "parameters": GREEDY} for one in prompts])
        field.race(f"{CHAT} through generate-call", 16, 32, same_texts)


def translation(sentences: list[str]) -> None:
    model, task = fetched(TRANSLATION), {"HF_TASK": "translation_en_to_de"}
    entrants = [ours(server, model, "--server", server, **task) for server in SERVERS]
    entrants.append(ours("native, int8", model, "--precision", "int8", **task))
    requests = [{"inputs": sentence, "parameters": {"num_beams": 4}} for sentence in sentences]
    with ExitStack() as stack:
        Field(stack, incumbents(model, **task), entrants, requests).race(TRANSLATION, 16, 64, same_texts)


def speech(sentences: list[str]) -> None:
    model, task = fetched(SPEECH), {"HF_TASK": "automatic-speech-recognition"}
    entrants = [ours(server, model, "--server", server) for server in SERVERS]
    entrants.append(ours("native, int8", model, "--precision", "int8"))
    with ExitStack() as stack:
        Field(stack, incumbents(model, **task), entrants, list(map(_spoken, sentences[:60]))).race(
            SPEECH, 8, 16, same_words
        )


def _spoken(sentence: str) -> bytes:
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "160", "-w", file.name], input=sentence.encode(), check=True)
        return Path(file.name).read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paragraphs", type=Path, help='JSON Lines, each with an English "context"; at least 120')
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server, such as conda-forge's")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    paragraphs = [json.loads(line)["context"] for line in arguments.paragraphs.read_text().splitlines()]
    parts = (part for paragraph in paragraphs for part in re.split(r"(?<=[a-z]\.) (?=[A-Z])", paragraph))
    sentences = list(dict.fromkeys(part for part in parts if 8 <= len(part.split()) <= 30))
    with tempfile.TemporaryDirectory() as scratch:
        if "decoder" in arguments.only:
            decoder(prompts_from(paragraphs), arguments.llama_server, Path(scratch))
        if "script" in arguments.only:
            script(prompts_from(paragraphs), Path(scratch))
        if "translation" in arguments.only:
            translation(sentences)
        if "speech" in arguments.only:
            speech(sentences)


if __name__ == "__main__":
    main()
