"""Where a data set lies: in a folder, or behind a URI such as s3://, which Arrow reads as it does for Ray."""

import fcntl
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from sagemaker_hf_inference.core.disk import DRAFT, atomic_file
from sagemaker_hf_inference.core.errors import StartupError

_WRITTEN_WHOLE = ("s3", "gcs", "abfs")  # an object shows there only once all of it has come


class File(NamedTuple):
    name: str  # below the root, with slashes
    size: int
    modified: int


@dataclass(frozen=True)
class Storage(ABC):
    root: str

    def place_of(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}"

    @abstractmethod
    def files(self, enters: Callable[[str], bool]) -> Iterator[File]:
        """Those below the root, if that exists. A folder for whose name `enters` is false may be left out."""

    @abstractmethod
    def reading(self, name: str) -> AbstractContextManager[Path]:
        """The file, or a copy of the same name, on this machine."""

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[Path]:
        """A draft, which becomes the file when the block ends well."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file if it is there."""

    @abstractmethod
    def claimed(self, state: str) -> AbstractContextManager[None]:
        """Mark it as an output by a file in the folder `state`, and keep other runs out where that can be done."""


def storage_at(root: str) -> Storage:
    return Remote(root.rstrip("/")) if "://" in root else Folder(os.path.realpath(os.path.expanduser(root)))


class Folder(Storage):
    def files(self, enters: Callable[[str], bool]) -> Iterator[File]:
        return self._files_in("", enters, ()) if os.path.isdir(self.root) else iter(())

    def _files_in(self, folder: str, enters: Callable[[str], bool], above: tuple[str, ...]) -> Iterator[File]:
        if (real := os.path.realpath(self.place_of(folder))) in above:  # a link to a folder that holds it
            return
        try:
            entries = list(os.scandir(real))
        except OSError:
            entries = []
            yield File(folder.rstrip("/"), 0, 0)  # which then fails as a file that cannot be read
        for entry in entries:
            try:
                if entry.is_dir() and enters(folder + entry.name):
                    yield from self._files_in(f"{folder}{entry.name}/", enters, (*above, real))
                elif entry.is_file() or not os.path.exists(entry):
                    yield File(folder + entry.name, entry.stat().st_size, entry.stat().st_mtime_ns)
            except OSError:
                yield File(folder + entry.name, 0, 0)

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        yield Path(self.root, name)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with suppress(OSError):  # which the next step reports
            (path := Path(self.root, name)).parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as draft:
            yield draft

    def remove(self, name: str) -> None:
        Path(self.root, name).unlink(missing_ok=True)

    @contextmanager
    def claimed(self, state: str) -> Iterator[None]:
        try:
            (folder := Path(self.root, state)).mkdir(parents=True, exist_ok=True)
            lock = (folder / "lock").open("a")
        except OSError as error:
            raise StartupError(f"{self.root} cannot be written: {error.strerror}. Name another --output.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError("Another run is writing this output. Wait for it, or name another.") from None
            yield

    def remove_drafts(self, names: list[str]) -> None:
        """Those that a killed process has left beside these files."""
        for folder in {Path(self.root, name).parent for name in names}:
            for draft in folder.glob(f"{DRAFT}*"):
                shutil.rmtree(draft, ignore_errors=True)


class Remote(Storage):
    @cached_property
    def _opened(self) -> tuple[Any, str]:
        import pyarrow.fs

        with self._reported(""):
            system, path = pyarrow.fs.FileSystem.from_uri(self.root)
        return system, path.rstrip("/")

    def __reduce__(self) -> tuple[Any, ...]:
        """Each machine finds its own credentials."""
        return Remote, (self.root,)

    def files(self, enters: Callable[[str], bool]) -> Iterator[File]:
        """Only the top folders are left out, as one request lists all that is below one."""
        from pyarrow.fs import FileSelector

        system, root = self._opened
        with self._reported(""):
            found = system.get_file_info(FileSelector(root, allow_not_found=True))
            for folder in [one.path for one in found if not one.is_file and enters(one.base_name)]:
                found += system.get_file_info(FileSelector(folder, recursive=True))
        return (File(one.path[len(root) + 1 :], one.size, one.mtime_ns or 0) for one in found if one.is_file)

    def is_file(self) -> bool:
        system, root = self._opened
        with self._reported(""):
            return bool(system.get_file_info(root).is_file)

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        system, root = self._opened
        with TemporaryDirectory() as folder:
            copy = Path(folder, Path(name).name)
            with self._reported(name), system.open_input_file(f"{root}/{name}") as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target, 2**23)
            yield copy

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        import pyarrow.fs

        system, root = self._opened
        with TemporaryDirectory() as folder:
            yield (draft := Path(folder, Path(name).name))
            parent, _, last = (target := f"{root}/{name}").rpartition("/")
            first = target if system.type_name in _WRITTEN_WHOLE else f"{parent}/{DRAFT}{last}"
            with self._reported(name):
                if first != target:
                    system.create_dir(parent)
                pyarrow.fs.copy_files(str(draft), first, destination_filesystem=system)
                if first != target:
                    system.move(first, target)

    def remove(self, name: str) -> None:
        system, root = self._opened
        with self._reported(name), suppress(FileNotFoundError):
            system.delete_file(f"{root}/{name}")

    @contextmanager
    def claimed(self, state: str) -> Iterator[None]:
        with self.writing(f"{state}/lock") as draft:
            draft.touch()
        yield

    @contextmanager
    def _reported(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise StartupError(f"{self.place_of(name)} cannot be reached: {error}") from None
