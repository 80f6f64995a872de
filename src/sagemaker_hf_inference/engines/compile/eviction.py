"""Keep the engine cache under its size limit, by removing the engines that were used longest ago.

Beside each engine is an empty file. Its time is the engine's last use, and a process that uses the engine holds a
shared lock on it, which the kernel drops however that process ends. The files stay: removing a lock is a race.
"""

import fcntl
import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO

from sagemaker_hf_inference.core.disk import bytes_in

logger = logging.getLogger(__name__)

_held: dict[Path, IO[bytes]] = {}


def hold(folder: Path) -> None:
    """Mark an engine as used now, and as in use until this process ends."""
    with suppress(OSError):  # such as a file system without locks, where `shrink` then removes nothing
        _mark_of(folder).touch()
        if folder not in _held:
            _held[folder] = _mark_of(folder).open("ab")
            fcntl.flock(_held[folder], fcntl.LOCK_SH)


def shrink(engines: Path, max_bytes: int) -> None:
    """Remove engines until the rest fit. Drafts that a killed compiler has left count too."""
    sizes = {folder: bytes_in(folder) for folder in engines.iterdir() if folder.is_dir()}
    total = sum(sizes.values())
    for folder in sorted(sizes, key=_last_use):
        if total > max_bytes and _remove_if_unused(folder):
            logger.info("Removed the engine %s, to keep the cache under SAGEMAKER_HF_CACHE_BYTES", folder.name)
            total -= sizes[folder]
    if total > max_bytes:
        logger.warning("The engines in use take %d bytes, which is more than SAGEMAKER_HF_CACHE_BYTES", total)


def _mark_of(folder: Path) -> Path:
    return folder.with_suffix(".used")


def _last_use(folder: Path) -> float:
    try:
        return _mark_of(folder).stat().st_mtime
    except OSError:
        return 0


def _remove_if_unused(folder: Path) -> bool:
    try:
        with _mark_of(folder).open("ab") as mark:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
    except OSError:
        return False
    return True
