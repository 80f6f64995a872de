"""Read a CSV or JSON Lines file of any size piece by piece."""

import csv
import io
import json
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.csv_reader import TEXT_COLUMNS, Header, find_layout, read_rows
from sagemaker_hf_inference.codecs.files import content_type_of_file
from sagemaker_hf_inference.codecs.json_format import read_json, write_json
from sagemaker_hf_inference.codecs.text import LINE_END, encoding_of
from sagemaker_hf_inference.errors import InferenceError, StartupError
from sagemaker_hf_inference.settings import UNLIMITED_ROWS, Settings

_HEAD_LINES = 2000  # in which the header and the delimiter must show
_PIECE_ROWS = 256
_MAX_ROW_LENGTH = 2**24


@dataclass
class Row:
    kept: Any  # its cells, or its JSON value
    request: bytes


class TableFile:
    def __init__(self, path: Path, settings: Settings, encoding: str | None) -> None:
        with path.open("rb") as file:
            start = file.read(64)
        kind = content_type_of_file(path, start)
        self.is_csv = kind not in (media_types.JSON, media_types.JSON_LINES)
        self.encoding = encoding_of(start, encoding)
        self._path, self._settings = path, replace(settings, batch_job=False, **UNLIMITED_ROWS)
        self.header: Header | None = None
        self._is_plain_text = kind == media_types.TEXT
        self.position = 0  # in bytes

    def pieces(self) -> Iterator[list[Row]]:
        try:
            with closing(self._lines()) as lines:
                rows = self._csv_rows(lines) if self.is_csv else self._json_rows(lines)
                while piece := list(islice(rows, _PIECE_ROWS)):
                    yield piece
        except UnicodeError:
            raise StartupError(
                f"{self._path} is not {self.encoding}. Save it as UTF-8, or add --encoding cp1252."
            ) from None
        except (InferenceError, LookupError) as error:
            raise StartupError(f"{self._path}: {error}".replace("SAGEMAKER_HF_CSV_COLUMN", "--column")) from None

    def _lines(self) -> Generator[str, None, None]:
        with self._path.open("rb") as raw, io.TextIOWrapper(raw, self.encoding, newline="") as file:
            for line in file:
                if "\0" in line:
                    raise InferenceError("It has NUL bytes. Export it as CSV or JSON Lines, in UTF-8.")
                self.position = raw.tell()
                yield line

    def _json_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        columns = [self._settings.csv_column] if self._settings.csv_column else TEXT_COLUMNS
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                record = request = read_json(line.rstrip(), self._settings)
            except InferenceError as error:
                raise InferenceError(f"Line {number}: {error} Put one JSON value on each line.") from None
            # A record with no "inputs" may have its text under a column's name, beside an id or a label.
            if isinstance(record, dict) and (self._settings.csv_column or not {"inputs", "text_pair"} & record.keys()):
                request = next(({"inputs": record[name]} for name in columns if name in record), record)
            yield Row(record, json.dumps(request).encode())

    def _csv_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        head = list(islice(lines, _HEAD_LINES))
        if self._is_plain_text:
            texts = (line.rstrip("\r\n") for line in chain(head, lines) if line.strip())
            yield from (Row([text], write_json({"inputs": text})) for text in texts)
            return
        self.header = header = find_layout("".join(head), self._settings)
        lines_before = 0
        for text in _whole_rows(chain(head, lines), header.delimiter):
            for value, cells in read_rows(text, header, self._settings, lines_before):
                yield Row(cells, write_json({"inputs": value}))
            lines_before += len(LINE_END.findall(text))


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
        if len(taken) >= _PIECE_ROWS:
            yield "".join(taken)
            taken.clear()
    yield "".join(taken)
