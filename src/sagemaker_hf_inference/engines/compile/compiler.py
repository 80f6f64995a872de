"""Compile an encoder to an ONNX graph and check it against the original, or open it from the cache.

Its folder holds the graph, a manifest, and a few answers of the original by which it is checked each time it is opened.
If several engines may run it, the one worker that compiles also times them, and the folder is the fastest one's.
"""

import copy
import logging
import shutil
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.engines import timing
from sagemaker_hf_inference.engines.backends.eager import TorchEngine, eager_engine, halved_engine
from sagemaker_hf_inference.engines.backends.onnx import RUNTIMES, PaddedEngine, Session
from sagemaker_hf_inference.engines.backends.packed import PackedEngine, Packing
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, CompileError, Engine, Signature, first_line, length_of
from sagemaker_hf_inference.engines.batching import run_all
from sagemaker_hf_inference.engines.checking.agreement import Agreement, compare, log_passed, reference_answers
from sagemaker_hf_inference.engines.checking.probing import computes_padding
from sagemaker_hf_inference.engines.checking.samples import Samples, bare_rows
from sagemaker_hf_inference.engines.compile import cache
from sagemaker_hf_inference.engines.compile.graphs.rounding import Plan, plans
from sagemaker_hf_inference.engines.options import EngineOptions

logger = logging.getLogger(__name__)

_GRAPH, _REFERENCE = "model.onnx", "reference.npz"
_FP32_ROWS = 20  # a fault in an exact engine shows on any row; only rounding needs many to be measured
_REFERENCE_ROWS = 3
_CALIBRATION_ROWS = 24  # to fit to, and as many to try on; at most a third of the rows, so that most are unseen
_TIMED_TOKENS = 384


class Manifest(msgspec.Struct):
    runtime: str
    signature: Signature
    packing: Packing | None
    agreement: Agreement = msgspec.field(default_factory=Agreement)
    note: str = ""  # on the products that stay in fp32
    rates: dict[str, float] = {}  # in rows a second, of the engines that it was chosen from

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
    if manifest.note:
        logger.warning("To keep the original's answers, %s. It is slower for that", manifest.note)
    return engine


class _Fastest(NamedTuple):
    """Stands for a runtime in the cache, which keeps the verdict for these releases and this kind of processor."""

    engines: tuple[str, ...]
    precision: str

    @property
    def name(self) -> str:
        return "-or-".join(self.engines)

    def version(self) -> str:
        releases = [RUNTIMES[name].version() if name in RUNTIMES else metadata.version(name) for name in self.engines]
        return " ".join([*releases, *hardware.fast_instructions(self.precision)])


@dataclass(frozen=True)
class Compiler:
    """One encoder at one precision, for the fastest of `engines` that keeps its answers."""

    engines: tuple[str, ...]  # the preferred one first; torch only at half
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
        return "openvino" not in self.engines or "openvino_genai" not in sys.modules

    def _cache_entry(self) -> cache.CacheEntry:
        # An engine that passed on other inputs says nothing about the user's samples.
        rows = (values.tobytes() for row in self.samples.rows for values in row.values())
        suffix = f"+{zlib.crc32(b''.join(rows)):08x}" if self.options.samples else ""
        only = RUNTIMES.get(self.engines[0]) if len(self.engines) == 1 else None
        runtime: cache.Runtime = only or _Fastest(self.engines, self.precision)
        kind = "-adaptable" * self.options.is_adaptable
        return cache.CacheEntry(self.model, runtime, self.precision, self.options, suffix, kind)

    def open(self, folder: Path) -> Engine:
        manifest = Manifest.read(folder)
        if manifest.rates:
            rates = " and ".join(f"{rate:.0f} on {name}" for name, rate in manifest.rates.items())
            logger.info("Taking %s. Rows a second on one thread of this kind of processor: %s", manifest.runtime, rates)
        if manifest.runtime == "torch":
            return halved_engine(self.model, self.samples.rows, count_ties=self.options.samples is not None)
        return open_engine(folder, RUNTIMES[manifest.runtime], self.precision, self.options.threads)

    def _require_same_model(self, folder: Path) -> None:
        """See that an engine was made from this model, whose code a script may have changed with the same weights."""
        if self.options.in_script:
            original = TorchEngine(self.model, Manifest.read(folder).signature)
            rows, answers = _load_reference(folder)
            if not (agreement := compare(answers, original.run_each(rows))).holds_for(original.precision):
                raise CompileError(f"it was made from a model with other answers: {agreement}")

    def _write(self, draft: Path) -> Manifest:
        """It changes the model, so it runs in a child."""
        return _Trials(self, draft).keep_fastest()


