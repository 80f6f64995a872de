"""Where in the cache a model's engine belongs, and making it there once for all workers."""

import logging
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.progress import announced
from sagemaker_hf_inference.engines.base import CompileError, CompileTimeoutError
from sagemaker_hf_inference.engines.compile import cache, eviction
from sagemaker_hf_inference.engines.compile.subprocesses import can_fork, run_in_child
from sagemaker_hf_inference.engines.options import EngineOptions

logger = logging.getLogger(__name__)


def place_of(model: Any, runtime: cache.Runtime, precision: str, options: EngineOptions, suffix: str = "") -> Path:
    """The engine's folder in the cache, which is not evicted for as long as this process runs."""
    # In a child, since hashing reads every weight, and this process need never have them in memory.
    find_key = partial(cache.key_of, model, runtime, precision)
    key = run_in_child(find_key, options.timeout) if can_fork() else find_key()
    (options.cache / "engines").mkdir(parents=True, exist_ok=True)
    folder = options.cache / "engines" / f"{key}+{cache.variant_of(model)}{suffix}"
    eviction.hold(folder)
    return folder


def shipped_twin(folder: Path, options: EngineOptions) -> Path | None:
    """Where a folder from `optimize` would have the same engine."""
    return options.prebuilt / folder.name.partition("+")[0] if options.prebuilt else None


def build_once(
    folder: Path,
    write: Callable[[Path], None],
    runtime: cache.Runtime,
    precision: str,
    options: EngineOptions,
    *,
    may_fork: bool = True,
) -> None:
    """Have a child `write` the folder. A failure is noted in the scratch folder, so that no other worker repeats it."""
    note = options.scratch / f"{folder.name}.failed" if options.scratch else None
    if note and note.exists():
        raise CompileError(note.read_text())
    started, draft = time.monotonic(), folder.with_suffix(".draft")
    try:
        with announced(f"Compiling for {runtime.name} at {precision}"):
            run_in_child(partial(write, draft), options.compile_seconds, may_fork=may_fork)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    except CompileError as error:
        advice = ", which SAGEMAKER_HF_COMPILE_TIMEOUT raises" if isinstance(error, CompileTimeoutError) else ""
        if note:
            note.write_text(f"{error}{advice}")
        raise CompileError(f"{error}{advice}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    logger.info("Compiled in %.1f s; the result is kept in %s", time.monotonic() - started, folder.parent)
    eviction.shrink(folder.parent, options.cache_bytes)
