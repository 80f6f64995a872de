"""Read a text, CSV, JSON Lines, .xlsx or Parquet file of any size, as a request for each row. Text may be gzipped."""

import base64
import codecs
import csv
import gzip
import io
import zlib
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from itertools import chain, islice, repeat
from pathlib import Path
from typing import IO, Any, cast

from sagemaker_hf_inference.codecs import media_types, sheets
from sagemaker_hf_inference.codecs.columns import by_key, normal_name
from sagemaker_hf_inference.codecs.csv_reader import TEXT_COLUMNS, find_header, read_rows, wanted_columns
from sagemaker_hf_inference.codecs.csv_rows import lines_of, width_of
from sagemaker_hf_inference.codecs.json_format import read_json
from sagemaker_hf_inference.codecs.text import UTF8, codec_for
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.settings import UNLIMITED_ROWS, Settings

_HEAD_LINES = 2000  # in which the header and the delimiter must show


class Format(Enum):
    """A table's format, by its usual ending."""

    CSV = ".csv"  # or lines of plain text
    JSON_LINES = ".jsonl"
    WORKBOOK = ".xlsx"
    PARQUET = ".parquet"


@dataclass(frozen=True)
class Reading:
    """The flags that say how a file is read."""

    encoding: str | None = None
    sheet: str | None = None
    with_columns: bool = True  # a script's request has the row's columns beside "inputs"
    content_type: str | None = None  # if not the one that its name tells


@dataclass
class Row:
    record: dict[str, Any]  # all its cells, by the keys of `TableFile.titles`
    request: Any


class TableFile:
    def __init__(self, path: Path, settings: Settings, reading: Reading) -> None:
        with unpacked(path) as file:
            start, is_gzip = file.read(64), isinstance(file, gzip.GzipFile)
        kind = media_types.MediaType.parse(
            reading.content_type or media_types.content_type_of_file(plain_name(path), start)
        ).kind
        self.path, self.reading, self.format = path, reading, _format_of(path, start, kind)
        if is_gzip and self.format in (Format.WORKBOOK, Format.PARQUET):
            raise StartupError(f"{path} is a {self.format.value} file that is compressed again. Unpack it first.")
        if reading.sheet and self.format != Format.WORKBOOK:
            raise StartupError(f"{path} is no workbook, so it has no sheets. Leave out --sheet.")
        try:
            self._codec = codec_for(reading.encoding or "utf-8", start)
            io.TextIOWrapper(io.BytesIO(), self._codec)  # which refuses a codec that is not for text, such as hex
        except LookupError:
            raise StartupError(f"The encoding {reading.encoding!r} is unknown. Give one such as cp1252.") from None
        self._has_utf8_mark = start.startswith(codecs.BOM_UTF8)
        if self._has_utf8_mark and self._codec != UTF8:
            raise StartupError(f"{path} is marked as UTF-8. Leave out --encoding.")
        self.is_plain_utf8 = self._codec == UTF8 and not self._has_utf8_mark
        self._settings = replace(settings, batch_job=False, **UNLIMITED_ROWS)
        self._is_plain_text = kind == media_types.TEXT and not settings.csv_column
        # These two are known once the rows have been read. A title is a column's name as written, and may repeat.
        self.titles: dict[str, str] = {}
        self.delimiter = ","

    def rows(self) -> Generator[Row, None, None]:
        try:
            if self.format == Format.WORKBOOK:
                yield from self._sheet_rows()
            elif self.format == Format.PARQUET:
                yield from map(self._row_for, sheets.parquet_records(self.path))
            else:
                yield from self._csv_rows() if self.format == Format.CSV else self._json_rows()
        except UnicodeError:
            encoding = self.reading.encoding
            other = "name its encoding in --encoding" if encoding else "add --encoding cp1252 or --encoding utf-16"
            advice = "" if self._has_utf8_mark else f", or {other}"
            raise StartupError(f"{self.path} is not {encoding or 'utf-8'}. Save it as UTF-8{advice}.") from None
        except InferenceError as error:
            reason = str(error).replace("SAGEMAKER_HF_CSV_COLUMN", "--column")
            reason = reason.replace("he CSV", "he sheet") if self.format == Format.WORKBOOK else reason
            raise StartupError(f"{self.path}: {reason}") from None

    def _lines(self) -> Iterator[str]:
        with unpacked(self.path) as file:
            for line in io.TextIOWrapper(file, self._codec, newline="\n"):
                if "\0" in line:
                    raise InferenceError("It has NUL bytes. Remove them, or if it is UTF-16, give --encoding utf-16.")
                yield from lines_of(line)

    def _json_rows(self) -> Iterator[Row]:
        for number, line in enumerate(self._lines(), 1):
            if line.strip():
                try:
                    record = read_json(line.rstrip(), self._settings)
                except InferenceError as error:
                    raise InferenceError(f"Line {number}: {error} Put one JSON value on each line.") from None
                yield self._row_for(record)

    def _row_for(self, value: Any) -> Row:
        """The row for a record. One with no "inputs" may have its text under a column's name, beside an id."""
        record = value if isinstance(value, dict) else {"inputs": value}
        column, is_first = self._settings.csv_column, not self.titles
        self.titles |= {name: name for name in record}
        if record is not value:
            return Row(record, value)
        if (key := input_key(record, column)) and key not in record and is_first:
            raise InferenceError(f"It has no column {column!r}. Give one of these in --column: {', '.join(record)}.")
        return Row(record, request_in(record, key))

    def _csv_rows(self) -> Iterator[Row]:
        lines = self._lines()
        if self._is_plain_text:
            yield from (self._row_for({"inputs": line.rstrip("\r\n")}) for line in lines if line.strip())
            return
        if not (head := list(islice(lines, _HEAD_LINES))):  # as Spark writes for a part with no rows
            return
        header = find_header("".join(head), wanted_columns(self._settings), self._settings)
        self.titles, self.delimiter = by_key(header.names), header.delimiter
        for cells in read_rows(chain(head, lines), header, self._settings):
            record = dict(zip(self.titles, chain(cells, repeat("")), strict=False))
            yield Row(record, {"inputs": header.input_in(cells)})

    def _sheet_rows(self) -> Iterator[Row]:
        """A workbook's rows, whose cells keep their types. The header is found by the rules for a CSV."""
        rows = sheets.workbook_rows(self.path, self.reading.sheet)
        head = list(islice(rows, _HEAD_LINES))
        header = find_header(_as_csv(list(map(_texts_of, head))), wanted_columns(self._settings), self._settings, ",")
        self.titles, width = by_key(header.names), max(width_of(header.names), 1)
        for number, cells in islice(enumerate(chain(head, rows), 1), header.line, None):
            if (filled := width_of(texts := _texts_of(cells))) > width:
                raise InferenceError(f"Row {number} has more columns than the header. Give each a name.")
            if filled:
                record = dict(zip(self.titles, chain(cells, repeat(None)), strict=False))
                yield Row(record, {"inputs": header.input_in(texts)})


