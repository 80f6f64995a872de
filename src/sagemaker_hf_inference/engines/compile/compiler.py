"""Find a model's engine in the cache, or compile it and check it against the original."""

import logging
import shutil
import sys
import warnings
import zlib
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from filelock import FileLock

from sagemaker_hf_inference.engines.backends.eager import eager_engine
from sagemaker_hf_inference.engines.backends.onnx import Session
from sagemaker_hf_inference.engines.base import Arrays, CompileError, Engine, first_line, length_of
from sagemaker_hf_inference.engines.batching import run_all
from sagemaker_hf_inference.engines.checking.agreement import Agreement, compare, reference_answers
from sagemaker_hf_inference.engines.checking.probing import computes_padding
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.compile import building, cache
from sagemaker_hf_inference.engines.options import EngineOptions

logger = logging.getLogger(__name__)

_FP32_ROWS = 20  # a fault in an exact engine shows on any row; only rounding needs many to be measured
_REFERENCE_ROWS = 3
_CALIBRATION_ROWS = 32


def compiled_engine(
    runtime: type[Session], model: Any, samples: Samples, options: EngineOptions, precision: str | None
) -> Engine:
    """Open the model's engine from the folder's own cache or ours, compiling it first if it is in neither."""
    precision = precision or "fp32"
    folder = _place_of(model, samples, options, runtime, precision)
    live = model if options.in_script else None
    # An optimized folder's engine passed on other inputs than the user's samples.
    shipped = None if options.samples else building.shipped_twin(folder, options)
    if engine := (shipped and _cached(runtime, shipped, options, live)) or _cached(runtime, folder, options, live):
        return engine
    if shipped:
        logger.warning("The folder's engines are for other weights, versions or settings, so it is compiled again")
    with FileLock(folder.with_suffix(".lock")):  # one worker compiles for all
        if engine := _cached(runtime, folder, options, live):
            return engine
        _compile_once(model, samples, options, folder, runtime, precision)
    try:
        return _opened(runtime, folder, options)
    except Exception as error:
        raise CompileError(first_line(error)) from error


def compiled_folder(
    runtime: type[Session], model: Any, samples: Samples, options: EngineOptions, precision: str
) -> Path:
    """Compile afresh, and leave the engine unopened."""
    folder = _place_of(model, samples, options, runtime, precision)
    _compile_once(model, samples, options, folder, runtime, precision)
    return folder


def _place_of(model: Any, samples: Samples, options: EngineOptions, runtime: type[Session], precision: str) -> Path:
    if not options.samples:
        return building.place_of(model, runtime, precision, options)
    # An engine that passed on other inputs says nothing about these.
    checksum = zlib.crc32(b"".join(values.tobytes() for row in samples.rows for values in row.values()))
    return building.place_of(model, runtime, precision, options, f"+{checksum:08x}")


def _cached(runtime: type[Session], folder: Path, options: EngineOptions, live: Any) -> Engine | None:
    if not (folder / cache.MANIFEST).exists():
        return None
    try:
        if live is not None:
            cache.require_same_model(folder, live)
        return _opened(runtime, folder, options)
    except Exception as error:  # a damaged file fails in each library's own way
        logger.warning("The engine in %s is not used: %s", folder, first_line(error))
        return None


def _opened(runtime: type[Session], folder: Path, options: EngineOptions) -> Engine:
    engine, manifest = cache.load(runtime, folder, options.threads)
    agreement = manifest.agreement
    logger.info("Checked against the original model: %s%s", agreement, agreement.reason_at(manifest.precision))
    return engine


def _compile_once(
    model: Any, samples: Samples, options: EngineOptions, folder: Path, runtime: type[Session], precision: str
) -> None:
    # A generator's OpenVINO threads do not survive a fork, and a child that opens a graph would wait for them for ever.
    may_fork = runtime.name != "openvino" or "openvino_genai" not in sys.modules
    write = partial(_compile, model, samples, options, runtime, precision)
    building.build_once(folder, write, runtime, precision, options, may_fork=may_fork)


def _compile(
    model: Any, samples: Samples, options: EngineOptions, runtime: type[Session], precision: str, draft: Path
) -> None:
    from sagemaker_hf_inference.engines.compile.graphs.builder import UnlistedError
    from sagemaker_hf_inference.engines.compile.graphs.quantization import quantize
    from sagemaker_hf_inference.engines.compile.graphs.writers import WRITERS

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    original = eager_engine(model.float().eval(), samples.rows)
    rows, answers = reference_answers(original, samples.rows[: _FP32_ROWS if precision == "fp32" else None])
    failures = []
    # Fixed int8 scales are quicker and coarser than a scale for each token, so they must pass with a margin.
    for write, may_fix_scales in product(WRITERS, [True, False] if precision == "int8" else [False]):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            packing = write(model, original.signature, rows, draft / cache.GRAPH)
            manifest = cache.Manifest(cache.FORMAT, runtime.name, precision, original.signature, packing, Agreement())
            if precision == "int8":  # tuned on few of the rows, so that most of the check is on unseen ones
                exercise = partial(_exercise, manifest, _spread_over(rows))
                quantize(draft / cache.GRAPH, options.threads, exercise, may_fix_scales=may_fix_scales)
            engine = cache.open_engine(runtime, draft, manifest, options.threads)
            # The first row runs alone, since an exporter may have fixed a shape or dropped the mask.
            manifest.agreement = compare(answers, [*engine.run_rows(rows[:1]), *run_all(engine, rows[1:])])
        except UnlistedError:
            continue
        except Exception as error:
            failures.append(first_line(error))
            continue
        if manifest.agreement.holds_for(precision, count_ties=options.samples is not None, with_margin=may_fix_scales):
            if packing:  # an exported graph is the model's own code
                is_same = packing.computes_padding and computes_padding(engine, original, rows[0], length_of(rows[-1]))
                manifest.signature.computes_padding = is_same
            cache.save(draft, manifest, *_reference(original, engine, samples.built_in))
            return
        failures.append(f"its answers differ from the original's ({manifest.agreement})")
        if precision != "fp32" and not may_fix_scales:  # another graph would be rounded no better
            break
    raise CompileError(failures[0])


def _reference(original: Engine, engine: Engine, built_in: Sequence[Arrays]) -> tuple[list[Arrays], list[Arrays]]:
    """Short rows to store with an engine, and the original's outputs for them.

    They show a later change in the engine, so they are ones that it agrees on now: rounding may have changed others.
    """
    rows, answers = [], []
    for row in sorted(built_in, key=length_of):
        answer = original.run_rows([row])
        if compare(answer, engine.run_rows([row])).holds_for(engine.precision):
            rows.append(row)
            answers += answer
        if len(rows) == _REFERENCE_ROWS:
            break
    if not rows:
        raise CompileError("its answers differ from the original's on every built-in sample")
    return rows, answers


def _spread_over(rows: Sequence[Arrays]) -> Sequence[Arrays]:
    """A few of the rows, from the longest to the shortest."""
    return rows[:: -max(4, len(rows) // _CALIBRATION_ROWS)]


def _exercise(manifest: cache.Manifest, rows: Sequence[Arrays], session: Session) -> None:
    run_all(cache.engine_on(session, manifest), rows)
