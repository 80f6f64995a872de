"""Read the user's own inputs in --samples: a file's lines or rows, or a folder's images."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.csv_reader import read_csv
from sagemaker_hf_inference.codecs.decoding import decode
from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.codecs.media_types import MediaType, content_type_of_file
from sagemaker_hf_inference.codecs.text import CHARSET_ADVICE, decode_text, split_lines
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.settings import UNLIMITED_ROWS, Settings

_MAX_SAMPLES = 1000
_FORMAT_ADVICE = "Save them as .txt, .csv or .jsonl, in UTF-8."


def read_samples(path: Path, settings: Settings) -> list[Any]:
    """The samples as decoded requests."""
    return _read_each(path, lambda file, data, kind: _requests_in(file, data, kind, settings))


def read_sample_bodies(path: Path, settings: Settings, content_type: str | None) -> list[tuple[bytes, str]]:
    """The samples as bodies, each with its type. With `content_type`, each line is one as it stands."""
    if path.is_dir():
        return _read_each(path, lambda _, data, kind: [(data, content_type or kind)])
    if content_type:
        return _read_each(path, lambda _, data, kind: [(line.encode(), content_type) for line in _lines_in(data)])
    return [(write_json(request), media_types.JSON) for request in read_samples(path, settings)]


def _read_each(path: Path, read: Callable[[Path, bytes, str], list[Any]]) -> list[Any]:
    """What `read` makes of each file, given its bytes and its content type."""
    samples = []
    try:
        images = [file for file in sorted(path.glob("*")) if content_type_of_file(file, b"").startswith("image/")]
        for file in images[:_MAX_SAMPLES] if path.is_dir() else [path]:
            samples += read(file, data := file.read_bytes(), content_type_of_file(file, data))
    except (OSError, InferenceError) as error:
        is_format = isinstance(error, InferenceError) and error.status == 415
        reason = f"Their format is unknown. {CHARSET_ADVICE}" if is_format else str(error)
        reason = reason.replace(CHARSET_ADVICE, _FORMAT_ADVICE)
        raise StartupError(f"The samples in {path} cannot be read: {reason}") from None
    if len(samples) < 2:
        raise StartupError(f"{path} has too few samples. Give a few hundred texts, a line each, or a folder of images.")
    return samples[:_MAX_SAMPLES]


def _requests_in(file: Path, data: bytes, kind: str, settings: Settings) -> list[Any]:
    settings, has_header = replace(settings, **UNLIMITED_ROWS), False
    if file.suffix == ".tsv":
        with suppress(InferenceError):
            has_header = bool(read_csv(decode_text(data), settings)[0].names)
    if kind == media_types.TEXT or (file.suffix == ".tsv" and not has_header):  # perhaps with a label beside each text
        return [{"inputs": max(line.split("\t"), key=len)} for line in _lines_in(data)]
    requests = [read() for read in decode(data, MediaType(kind), settings).readers]
    whole = requests[0].get("inputs") if isinstance(requests[0], dict) else requests[0]
    return [{"inputs": one} for one in whole] if len(requests) == 1 and isinstance(whole, list) else requests


def _lines_in(data: bytes) -> list[str]:
    return [line for line in split_lines(decode_text(data)) if line.strip()]
