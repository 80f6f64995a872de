"""Know the archives and folders that `package` and `optimize` have written, so that no later run takes them in."""

import gzip
import zlib
from pathlib import Path

ARCHIVE_NOTE = "sagemaker-hf-archive.json"
OPTIMIZED_NOTE = "sagemaker-hf.json"


def is_packaged(path: Path) -> bool:
    """Whether a file is an archive from `package`, whose first member is its note. A tar starts with that name."""
    if not path.is_file():
        return False
    start = ARCHIVE_NOTE.encode() + b"\0"
    try:
        with gzip.open(path) as file:
            return file.read(len(start)) == start
    except (OSError, EOFError, zlib.error):
        return False


def optimized_copies(names: set[str]) -> list[str]:
    """Among a model's files, the folders from `optimize` that copy it. One with another model is a part of it."""
    own = {name for name in names if name.endswith((".json", ".py")) and name != OPTIMIZED_NOTE}
    folders = [name.removesuffix(OPTIMIZED_NOTE) for name in sorted(names) if name.endswith(f"/{OPTIMIZED_NOTE}")]
    return [folder for folder in folders if any(folder + name in names for name in own)]
