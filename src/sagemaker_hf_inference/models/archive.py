"""Write a model.tar.gz, and unpack one, or TorchServe's zip with a manifest, without letting it leave its folder."""

import gzip
import io
import json
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from sagemaker_hf_inference.core.disk import atomic_file
from sagemaker_hf_inference.core.errors import StartupError, is_disk_error
from sagemaker_hf_inference.core.progress import progress_bar
from sagemaker_hf_inference.models.contents import ARCHIVE_NOTE, Files
from sagemaker_hf_inference.models.files import FORMAT

try:
    from lzma import LZMAError
except ImportError:  # Python can be built without it, and then opens no such archive
    LZMAError = zlib.error  # type: ignore[assignment, misc]

# What the standard library raises for a damaged archive, beside each format's own error.
DAMAGE = (zlib.error, LZMAError, OSError, ValueError, EOFError, RuntimeError, LookupError, OverflowError)

_MANIFEST = "MAR-INF/MANIFEST.json"
_MAR_ADVICE = "Make it again with torch-model-archiver."
_TAR_ADVICE = "Give a model folder, or a whole model.tar.gz that was packed from inside one, with links resolved."
_FIXED_TIME = 946684800  # in 2000; zip, and so pip, refuses times before 1980


def leads_outside(name: str) -> bool:
    """Whether a file of this name could land outside the folder that it is written to."""
    return PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts


def unpack(archive: Path, target: Path) -> Path:
    if not os.access(archive, os.R_OK):
        raise StartupError(f"{archive} cannot be read. Give this user the right to read it.")
    extract, advice = (_extract_zip, _MAR_ADVICE) if _is_zip(archive) else (_extract_tar, _TAR_ADVICE)
    try:
        extract(archive, target)
    except (tarfile.TarError, zipfile.BadZipFile, *DAMAGE) as error:
        if is_disk_error(error):  # a damaged archive raises OSErrors too
            raise StartupError(f"{archive} cannot be unpacked: {error}. Make room in TMPDIR.", 507) from None
        reason = str(error).partition("\n")[0].rstrip(":.")
        raise StartupError(f"{archive} is refused: {reason}. {advice}") from None
    return target


def _extract_tar(archive: Path, target: Path) -> None:
    if not hasattr(tarfile, "data_filter"):
        raise StartupError("This Python cannot unpack archives safely. Use 3.10.12, 3.11.4 or a later one.")

    def checked_member(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
        _checked(member.name)  # the standard filter would quietly make an absolute path relative
        return tarfile.data_filter(member, folder)

    with tarfile.open(archive) as tar:
        tar.extractall(target, filter=checked_member)


def _extract_zip(archive: Path, target: Path) -> None:
    with zipfile.ZipFile(archive) as contents:  # which writes links as plain files, so only names can lead outside
        contents.extractall(target, [_checked(name) for name in contents.namelist()])
    # As a tar's members keep their times: by those, `transform --resume` tells that the model is the same.
    for file in target.rglob("*"):
        os.utime(file, (archive.stat().st_mtime,) * 2)


def _checked(name: str) -> str:
    if leads_outside(name):
        raise ValueError(f"{name!r} has an absolute path or '..' in it")
    return name


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def write(files: Files, output: Path, title: str) -> None:
    """Write the model's archive. The same files give the same bytes."""
    note = json.dumps({"format": FORMAT}).encode()
    with (
        progress_bar(f"Packing {title}", sum(path.stat().st_size for path in files.values())) as advance,
        atomic_file(output) as draft,
        draft.open("wb") as file,
        # Weights hardly compress, so a higher level would only take longer.
        gzip.GzipFile("", "wb", 1, file, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w", format=tarfile.PAX_FORMAT) as tar,
    ):
        tar.addfile(_member(ARCHIVE_NOTE, len(note), 0o644), io.BytesIO(note))
        for name, path in sorted(files.items()):
            status = path.stat()
            with _ReportingFile(path, advance) as content:
                tar.addfile(_member(name, status.st_size, 0o755 if status.st_mode & 0o100 else 0o644), content)


class _ReportingFile(io.BufferedReader):
    """Moves a bar as it is read, since one file of weights is most of a model."""

    def __init__(self, path: Path, advance: Callable[[float], None]) -> None:
        super().__init__(io.FileIO(path))
        self._advance = advance

    def read(self, size: int | None = -1, /) -> bytes:
        self._advance(len(data := super().read(size)))
        return data


def _member(name: str, size: int, mode: int) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.mtime = size, mode, _FIXED_TIME
    return member


def mar_manifest(place: Path) -> dict[str, Any] | None:
    """The manifest of a folder or a zip, if it has one."""
    try:
        if place.is_file() and _is_zip(place):
            with zipfile.ZipFile(place) as contents:
                manifest = json.loads(contents.read(_MANIFEST))
        else:
            manifest = json.loads((place / _MANIFEST).read_bytes())
        if not isinstance(manifest, dict):
            raise ValueError("it is no JSON object")
    except (KeyError, FileNotFoundError, NotADirectoryError):
        return None
    except (zipfile.BadZipFile, *DAMAGE) as error:
        raise StartupError(f"The manifest of {place} cannot be read: {error}. {_MAR_ADVICE}") from None
    return manifest


def mar_model(place: Path) -> dict[str, str]:
    facts = (mar_manifest(place) or {}).get("model")
    return {name: str(value) for name, value in facts.items()} if isinstance(facts, dict) else {}


def mar_file(folder: Path, name: str | None) -> Path | None:
    """The archive's file for a name, which may be module:function, or a built-in handler with no file."""
    base = Path((name or "").partition(":")[0]).name
    return next((path for path in (folder / base, folder / f"{base}.py") if base and path.is_file()), None)
