"""Look at a job's files, to tell SageMaker how to split them and the container how to read the parts."""

import codecs
import gzip
import logging
import mimetypes
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from sagemaker_hf_inference.aws.account import Account, CallError, translated_errors
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.columns import normal_name
from sagemaker_hf_inference.codecs.csv_reader import TEXT_COLUMNS, find_header, wanted_columns
from sagemaker_hf_inference.codecs.media_types import content_type_of_file
from sagemaker_hf_inference.codecs.text import LINE_END, codec_for
from sagemaker_hf_inference.core.errors import AwsError, InferenceError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.source import split_s3_uri

logger = logging.getLogger(__name__)

MAX_PAYLOAD_MB = 100
MAX_JOB_VALUE_BYTES = 10_240  # of one of a job's own variables

_MB = 10**6  # the smaller of its meanings, as AWS does not say which
_BY_LINE = (media_types.JSON, media_types.JSON_LINES, media_types.CSV, media_types.TEXT)
_MAX_FILES_READ, _MAX_BYTES_READ, _CHUNK = 200, 2**28, 2**16
_OPENING_QUOTE = re.compile(rb'(?:^|[,;\t]) *"')
_NOT_IN_NAMES = b'" \r\xef\xbb\xbf'  # the last three are a byte-order mark
_LONE_NAMES = {name.encode() for name in TEXT_COLUMNS}


@dataclass(frozen=True)
class Inputs:
    files: int
    content_type: str
    is_gzip: bool
    is_split: bool = False  # at line ends
    payload_megabytes: int = MAX_PAYLOAD_MB
    variables: dict[str, str] = field(default_factory=dict)


@dataclass
class _Scan:
    """What has been read of one file. Sizes are in bytes, after decompression."""

    uri: str
    head: bytes = b""  # the first line, and the rest of its chunk
    longest_line: int = 0
    last_line: int = 0  # which the next chunk may continue
    size: int = 0
    has_broken_cell: bool = False  # a quoted one with a line break in it
    repeats_first_line: bool = False
    has_lone_name: bool = False  # a later line that is only "text" or the like
    _unfinished: bytes = b""
    _first: bytes | None = None

    @property
    def is_in_first_line(self) -> bool:
        return self.last_line == self.size and self.size < _MB

    def add(self, chunk: bytes) -> None:
        lengths = [len(line) for line in chunk.split(b"\n")]
        if self.is_in_first_line:
            self.head += chunk
        lengths[0] += self.last_line
        self.longest_line = max(self.longest_line, max(lengths) + 1)
        self.last_line = lengths[-1]
        self.size += len(chunk)

    def add_csv(self, chunk: bytes) -> None:
        """Note the lines at which a part of a CSV must not start, or end."""
        *lines, rest = (self._unfinished + chunk).split(b"\n")
        self._unfinished = rest[-_MB:]
        self.has_broken_cell |= any(line.count(b'"') % 2 and _OPENING_QUOTE.search(line) for line in lines)
        names = [line.lower().translate(None, _NOT_IN_NAMES) for line in lines]
        if names and self._first is None:
            self._first = names.pop(0)
        self.repeats_first_line |= self._first in names
        self.has_lone_name |= not _LONE_NAMES.isdisjoint(names)


