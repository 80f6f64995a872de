"""Read SageMaker's data capture files, or files of requests, one record at a time."""

import base64
import gzip
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import IO, Any

import msgspec

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.query import CUSTOM_ATTRIBUTES
from sagemaker_hf_inference.codecs.tables import Reading, TableFile
from sagemaker_hf_inference.codecs.text import UTF8
from sagemaker_hf_inference.core.errors import AwsError, StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.tools.scoring.listing import is_data

_TABLES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", "")
_STARTS_AS_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')
_HEADER_VALUE = re.compile(r"[ -~]{0,1024}")  # as SageMaker allows
_ENCODING_ADVICE = re.compile(r", or [^.]*--encoding [^.]*")  # for a flag that only `transform` has


@dataclass
class Record:
    place: str  # its file and line
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    event: str | None = None  # SageMaker's id for it
    answer: bytes | None = None  # as it was captured
    fault: str | None = None  # why it cannot be read

    @property
    def name(self) -> str:
        return f"{self.event} ({self.place})" if self.event else self.place


class _Side(msgspec.Struct, rename="camel"):
    data: str
    encoding: str
    observed_content_type: str | None = None

    @property
    def content(self) -> bytes:
        return base64.b64decode(self.data, validate=True) if self.encoding.upper() == "BASE64" else self.data.encode()


class _Sides(msgspec.Struct, rename="camel"):
    endpoint_input: _Side
    endpoint_output: _Side | None = None


class _About(msgspec.Struct, rename="camel"):
    event_id: str | None = None
    custom_attributes: list[str] | str = ""


class _Event(msgspec.Struct, rename="camel"):
    capture_data: _Sides
    event_metadata: _About = msgspec.field(default_factory=_About)


@dataclass(frozen=True)
class _File:
    name: str
    size: int
    place: Path | Callable[[], AbstractContextManager[IO[bytes]]]  # on this disk, or what opens it


class Records:
    """The records in a file, a folder or an S3 prefix. What cannot be read becomes one with a `fault`."""

    def __init__(self, source: str, settings: Settings, region: str | None) -> None:
        # All are listed first, since an endpoint that captures would add our own requests to them.
        self._files = _in_s3(source, region) if source.startswith("s3://") else _on_disk(source)
        self._settings, self.size = settings, sum(file.size for file in self._files)
        self._read = self._left = 0  # bytes: not yet reported, and still to come of the current file
        if not self._files:
            raise StartupError(
                f"There are no files in {source}. Give a file, folder or s3:// prefix of captured data, which comes "
                "some minutes after the requests, or a file with a request on each line."
            )

    def __iter__(self) -> Iterator[Record]:
        self._read = 0
        for file in self._files:
            self._left = file.size
            try:
                with tempfile.TemporaryDirectory() as scratch:
                    yield from self._records_in(_as_plain_file(file, Path(scratch)), file.name)
            except UnicodeError:
                yield Record(file.name, fault="It is not UTF-8. Save it as UTF-8.")
            except (OSError, EOFError, zlib.error, StartupError, AwsError) as error:
                yield Record(file.name, fault=_ENCODING_ADVICE.sub("", str(error).replace(f"{scratch}/", "")))
            self._advance(self._left)

    def newly_read(self) -> int:
        """The bytes read since the last call, which for a compressed file or a table is rough."""
        size, self._read = self._read, 0
        return size

    def _advance(self, size: int) -> None:
        size = min(size, self._left)
        self._read, self._left = self._read + size, self._left - size

    def _records_in(self, path: Path, name: str) -> Iterator[Record]:
        with path.open("rb") as file:
            start = file.read(1024)
        kind = media_types.content_type_of_file(path, start)
        is_json = kind in (media_types.JSON, media_types.JSON_LINES) and path.suffix
        if is_json or (path.suffix.lower() in (".txt", "") and _STARTS_AS_JSON.match(start)):
            yield from self._json_records(path, name)
        elif path.suffix.lower() in _TABLES:
            for number, row in enumerate(TableFile(path, self._settings, Reading()).rows(), 1):
                yield (record := _request(f"{name}, row {number}", json.dumps(row.request, default=str)))
                self._advance(len(record.body))
        elif kind.startswith(("image/", "audio/", "video/")) or kind == media_types.NPY:
            yield Record(name, path.read_bytes(), {"content-type": kind})
        else:
            raise StartupError("It is no JSON Lines, table, picture or recording. Rename it, or move it elsewhere.")

    def _json_records(self, path: Path, name: str) -> Iterator[Record]:
        with path.open(encoding=UTF8) as file:
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            if not (first := next(lines, None)):
                return
            if first[1].strip() in ("[", "{"):  # one value, indented
                first = first[0], first[1] + file.read()
            for number, line in chain([first], lines):
                self._advance(len(line))
                try:
                    yield from _records_of(f"{name}, line {number}", line.strip())
                except json.JSONDecodeError as error:
                    fault = f"It is not JSON ({error.msg}: column {error.colno}). Put one whole request on each line."
                    yield Record(f"{name}, line {number + error.lineno - 1}", fault=fault)
                except (ValueError, RecursionError, msgspec.ValidationError) as error:
                    yield Record(f"{name}, line {number}", fault=f"It is no request or captured event: {error}.")


