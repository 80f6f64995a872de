"""LitServe, Triton and Infinity as contenders, each in its own environment and at its best setting."""

import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import contenders
from benchmarks.contenders import Contender
from benchmarks.race import send
from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.models.files import read_json

_HERE = Path(__file__).parent
# What each of Infinity's engines needs. BetterTransformer, which speeds up torch, went with Optimum 2.
_INFINITY = {
    "torch": ["infinity-emb[torch]", "optimum<2", "transformers==4.48.*"],
    "ctranslate2": ["infinity-emb[ct2]", "transformers==4.57.*"],
    "onnx": ["optimum-onnx", "onnxruntime"],
    "openvino": ["optimum-onnx", "onnxruntime-openvino"],
}
_CTRANSLATE2_EMBEDS = ("bert", "distilbert", "roberta", "xlm-roberta")
# Infinity's path, and its bodies from ours and back, for embedding and for reranking.
_ROUTES = [
    ("/embeddings", lambda one: {"input": one["inputs"]}, lambda one: {"embeddings": one["data"][0]["embedding"]}),
    (
        "/rerank",
        lambda one: {"query": one["query"], "documents": one["texts"]},
        lambda one: {str(result["index"]): result["relevance_score"] for result in one["results"]},
    ),
]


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
    cpus = hardware.cpu_count()
    settings = [peer(folder, *setting) for setting in [(cpus, 2), (cpus, 4), (cpus, 8), (1, 4), (1, 16)]]
    return max(settings, key=lambda contender: _speed(contender, requests, clients))


def infinity(model: Path, folder: Path, requests: list[Any], clients: int) -> Contender:
    """Infinity in fp32, on its fastest engine, and then with that one's best batch size. `folder` is made for it."""
    reranks = "query" in requests[0]
    pythons = {
        name: contenders.environment(f"infinity-{name}", "infinity-emb[server]==0.0.78", *more)
        for name, more in _INFINITY.items()
    }
    environ = dict.fromkeys(["DO_NOT_TRACK", "ORT_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"], "1")
    environ |= {"HF_HOME": str(folder / "cache"), "OMP_NUM_THREADS": str(hardware.cpu_count())}
    task = "text-classification" if reranks else "feature-extraction"
    export = [pythons["onnx"], _HERE / "export_for_optimum.py", model, folder, task]
    subprocess.run(export, env=os.environ | environ, check=True, capture_output=True)

    def contender(runtime: str, batch: int) -> Contender:
        # From inside the folder, as Optimum does not find the graph by the full path that Infinity would give it.
        inside = folder / ("fused" if runtime == "onnx" else "plain")
        program = ["env", "-C", str(inside), str(Path(pythons[runtime]).with_name("infinity_emb")), "v2"]
        program += ["--model-id", ".", "--served-model-name", "model", "--pooling-method", "mean"]
        program += ["--engine", "optimum" if runtime in ("onnx", "openvino") else runtime, "--batch-size", str(batch)]
        program += ["--dtype", "float32", "--device", "cpu", "--no-model-warmup", "--log-level", "warning"]
        name, address = f"Infinity, {runtime}, batch {batch}", ["--host", "127.0.0.1", "--port"]
        return Contender(name, lambda port, _: [*program, *address, str(port)], environ, *_ROUTES[reranks])

    converts = not reranks and read_json(model / "config.json")["model_type"] in _CTRANSLATE2_EMBEDS
    runtimes = [name for name in pythons if converts or name != "ctranslate2"]
    first, *others = (2, 1, 8) if reranks else (8, 4, 16)
    speeds = {(runtime, first): _speed(contender(runtime, first), requests, clients) for runtime in runtimes}
    runtime, _ = max(speeds, key=speeds.__getitem__)
    speeds |= {(runtime, batch): _speed(contender(runtime, batch), requests, clients) for batch in others}
    while (batch := max(speeds, key=speeds.__getitem__)[1]) == max(size for _, size in speeds) < clients:
        speeds[runtime, 2 * batch] = _speed(contender(runtime, 2 * batch), requests, clients)
    return contender(*max(speeds, key=speeds.__getitem__))


def _speed(contender: Contender, requests: list[Any], clients: int) -> float:
    with contenders.started(contender, requests[0]) as server:
        per_second = max(send(server, requests, clients).per_second for _ in range(2))
    print(f"{contender.name}: {per_second:.1f} requests/s", file=sys.stderr)
    return per_second
