"""Write a model.tar.gz, and unpack one without letting it write outside its folder."""

import gzip
import io
import json
import os
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

from sagemaker_hf_inference.core.disk import atomic_file
from sagemaker_hf_inference.core.errors import StartupError, is_disk_error
from sagemaker_hf_inference.core.progress import progress_bar
from sagemaker_hf_inference.models.contents import ARCHIVE_NOTE, Selection, files_to_ship
from sagemaker_hf_inference.models.files import read_json

try:
    from lzma import LZMAError
except ImportError:  # Python can be built without it, and then opens no such archive
    LZMAError = zlib.error  # type: ignore[assignment, misc]

FORMAT = 1

# What the standard library raises for a damaged archive, beside each format's own error.
DAMAGE = (zlib.error, LZMAError, OSError, ValueError, EOFError, RuntimeError, LookupError, OverflowError)

_UNREADABLE = (tarfile.TarError, *DAMAGE)
_FIXED_TIME = 946684800  # in 2000; zip, and so pip, refuses times before 1980


def leads_outside(name: str) -> bool:
    """Whether a file of this name could land outside the folder that it is written to."""
    path = PurePosixPath(name)
    return path.is_absolute() or ".." in path.parts


def unpack(archive: Path, target: Path) -> Path:
    if not hasattr(tarfile, "data_filter"):
        raise StartupError("This Python cannot unpack archives safely. Use 3.10.12, 3.11.4 or a later one.")
    try:
        with tarfile.open(archive) as tar:
            tar.extractall(target, filter=_checked_member)
    except tarfile.FilterError as error:
        raise StartupError(
            f"{archive} is refused: {error}. Pack it again from inside the model folder, with links resolved."
        ) from None
    except _UNREADABLE as error:
        raise_if_disk_error(archive, error)
        reason = str(error).partition("\n")[0].rstrip(":.")
        raise StartupError(
            f"{archive} cannot be unpacked: {reason}. Give a model folder or a whole model.tar.gz."
        ) from None
    return target


def raise_if_disk_error(archive: Path, error: Exception) -> None:
    """Blame the disk if unpacking failed there. A damaged archive raises OSErrors too."""
    if is_disk_error(error):
        raise StartupError(f"{archive} cannot be unpacked: {error}. Make room in TMPDIR.", 507) from None


def _checked_member(member: tarfile.TarInfo, target: str) -> tarfile.TarInfo | None:
    # The standard filter would quietly make an absolute path relative.
    if leads_outside(member.name):
        raise tarfile.FilterError(f"{member.name!r} has an absolute path or '..' in it")
    return tarfile.data_filter(member, target)


def require_known_format(folder: Path) -> None:
    """Refuse an archive of a later format. Those made by other tools have no note, and are read as they are."""
    note = read_json(folder / ARCHIVE_NOTE)
    if note is not None and note != {"format": FORMAT}:
        raise StartupError(
            f"{folder / ARCHIVE_NOTE} is from a later release. Upgrade sagemaker-hf-inference to serve it."
        )


def files_to_pack(
    folder: Path, output: Path, script: str | None, selection: Selection | None = None
) -> dict[str, Path]:
    return files_to_ship(
        folder, script, lambda path: path == folder / ARCHIVE_NOTE or path.resolve() == output.resolve(), selection
    )


def pack(folder: Path, output: Path, script: str | None = None) -> None:
    write(files_to_pack(folder, output, script), output, folder.name)


def write(files: dict[str, Path], output: Path, title: str) -> None:
    """Write the model's archive. The same files give the same bytes."""
    note = json.dumps({"format": FORMAT}).encode()
    with (
        atomic_file(output) as draft,
        progress_bar(f"Packing {title}", sum(path.stat().st_size for path in files.values())) as advance,
        draft.open("wb") as file,
        # Weights hardly compress, so a higher level would only take longer.
        gzip.GzipFile("", "wb", 1, file, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w", format=tarfile.PAX_FORMAT) as tar,
    ):
        tar.addfile(_member(ARCHIVE_NOTE, len(note), 0o644), io.BytesIO(note))
        for name, path in sorted(files.items()):
            status = path.stat()
            with path.open("rb") as content:
                tar.addfile(_member(name, status.st_size, 0o755 if status.st_mode & 0o100 else 0o644), content)
            advance(status.st_size)


def _member(name: str, size: int, mode: int) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.mtime = size, mode, _FIXED_TIME
    return member


_MANIFEST = "MAR-INF/MANIFEST.json"
_BAD_ZIP = (zipfile.BadZipFile, *DAMAGE)


def is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def unpack_zip(archive: Path, target: Path) -> Path:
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
    except _BAD_ZIP as error:
        raise_if_disk_error(archive, error)
        raise StartupError(f"{archive} is refused: {error}. Make it again with torch-model-archiver.") from None
    return target


def mar_manifest(place: Path) -> dict[str, Any] | None:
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
    except _BAD_ZIP as error:
        raise StartupError(
            f"The manifest of {place} cannot be read: {error}. Make it again with torch-model-archiver."
        ) from None
    return manifest


def mar_model(place: Path) -> dict[str, str]:
    facts = (mar_manifest(place) or {}).get("model")
    return {name: str(value) for name, value in facts.items()} if isinstance(facts, dict) else {}


def mar_file(folder: Path, name: str | None) -> Path | None:
    """The archive's file for a name, which may be module:function, or a built-in handler with no file."""
    base = Path((name or "").partition(":")[0]).name
    return next((path for path in (folder / base, folder / f"{base}.py") if base and path.is_file()), None)
