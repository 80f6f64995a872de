"""Read a CSV, JSON Lines, .xlsx or Parquet file of any size, as a request for each row."""

import base64
import csv
import io
import json
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.codecs import media_types, sheets
from sagemaker_hf_inference.codecs.csv_reader import TEXT_COLUMNS, Header, find_layout, normal_name, read_rows
from sagemaker_hf_inference.codecs.files import content_type_of_file
from sagemaker_hf_inference.codecs.json_format import read_json, write_json
from sagemaker_hf_inference.codecs.text import LINE_END, encoding_of
from sagemaker_hf_inference.errors import InferenceError, StartupError
from sagemaker_hf_inference.settings import UNLIMITED_ROWS, Settings

_HEAD_LINES = 2000  # in which the header and the delimiter must show
_CHUNK_ROWS = 256
_MAX_ROW_LENGTH = 2**24
CSV, JSON_LINES = "csv", "jsonl"
_REQUEST_FIELDS = ("inputs", "parameters", "stream")


@dataclass(frozen=True)
class Reading:
    """The flags that say how a file is read."""

    encoding: str | None = None
    sheet: str | None = None
    with_columns: bool = False  # a request has the row's other columns beside "inputs"


@dataclass
class Row:
    original: Any  # its cells, or its record
    request: bytes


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
        self.other_columns: dict[str, None] = {}  # those beside the input, of the rows so far
        self._is_plain_text = self.format == CSV and kind == media_types.TEXT

    @property
    def names(self) -> list[str]:
        return (self.header and self.header.names) or ["inputs"]

    def record_of(self, original: Any) -> dict[str, Any]:
        if self.has_cells:
            cells = zip_longest(self.names, original, fillvalue="")
            return {name.strip(): cell for name, cell in cells if name.strip()}
        return original if isinstance(original, dict) else {"inputs": original}

    def rows(self) -> Iterator[Row]:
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
            raise StartupError(
                f"{self.path} is not {self.encoding}. Save it as UTF-8, or add --encoding cp1252."
            ) from None
        except (InferenceError, LookupError) as error:
            raise StartupError(f"{self.path}: {error}".replace("SAGEMAKER_HF_CSV_COLUMN", "--column")) from None

    def _lines(self) -> Generator[str, None, None]:
        with self.path.open("rb") as raw, io.TextIOWrapper(raw, self.encoding, newline="") as file:
            for line in file:
                if "\0" in line:
                    raise InferenceError("It has NUL bytes. Export it as CSV or JSON Lines, in UTF-8.")
                yield line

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
        request, column = record, self._settings.csv_column
        if isinstance(record, dict) and (column or not {"inputs", "text_pair"} & record.keys()):
            names = {normal_name(name): name for name in record} | {name: name for name in record}
            wanted = [column, normal_name(column)] if column else TEXT_COLUMNS
            if read := next((names[name] for name in wanted if name in names), None):
                request = self._request(record[read], record, [read])
            elif column and self.format == sheets.PARQUET:
                raise InferenceError(f"It has no column {column!r}. It has: {', '.join(record)}.")
        return Row(record, json.dumps(request, default=plain).encode())

    def _request(self, inputs: Any, record: dict[str, Any], read: Iterable[str]) -> dict[str, Any]:
        request = {"inputs": inputs}
        if isinstance(record.get("parameters"), dict):
            request["parameters"] = record["parameters"]
        others = {name: value for name, value in record.items() if name not in _REQUEST_FIELDS}
        self.other_columns |= {name: None for name in others if name not in read}
        return request | others if self.reading.with_columns else request

    def _csv_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        head = list(islice(lines, _HEAD_LINES))
        if self._is_plain_text:
            texts = (line.rstrip("\r\n") for line in chain(head, lines) if line.strip())
            yield from (Row([text], write_json({"inputs": text})) for text in texts)
            return
        self.header = header = find_layout("".join(head), self._settings)
        lines_before = 0
        for text in _whole_rows(chain(head, lines), header.delimiter):
            yield from (self._row_of_cells(*row) for row in read_rows(text, header, self._settings, lines_before))
            lines_before += len(LINE_END.findall(text))

    def _row_of_cells(self, inputs: Any, cells: list[Any]) -> Row:
        assert self.header
        read = [self.names[index].strip() for index in self.header.columns.values()]
        return Row(cells, json.dumps(self._request(inputs, self.record_of(cells), read), default=plain).encode())

    def _sheet_rows(self) -> Iterator[Row]:
        """A workbook's rows, whose cells keep their types. The header is found by the rules for a CSV."""
        rows = sheets.workbook_rows(self.path, self.reading.sheet)
        head = list(islice(rows, _HEAD_LINES))
        self.header = header = find_layout("".join(map(_as_csv, head)), self._settings)
        for number, cells in enumerate(chain(head, rows), 1):
            texts = ["" if cell is None else str(plain(cell)) for cell in cells]
            if number > header.line and any(map(str.strip, texts)):
                if any(map(str.strip, texts[len(self.names) :])):
                    raise InferenceError(f"Row {number} has more columns than the header. Give each a name.")
                values = {name: "".join(texts[index : index + 1]) for name, index in header.columns.items()}
                yield self._row_of_cells(values if len(values) > 1 else values.popitem()[1], cells)


def plain(value: Any) -> Any:
    """A cell as JSON can hold it."""
    if isinstance(value, str | int | float | list | dict | None):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _as_csv(cells: list[Any]) -> str:
    """A sheet's row as exactly one line of CSV, so that lines and rows have the same numbers."""
    texts = [" ".join(("" if cell is None else str(cell)).split()).replace('"', '""') for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return ",".join(f'"{text}"' for text in texts) + "\n"


def _whole_rows(lines: Iterable[str], delimiter: str) -> Iterator[str]:
    """Stretches of the text that end where a row does, and so never inside a quoted cell."""
    taken: list[str] = []
    open_size = 0

    def taking() -> Iterator[str]:
        nonlocal open_size
        for line in lines:
            if (open_size := open_size + len(line)) > _MAX_ROW_LENGTH:
                raise InferenceError('A row never ends, as after a quote that is not closed. Write quotes as "".')
            taken.append(line)
            yield line

    for _ in csv.reader(taking(), delimiter=delimiter, skipinitialspace=True):
        open_size = 0
        if len(taken) >= _CHUNK_ROWS:
            yield "".join(taken)
            taken.clear()
    yield "".join(taken)