def inspect(
    account: Account, source: str, content_type: str | None, charset: str | None, environment: dict[str, str]
) -> Inputs:
    bucket, prefix = split_s3_uri(source)
    sizes: dict[str, int] = {}
    with account.offline_if_unreadable():
        listing = account.find_all("s3", "list_objects_v2", "Contents", Bucket=bucket, Prefix=prefix)
        sizes = {entry["Key"]: entry["Size"] for entry in listing if entry["Size"]}
    if not sizes and not account.dry_run:
        raise AwsError(f"There is nothing at {source}. Give a file, or the prefix of several.")
    keys = list(sizes) or [prefix]
    _require_no_answers(keys, source)
    _require_alike(keys, source, by_ending=not content_type)
    content_type = content_type or _type_of(keys[0])
    media = media_types.MediaType.parse(content_type)
    if charset and not media.parameter("charset"):
        content_type += f"; charset={charset}"
    inputs = Inputs(len(sizes), content_type, _is_gzip(keys[0]))

    lines = {"SAGEMAKER_HF_TEXT_LINES": "true"} if media.kind == media_types.TEXT else {}
    settings = Settings.read(lines | environment, batch_job=True)
    if media.kind not in _BY_LINE or (lines and not settings.text_lines):
        return inputs
    is_csv = media.kind == media_types.CSV
    needs_header = is_csv and not settings.csv_header
    try:
        scans = list(_scan(account, bucket, list(sizes)[:_MAX_FILES_READ], is_csv=is_csv))
    except CallError as error:
        if needs_header:
            raise
        logger.warning("The input cannot be read from here, so its lines are taken to be short. %s", error)
        scans = []
    heads = {scan.uri: _head_of(scan, media.parameter("charset") or charset) for scan in scans if is_csv}
    header = _header(heads, settings) if needs_header and heads else None
    variables = {"SAGEMAKER_HF_CSV_HEADER": header} if header else lines
    is_too_long = len((header or "").encode()) > MAX_JOB_VALUE_BYTES
    if what := "header is over 10 KB" if is_too_long else _why_whole(scans, header, needs_header=needs_header):
        _require_fit(max([*sizes.values(), *(scan.size for scan in scans)]), f"file whose {what},", source)
        return replace(inputs, variables={} if is_too_long else variables)  # each file goes whole, with its own header
    longest = max((scan.longest_line for scan in scans), default=0)
    _require_fit(longest, "line", source)
    # No more than the longest line needs: a megabyte of short texts is already ten thousand of them.
    megabytes = min(longest // _MB + 1, MAX_PAYLOAD_MB)
    return replace(inputs, is_split=True, payload_megabytes=megabytes, variables=variables)


def _why_whole(scans: list[_Scan], header: str | None, *, needs_header: bool) -> str | None:
    """Why the CSV files cannot be split at any line end: a row would be cut in two, or pass for a part's header."""
    if any(scan.has_broken_cell for scan in scans):
        return "cells have line breaks"
    if needs_header and any(scan.repeats_first_line if header else scan.has_lone_name for scan in scans):
        return "rows include one like a header"
    return None


def _require_no_answers(keys: list[str], source: str) -> None:
    names = {Path(key).name for key in keys}
    if found := next((key for key in keys if key.endswith(".out") and Path(key).stem in names), None):
        raise AwsError(
            f"{source} takes in {found}, which holds an earlier job's answers. "
            "Move those away, and give an --output that does not start with the input's prefix."
        )


def _is_gzip(key: str) -> bool:
    return key.lower().endswith(".gz")


def _name_of(key: str) -> Path:
    return Path(key).with_suffix("") if _is_gzip(key) else Path(key)


def _type_of(key: str) -> str:
    return content_type_of_file(_name_of(key), b"{")


def _require_alike(keys: list[str], source: str, *, by_ending: bool) -> None:
    """Refuse files of several kinds. A job reads all in one way, and would take a second kind's lines for texts."""
    kinds = {}
    for key in keys if by_ending else []:
        kind = _type_of(key)
        if kind != media_types.JSON or mimetypes.guess_type(_name_of(key))[0]:  # else the ending says nothing
            read_as = media_types.JSON if kind == media_types.JSON_LINES else kind
            kinds[read_as if kind in _BY_LINE else "whole files"] = key
    for examples in ({_is_gzip(key): key for key in keys}, kinds):
        if len(examples) > 1:
            raise AwsError(
                f"{source} has files of several kinds, such as {' and '.join(list(examples.values())[:2])}. "
                "Give a prefix whose files have one format and one compression."
            )


def _require_fit(size: int, what: str, source: str) -> None:
    if size > MAX_PAYLOAD_MB * _MB:
        raise AwsError(f"{source} has a {what} of over {MAX_PAYLOAD_MB} MB, which SageMaker cannot send. Split it.")


def _scan(account: Account, bucket: str, keys: list[str], *, is_csv: bool) -> Iterator[_Scan]:
    """Read each file's first line, and the rest of it for as long as the budget lasts."""
    budget = _MAX_BYTES_READ
    for key in keys:
        scan = _Scan(f"s3://{bucket}/{key}")
        with closing(_chunks(account, bucket, key)) as chunks:
            for chunk in chunks:
                if not scan.size and chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
                    raise AwsError(f"{scan.uri} is UTF-16 or UTF-32, which SageMaker cannot split. Save it as UTF-8.")
                scan.add(chunk)
                if is_csv:
                    scan.add_csv(chunk)
                budget -= len(chunk)
                if budget <= 0 and not scan.is_in_first_line:
                    break
            else:
                scan.add_csv(b"\n")  # for a last line with no end
        yield scan


def _chunks(account: Account, bucket: str, key: str) -> Generator[bytes, None, None]:
    uri = f"s3://{bucket}/{key}"
    with (
        translated_errors(f"Reading {uri}"),
        closing(account.client("s3").get_object(Bucket=bucket, Key=key)["Body"]) as body,
    ):
        stream = gzip.GzipFile(fileobj=body) if _is_gzip(key) else body
        try:
            yield from iter(partial(stream.read, _CHUNK), b"")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise AwsError(f"{uri} is not a whole gzip file: {error}.") from None


def _head_of(scan: _Scan, charset: str | None) -> str:
    encoding = charset or "utf-8"
    try:
        return codecs.getincrementaldecoder(codec_for(encoding))().decode(scan.head)  # which may end inside a character
    except LookupError:
        raise AwsError(f"The encoding {charset!r} is unknown. Give one such as cp1252.") from None
    except UnicodeError:
        raise AwsError(f"{scan.uri} is not {encoding}. Save it as UTF-8, or name its encoding in --encoding.") from None


def _header(heads: dict[str, str], settings: Settings) -> str | None:
    """The header that the files share. The container must be told, since only a file's first part has it."""
    first, *others = heads
    if not (names := _names_in(first, heads[first], settings)):
        return None
    for uri in others:
        other = _names_in(uri, heads[uri], settings, is_strict=False)
        # A first line that shares a name with the header is a header too, though it lacks the input's column.
        first_cells = {normal_name(cell) for cell in re.split(r'[,;\t"]', LINE_END.split(heads[uri], 1)[0])}
        if other != names and (other or (first_cells - {""}) & set(names)):
            raise AwsError(f"{first} and {uri} have different headers. Run a job for each kind of file.")
        if not other:
            logger.warning("%s has no header that we know, so its columns are read as in %s", uri, first)
    line = LINE_END.split(heads[first], 1)[0]
    # A variable loses the white space around it, and so the empty first column that pandas writes.
    before = '""' if line.startswith("\t") else ""
    after = '""' if line.endswith("\t") else ""
    return before + line + after


def _names_in(uri: str, head: str, settings: Settings, *, is_strict: bool = True) -> list[str]:
    """The names in a file's header, if it has one."""
    try:
        header = find_header(head, wanted_columns(settings), replace(settings, batch_job=False))
    except InferenceError as error:
        if not is_strict:
            return []
        advice = str(error).replace("SAGEMAKER_HF_CSV_COLUMN", "--column")
        raise AwsError(
            f"{uri}: {advice}".replace("SAGEMAKER_HF_CSV_HEADER", "--env SAGEMAKER_HF_CSV_HEADER=...")
        ) from None
    if header.line > header.is_in_text or any(LINE_END.search(name) for name in header.names):
        raise AwsError(
            f"{uri} does not have its header on line 1 alone, as a job needs. "
            "Remove the lines above it, and any line break in it."
        )
    return [normal_name(name) for name in header.names]
