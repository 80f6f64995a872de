"""Files on disk: walk and measure folders, and write outputs whole or not at all, and never over an input."""

import os
import shutil
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from sagemaker_hf_inference.core.errors import StartupError

# Packing and serving pass over names that start so, should SIGKILL leave a draft behind.
DRAFT = "._draft-"


def walk(folders: Iterable[Path], enters: Callable[[os.DirEntry[str]], bool]) -> Iterator[os.DirEntry[str]]:
    """The entries below folders that may be changing, level by level. A folder with several links comes once."""
    pending, seen = deque(map(str, folders)), set()
    while pending:
        if (real := os.path.realpath(folder := pending.popleft())) not in seen:
            seen.add(real)
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    yield entry
                    with suppress(OSError):  # as for a link to itself, which must not hide the entries after it
                        if entry.is_dir() and enters(entry):
                            pending.append(entry.path)


def bytes_in(folder: Path) -> int:
    """The size of all files below a folder, without following links."""
    total = 0
    for entry in walk([folder], lambda entry: not entry.is_symlink()):
        with suppress(OSError):
            total += 0 if entry.is_dir() else entry.stat(follow_symlinks=False).st_size
    return total


def link_files(files: Mapping[str, Path], folder: Path) -> Path:
    """Make a folder that has a link to each file, under its name."""
    folder.mkdir()
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(path.absolute())
    return folder


def require_apart(output: Path | None, inputs: dict[str, str | Path | None]) -> None:
    """Refuse an output that is one of `inputs`, which are by their names in the error. None is standard output."""
    for what, name in inputs.items():
        with suppress(OSError):  # as for a new output or a Hub id
            path = Path(name or "").expanduser()
            if path.is_file() and os.path.samestat(os.stat(output or 1), path.stat()):
                raise StartupError(f"The output would be written over {what}, {name}. Name another in --output.")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Give a draft to write, which replaces `path` when the block ends well. An OSError becomes a StartupError."""
    with _reported(path):
        if path.exists() and not path.is_file():  # a pipe or a device holds nothing to lose, and cannot be replaced
            yield path
            return
        with _draft_folder((target := path.resolve()).parent) as folder:
            yield (draft := folder / target.name)
            if target.exists():
                shutil.copymode(target, draft)
            _sync(draft)
            draft.replace(target)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Give a draft to fill, which becomes the new or empty folder `path` when the block ends well."""
    target = path.resolve()
    with _reported(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        # A folder that exists may be a mount or a shell's working directory, so it is filled rather than replaced.
        with _draft_folder(target if (exists := target.is_dir()) else target.parent) as folder, ExitStack() as undo:
            (draft := folder / target.name).mkdir()
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                _sync(file)
            for entry in list(draft.iterdir()) if exists else [draft]:
                undo.callback(entry.rename(folder.parent / entry.name).rename, entry)
            undo.pop_all()


@contextmanager
def exit_on_stop_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, as by default they end the process with no clean-up."""

    def stop(received: int, _: object) -> None:
        # Again on leaving: this one may strike code that swallows it or raises another, as an import can.
        restore.callback(sys.exit, 128 + received)
        sys.exit(128 + received)

    with ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, stop)
                restore.callback(signal.signal, number, signal.SIG_DFL)
        yield


@contextmanager
def _draft_folder(parent: Path) -> Iterator[Path]:
    """A folder on the target's file system, where a rename is atomic. It is removed however the block ends."""
    with exit_on_stop_signals(), TemporaryDirectory(prefix=DRAFT, dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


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
