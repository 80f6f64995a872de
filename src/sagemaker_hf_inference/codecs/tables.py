"""Read a CSV, JSON Lines, .xlsx or Parquet file of any size, as a request for each row."""

import base64
import io
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.codecs import media_types, sheets
from sagemaker_hf_inference.codecs.columns import normal_name
from sagemaker_hf_inference.codecs.csv_reader import TEXT_COLUMNS, Header, find_header, read_rows, wanted_columns
from sagemaker_hf_inference.codecs.csv_rows import is_blank, width_of
from sagemaker_hf_inference.codecs.json_format import read_json
from sagemaker_hf_inference.codecs.media_types import content_type_of_file
from sagemaker_hf_inference.codecs.text import encoding_of
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.settings import UNLIMITED_ROWS, Settings

_HEAD_LINES = 2000  # in which the header and the delimiter must show
CSV, JSON_LINES = "csv", "jsonl"


@dataclass(frozen=True)
class Reading:
    """The flags that say how a file is read."""

    encoding: str | None = None
    sheet: str | None = None
    with_columns: bool = True  # a script's request has the row's columns beside "inputs"


@dataclass
class Row:
    original: Any  # its cells, or its record
    request: Any


class TableFile:
    def __init__(self, path: Path, settings: Settings, reading: Reading) -> None:
        with path.open("rb") as file:
            start = file.read(64)
        self.path, self.reading = path, reading
        kind = content_type_of_file(path, start)
        text_format = JSON_LINES if kind in (media_types.JSON, media_types.JSON_LINES) else CSV
        with self._as_startup_errors():
            self.format = sheets.format_of(start) or text_format
        if reading.sheet and self.format != sheets.WORKBOOK:
            raise StartupError(f"{path} is no workbook, so it has no sheets. Leave out --sheet.")
        self.has_cells = self.format in (CSV, sheets.WORKBOOK)  # under a header, rather than records
        self.encoding = encoding_of(start, reading.encoding)
        self._settings = replace(settings, batch_job=False, **UNLIMITED_ROWS)
        self.header: Header | None = None
        self._fields: dict[str, None] = {}  # of the records so far
        self._is_plain_text = self.format == CSV and kind == media_types.TEXT and not settings.csv_column

    @property
    def names(self) -> list[str]:
        return (self.header and self.header.names) or ["inputs"]

    @property
    def columns(self) -> list[str]:
        """The names in the header, or of all the records that have been read."""
        return [name.strip() for name in self.names if name.strip()] if self.has_cells else list(self._fields)

    def record_of(self, original: Any) -> dict[str, Any]:
        if self.has_cells:
            cells = zip_longest(self.names, original, fillvalue="")
            return {name.strip(): cell for name, cell in cells if name.strip()}
        return original if isinstance(original, dict) else {"inputs": original}

    def rows(self) -> Generator[Row, None, None]:
        with self._as_startup_errors():
            if self.format == sheets.WORKBOOK:
                yield from self._sheet_rows()
            elif self.format == sheets.PARQUET:
                yield from map(self._row_for, sheets.parquet_records(self.path))
            else:
                with closing(self._lines()) as lines:
                    yield from self._csv_rows(lines) if self.format == CSV else self._json_rows(lines)

    @contextmanager
    def _as_startup_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            other = "name its encoding in --encoding" if self.reading.encoding else "add --encoding cp1252"
            # A byte-order mark wins over the flag.
            advice = f", or {other}" if self.encoding == (self.reading.encoding or "utf-8") else ""
            raise StartupError(f"{self.path} is not {self.encoding}. Save it as UTF-8{advice}.") from None
        except LookupError:
            raise StartupError(f"The encoding {self.encoding!r} is unknown. Give one such as cp1252.") from None
        except InferenceError as error:
            reason = str(error).replace("SAGEMAKER_HF_CSV_COLUMN", "--column")
            if self.path.suffix.lower() == ".xlsx":
                reason = reason.replace("he CSV", "he sheet")
            raise StartupError(f"{self.path}: {reason}") from None

    def _lines(self) -> Generator[str, None, None]:
        with self.path.open("rb") as raw, io.TextIOWrapper(raw, self.encoding, newline="") as file:
            held = ""  # until the next line shows whether the two end in one "\r\r\n"
            for line in file:
                if "\0" in line:
                    raise InferenceError("It has NUL bytes. Export it as CSV or JSON Lines, in UTF-8.")
                if line == "\r\n" and held.endswith("\r"):
                    line = held + "\n"
                elif held:
                    yield held
                held = line
            if held:
                yield held

    def _json_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                record = read_json(line.rstrip(), self._settings)
            except InferenceError as error:
                raise InferenceError(f"Line {number}: {error} Put one JSON value on each line.") from None
            yield self._row_for(record)

    def _row_for(self, record: Any) -> Row:
        """The row for a record. One with no "inputs" may have its text under a column's name, beside an id."""
        if not isinstance(record, dict):
            return Row(record, record)
        column, is_first = self._settings.csv_column, not self._fields
        self._fields |= dict.fromkeys(record)
        if not column and {"inputs", "text_pair"} & record.keys():
            return Row(record, record)
        names = {normal_name(name): name for name in record} | {name: name for name in record}
        wanted = [column, normal_name(column)] if column else TEXT_COLUMNS
        read = next((names[name] for name in wanted if name in names), None)
        if read is None and not column:
            return Row(record, record)
        if read is None and is_first:
            raise InferenceError(f"It has no column {column!r}. Give one of these in --column: {', '.join(record)}.")
        parameters = {"parameters": record["parameters"]} if isinstance(record.get("parameters"), dict) else {}
        return Row(record, {"inputs": record.get(read), **parameters})

    def _csv_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        if self._is_plain_text:
            texts = (line.rstrip("\r\n") for line in lines if line.strip())
            yield from (Row([text], {"inputs": text}) for text in texts)
            return
        head = list(islice(lines, _HEAD_LINES))
        self.header = find_header("".join(head), wanted_columns(self._settings), self._settings)
        for inputs, cells in read_rows(chain(head, lines), self.header, self._settings):
            yield Row(cells, {"inputs": inputs})

    def _sheet_rows(self) -> Iterator[Row]:
        """A workbook's rows, whose cells keep their types. The header is found by the rules for a CSV."""
        rows = sheets.workbook_rows(self.path, self.reading.sheet)
        head = list(islice(rows, _HEAD_LINES))
        text = _as_csv(list(map(_texts_of, head)))
        self.header = header = find_header(text, wanted_columns(self._settings), self._settings, [","])
        width = max(width_of(header.names), 1)
        for number, cells in enumerate(chain(head, rows), 1):
            if number > header.line and not is_blank(texts := _texts_of(cells)):
                if width_of(texts) > width:
                    raise InferenceError(f"Row {number} has more columns than the header. Give each a name.")
                values = {name: "".join(texts[index : index + 1]) for name, index in header.columns.items()}
                yield Row(cells, {"inputs": values if len(values) > 1 else values.popitem()[1]})


def plain(value: Any) -> Any:
    """A cell as JSON can hold it."""
    if isinstance(value, str | int | float | list | dict | None):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _texts_of(cells: list[Any]) -> list[str]:
    return ["" if cell is None else str(plain(cell)) for cell in cells]


def _as_csv(rows: list[list[str]]) -> str:
    """A sheet's rows as it would export them, but each on exactly one line, so that both have the same numbers."""
    width = max(map(width_of, rows), default=0)
    cells = ([" ".join(text.split()).replace('"', '""') for text in (row + [""] * width)[:width]] for row in rows)
    return "".join(",".join(f'"{text}"' for text in row) + "\n" for row in cells)
