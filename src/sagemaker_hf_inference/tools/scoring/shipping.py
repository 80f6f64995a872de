"""Send files to a Ray cluster's nodes through its object store. A runtime environment would take only small models."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

_PIECE_BYTES = 2**26

Piece = tuple[str, int, bytes]  # a file's name, its mode, and the next of its bytes


def pieces_of(files: Mapping[str, Path]) -> Iterator[Piece]:
    for name, path in files.items():
        with path.open("rb") as file:
            yield name, (mode := path.stat().st_mode), file.read(_PIECE_BYTES)
            while data := file.read(_PIECE_BYTES):
                yield name, mode, data


@dataclass(frozen=True)
class Shipment:
    """Make it in the driver, whose objects outlast any other node."""

    references: list[Any]

    @classmethod
    def of(cls, pieces: Iterable[Piece]) -> "Shipment":
        return cls(list(map(ray.put, pieces)))

    def unpack(self, folder: Path) -> Path:
        for name, mode, data in map(ray.get, self.references):
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(data)
            path.chmod(mode | 0o200)
        return folder
