"""Look at a batch job's files, to tell SageMaker how to split them and the container how to read the parts."""

import codecs
import gzip
import logging
import mimetypes
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from sagemaker_hf_inference.aws.account import Account, CallError
from sagemaker_hf_inference.aws.options import JobOptions
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.columns import normal_name
from sagemaker_hf_inference.codecs.csv_reader import TEXT_COLUMNS, find_header, wanted_columns
from sagemaker_hf_inference.codecs.text import LINE_END, UTF8, WIDE_MARKS, codec_for
from sagemaker_hf_inference.core.errors import AwsError, InferenceError
from sagemaker_hf_inference.core.settings import Settings

logger = logging.getLogger(__name__)

MAX_PAYLOAD_MB = 100

_MAX_HEADER_BYTES = 10_240  # as for any of a job's own variables
_MB = 10**6  # the smaller of its meanings, as AWS does not say which
_BY_LINE = (media_types.JSON, media_types.JSON_LINES, media_types.CSV, media_types.TEXT)
_MAX_FILES_READ, _MAX_BYTES_READ, _CHUNK = 200, 2**28, 2**16
_OPENING_QUOTE = re.compile(rb'(?:^|[,;\t]) *"')
_NOT_IN_NAMES = b'" \r' + codecs.BOM_UTF8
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
    head: bytes = b""  # the first lines of a CSV
    longest_line: int = 0
    size: int = 0
    has_broken_cell: bool = False  # a quoted one with a line break in it
    repeats_first_line: bool = False
    has_lone_name: bool = False  # a later line that is only "text" or the like
    _first: bytes = b""

    def add(self, chunk: bytes, *, is_csv: bool) -> None:
        """Take the next whole lines. Of a CSV, note those at which a part must not start, or end."""
        if not self.size and chunk.startswith(WIDE_MARKS):
            raise AwsError(f"{self.uri} is UTF-16 or UTF-32, which SageMaker cannot split. Save it as UTF-8.")
        lines = chunk.removesuffix(b"\n").split(b"\n")
        if is_csv:
            self.has_broken_cell |= any(line.count(b'"') % 2 and _OPENING_QUOTE.search(line) for line in lines)
            names = [line.lower().translate(None, _NOT_IN_NAMES) for line in lines]
            if not self.size:
                self.head, self._first = chunk[:_MB], names.pop(0)
            self.repeats_first_line |= self._first in names
            self.has_lone_name |= not _LONE_NAMES.isdisjoint(names)
        self.longest_line = max(self.longest_line, max(map(len, lines)) + 1)
        self.size += len(chunk)
        _require_fit(self.longest_line, "line", self.uri)


def inspect(account: Account, options: JobOptions) -> Inputs:
    source = options.source
    sizes: dict[str, int] = {}
    with account.offline_if_unreadable():
        sizes = {uri: size for uri, size in account.objects(source) if size}
    if not sizes and not account.dry_run:
        raise AwsError(f"There is nothing at {source}. Give a file, or the prefix of several.")
    uris = list(sizes) or [source]
    _check_files(uris, source, by_ending=not options.content_type)
    content_type = options.content_type or _type_of(uris[0])
    media = media_types.MediaType.parse(content_type)
    if options.encoding and not media.parameter("charset"):
        content_type += f"; charset={options.encoding}"
    inputs = Inputs(len(sizes), content_type, _is_gzip(uris[0]))

    lines = {"SAGEMAKER_HF_TEXT_LINES": "true"} if media.kind == media_types.TEXT else {}
    settings = Settings.read(lines | options.variables, batch_job=True)
    if media.kind not in _BY_LINE or (lines and not settings.text_lines):
        # A small limit lets SageMaker send many files at once. How large a compressed one becomes is not known.
        largest = MAX_PAYLOAD_MB * _MB if inputs.is_gzip or not sizes else max(sizes.values())
        _require_fit(largest, "file", source)
        return replace(inputs, payload_megabytes=_megabytes_for(largest))
    is_csv = media.kind == media_types.CSV
    needs_header = is_csv and not settings.csv_header
    try:
        scans = list(_scan(account, list(sizes)[:_MAX_FILES_READ], is_csv=is_csv))
    except CallError as error:
        if needs_header:
            raise
        logger.warning("The input cannot be read from here, so its lines are taken to be short. %s", error)
        scans = []
    heads = {scan.uri: _head_of(scan, media.parameter("charset") or options.encoding or "utf-8") for scan in scans}
    header = _header(heads, settings) if needs_header and heads else None
    variables = {"SAGEMAKER_HF_CSV_HEADER": header} if header else lines

    # A CSV goes whole if a row would be cut in two, or pass for the header of a part.
    if len((header or "").encode()) > _MAX_HEADER_BYTES:
        why_whole, variables = "header is over 10 KB", {}
    elif any(scan.has_broken_cell for scan in scans):
        why_whole = "cells have line breaks"
    elif needs_header and any(scan.repeats_first_line if header else scan.has_lone_name for scan in scans):
        why_whole = "rows include one like a header"
    else:
        longest = max((scan.longest_line for scan in scans), default=0)
        # No more than the longest line needs: a megabyte of short texts is already ten thousand of them.
        return replace(inputs, is_split=True, payload_megabytes=_megabytes_for(longest), variables=variables)
    _require_fit(max([*sizes.values(), *(scan.size for scan in scans)]), f"file whose {why_whole},", source)
    return replace(inputs, variables=variables)


