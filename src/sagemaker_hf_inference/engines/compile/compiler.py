"""Compile an encoder to an ONNX graph and check it against the original, or open it from the cache.

Its folder holds the graph, a manifest, and a few answers of the original by which it is checked each time it is opened.
"""

import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sagemaker_hf_inference.engines.backends.eager import TorchEngine, eager_engine
from sagemaker_hf_inference.engines.backends.onnx import PaddedEngine, Session
from sagemaker_hf_inference.engines.backends.packed import PackedEngine, Packing
from sagemaker_hf_inference.engines.base import Arrays, CompileError, Engine, Signature, first_line, length_of
from sagemaker_hf_inference.engines.batching import run_all
from sagemaker_hf_inference.engines.checking.agreement import Agreement, compare, log_passed, reference_answers
from sagemaker_hf_inference.engines.checking.probing import computes_padding
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.compile import cache
from sagemaker_hf_inference.engines.options import EngineOptions

_GRAPH, _REFERENCE = "model.onnx", "reference.npz"
_FP32_ROWS = 20  # a fault in an exact engine shows on any row; only rounding needs many to be measured
_REFERENCE_ROWS = 3
_CALIBRATION_ROWS = 32


class Manifest(msgspec.Struct):
    signature: Signature
    packing: Packing | None
    agreement: Agreement = msgspec.field(default_factory=Agreement)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        return msgspec.json.decode((folder / cache.MANIFEST).read_bytes(), type=cls)

    def engine_on(self, session: Session) -> Engine:
        if self.packing:
            return PackedEngine(session, self.signature, self.packing)
        return PaddedEngine(session, self.signature)


def open_engine(folder: Path, runtime: type[Session], precision: str, threads: int) -> Engine:
    """Open an engine, and see that on this machine it still gives the original's answers. It needs no torch."""
    manifest, (rows, answers) = Manifest.read(folder), _load_reference(folder)
    engine = manifest.engine_on(runtime(folder / _GRAPH, precision, threads, is_packed=bool(manifest.packing)))
    outputs = engine.run_rows(rows) if engine.signature.batching == "any" else engine.run_each(rows)
    if not (agreement := compare(answers, outputs)).holds_for(precision):
        raise CompileError(f"it no longer gives the original's answers: {agreement}")
    log_passed(manifest.agreement, precision)
    return engine


