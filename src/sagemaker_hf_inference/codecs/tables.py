"""Read a text, CSV, JSON Lines, .xlsx or Parquet file of any size, as a request for each row."""

import base64
import codecs
import csv
import io
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from itertools import chain, count, islice, repeat
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.codecs import media_types, sheets
from sagemaker_hf_inference.codecs.columns import normal_name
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


@dataclass
class Row:
    record: dict[str, Any]  # all its cells, by the keys of `TableFile.titles`
    request: Any


class TableFile:
    def __init__(self, path: Path, settings: Settings, reading: Reading) -> None:
        with path.open("rb") as file:
            start = file.read(64)
        kind = media_types.content_type_of_file(path, start)
        self.path, self.reading, self.format = path, reading, _format_of(path, start, kind)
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
        with self.path.open(encoding=self._codec, newline="\n") as file:
            for line in file:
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
        if record is not value or (not column and {"inputs", "text_pair"} & record.keys()):
            return Row(record, value)
        names = {normal_name(name): name for name in record} | {name: name for name in record}
        wanted = [column, normal_name(column)] if column else TEXT_COLUMNS
        read = next((names[name] for name in wanted if name in names), None)
        if read is None and not column:
            return Row(record, record)
        if read is None and is_first:
            raise InferenceError(f"It has no column {column!r}. Give one of these in --column: {', '.join(record)}.")
        parameters = {"parameters": record["parameters"]} if isinstance(record.get("parameters"), dict) else {}
        return Row(record, {"inputs": record.get(read), **parameters})

    def _csv_rows(self) -> Iterator[Row]:
        lines = self._lines()
        if self._is_plain_text:
            yield from (self._row_for({"inputs": line.rstrip("\r\n")}) for line in lines if line.strip())
            return
        head = list(islice(lines, _HEAD_LINES))
        header = find_header("".join(head), wanted_columns(self._settings), self._settings)
        self.titles, self.delimiter = _by_key(header.names), header.delimiter
        for cells in read_rows(chain(head, lines), header, self._settings):
            record = dict(zip(self.titles, chain(cells, repeat("")), strict=False))
            yield Row(record, {"inputs": header.input_in(cells)})

    def _sheet_rows(self) -> Iterator[Row]:
        """A workbook's rows, whose cells keep their types. The header is found by the rules for a CSV."""
        rows = sheets.workbook_rows(self.path, self.reading.sheet)
        head = list(islice(rows, _HEAD_LINES))
        header = find_header(_as_csv(list(map(_texts_of, head))), wanted_columns(self._settings), self._settings, ",")
        self.titles, width = _by_key(header.names), max(width_of(header.names), 1)
        for number, cells in islice(enumerate(chain(head, rows), 1), header.line, None):
            if (filled := width_of(texts := _texts_of(cells))) > width:
                raise InferenceError(f"Row {number} has more columns than the header. Give each a name.")
            if filled:
                record = dict(zip(self.titles, chain(cells, repeat(None)), strict=False))
                yield Row(record, {"inputs": header.input_in(texts)})


def json_value(cell: Any) -> Any:
    """A cell as JSON can hold it."""
    if isinstance(cell, str | int | float | list | dict | None):
        return cell
    if isinstance(cell, bytes):
        return base64.b64encode(cell).decode()
    return cell.isoformat() if hasattr(cell, "isoformat") else str(cell)


def _format_of(path: Path, start: bytes, kind: str) -> Format:
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise StartupError(f"{path} is an .xls workbook, or has a password. Save it as .xlsx without one.")
    if start.startswith(b"\x1f\x8b"):
        raise StartupError(f"{path} is compressed with gzip. Unpack it first.")
    text = Format.JSON_LINES if kind in (media_types.JSON, media_types.JSON_LINES) else Format.CSV
    return {b"PK\x03\x04": Format.WORKBOOK, b"PAR1": Format.PARQUET}.get(start[:4], text)


def _by_key(titles: list[str]) -> dict[str, str]:
    """A header's titles, each under a key of its own: one that repeats is numbered, as in id_2."""
    names = [title.strip() for title in titles]
    by_key: dict[str, str] = {}
    for name, title in zip(names, titles, strict=True):
        numbered = (key for number in count(2) if (key := f"{name}_{number}") not in by_key and key not in names)
        by_key[next(numbered) if name in by_key else name] = title
    return by_key or {"inputs": "inputs"}


def _texts_of(cells: list[Any]) -> list[str]:
    return ["" if cell is None else str(json_value(cell)) for cell in cells]


def _as_csv(rows: list[list[str]]) -> str:
    """A sheet's rows as it would export them, but each on exactly one line, so that both have the same numbers."""
    width = max(map(width_of, rows), default=0)
    cells = ([" ".join(text.split()) for text in (row + [""] * width)[:width]] for row in rows)
    csv.writer(file := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(cells)
    return file.getvalue()
