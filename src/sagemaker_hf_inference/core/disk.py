"""Measure folders."""

import os
import shutil
import signal
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sagemaker_hf_inference.core.errors import StartupError


def bytes_in(folder: Path) -> int:
    """The size of all files below a folder, which another process may be changing."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


# Packing and serving pass over names that start so, should SIGKILL leave a draft behind.
_DRAFT_PREFIX = "._draft-"
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Give a draft to write, which replaces `path` when the block ends well. An OSError becomes a StartupError."""
    with _reported(path):
        if path.exists() and not path.is_file():  # a pipe or a device holds nothing to lose, and cannot be replaced
            yield path
            return
        target = path.resolve()
        with _draft_folder(target.parent) as folder:
            yield (draft := folder / target.name)
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            _sync(draft)
            draft.replace(target)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Give a draft to fill, which becomes the new or empty folder `path` when the block ends well."""
    target = path.resolve()
    with _reported(path):
        # A folder that exists may be a mount or a shell's working directory, so it is filled rather than replaced.
        exists = target.is_dir()
        target.parent.mkdir(parents=True, exist_ok=True)
        with _draft_folder(target if exists else target.parent) as folder:
            (draft := folder / "draft").mkdir()
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                _sync(file)
            if exists:
                _move_entries(draft, target)
            else:
                draft.rename(target)


def _move_entries(draft: Path, target: Path) -> None:
    entries = list(draft.iterdir())
    try:
        for entry in entries:
            entry.rename(target / entry.name)
    except BaseException:
        for entry in entries:
            if not entry.exists():
                (target / entry.name).rename(entry)
        raise


@contextmanager
def _draft_folder(parent: Path) -> Iterator[Path]:
    """A folder on the target's file system, where a rename is atomic. It is removed however the block ends."""
    with exit_on_stop_signals():
        folder = Path(tempfile.mkdtemp(prefix=_DRAFT_PREFIX, dir=parent))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def exit_on_stop_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, as by default they end the process with no clean-up."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in _STOP_SIGNALS if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"{path} cannot be written, and is left as it was: {error}.") from None


def _sync(file: Path) -> None:
    """Flush a file to its disk. Some file systems report a full disk only now."""
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