class _Disagreement(CompileError):
    """An engine runs, but fails its check."""


class _Candidate(NamedTuple):
    engine: Engine
    manifest: Manifest


class _Trials:
    """Make each of a compiler's engines in a folder of its own within `draft`, and check it."""

    def __init__(self, compiler: Compiler, draft: Path) -> None:
        self._compiler, self._draft, self._precision = compiler, draft, compiler.precision
        self._threads = compiler.options.threads
        self._original = eager_engine(compiler.model.float().eval(), compiler.samples.rows)
        rows = compiler.samples.rows[: _FP32_ROWS if compiler.precision == "fp32" else None]
        if compiler.precision == "int8" and "last_hidden_state" in self._original.signature.per_token:
            with suppress(Exception):  # a model that pools its tokens cannot read so few, and fails in its own way
                self._original.run_each(bare := bare_rows(compiler.samples.built_in))
                rows = [*bare, *rows]
        self._rows, self._answers = reference_answers(self._original, rows)
        self._plan: Plan | None = None  # that has passed in int8
        self._is_exported = False  # the latest graph

    def keep_fastest(self) -> Manifest:
        """Leave the files of the fastest engine that passes, and no others."""
        passed: dict[str, _Candidate] = {}
        failures = []
        for name in self._compiler.engines:
            cache.make_empty(self._draft / name)
            try:
                passed[name] = self._cast() if name == "torch" else self._compile(name)
            except Exception as error:
                failures.append(first_line(error))
                if self._precision == "int8":  # another runtime would round no better
                    break
        if not passed:
            raise CompileError(failures[0])
        rates = self._rates(passed) if len(passed) > 1 else {}
        engine, manifest = passed[timing.fastest(rates) if rates else next(iter(passed))]
        if packing := manifest.packing:  # an exported graph is the model's own code
            is_same = packing.computes_padding and computes_padding(engine, self._original, self._rows)
            manifest.signature.computes_padding = is_same
        folders = list(self._draft.iterdir())
        _save_reference(self._draft, self._original, engine, self._compiler.samples.built_in)
        for file in list((self._draft / manifest.runtime).iterdir()):
            file.rename(self._draft / file.name)
        for folder in folders:
            shutil.rmtree(folder)
        return msgspec.structs.replace(manifest, rates=rates)

    def _rates(self, passed: dict[str, _Candidate]) -> dict[str, float]:
        """By the processor time of one thread. The clock's would show what else runs, such as workers that start."""
        for name, (_, manifest) in passed.items():
            if name in RUNTIMES and self._threads > 1:  # in a child, torch has one already
                passed[name] = _Candidate(self._open(manifest, threads=1), manifest)
        engines = [one.engine for one in passed.values()]
        seconds = timing.seconds_per_row(engines, self._rows, _TIMED_TOKENS, time.process_time)
        return {name: 1 / one for name, one in zip(passed, seconds, strict=True)}

    def _cast(self) -> _Candidate:
        model, signature = copy.deepcopy(self._compiler.model).bfloat16(), self._original.signature
        return self._checked(TorchEngine(model, signature), Manifest("torch", signature, None))

    def _compile(self, name: str) -> _Candidate:
        """The first graph that keeps the original's answers."""
        from sagemaker_hf_inference.engines.compile.graphs.builder import Target, UnlistedError
        from sagemaker_hf_inference.engines.compile.graphs.writers import WRITERS

        signature, failures = self._original.signature, []
        target = Target.of(name, self._precision, is_adaptable=self._compiler.options.is_adaptable)
        graph = self._draft / ("fp32" if self._precision == "int8" else name) / _GRAPH
        if self._plan is not None and self._is_exported:  # which takes long, and is the same for every runtime
            return self._quantized(graph, Manifest(name, signature, None))
        for write in WRITERS:
            cache.make_empty(graph.parent)
            try:
                manifest = Manifest(name, signature, write(self._compiler.model, signature, self._rows, graph, target))
                self._is_exported = not manifest.packing
                if self._precision == "int8":
                    return self._quantized(graph, manifest)
                return self._checked(self._open(manifest, self._threads), manifest)
            except UnlistedError:
                continue
            except Exception as error:
                failures.append(first_line(error))
                # Another graph would be rounded no better, and a plan is for the graph that it was made from.
                if (isinstance(error, _Disagreement) and self._precision != "fp32") or self._plan is not None:
                    break
        raise CompileError(failures[0])

    def _quantized(self, source: Path, manifest: Manifest) -> _Candidate:
        """By the quickest plan that passes, or the one that has for another runtime."""
        from sagemaker_hf_inference.engines.compile.graphs.quantization import quantize

        for plan in self._plans(source, manifest) if self._plan is None else [self._plan]:
            cache.make_empty(self._draft / manifest.runtime)
            quantize(source, self._draft / manifest.runtime / _GRAPH, plan)
            manifest.note = f"{plan.count(None)} of its {len(plan)} products stay in fp32" if None in plan else ""
            try:
                candidate, self._plan = self._checked(self._open(manifest, self._threads), manifest), plan
                return candidate
            except _Disagreement as error:
                failure = f"{error}, though {manifest.note}" if manifest.note else str(error)
        raise _Disagreement(failure)

    def _plans(self, source: Path, manifest: Manifest) -> Iterator[Plan]:
        from sagemaker_hf_inference.engines.compile.graphs.quantization import measure_products

        def run(skipped: int, session: Session) -> None:
            run_all(manifest.engine_on(session), rows[skipped::step] or rows)

        rows, step = self._rows[::-1], max(6, len(self._rows) // _CALIBRATION_ROWS)
        products = measure_products(source, self._threads, partial(run, 0), partial(run, step // 2))
        if self._compiler.options.is_adaptable:  # a static scale would clip what an adapter makes larger
            products = [[one for one in ways if one[0].least_peak is not None] for ways in products]
        return plans(products)

    def _open(self, manifest: Manifest, threads: int) -> Engine:
        runtime, graph = RUNTIMES[manifest.runtime], self._draft / manifest.runtime / _GRAPH
        return manifest.engine_on(runtime(graph, self._precision, threads, is_packed=bool(manifest.packing)))

    def _checked(self, engine: Engine, manifest: Manifest) -> _Candidate:
        # The first row runs alone, since an exporter may have fixed a shape or dropped the mask.
        outputs = [*engine.run_rows(self._rows[:1]), *run_all(engine, self._rows[1:])]
        agreement = manifest.agreement = compare(self._answers, outputs)
        if not agreement.holds_for(self._precision, count_ties=self._compiler.options.samples is not None):
            raise _Disagreement(f"its answers differ from the original's ({agreement})")
        if self._precision == "int8" and (risk := agreement.risk_at("int8", reads_text=TOKENS in self._rows[0])):
            raise _Disagreement(
                f"its answers would differ from the original's on other inputs than the samples: {risk}"
            )
        if self._precision == "fp32" and isinstance(engine, PackedEngine) and engine.switches:
            from sagemaker_hf_inference.engines.adapters.graph import AdaptableGraph  # it imports torch

            if not (tried := AdaptableGraph(engine, self._compiler.model).trial(self._original, self._rows)).holds_for(
                "fp32"
            ):
                raise _Disagreement(f"its answers with an adapter differ from the original's ({tried})")
        return _Candidate(engine, manifest)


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