@dataclass(frozen=True)
class Compiler:
    """One encoder, for one runtime at one precision."""

    runtime: type[Session]
    model: Any
    samples: Samples
    precision: str
    options: EngineOptions

    def engine(self) -> Engine:
        """The engine from the folder's own cache or ours, compiled first if it is in neither."""
        return self._cache_entry().open(self.open, self._write, self._require_same_model, may_fork=self._may_fork)

    def compile(self) -> Path:
        """Compile afresh, and give the folder unopened."""
        return self._cache_entry().build(Path, self._write, may_fork=self._may_fork)

    @property
    def _may_fork(self) -> bool:
        """A generator's OpenVINO threads do not survive a fork, and a child that opens a graph would wait for them."""
        return self.runtime.name != "openvino" or "openvino_genai" not in sys.modules

    def _cache_entry(self) -> cache.CacheEntry:
        # An engine that passed on other inputs says nothing about the user's samples.
        rows = (values.tobytes() for row in self.samples.rows for values in row.values())
        suffix = f"+{zlib.crc32(b''.join(rows)):08x}" if self.options.samples else ""
        return cache.CacheEntry(self.model, self.runtime, self.precision, self.options, suffix)

    def open(self, folder: Path) -> Engine:
        return open_engine(folder, self.runtime, self.precision, self.options.threads)

    def _require_same_model(self, folder: Path) -> None:
        """See that an engine was made from this model, whose code a script may have changed with the same weights."""
        if self.options.in_script:
            original = TorchEngine(self.model, Manifest.read(folder).signature)
            rows, answers = _load_reference(folder)
            if not (agreement := compare(answers, original.run_each(rows))).holds_for(original.precision):
                raise CompileError(f"it was made from a model with other answers: {agreement}")

    def _write(self, draft: Path) -> Manifest:
        """Write the first graph that keeps the original's answers. It changes the model, so it runs in a child."""
        from sagemaker_hf_inference.engines.compile.graphs.builder import Target, UnlistedError
        from sagemaker_hf_inference.engines.compile.graphs.quantization import quantize
        from sagemaker_hf_inference.engines.compile.graphs.writers import WRITERS

        precision, threads, count_ties = self.precision, self.options.threads, self.options.samples is not None
        original = eager_engine(self.model.float().eval(), self.samples.rows)
        rows, answers = reference_answers(original, self.samples.rows[: _FP32_ROWS if precision == "fp32" else None])
        target, failures = Target.of(self.runtime.name, precision), []
        # Static int8 scales are quicker and coarser than a scale for each token, so they must pass with a margin.
        for write, static_scales in product(WRITERS, [True, False] if precision == "int8" else [False]):
            cache.make_empty(draft)
            try:
                packing = write(self.model, original.signature, rows, draft / _GRAPH, target)
                manifest = Manifest(original.signature, packing)
                if precision == "int8":
                    quantize(draft / _GRAPH, threads, partial(_calibrate, manifest, rows), static_scales=static_scales)
                engine = manifest.engine_on(self.runtime(draft / _GRAPH, precision, threads))
                # The first row runs alone, since an exporter may have fixed a shape or dropped the mask.
                manifest.agreement = compare(answers, [*engine.run_rows(rows[:1]), *run_all(engine, rows[1:])])
            except UnlistedError:
                continue
            except Exception as error:
                failures.append(first_line(error))
                continue
            if manifest.agreement.holds_for(precision, count_ties=count_ties, with_margin=static_scales):
                if manifest.packing:  # an exported graph is the model's own code
                    is_same = manifest.packing.computes_padding and computes_padding(engine, original, rows)
                    manifest.signature.computes_padding = is_same
                _save_reference(draft, original, engine, self.samples.built_in)
                return manifest
            failures.append(f"its answers differ from the original's ({manifest.agreement})")
            if precision != "fp32" and not static_scales:  # another graph would be rounded no better
                break
        raise CompileError(failures[0])


def _calibrate(manifest: Manifest, rows: Sequence[Arrays], session: Session) -> None:
    """Run a few rows, from the longest to the shortest, so that most of the check is on unseen ones."""
    run_all(manifest.engine_on(session), rows[:: -max(4, len(rows) // _CALIBRATION_ROWS)])


def _save_reference(folder: Path, original: Engine, engine: Engine, built_in: Sequence[Arrays]) -> None:
    """Store short rows, and the original's outputs for them.

    They show a later change in the engine, so they are ones that it agrees on now: rounding may have changed others.
    """
    arrays: dict[str, Any] = {}
    count = 0
    for row in sorted(built_in, key=length_of):
        (answer,) = original.run_rows([row])
        if compare([answer], engine.run_rows([row])).holds_for(engine.precision):
            arrays |= {f"in.{count}.{name}": values for name, values in row.items()}
            arrays |= {f"out.{count}.{name}": values for name, values in answer.items()}
            if (count := count + 1) == _REFERENCE_ROWS:
                break
    if not count:
        raise CompileError("its answers differ from the original's on every built-in sample")
    np.savez(folder / _REFERENCE, **arrays)


def _load_reference(folder: Path) -> tuple[list[Arrays], list[Arrays]]:
    sides: dict[str, dict[str, Arrays]] = {"in": {}, "out": {}}
    with np.load(folder / _REFERENCE, allow_pickle=False) as arrays:
        for key, values in arrays.items():
            side, index, name = key.split(".", 2)
            sides[side].setdefault(index, {})[name] = values
    return list(sides["in"].values()), list(sides["out"].values())