def input_key(names: Collection[str], column: str | None) -> str | None:
    """The column that has a record's input, or None if the record is the request. A missing `column` stays as it is."""
    if not column and ("inputs" in names or "text_pair" in names):
        return None
    keys = {normal_name(name): name for name in names} | {name: name for name in names}
    wanted = [column, normal_name(column)] if column else TEXT_COLUMNS
    return next((keys[name] for name in wanted if name in keys), column)


def request_in(record: dict[str, Any], key: str | None) -> dict[str, Any]:
    if key is None:
        return record
    parameters = {"parameters": record["parameters"]} if isinstance(record.get("parameters"), dict) else {}
    return {"inputs": record.get(key), **parameters}


def plain_name(path: Path) -> Path:
    """The name that tells a file's format."""
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


@contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    """A file's bytes, past any gzip. Raises StartupError if they cannot be read."""
    try:
        with path.open("rb") as file:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise StartupError(f"{path} is not a whole gzip file: {error}.") from None
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None


def json_value(cell: Any) -> Any:
    """A cell as JSON can hold it."""
    if isinstance(cell, str | int | float | list | dict | None):
        return cell
    if isinstance(cell, bytes):
        return base64.b64encode(cell).decode()
    if hasattr(cell, "tolist"):  # NumPy's
        return json_value(cell.tolist())
    return cell.isoformat() if hasattr(cell, "isoformat") else str(cell)


def _format_of(path: Path, start: bytes, kind: str) -> Format:
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise StartupError(f"{path} is an .xls workbook, or has a password. Save it as .xlsx without one.")
    text = Format.JSON_LINES if kind in (media_types.JSON, media_types.JSON_LINES) else Format.CSV
    return {b"PK\x03\x04": Format.WORKBOOK, b"PAR1": Format.PARQUET}.get(start[:4], text)


def _texts_of(cells: list[Any]) -> list[str]:
    return ["" if cell is None else str(json_value(cell)) for cell in cells]


def _as_csv(rows: list[list[str]]) -> str:
    """A sheet's rows as it would export them, but each on exactly one line, so that both have the same numbers."""
    width = max(map(width_of, rows), default=0)
    cells = ([" ".join(text.split()) for text in (row + [""] * width)[:width]] for row in rows)
    csv.writer(file := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(cells)
    return file.getvalue()
