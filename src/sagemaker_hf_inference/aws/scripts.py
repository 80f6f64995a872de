"""Tell whether a model holds a script, without unpacking it."""

import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath
from typing import IO

from sagemaker_hf_inference.aws.account import Account, translated_errors
from sagemaker_hf_inference.core.progress import announced
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.contents import ARCHIVE_NOTE, is_junk
from sagemaker_hf_inference.models.source import split_s3_uri, unwrap

VARIABLES = ("SAGEMAKER_PROGRAM", "SAGEMAKER_SUBMIT_DIRECTORY", "SAGEMAKER_HF_CODE")

_MANIFEST = "MAR-INF/MANIFEST.json"  # which names a handler
_USUAL_FOLDERS = (".", "code")


def variables_in(environment: Mapping[str, str]) -> dict[str, str]:
    """Those that say where the script is."""
    return {name: environment[name] for name in VARIABLES if name in environment}


def outdated_variables(code: str | None, earlier: Mapping[str, str]) -> list[str]:
    """The `earlier` variables that would keep the container from running the script in the folder `code`."""
    if not code:
        return []
    has_namesake = Path(code, file_name(Settings.read(variables_in(earlier)))).expanduser().is_file()
    return ["SAGEMAKER_HF_CODE", *([] if has_namesake else ["SAGEMAKER_PROGRAM"])]


def file_name(settings: Settings) -> str:
    return settings.program.removesuffix(".py") + ".py"


def paths(settings: Settings) -> set[str]:
    """The files of a model that its container would take for the script."""
    folders = [*_USUAL_FOLDERS, *(one for one in _named_folders(settings) if not one.startswith("/"))]
    return {str(PurePosixPath(folder, file_name(settings))) for folder in folders} | {_MANIFEST}


def is_outside_the_model(settings: Settings) -> bool:
    """Whether the variables name a folder for the script that is no part of the model, such as one in the image."""
    return any(folder.startswith("/") for folder in _named_folders(settings))


def is_in_a_usual_folder(settings: Settings) -> bool:
    return all(folder in _USUAL_FOLDERS for folder in _named_folders(settings))


def _named_folders(settings: Settings) -> Iterator[str]:
    """The container's folders that the variables name. Those in the model are relative to it."""
    model = PurePosixPath(settings.base_dir, "model")
    for name in (settings.code, settings.submit_directory):
        if name and not name.startswith("s3://"):
            folder = PurePosixPath(name.removeprefix("file://"))
            yield str(folder.relative_to(model) if folder.is_relative_to(model) else folder)


def is_in(account: Account, source: str, settings: Settings) -> bool:
    """Whether a folder, an archive or an s3:// URI holds the script. Raises CallError if S3 cannot be read."""
    wanted, path = paths(settings), Path(source).expanduser()
    if source.startswith("s3://"):
        with announced(f"Looking for a script in {source}"):
            return _is_among(_names_in_s3(account, source, max(wanted)), wanted)
    if path.is_file():
        with path.open("rb") as file:
            return _is_among(_names_in_archive(file, max(wanted)), wanted)
    return path.is_dir() and any((unwrap(path, settings) / name).is_file() for name in wanted)


def _is_among(names: Iterable[str], wanted: set[str]) -> bool:
    files = []
    for path in map(PurePosixPath, names):
        if str(path) in wanted:
            return True
        if not any(map(is_junk, path.parts)):
            files.append(path.parts)
    # As the server does, step into a folder that wraps all the rest.
    while len({parts[:1] for parts in files}) == 1 and all(parts[1:] for parts in files) and files[0][0] != "code":
        files = [parts[1:] for parts in files]
        if not wanted.isdisjoint(map("/".join, files)):
            return True
    return False


def _names_in_s3(account: Account, uri: str, last: str) -> Iterator[str]:
    bucket, key = split_s3_uri(uri)
    if uri.endswith("/"):
        listing = account.find_all("s3", "list_objects_v2", "Contents", Bucket=bucket, Prefix=key)
        yield from (entry["Key"].removeprefix(key) for entry in listing if not entry["Key"].endswith("/"))
    elif found := account.find("s3", "get_object", Bucket=bucket, Key=key):
        with translated_errors(f"Reading {uri}"), closing(found["Body"]) as body:
            yield from _names_in_archive(body, last)


def _names_in_archive(stream: IO[bytes], last: str) -> Iterator[str]:
    """An archive's files. Ours start with their note and are sorted, so reading stops at the first name past `last`."""
    with suppress(tarfile.TarError), tarfile.open(fileobj=stream, mode="r|*") as tar:
        is_sorted = False
        for number, member in enumerate(tar):
            if is_sorted and member.name > last:
                return
            is_sorted |= number == 0 and member.name == ARCHIVE_NOTE
            if not member.isdir():
                yield member.name
