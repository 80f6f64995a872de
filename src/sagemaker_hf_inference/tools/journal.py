"""The predictions of a file so far. They lie beside the output until that is written, so that a run can be resumed."""

import fcntl
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from sagemaker_hf_inference.core.errors import StartupError

logger = logging.getLogger(__name__)

FORMAT = 1
_START = b'{"format": '
Outcome = tuple[int, Any, bool]  # the status, the prediction or the error's message, and whether it was truncated


class Journal:
    """JSON Lines: what the run is of, and then an outcome for each row."""

    def __init__(self, file: IO[bytes], *, resumes: bool) -> None:
        self._file, self._resumes = file, resumes
        self.count = 0
        self.has_begun = False

    def begin(self, about: dict[str, str]) -> None:
        """Start or resume. `about` has a digest of each thing that the predictions depend on, by its name in errors."""
        self._file.seek(0)
        if first := self._file.readline():
            if self._resumes:
                self._resume(first, about)
                self.has_begun = True
                return
            logger.warning("Starting again from the first row, in place of an earlier run that was not finished")
        self._file.truncate(0)
        self._append({"format": FORMAT, **about})
        self.has_begun = True

    def _resume(self, first: bytes, about: dict[str, str]) -> None:
        earlier = _read(first)
        if not isinstance(earlier, dict) or earlier.get("format") != FORMAT:
            raise StartupError("The earlier run's file cannot be read. Leave out --resume to start again.")
        if changed := [name for name, digest in about.items() if earlier.get(name) != digest]:
            raise StartupError(f"Since the earlier run, {changed[0]} changed. Leave out --resume to start again.")
        end = self._file.tell()
        # A row may be half written, and the interruption itself may have failed the last ones.
        while (outcome := _read(line := self._file.readline())) and outcome[0] < 500:
            self.count += 1
            end += len(line)
        self._file.truncate(end)

    def add(self, outcome: Outcome) -> None:
        self._append(outcome)
        self.count += 1

    def _append(self, value: Any) -> None:
        self._file.seek(0, os.SEEK_END)
        self._file.write(json.dumps(value).encode() + b"\n")
        self._file.flush()

    def __iter__(self) -> Iterator[Outcome]:
        self._file.seek(0)
        self._file.readline()
        return map(json.loads, self._file)


def path_for(output: Path | None) -> Path | None:
    """Where an output's journal lies, or None if the output is no regular file.

    It is named by the stem, so that a run can be finished in another format. Packing passes over such a name.
    """
    is_file = output and (output.is_file() or not output.exists())
    return output.with_name(f"._{output.stem}.partial") if output and is_file else None


@contextmanager
def opened(path: Path | None, *, resumes: bool) -> Iterator[Journal]:
    """The journal at `path`, which is removed if the block ends well. Without a path it is a temporary one."""
    if path is None:
        with tempfile.TemporaryFile() as temporary:
            yield Journal(temporary, resumes=False)
        return
    if _is_foreign(path):
        raise StartupError(f"{path} is in the way of the rows that are kept for --resume. Name another --output.")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError("Another run is writing this output. Wait for it, or name another.") from None
        journal = Journal(file, resumes=resumes)
        try:
            yield journal
        except BaseException:
            file.seek(0)
            if not (file.readline() and file.readline()):
                path.unlink()
            elif journal.has_begun:
                logger.warning("The rows so far are kept in %s. Add --resume to go on from there", path)
            raise
        path.unlink()


def _is_foreign(path: Path) -> bool:
    """Whether something other than a journal has a journal's name."""
    if path.is_symlink() or not path.is_file():
        return os.path.lexists(path)
    with path.open("rb") as file:
        return not _START.startswith(file.read(len(_START)))


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()


def digest_of_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _read(line: bytes) -> Any:
    try:
        return json.loads(line) if line.endswith(b"\n") else None
    except ValueError:
        return None
