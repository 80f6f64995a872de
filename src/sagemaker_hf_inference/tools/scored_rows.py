"""Write a file's rows again, with their predictions beside them."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import IO, Any

from sagemaker_hf_inference.codecs import sheets
from sagemaker_hf_inference.codecs.csv_writer import as_one_dict, cell_text
from sagemaker_hf_inference.codecs.tables import CSV, JSON_LINES, TableFile, plain
from sagemaker_hf_inference.core.disk import atomic_file
from sagemaker_hf_inference.tools.journal import Journal

_BY_ENDING = {".xlsx": sheets.WORKBOOK, ".parquet": sheets.PARQUET}
_TEXT_BY_ENDING = {".csv": CSV, ".jsonl": JSON_LINES, ".ndjson": JSON_LINES}


def format_for(output: Path | None, table: TableFile) -> str:
    """The format to write, by the output's ending. CSV and JSON Lines never turn into each other."""
    ending = output.suffix.lower() if output else ""
    if table.format in (CSV, JSON_LINES):
        return _BY_ENDING.get(ending, table.format)
    return (_BY_ENDING | _TEXT_BY_ENDING).get(ending, CSV if table.format == sheets.WORKBOOK else JSON_LINES)


class ScoredRows:
    def __init__(self, table: TableFile, journal: Journal, *, escape_formulas: bool) -> None:
        self._table, self._journal, self._escapes = table, journal, escape_formulas

    def write(self, output: Path | None) -> None:
        output_format = format_for(output, self._table)
        if output and output_format in (sheets.WORKBOOK, sheets.PARQUET):
            with atomic_file(output) as draft:
                self._write_binary(draft, output_format)
            return
        # Excel reads UTF-8 rightly only with a byte-order mark, so a file that had one, or was not UTF-8, gets one.
        is_for_excel = self._table.encoding != "utf-8" or self._table.format == sheets.WORKBOOK
        encoding = "utf-8-sig" if output and output_format == CSV and is_for_excel else "utf-8"
        with _text_file(output, encoding) as file:
            if output_format == CSV:
                self._write_csv(file)
            else:
                self._write_lines(file)

    def _write_lines(self, file: IO[str]) -> None:
        names = _distinct([name.strip() for name in self._table.names])
        for original, added in self._rows(is_flat=False):
            if self._table.has_cells:
                record = dict(zip(names, self._own_cells(original, names), strict=True))
            else:
                record = self._table.record_of(original)
            record = record | dict(zip(_prediction_names(added, record), added.values(), strict=True))
            file.write(json.dumps(record, ensure_ascii=False, default=plain) + "\n")

    def _write_csv(self, file: IO[str]) -> None:
        header = self._table.header
        writer = csv.writer(file, delimiter=header.delimiter if header else ",")
        width = len(self._own_names())
        # A CSV's own cells stay as they were. In another format, such a text was never a formula.
        escapes_own = self._escapes and self._table.format != CSV
        for row in self._grid():
            own = (cell_text(_as_scalar(cell), escapes_own) for cell in row[:width])
            added = (cell_text(_as_scalar(cell), self._escapes) for cell in row[width:])
            writer.writerow([*own, *added])

    def _write_binary(self, path: Path, output_format: str) -> None:
        rows = self._grid()
        if output_format == sheets.WORKBOOK:
            sheets.write_workbook(path, rows, _as_text)
            return
        names = _distinct(next(rows))
        columns = map(list, zip(*rows, strict=True))
        sheets.write_parquet(path, dict(zip(names, columns, strict=True)), _as_text)

    def _grid(self) -> Iterator[list[Any]]:
        """The header, which depends on every prediction, and then each row."""
        names = self._own_names()
        more = list(dict.fromkeys(name for _, added in self._rows(is_flat=True) for name in added))
        yield [*names, *_prediction_names(more, names)]
        for original, added in self._rows(is_flat=True):
            yield [*self._own_cells(original, names), *map(added.get, more)]

    def _own_cells(self, original: Any, names: list[str]) -> list[Any]:
        """An input row as one cell for each name."""
        if self._table.has_cells:
            return [*original, *[""] * len(names)][: len(names)]
        return list(map(self._table.record_of(original).get, names))

    def _own_names(self) -> list[str]:
        if self._table.has_cells:
            return self._table.names
        return list(dict.fromkeys(name for row in self._table.rows() for name in self._table.record_of(row.original)))

    def _rows(self, *, is_flat: bool) -> Iterator[tuple[Any, dict[str, Any]]]:
        for row, (status, value, _) in zip(self._table.rows(), self._journal, strict=True):
            answer = dict(as_one_dict(value)) if is_flat else {"prediction": value}
            yield row.original, {"error": value} if status >= 400 else answer


@contextmanager
def _text_file(output: Path | None, encoding: str) -> Iterator[IO[str]]:
    with (
        atomic_file(output) if output else nullcontext(sys.stdout.fileno()) as draft,
        open(draft, "w", encoding=encoding, errors="backslashreplace", newline="", closefd=bool(output)) as file,
    ):
        yield file


def _as_scalar(value: Any) -> Any:
    """A number, a text or None. Lists and dicts become JSON."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=plain)
    return plain(value)


def _as_text(value: Any) -> str:
    return str(_as_scalar(value)).encode(errors="backslashreplace").decode()


def _distinct(names: list[str]) -> list[str]:
    """The names, with a number after each repeat, for formats that find a column by its name."""
    distinct: dict[str, None] = {}
    for name in names:
        if name in distinct:
            numbered = (f"{name}_{number}" for number in count(2))
            name = next(one for one in numbered if one not in distinct and one not in names)
        distinct[name] = None
    return list(distinct)


def _prediction_names(wanted: Iterable[str], own: Iterable[str]) -> list[str]:
    """A free column name for each of `wanted`, as a file with the true labels often has `label` already."""
    taken = {name.strip().lower() for name in own}
    names: dict[str, None] = {}
    for name in wanted:
        while name.lower() in taken or name in names:
            name = f"predicted_{name}"
        names[name] = None
    return list(names)
