"""Requests that lie in a local file."""

from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.csv_reader import read_csv
from sagemaker_hf_inference.codecs.media_types import content_type_of_file
from sagemaker_hf_inference.codecs.text import CHARSET_ADVICE, decode_text, split_lines
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.settings import UNLIMITED_ROWS, Settings

_MAX_SAMPLES = 1000
_FORMAT_ADVICE = "Save them as .txt, .csv or .jsonl, in UTF-8."


def read_samples(path: Path, settings: Settings) -> list[Any]:
    """Decoded requests, one for each line or row of a file, or for each image in a folder."""
    settings = replace(settings, **UNLIMITED_ROWS)
    return _read_each(path, lambda file: _requests_in(file, settings))


def read_sample_bodies(path: Path, settings: Settings, content_type: str | None) -> list[tuple[bytes, str]]:
    """The samples as bodies, each with its type. With `content_type`, each line is one as it stands."""
    from sagemaker_hf_inference.codecs.json_format import write_json  # it brings Pillow, which `--help` does not need

    settings = replace(settings, **UNLIMITED_ROWS)

    def bodies_in(file: Path) -> list[tuple[bytes, str]]:
        if path.is_dir():
            return [(file.read_bytes(), content_type or content_type_of_file(file, b""))]
        if content_type:
            lines = split_lines(decode_text(file.read_bytes()))
            return [(line.encode(), content_type) for line in lines if line.strip()]
        return [(write_json(request), media_types.JSON) for request in _requests_in(file, settings)]

    return _read_each(path, bodies_in)


def _read_each(path: Path, read: Callable[[Path], list[Any]]) -> list[Any]:
    try:
        images = (file for file in sorted(path.glob("*")) if content_type_of_file(file, b"").startswith("image/"))
        files = list(images)[:_MAX_SAMPLES] if path.is_dir() else [path]
        samples = [sample for file in files for sample in read(file)]
    except (OSError, InferenceError) as error:
        reason = str(error).replace(CHARSET_ADVICE, _FORMAT_ADVICE)
        raise StartupError(f"The samples in {path} cannot be read: {reason}") from None
    if len(samples) < 2:
        raise StartupError(f"{path} has too few samples. Give a few hundred texts, a line each, or a folder of images.")
    return samples[:_MAX_SAMPLES]


def _requests_in(file: Path, settings: Settings) -> list[Any]:
    from sagemaker_hf_inference.codecs.decoding import READABLE, decode  # it brings NumPy, which `--help` does not need

    data = file.read_bytes()
    kind = content_type_of_file(file, data)
    if not any(fnmatchcase(media_types.MediaType(kind).kind, readable) for readable in READABLE):
        raise InferenceError(f"{kind} is no format for samples. {_FORMAT_ADVICE}")
    if kind == media_types.TEXT or (file.suffix == ".tsv" and not _has_header(data, settings)):
        return [{"inputs": max(line.split("\t"), key=len)} for line in split_lines(decode_text(data)) if line.strip()]
    requests = [read() for read in decode(data, media_types.MediaType(kind), settings).readers]
    whole = requests[0].get("inputs") if isinstance(requests[0], dict) else requests[0]
    return [{"inputs": one} for one in whole] if len(requests) == 1 and isinstance(whole, list) else requests


def _has_header(data: bytes, settings: Settings) -> bool:
    try:
        return bool(read_csv(decode_text(data), settings).header.names)
    except InferenceError:
        return False
