"""Which files a folder or a pattern stands for."""

import fnmatch
import glob
import os
import re
import sys
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from pathlib import PurePosixPath

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.logs import listed
from sagemaker_hf_inference.tools.scoring.storage import File, Remote, Storage, storage_at
from sagemaker_hf_inference.tools.scoring.whole_files import is_media

STATE = ".scored"  # the folder in an output that says which of its files are done
_NO_DATA = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?|thumbs\.db|desktop\.ini|~\$.*|.*_\$folder\$|.*\.crc")


def find_inputs(source: str, output: str) -> tuple[Storage, list[File]]:
    """The files by name, below the part of `source` that has no wildcard. None is in `output`, or in an earlier one."""
    root, pattern = _split(source)
    inputs = storage_at(root)
    found, output = sorted(inputs.files(partial(_may_hold_inputs, pattern))), storage_at(output).root
    states = {name.partition(f"/{STATE}/")[0] + "/" for name, *_ in found if f"/{STATE}/" in name}
    earlier = tuple(states | {f"{output}/".removeprefix(inputs.place_of(""))} - {""})
    wanted = [one for one in found if not f"{one.name}/".startswith(earlier) and _matches(one.name.split("/"), pattern)]
    is_named = not any(map(glob.has_magic, pattern))
    files = [one for one in wanted if is_named or is_data(PurePosixPath(one.name))]
    if skipped := [one.name for one in set(wanted) - set(files) if not re.search(r"(^|/)\.", one.name)]:
        print(f"Skipped, as no data: {listed(sorted(skipped))}", file=sys.stderr)
    if not files:
        raise StartupError(f"There is no file to score at {source}. Give a file, a folder, or a pattern in quotes.")
    return inputs, files


def _split(source: str) -> tuple[str, list[str]]:
    """The root, and the pattern for the names below it."""
    parts = source.rstrip("/").split("/")
    is_literal = os.path.exists(os.path.expanduser(source)) or not glob.has_magic(source)
    if not is_literal:
        first = next(place for place, part in enumerate(parts) if glob.has_magic(part))
        return "/".join(parts[:first]) or ("/" if first else "."), parts[first:]
    whole = storage_at(source)
    if whole.is_file() if isinstance(whole, Remote) else os.path.isfile(whole.root):
        return "/".join(parts[:-1]) or ("/" if parts[1:] else "."), [glob.escape(parts[-1])]
    return source, ["**"]


def _may_hold_inputs(pattern: Sequence[str], folder: str) -> bool:
    """Or the sign of an earlier output. This spares `*.csv` a walk through the whole of a home folder."""
    if (parts := folder.split("/"))[-1].startswith("."):
        return parts[-1] == STATE
    return all(map(fnmatch.fnmatchcase, parts, takewhile(lambda part: part != "**", pattern)))


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """As a shell has it, with ** for any number of folders. A folder that matches stands for all that is in it."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def is_data(path: PurePosixPath) -> bool:
    """As Spark has it, but that cameras name pictures such as _DSC0001.jpg."""
    if any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in path.parts[:-1]):
        return False
    is_marker = path.name.startswith("_") and not is_media(path.name)
    return not (is_marker or path.name.startswith(".") or _NO_DATA.fullmatch(path.name.lower()))
