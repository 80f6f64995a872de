"""Look at a job's files, to tell SageMaker how to split them and the container how to read the parts."""

import gzip
import logging
import mimetypes
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from sagemaker_hf_inference.aws.account import Account, CallError, translated_errors
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.csv_reader import normal_name, read_csv
from sagemaker_hf_inference.codecs.files import content_type_of_file
from sagemaker_hf_inference.codecs.text import LINE_END, encoding_of
from sagemaker_hf_inference.errors import AwsError, InferenceError
from sagemaker_hf_inference.models import s3
from sagemaker_hf_inference.settings import Settings

logger = logging.getLogger(__name__)

MAX_PAYLOAD_MB = 100
MAX_JOB_VALUE_BYTES = 10_240  # of one of a job's own variables

_MB = 10**6  # the smaller of its meanings, as AWS does not say which
_BY_LINE = (media_types.JSON, media_types.JSON_LINES, media_types.CSV, media_types.TEXT)
_MAX_FILES_READ, _MAX_BYTES_READ, _CHUNK = 200, 2**28, 2**16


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
    first_line: bytes = b""
    longest_line: int = 0
    last_line: int = 0  # which the next chunk may continue
    size: int = 0

    @property
    def is_in_first_line(self) -> bool:
        return self.last_line == self.size and self.size < _MB

    def add(self, chunk: bytes) -> None:
        lengths = [len(line) for line in chunk.split(b"\n")]
        if self.is_in_first_line:
            self.first_line += chunk[: lengths[0]]
        lengths[0] += self.last_line
        self.longest_line = max(self.longest_line, max(lengths) + 1)
        self.last_line = lengths[-1]
        self.size += len(chunk)


def inspect(
    account: Account, source: str, content_type: str | None, charset: str | None, environment: dict[str, str]
) -> Inputs:
    bucket, prefix = s3.split(source)
    sizes: dict[str, int] = {}
    with account.offline_if_unreadable():
        listing = account.find_all("s3", "list_objects_v2", "Contents", Bucket=bucket, Prefix=prefix)
        sizes = {entry["Key"]: entry["Size"] for entry in listing if entry["Size"]}
    if not sizes and not account.dry_run:
        raise AwsError(f"There is nothing at {source}. Give a file, or the prefix of several.")
    keys = list(sizes) or [prefix]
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
    needs_header = media.kind == media_types.CSV and not settings.csv_header
    try:
        scans = list(_scan(account, bucket, list(sizes)[:_MAX_FILES_READ]))
    except CallError as error:
        if needs_header:
            raise
        logger.warning("The input cannot be read from here, so its lines are taken to be short. %s", error)
        scans = []
    header = _header(scans, media.parameter("charset") or charset, settings) if needs_header and scans else None
    if header and len(header.encode()) > MAX_JOB_VALUE_BYTES:
        _require_fit(max([*sizes.values(), *(scan.size for scan in scans)]), "file whose header is over 10 KB", source)
        return inputs  # each file goes whole, with its own header
    longest = max((scan.longest_line for scan in scans), default=0)
    _require_fit(longest, "line", source)
    # No more than the longest line needs: a megabyte of short texts is already ten thousand of them.
    megabytes = min(longest // _MB + 1, MAX_PAYLOAD_MB)
    variables = {"SAGEMAKER_HF_CSV_HEADER": header} if header else lines
    return replace(inputs, is_split=True, payload_megabytes=megabytes, variables=variables)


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


def _scan(account: Account, bucket: str, keys: list[str]) -> Iterator[_Scan]:
    """Read each file's first line, and the rest of it for as long as the budget lasts."""
    budget = _MAX_BYTES_READ
    for key in keys:
        scan = _Scan(f"s3://{bucket}/{key}")
        with closing(_chunks(account, bucket, key)) as chunks:
            for chunk in chunks:
                if not scan.size and encoding_of(chunk, None) in ("utf-16", "utf-32"):
                    raise AwsError(f"{scan.uri} is UTF-16 or UTF-32, which SageMaker cannot split. Save it as UTF-8.")
                scan.add(chunk)
                budget -= len(chunk)
                if budget <= 0 and not scan.is_in_first_line:
                    break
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


def _header(scans: list[_Scan], charset: str | None, settings: Settings) -> str | None:
    """The header that the files share. The container must be told, since only a file's first part has it."""
    line, names = _first_row(scans[0], charset, settings)
    if not names:
        return None
    for scan in scans[1:]:
        other = _first_row(scan, charset, settings, is_strict=False)[1]
        if other and other != names:
            raise AwsError(f"{scans[0].uri} and {scan.uri} have different headers. Run a job for each kind of file.")
        if not other:
            logger.warning("%s has no header that we know, so its columns are read as in %s", scan.uri, scans[0].uri)
    # A variable loses the white space around it, and so the empty first column that pandas writes.
    before = '""' if line.startswith("\t") else ""
    after = '""' if line.endswith("\t") else ""
    return before + line + after


def _first_row(
    scan: _Scan, charset: str | None, settings: Settings, *, is_strict: bool = True
) -> tuple[str, list[str]]:
    """A file's first line, and the columns' names if it is a header."""
    try:
        line = LINE_END.split(scan.first_line.decode(encoding_of(scan.first_line, charset), "replace"))[0]
        table = read_csv(line, settings)
    except LookupError:
        raise AwsError(f"The encoding {charset!r} is unknown. Give one such as cp1252.") from None
    except InferenceError as error:
        if is_strict:
            raise AwsError(f"{scan.uri}: {error} Pass variables with --env.") from None
        return "", []
    return line, [normal_name(name) for name in table.names] if table.has_header else []
