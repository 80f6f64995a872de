"""LitServe and Triton as contenders, each in its own environment and at its best setting."""

import json
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import contenders
from benchmarks.contenders import Contender
from benchmarks.race import send
from sagemaker_hf_inference.core import hardware

_HERE = Path(__file__).parent


def export(model: Path, folder: Path) -> Path:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    network, tokenizer = AutoModelForSequenceClassification.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    network.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    example = tokenizer(["A text.", "A longer text than that."], padding=True, return_tensors="pt")
    inputs = {name: example[name] for name in ("input_ids", "attention_mask")}
    axes = {name: {0: "rows", 1: "tokens"} for name in inputs}
    torch.onnx.export(network, (), folder / "model.onnx", kwargs=inputs, dynamic_shapes=axes, verbose=False)
    return folder


def _command(python: str, script: str, folder: Path, workers: int, batch: int) -> Callable[[int, Path], list[str]]:
    setting = [str(workers), str(hardware.cpu_count() // workers), str(batch)]
    return lambda port, _: [python, str(_HERE / script), str(folder), str(port), *setting]


def litserve(folder: Path, workers: int, batch: int) -> Contender:
    python = contenders.environment("litserve", "litserve==0.2.19", "onnxruntime", "tokenizers<0.23")
    command = _command(python, "on_litserve.py", folder, workers, batch)
    return Contender(f"LitServe, {workers} workers, batch {batch}", command, path="/predict")


def triton(folder: Path, workers: int, batch: int) -> Contender:
    python = contenders.environment("triton", "nvidia-pytriton==0.7.0", "onnxruntime", "tokenizers<0.23")
    return Contender(
        f"PyTriton, {workers} instances, batch {batch}",
        _command(python, "on_triton.py", folder, workers, batch),
        {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")},
        "/v2/models/model/infer",
        lambda request: {
            "inputs": [{"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": [request["inputs"]]}]
        },
        lambda answer: json.loads(answer["outputs"][0]["data"][0]),
    )


def tuned(peer: Callable[[Path, int, int], Contender], folder: Path, requests: list[Any], clients: int) -> Contender:
    def speed(contender: Contender) -> float:
        with contenders.started(contender, requests[0]) as server:
            per_second = max(send(server, requests[:160], clients).per_second for _ in range(2))
        print(f"{contender.name}: {per_second:.0f} requests/s", file=sys.stderr)
        return per_second

    cpus = hardware.cpu_count()
    return max((peer(folder, *setting) for setting in [(cpus, 2), (cpus, 4), (cpus, 8), (1, 4), (1, 16)]), key=speed)