def _records_of(place: str, text: str) -> list[Record]:
    value = json.loads(text)
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return [_record_of(place, value, text)]
    if list(value[0]) == ["prefix"]:
        raise StartupError("It is a batch job's capture, which only lists files. Give the job's input files instead.")
    return [_record_of(f"{place}, item {number}", one, json.dumps(one)) for number, one in enumerate(value, 1)]


def _record_of(place: str, value: Any, text: str) -> Record:
    if not isinstance(value, dict):
        return _request(place, json.dumps({"inputs": value}))
    if "captureData" not in value:
        is_streamed = value.get("stream") is True  # and where a stream is cut is chance
        whole = {name: one for name, one in value.items() if name not in ("stream", "stream_options")}
        return _request(place, json.dumps(whole) if is_streamed else text)
    event = msgspec.convert(value, _Event)
    asked, answered, about = event.capture_data.endpoint_input, event.capture_data.endpoint_output, event.event_metadata
    attributes = about.custom_attributes
    headers = {
        "content-type": asked.observed_content_type or media_types.JSON,
        "accept": answered and answered.observed_content_type,  # what the caller asked for is not captured
        CUSTOM_ATTRIBUTES: attributes if isinstance(attributes, str) else ",".join(attributes),
    }
    given = {name: value for name, value in headers.items() if isinstance(value, str) and value}
    for name in (name for name, value in given.items() if not _HEADER_VALUE.fullmatch(value)):
        raise ValueError(f"no request could have had its {name}")
    return Record(place, asked.content, given, about.event_id, answered.content if answered else None)


def _request(place: str, body: str) -> Record:
    return Record(place, body.encode(), {"content-type": media_types.JSON})


def _as_plain_file(file: _File, scratch: Path) -> Path:
    """The file on this disk and unpacked, under a name that tells its format."""
    is_packed, place, path = file.name.lower().endswith(".gz"), file.place, scratch / Path(file.name).name
    if isinstance(place, Path) and not is_packed:
        return place
    path = path.with_suffix("") if is_packed else path
    with place.open("rb") if isinstance(place, Path) else place() as source, path.open("wb") as copy:
        shutil.copyfileobj(gzip.GzipFile(fileobj=source) if is_packed else source, copy)
    return path


def _is_wanted(name: str) -> bool:
    """What `transform` would score, less a report of ours."""
    return is_data(PurePosixPath(name)) and not name.lower().endswith((".html", "/"))


def _on_disk(source: str) -> list[_File]:
    root = Path(source).expanduser()
    if not (source and (root.is_file() or root.is_dir())):  # a pipe could not be read twice
        raise StartupError(f"There is no file or folder {source!r}. Give one, or an s3:// prefix.")
    paths = {str(path.relative_to(root)): path for path in sorted(root.rglob("*")) if path.is_file()}
    paths = {name: path for name, path in paths.items() if _is_wanted(name)} if root.is_dir() else {root.name: root}
    return [_File(name, path.stat().st_size, path) for name, path in paths.items()]


def _in_s3(prefix: str, region: str | None) -> list[_File]:
    from sagemaker_hf_inference.aws.account import Account

    account, folder = Account(region), prefix.rstrip("/") + "/"
    # As a bare prefix, .../reviews would take in the captures of .../reviews-2.
    found = list(account.objects(folder)) or [one for one in account.objects(prefix) if one[0] == prefix]
    names = ((uri.removeprefix(folder) if uri != prefix else uri.rpartition("/")[2], uri, size) for uri, size in found)
    return [_File(name, size, partial(account.open, uri)) for name, uri, size in names if size and _is_wanted(name)]
