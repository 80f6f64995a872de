"""Many adapters on DistilBERT: against the base alone, and against a peft script on AWS's toolkit."""

import argparse
import random
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.compare import CLIENTS, SENTIMENT, all_started, fetched, read_texts, with_script
from benchmarks.contenders import Contender, incumbent, ours
from benchmarks.race import print_table, race, send, summary
from sagemaker_hf_inference.core import hardware

_FEW, _MANY, _RANK = 100, 1000, 8
_REQUESTS, _ROUNDS = 218, 5


def write_adapters(base: Path, folder: Path, count: int) -> None:
    """Each has its own head, as peft saves one for a classifier. Random weights cost what trained ones do."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=_RANK, target_modules=["q_lin", "v_lin"])
    model = peft.get_peft_model(transformers.AutoModelForSequenceClassification.from_pretrained(base), config)
    starts = {weight: weight.detach().clone() for weight in model.parameters() if weight.requires_grad}
    for number in range(count):
        for weight, start in starts.items():
            weight.data = start + 0.02 * torch.randn_like(start)
        model.save_pretrained(folder / str(number), save_embedding_layers=False)


def with_adapters(model: Path, adapters: Path, count: int, scratch: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for file in model.iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "adapters").mkdir()
    for name in map(str, range(count)):
        (folder / "adapters" / name).symlink_to(adapters / name)
    return folder


def picking(contender: Contender, count: int, *, is_repeated: bool = True) -> Contender:
    """Its clients pick one of so many adapters at random: the same in each round, or else anew."""
    dice = random.Random(0)

    def to_body(request: dict[str, Any]) -> dict[str, Any]:
        number = (random.Random(request["inputs"]) if is_repeated else dice).randrange(count)
        return request | {"parameters": {"adapter_id": str(number)}}

    return replace(contender, to_body=to_body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help=read_texts.__doc__)
    texts = read_texts(parser.parse_args().texts)
    requests = [{"inputs": text} for text in texts[:: max(1, len(texts) // _REQUESTS)][:_REQUESTS]]
    with tempfile.TemporaryDirectory() as name:
        base, scratch, cores = fetched(SENTIMENT), Path(name), hardware.cpu_count()
        write_adapters(base, scratch / "all", _MANY)
        few, many = (with_adapters(base, scratch / "all", count, scratch) for count in (_FEW, _MANY))
        scripted = with_script(few, "set-adapter", scratch)
        entrants = [
            picking(incumbent(scripted, cores, 1, "peft"), _FEW),
            ours("base alone", base),
            ours(f"base, beside {_FEW} adapters", few),
            picking(ours(f"{_FEW} adapters", few), _FEW),
            picking(ours(f"{_FEW} adapters, MMS", few, "--server", "mms"), _FEW),
            picking(ours(f"{_MANY} adapters", many), _MANY, is_repeated=False),
            picking(ours(f"{_FEW} adapters, torch", few, "--engine", "torch"), _FEW),
            ours("base alone, int8", base, "--precision", "int8"),
            picking(ours(f"{_FEW} adapters, int8", few, "--precision", "int8"), _FEW),
        ]
        with all_started(entrants, requests[0]) as servers:
            send(servers[-1], requests, CLIENTS)  # int8 checks each adapter at its first use
            results = race(servers, requests, CLIENTS, _ROUNDS)
            toolkit, alone = list(results.values())[:2]
            rows = []
            for server, result in zip(servers, results.values(), strict=True):
                same, drift = summary(result.answers, toolkit.answers)
                is_comparable = server.contender.name.startswith(f"{_FEW} adapters")
                rates = [
                    f"{result.per_second:.1f}",
                    *(f"{result.per_second / one.per_second:.2f}x" for one in (alone, toolkit)),
                ]
                agreement = f"{same:.1%}, {drift:.1g}" if is_comparable else ""
                rows.append([server.contender.name, *rates, f"{server.own_memory_mb():.0f}", agreement])
    header = ["Server", "Requests/s", "To the base", "To the toolkit", "MB", "peft's label, drift"]
    print_table(f"Adapters: {len(requests)} requests, {CLIENTS} clients", header, rows)


if __name__ == "__main__":
    main()
