"""A compiled engine on disk: its graph, what it was made from, and answers of the original to check it by."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sagemaker_hf_inference import hardware
from sagemaker_hf_inference.engines.backends.packed import PackedEngine, Packing
from sagemaker_hf_inference.engines.backends.sessions import PaddedEngine, Session
from sagemaker_hf_inference.engines.base import Arrays, Engine, Signature
from sagemaker_hf_inference.engines.checking.agreement import Agreement, compare

FORMAT = 1
GRAPH = "model.onnx"
MANIFEST = "engine.json"
_REFERENCE = "reference.npz"
# They say where a model was loaded from and by what, not what it computes.
_NOT_OF_THE_MODEL = {"_name_or_path", "transformers_version", "use_cache", "dtype", "torch_dtype", "_commit_hash"}


class Manifest(msgspec.Struct):
    format: int
    runtime: str
    precision: str
    signature: Signature
    packing: Packing | None
    agreement: Agreement


def key_of(model: Any, runtime: type[Session], precision: str) -> str:
    """Names an engine by all that it depends on, so that one from other weights or versions is never found."""
    import torch

    config = {name: value for name, value in model.config.to_dict().items() if name not in _NOT_OF_THE_MODEL}
    facts = [FORMAT, type(model).__qualname__, config, runtime.name, runtime.version(), precision]
    if precision == "int8":
        facts.append(hardware.has_exact_int8())
    digest = hashlib.sha256(json.dumps(facts, default=str, skipkeys=True).encode())
    for name, tensor in model.state_dict().items():
        digest.update(f"{name} {tuple(tensor.shape)}".encode())
        digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return f"{runtime.name}-{precision}-{digest.hexdigest()[:32]}"


def open_engine(runtime: type[Session], folder: Path, manifest: Manifest, threads: int) -> Engine:
    return engine_on(runtime(folder / GRAPH, manifest.precision, threads), manifest)


def engine_on(session: Session, manifest: Manifest) -> Engine:
    if manifest.packing:
        return PackedEngine(session, manifest.signature, manifest.packing)
    return PaddedEngine(session, manifest.signature)


def save(folder: Path, manifest: Manifest, rows: Sequence[Arrays], answers: Sequence[Arrays]) -> None:
    arrays: dict[str, Any] = {
        f"{side}.{index}.{name}": values
        for side, items in (("in", rows), ("out", answers))
        for index, item in enumerate(items)
        for name, values in item.items()
    }
    np.savez(folder / _REFERENCE, **arrays)
    (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))


def load(runtime: type[Session], folder: Path, threads: int) -> tuple[Engine, Manifest]:
    """Open an engine, and see that on this machine it still gives the original's answers."""
    manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest)
    engine = open_engine(runtime, folder, manifest, threads)
    sides: dict[str, dict[str, Arrays]] = {"in": {}, "out": {}}
    with np.load(folder / _REFERENCE, allow_pickle=False) as arrays:
        for key, values in arrays.items():
            side, index, name = key.split(".", 2)
            sides[side].setdefault(index, {})[name] = values
    rows, answers = list(sides["in"].values()), list(sides["out"].values())
    outputs = (
        engine.run_rows(rows) if engine.signature.batching == "any" else [engine.run_rows([row])[0] for row in rows]
    )
    agreement = compare(answers, outputs)
    if not agreement.holds_for(manifest.precision):
        raise ValueError(f"it no longer gives the original's answers: {agreement}")
    return engine, manifest
