"""A compiled engine on disk: its graph, what it was made from, and answers of the original to check it by."""

import hashlib
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.engines.backends.eager import TorchEngine
from sagemaker_hf_inference.engines.backends.onnx import PackedEngine, Packing, PaddedEngine, Session
from sagemaker_hf_inference.engines.base import Arrays, Engine, Signature
from sagemaker_hf_inference.engines.checking.agreement import Agreement, compare

FORMAT = 1
_GRAPH_VERSION = 2  # raised when the writers improve, so that the cache does not keep what they wrote before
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


class Runtime(Protocol):
    """The class of what opens an engine's folder."""

    @property
    def name(self) -> str: ...

    def version(self) -> str: ...


def key_of(model: Any, runtime: Runtime, precision: str) -> str:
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


def variant_of(model: Any) -> str:
    """Names what a script can change in a model beside its weights, such as a layer's class or the adapter."""
    options = [
        (type(module).__qualname__, {name: value for name, value in vars(module).items() if _is_option(name, value)})
        for module in model.modules()
    ]
    return f"{zlib.crc32(repr([_GRAPH_VERSION, options]).encode()):08x}"


def _is_option(name: str, value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return name not in ("name_or_path", "training") and all(isinstance(part, int | float | str) for part in parts)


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
    manifest = _manifest_in(folder)
    engine = open_engine(runtime, folder, manifest, threads)
    rows, answers = _reference_in(folder)
    outputs = (
        engine.run_rows(rows) if engine.signature.batching == "any" else [engine.run_rows([row])[0] for row in rows]
    )
    agreement = compare(answers, outputs)
    if not agreement.holds_for(manifest.precision):
        raise ValueError(f"it no longer gives the original's answers: {agreement}")
    return engine, manifest


def require_same_model(folder: Path, model: Any) -> None:
    """See that an engine was made from this model, whose code a script may have changed with the weights the same."""
    original, (rows, answers) = TorchEngine(model, _manifest_in(folder).signature), _reference_in(folder)
    agreement = compare(answers, [original.run_rows([row])[0] for row in rows])
    if not agreement.holds_for(original.precision):
        raise ValueError(f"it was made from a model with other answers: {agreement}")


def _manifest_in(folder: Path) -> Manifest:
    return msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest)


def _reference_in(folder: Path) -> tuple[list[Arrays], list[Arrays]]:
    sides: dict[str, dict[str, Arrays]] = {"in": {}, "out": {}}
    with np.load(folder / _REFERENCE, allow_pickle=False) as arrays:
        for key, values in arrays.items():
            side, index, name = key.split(".", 2)
            sides[side].setdefault(index, {})[name] = values
    return list(sides["in"].values()), list(sides["out"].values())
