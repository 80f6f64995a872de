"""Unpack a model.tar.gz without letting it write outside its folder."""

import tarfile
import zlib
from pathlib import Path, PurePosixPath

from sagemaker_hf_inference.errors import StartupError

_LITTER = {".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini", "__pycache__", ".ipynb_checkpoints", ".git", ".cache"}


def is_litter(name: str) -> bool:
    """Whether an operating system or a tool left this file, rather than the user."""
    return name in _LITTER or name.startswith("._")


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
    except (tarfile.TarError, EOFError, zlib.error, OSError, KeyError) as error:
        raise StartupError(
            f"{archive} cannot be unpacked: {str(error).splitlines()[0]} Give a model folder or a whole model.tar.gz."
        ) from None
    return target


def _checked_member(member: tarfile.TarInfo, target: str) -> tarfile.TarInfo | None:
    # The standard filter would quietly make an absolute path relative.
    path = PurePosixPath(member.name)
    if path.is_absolute() or ".." in path.parts:
        raise tarfile.FilterError(f"{member.name!r} has an absolute path or '..' in it")
    return tarfile.data_filter(member, target)