def _megabytes_for(size: int) -> int:
    return min(size // _MB + 1, MAX_PAYLOAD_MB)


def _is_gzip(uri: str) -> bool:
    return uri.lower().endswith(".gz")


def _name_of(uri: str) -> Path:
    key = Path(uri.removeprefix("s3://").partition("/")[2])
    return key.with_suffix("") if _is_gzip(key.name) else key


def _type_of(uri: str) -> str:
    return media_types.content_type_of_file(_name_of(uri), b"{")


def _check_files(uris: list[str], source: str, *, by_ending: bool) -> None:
    """Refuse earlier answers, and files of several kinds: a job reads all in one way, and would misread the others."""
    names = {Path(uri).name for uri in uris}
    for uri in (uri for uri in uris if uri.endswith(".out") and Path(uri).stem in names):
        raise AwsError(
            f"{source} takes in {uri}, which holds an earlier job's answers. "
            "Move those away, and give an --output that does not start with the input's prefix."
        )
    kinds = {}
    for uri in uris if by_ending else []:
        kind = _type_of(uri)
        if kind != media_types.JSON or mimetypes.guess_type(_name_of(uri))[0]:  # else the ending says nothing
            read_as = media_types.JSON if kind == media_types.JSON_LINES else kind
            kinds[read_as if kind in _BY_LINE else "whole files"] = uri
    for examples in ({_is_gzip(uri): uri for uri in uris}, kinds):
        if len(examples) > 1:
            raise AwsError(
                f"{source} has files of several kinds, such as {' and '.join(list(examples.values())[:2])}. "
                "Give a prefix whose files have one format and one compression."
            )


def _require_fit(size: int, what: str, source: str) -> None:
    if size > MAX_PAYLOAD_MB * _MB:
        raise AwsError(f"{source} has a {what} of over {MAX_PAYLOAD_MB} MB, which SageMaker cannot send. Split it.")


def _scan(account: Account, uris: list[str], *, is_csv: bool) -> Iterator[_Scan]:
    """Read each file's first lines, and the rest of it for as long as the budget lasts."""
    budget = _MAX_BYTES_READ
    for scan in map(_Scan, uris):
        try:
            with account.open(scan.uri) as body:
                stream = gzip.GzipFile(fileobj=body) if _is_gzip(scan.uri) else body
                while (budget > 0 or not scan.size) and (chunk := stream.read(_CHUNK)):
                    chunk += stream.readline(MAX_PAYLOAD_MB * _MB if budget > 0 else _MB)
                    scan.add(chunk, is_csv=is_csv)
                    budget -= len(chunk)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise AwsError(f"{scan.uri} is not a whole gzip file: {error}.") from None
        yield scan


def _head_of(scan: _Scan, charset: str) -> str:
    try:
        if (codec := codec_for(charset, scan.head)) != UTF8 and scan.head.startswith(codecs.BOM_UTF8):
            raise AwsError(f"{scan.uri} is marked as UTF-8. Leave out --encoding, and any charset in --content-type.")
        return codecs.getincrementaldecoder(codec)().decode(scan.head)  # which may end inside a character
    except LookupError:
        raise AwsError(f"The encoding {charset!r} is unknown. Give one such as cp1252.") from None
    except UnicodeError:
        raise AwsError(f"{scan.uri} is not {charset}. Save it as UTF-8, or name its encoding in --encoding.") from None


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
