"""The predictions of a file so far. They lie beside the output until that is written, so that a run can be resumed."""

import fcntl
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import Response, message_in, value_in

logger = logging.getLogger(__name__)

FORMAT = 1
_START = b'{"format": '


class Outcome(NamedTuple):
    status: int
    value: Any  # the prediction, or the error's message
    is_truncated: bool

    @classmethod
    def of(cls, response: Response) -> "Outcome":
        value = message_in(response.body) if response.status >= 400 else value_in(response.body)
        return cls(response.status, value, bool(response.usage.truncated))

    @property
    def is_error(self) -> bool:
        return self.status >= 400


class Journal:
    """JSON Lines: what is being scored, and then an outcome for each row."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file  # which is open for appending
        self.has_begun = False

    def begin(self, digests: dict[str, str], *, resumes: bool) -> int:
        """Give the number of rows that are done. `digests` has what predictions depend on, by its name in errors."""
        self._file.seek(0)
        if (first := self._file.readline()) and resumes:
            done = self._resume(first, digests)
        else:
            if first:
                logger.warning("Starting again from the first row, in place of an earlier run that was not finished")
            done = self._file.truncate(0)
            self.add({"format": FORMAT, **digests})
        self.has_begun = True
        return done

    def _resume(self, first: bytes, digests: dict[str, str]) -> int:
        if not isinstance(earlier := _read(first), dict) or earlier.get("format") != FORMAT:
            raise StartupError("The earlier run's file cannot be read. Leave out --resume to start again.")
        if changed := [name for name, digest in digests.items() if earlier.get(name) != digest]:
            raise StartupError(f"Since the earlier run, {changed[0]} changed. Leave out --resume to start again.")
        done, end = 0, len(first)
        # A row may be half written, and the interruption itself may have failed the last ones.
        while (outcome := _read(line := self._file.readline())) and Outcome(*outcome).status < 500:
            done, end = done + 1, end + len(line)
        self._file.truncate(end)
        return done

    def add(self, entry: Outcome | dict[str, Any]) -> None:
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()

    def __iter__(self) -> Iterator[Outcome]:
        self._file.seek(0)
        self._file.readline()
        return (Outcome(*json.loads(line)) for line in self._file)


def path_for(output: Path | None) -> Path | None:
    """Where an output's journal lies, or None if the output is no regular file.

    It is named by the stem, so that a run can be finished in another format. Packing passes over such a name.
    """
    is_file = output and (output.is_file() or not output.exists())
    return output.with_name(f"._{output.stem}.partial") if output and is_file else None


@contextmanager
def opened(path: Path | None, advice: str = "Add --resume to go on from there") -> Iterator[Journal]:
    """The journal at `path`, which is removed if the block ends well. Without a path it is a temporary one."""
    if path is None:
        with tempfile.TemporaryFile("a+b") as temporary:
            yield Journal(temporary)
        return
    if _is_foreign(path):
        raise StartupError(f"{path} is in the way of the rows that are kept for --resume. Name another --output.")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError("Another run is writing this output. Wait for it, or name another.") from None
        try:
            yield (journal := Journal(file))
        except BaseException:
            file.seek(0)
            if not (file.readline() and file.readline()):
                path.unlink()
            elif journal.has_begun:
                logger.warning("The rows so far are kept in %s. %s", path, advice)
            raise
        path.unlink()


def _is_foreign(path: Path) -> bool:
    """Whether something other than a journal has a journal's name."""
    if path.is_symlink() or not path.is_file():
        return os.path.lexists(path)
    with path.open("rb") as file:
        return not _START.startswith(file.read(len(_START)))


def _read(line: bytes) -> Any:
    with suppress(ValueError):
        return json.loads(line) if line.endswith(b"\n") else None
