"""The cache of compiled engines: one folder for each, built once for all workers, under a limit on their size.

Beside each folder is an empty `.used` file. Its time is the engine's last use, and a process that uses the engine holds
a shared lock on it, which the kernel drops however that process ends. These files stay: removing a lock is a race.
"""

import fcntl
import hashlib
import json
import logging
import shutil
import time
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar

import msgspec
from filelock import FileLock

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.disk import bytes_in
from sagemaker_hf_inference.core.progress import announced
from sagemaker_hf_inference.engines.base import CompileError, first_line
from sagemaker_hf_inference.engines.compile.subprocesses import can_fork, run_in_child
from sagemaker_hf_inference.engines.options import EngineOptions

logger = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "engine.json"
_GRAPH_VERSION = 4  # raised when the writers improve, so that the cache does not keep what they wrote before
# They say where a model was loaded from and by what, not what it computes.
_NOT_OF_THE_MODEL = {"_name_or_path", "transformers_version", "use_cache", "dtype", "torch_dtype", "_commit_hash"}

Opened = TypeVar("Opened")
Writer = Callable[[Path], msgspec.Struct | None]  # fills an empty folder, and may give more fields for its manifest
_held: dict[Path, IO[bytes]] = {}


class Runtime(Protocol):
    """The class of what opens an engine's folder."""

    @property
    def name(self) -> str: ...

    def version(self) -> str: ...


class CacheEntry:
    """The folder for one model's engine, which is not evicted for as long as this process runs."""

    def __init__(
        self, model: Any, runtime: Runtime, precision: str, options: EngineOptions, suffix: str = "", kind: str = ""
    ) -> None:
        """An engine with a `suffix` is never taken from a folder that `optimize` wrote. A `kind` is only kept apart."""
        self._runtime, self._precision, self._options = runtime.name, precision, options
        # In a child, since hashing reads every weight, and this process need never have them in memory.
        find_key = partial(_key_of, model, runtime, precision)
        key = (run_in_child(find_key, options.timeout) if can_fork() else find_key()) + kind
        self._shipped = options.prebuilt / key if options.prebuilt and not suffix else None
        self.folder = options.cache / "engines" / f"{key}+{_variant_of(model)}{suffix}"
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        hold(self.folder)

    def open(
        self,
        opener: Callable[[Path], Opened],
        write: Writer,
        verify: Callable[[Path], None] = lambda folder: None,
        *,
        may_fork: bool = True,
    ) -> Opened:
        """Open the engine that came with the model, or the cached one, or else build it. Raises CompileError.

        `opener` raises if the engine is unusable. So does `verify`, which is for those that were built earlier.
        """

        def reused(folder: Path) -> Opened | None:
            try:
                if (folder / MANIFEST).exists():
                    verify(folder)
                    return opener(folder)
            except Exception as error:  # a damaged file fails in each library's own way
                logger.warning("The engine in %s is not used: %s", folder, first_line(error))
            return None

        if self._shipped and (engine := reused(self._shipped)):
            return engine
        while True:
            built_at = _modified(self.folder / MANIFEST)
            if engine := reused(self.folder):
                return engine
            with FileLock(self.folder.with_suffix(".lock")):
                if _modified(self.folder / MANIFEST) == built_at:  # or another worker has built it meanwhile
                    return self.build(opener, write, may_fork=may_fork)

    def build(self, opener: Callable[[Path], Opened], write: Writer, *, may_fork: bool = True) -> Opened:
        """Have a child `write` the folder, and open it. A failure is noted, so that no other worker repeats it."""
        options, started, draft = self._options, time.monotonic(), self.folder.with_suffix(".draft")
        note = options.scratch / f"{self.folder.name}.failed" if options.scratch else None
        if note and note.exists():
            raise CompileError(note.read_text())
        if self._shipped:
            other = "other weights, versions, settings or processors"
            logger.warning("The folder's engines are for %s, so it is compiled again", other)
        try:
            with announced(f"Compiling for {self._runtime} at {self._precision}"):
                work = partial(self._write, write, draft)
                run_in_child(work, options.compile_seconds, "SAGEMAKER_HF_COMPILE_TIMEOUT", may_fork=may_fork)
            shutil.rmtree(self.folder, ignore_errors=True)
            draft.rename(self.folder)
            logger.info("Compiled in %.1f s; the result is kept in %s", time.monotonic() - started, draft.parent)
            shrink(draft.parent, options.cache_bytes)
            return opener(self.folder)
        except Exception as error:
            if note:
                note.write_text(first_line(error))
            raise CompileError(first_line(error)) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _write(self, write: Writer, draft: Path) -> None:
        warnings.simplefilter("ignore")
        logging.disable(logging.ERROR)
        make_empty(draft)
        details = msgspec.to_builtins(write(draft)) or {}
        manifest = {"format": FORMAT, "runtime": self._runtime, "precision": self._precision, **details}
        (draft / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))


