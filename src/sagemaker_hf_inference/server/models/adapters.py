"""A served model's adapters as they change. Workers keep no list: each request says which table held when it came.

A table and an added adapter's copy are files that never change, and go when the last request that may read them has.
So a new worker needs no catching up, and a request never sees half of a change.
"""

import asyncio
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from sagemaker_hf_inference.core.messages import AdapterChanges, AdapterSource, AdapterTable
from sagemaker_hf_inference.models import lora_files


class Adapters:
    def __init__(self, of_version: Callable[[], Mapping[str, AdapterSource]]) -> None:
        """`of_version` gives those that the model was loaded with."""
        self.table = AdapterTable()
        self.changing = asyncio.Lock()
        self._of_version = of_version
        self._changes: AdapterChanges = {}

    @property
    def have_been_used(self) -> bool:
        """Whether the model has ever had one. From then on, a name that is unknown may be a removed adapter's."""
        return bool(self.table.number or self._of_version())

    def get(self, name: str) -> AdapterSource | None:
        return self._changes.get(name, self._of_version().get(name))

    def all(self) -> list[AdapterSource]:
        return [one for one in {**self._of_version(), **self._changes}.values() if one]

    def set(self, name: str, source: AdapterSource | None, scratch: Path) -> None:
        """Add, replace or remove one, for the requests that arrive from now on."""
        changes = self._changes | {name: source}
        if source is None and name not in self._of_version():
            del changes[name]
        with tempfile.NamedTemporaryFile(prefix="adapters-", dir=scratch, delete=False) as file:
            table = AdapterTable(self.table.number + 1, file.name)
            weakref.finalize(table, _remove_table, file.name, changes)
            file.write(msgspec.json.encode(changes))
        self.table, self._changes = table, changes


def copied(source: AdapterSource, scratch: Path, *, pin: bool) -> AdapterSource:
    """An adapter with files of our own, since whoever added it may change or remove theirs."""
    folder = tempfile.mkdtemp(prefix="adapter-", dir=scratch)
    copy = msgspec.structs.replace(source, folder=folder, is_pinned=pin)
    weakref.finalize(copy, shutil.rmtree, folder, ignore_errors=True)
    for file in [file for name in lora_files.FILES if (file := Path(source.folder, name)).is_file()]:
        shutil.copyfile(file, Path(folder, file.name))
    return copy


def _remove_table(file: str, changes: AdapterChanges) -> None:
    """`changes` is given only so that it lives until now, and with it the adapters' copies."""
    Path(file).unlink(missing_ok=True)
