"""Write a file's rows again, with their predictions beside them."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from sagemaker_hf_inference.atomic import atomic_file
from sagemaker_hf_inference.codecs import sheets
from sagemaker_hf_inference.codecs.csv_writer import as_one_dict, cell_text
from sagemaker_hf_inference.codecs.tables import CSV, JSON_LINES, TableFile, plain
from sagemaker_hf_inference.tools.journal import Journal

_BY_ENDING = {".xlsx": sheets.WORKBOOK, ".parquet": sheets.PARQUET}
_TEXT_BY_ENDING = {".csv": CSV, ".jsonl": JSON_LINES, ".ndjson": JSON_LINES}


def form_for(output: Path | None, table: TableFile) -> str:
    """By the output's ending. Text stays as it came, in CSV or in JSON Lines, whatever its new name."""
    ending = output.suffix.lower() if output else ""
    if table.form in (CSV, JSON_LINES):
        return _BY_ENDING.get(ending, table.form)
    return (_BY_ENDING | _TEXT_BY_ENDING).get(ending, CSV if table.form == sheets.WORKBOOK else JSON_LINES)


class ScoredRows:
    def __init__(self, table: TableFile, journal: Journal, *, escape_formulas: bool) -> None:
        self._table, self._journal, self._escapes = table, journal, escape_formulas

    def write(self, output: Path | None) -> None:
        form = form_for(output, self._table)
        if output and form in (sheets.WORKBOOK, sheets.PARQUET):
            with atomic_file(output) as draft:
                self._write_binary(draft, form)
            return
        # Excel reads UTF-8 rightly only with a mark, so a file that had one, or was not UTF-8, gets one.
        is_for_excel = self._table.encoding != "utf-8" or self._table.form == sheets.WORKBOOK
        with _text_file(output, "utf-8-sig" if output and form == CSV and is_for_excel else "utf-8") as file:
            if form == CSV:
                self._write_csv(file)
            else:
                self._write_lines(file)

    def _write_lines(self, file: IO[str]) -> None:
        for kept, added in self._rows(is_flat=False):
            record = self._table.record_of(kept)
            record = record | {_free(name, record): value for name, value in added.items()}
            file.write(json.dumps(record, ensure_ascii=False, default=plain) + "\n")

    def _write_csv(self, file: IO[str]) -> None:
        header, rows = self._table.header, self._grid()
        writer = csv.writer(file, delimiter=header.delimiter if header else ",")
        # A CSV's own cells stay as they were. In another format, such a text was never a formula.
        width, escapes_own = len(self._own_names()), self._escapes and self._table.form != CSV
        writer.writerow(next(rows))
        for row in rows:
            own = (cell_text(plain(cell), escapes_own) for cell in row[:width])
            writer.writerow([*own, *(cell_text(cell, self._escapes) for cell in row[width:])])

    def _write_binary(self, path: Path, form: str) -> None:
        rows = self._grid()
        if form == sheets.PARQUET:
            sheets.write_parquet(path, {name: values for name, *values in zip(*rows, strict=True)})
        else:
            sheets.write_workbook(path, ([_for_sheet(cell) for cell in row] for row in rows))

    def _grid(self) -> Iterator[list[Any]]:
        """The header, which depends on every prediction, and then each row."""
        names = self._own_names()
        more = list(dict.fromkeys(name for _, added in self._rows(is_flat=True) for name in added))
        yield [*names, *(_free(name, names) for name in more)]
        for kept, added in self._rows(is_flat=True):
            own = [*kept, *[""] * len(names)] if self._table.has_cells else map(self._table.record_of(kept).get, names)
            yield [*list(own)[: len(names)], *map(added.get, more)]

    def _own_names(self) -> list[str]:
        if self._table.has_cells:
            return self._table.names
        return list(dict.fromkeys(name for row in self._table.rows() for name in self._table.record_of(row.kept)))

    def _rows(self, *, is_flat: bool) -> Iterator[tuple[Any, dict[str, Any]]]:
        for row, (status, value, _) in zip(self._table.rows(), self._journal, strict=True):
            answer = dict(as_one_dict(value)) if is_flat else {"prediction": value}
            yield row.kept, {"error": value} if status >= 400 else answer


@contextmanager
def _text_file(output: Path | None, encoding: str) -> Iterator[IO[str]]:
    with (
        atomic_file(output) if output else nullcontext(sys.stdout.fileno()) as draft,
        open(draft, "w", encoding=encoding, errors="backslashreplace", newline="", closefd=bool(output)) as file,
    ):
        yield file


def _for_sheet(value: Any) -> Any:
    is_native = not isinstance(value, dict | list | bytes) and getattr(value, "tzinfo", None) is None
    return value if is_native else cell_text(plain(value), False)


def _free(name: str, taken: Iterable[str]) -> str:
    """A column name that is not taken, as a file with the true labels often has `label` already."""
    return _free(f"predicted_{name}", taken) if name.lower() in {one.strip().lower() for one in taken} else name