def make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()


def host_facts(runtime: Runtime, precision: str) -> list[Any]:
    """All that an engine depends on beside its model."""
    facts = [FORMAT, runtime.name, runtime.version(), precision]
    return [*facts, hardware.has_exact_int8()] if precision == "int8" else facts


def _key_of(model: Any, runtime: Runtime, precision: str) -> str:
    """Names an engine by all that it depends on, so that one from other weights or versions is never found."""
    import torch

    config = {name: value for name, value in model.config.to_dict().items() if name not in _NOT_OF_THE_MODEL}
    first, *others = host_facts(runtime, precision)
    facts = [first, type(model).__qualname__, config, *others]  # the order of the keys in stored folders
    digest = hashlib.sha256(json.dumps(facts, default=str, skipkeys=True).encode())
    for name, tensor in model.state_dict().items():
        digest.update(f"{name} {tuple(tensor.shape)}".encode())
        digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return f"{runtime.name}-{precision}-{digest.hexdigest()[:32]}"


def _variant_of(model: Any) -> str:
    """Names what a script can change in a model beside its weights, such as a layer's class or the adapter."""
    options = [
        (type(module).__qualname__, {name: value for name, value in vars(module).items() if _is_option(name, value)})
        for module in model.modules()
    ]
    return f"{zlib.crc32(repr([_GRAPH_VERSION, options]).encode()):08x}"


def _is_option(name: str, value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return name not in ("name_or_path", "training") and all(isinstance(part, int | float | str) for part in parts)


def hold(folder: Path) -> None:
    """Mark an engine as used now, and as in use until this process ends."""
    with suppress(OSError):  # such as a file system without locks, where `shrink` then removes nothing
        folder.with_suffix(".used").touch()
        if folder not in _held:
            _held[folder] = folder.with_suffix(".used").open("ab")
            fcntl.flock(_held[folder], fcntl.LOCK_SH)


def shrink(engines: Path, max_bytes: int) -> None:
    """Remove the least recently used engines until the rest fit. Drafts that a killed compiler has left count too."""
    sizes = {folder: bytes_in(folder) for folder in engines.iterdir() if folder.is_dir()}
    for folder in sorted(sizes, key=lambda folder: _modified(folder.with_suffix(".used"))):
        if sum(sizes.values()) <= max_bytes:
            return
        with suppress(OSError), folder.with_suffix(".used").open("ab") as mark:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which fails if it is in use
            shutil.rmtree(folder)
            del sizes[folder]
            logger.info("Removed the engine %s, to keep the cache under SAGEMAKER_HF_CACHE_BYTES", folder.name)
    if (total := sum(sizes.values())) > max_bytes:
        logger.warning("The engines in use take %d bytes, which is more than SAGEMAKER_HF_CACHE_BYTES", total)


def _modified(file: Path) -> int:
    try:
        return file.stat().st_mtime_ns
    except OSError:
        return 0
