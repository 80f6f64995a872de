"""TorchServe's model archives: a zip with a manifest."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.models.archive import DAMAGE, leads_outside, raise_if_disk_error

_MANIFEST = "MAR-INF/MANIFEST.json"
_UNREADABLE = (zipfile.BadZipFile, *DAMAGE)


def is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def unpack(archive: Path, target: Path) -> Path:
    """Unpack a zip. zipfile writes links as plain files, so only the names can lead outside."""
    try:
        with zipfile.ZipFile(archive) as contents:
            for name in contents.namelist():
                if leads_outside(name):
                    raise ValueError(f"{name!r} has an absolute path or '..' in it")
            contents.extractall(target)
        # As a tar's members keep their times: by those, `transform --resume` tells that the model is the same.
        packed_at = archive.stat().st_mtime
        for file in target.rglob("*"):
            os.utime(file, (packed_at, packed_at))
    except _UNREADABLE as error:
        raise_if_disk_error(archive, error)
        raise StartupError(f"{archive} is refused: {error}. Make it again with torch-model-archiver.") from None
    return target


def manifest_of(place: Path) -> dict[str, Any] | None:
    """The manifest of a folder or a zip, if it has one."""
    try:
        if place.is_file() and is_zip(place):
            with zipfile.ZipFile(place) as contents:
                manifest = json.loads(contents.read(_MANIFEST))
        else:
            manifest = json.loads((place / _MANIFEST).read_bytes())
        if not isinstance(manifest, dict):
            raise ValueError("it is no JSON object")
    except (KeyError, FileNotFoundError, NotADirectoryError):
        return None
    except _UNREADABLE as error:
        raise StartupError(
            f"The manifest of {place} cannot be read: {error}. Make it again with torch-model-archiver."
        ) from None
    return manifest


def model_facts(place: Path) -> dict[str, str]:
    facts = (manifest_of(place) or {}).get("model")
    return {name: str(value) for name, value in facts.items()} if isinstance(facts, dict) else {}


def own_file(folder: Path, name: str | None) -> Path | None:
    """The archive's file for a name, which may be module:function, or a built-in handler with no file."""
    base = Path((name or "").partition(":")[0]).name
    return next((path for path in (folder / base, folder / f"{base}.py") if base and path.is_file()), None)
