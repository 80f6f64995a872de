"""Write a table's rows again, with their predictions beside them."""

import csv
import gzip
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from sagemaker_hf_inference.codecs import sheets
from sagemaker_hf_inference.codecs.columns import free_names
from sagemaker_hf_inference.codecs.csv_writer import as_one_dict, cell_text
from sagemaker_hf_inference.codecs.tables import Format, TableFile, json_value, plain_name
from sagemaker_hf_inference.core.errors import StartupError, is_disk_error
from sagemaker_hf_inference.core.schemas import Kind
from sagemaker_hf_inference.tools.scoring.journal import Outcome
from sagemaker_hf_inference.tools.scoring.returns import ERROR, Returns, arrow_type
from sagemaker_hf_inference.tools.scoring.whole_files import FileNames

Table = TableFile | FileNames

_BINARY = (Format.WORKBOOK, Format.PARQUET)
_BY_ENDING = {one.value: one for one in Format} | {".ndjson": Format.JSON_LINES}


def format_named(output: Path | None) -> Format | None:
    return _BY_ENDING.get(plain_name(output).suffix.lower()) if output else None


def format_for(output: Path | None, table: Table) -> Format:
    """The format to write, by the output's ending. A file of CSV or JSON Lines never turns into the other."""
    named = format_named(output)
    if named and (named in _BINARY or table.format in _BINARY or isinstance(table, FileNames)):
        return named
    return Format.CSV if table.format in (Format.CSV, Format.WORKBOOK) else Format.JSON_LINES


@contextmanager
def reporting_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_disk_error(error):
            raise
        raise StartupError(f"The predictions cannot be written: {error}. Make room there, and in TMPDIR.") from None


@dataclass
class Scored:
    table: Table
    outcomes: Iterable[Outcome]  # which are read more than once
    returns: Returns | None = None  # to which they have been fitted. Without it, the columns follow the answers
    always_has_error: bool = False  # the column, so that a folder's parts are alike
    escape_formulas: bool = True

    def write(self, path: Path | None, kind: Format) -> None:
        """Write to `path`, with gzip if it is so named, or else to standard output."""
        if path and kind == Format.WORKBOOK:
            return sheets.write_workbook(path, self._grid(), _as_text)
        if path and kind == Format.PARQUET:
            return self._write_parquet(path)
        # Excel reads UTF-8 rightly only with a byte-order mark, so a file that had one, or was not UTF-8, gets one.
        is_marked = self.table.format == Format.WORKBOOK or not self.table.is_plain_utf8
        encoding = "utf-8-sig" if path and kind == Format.CSV and is_marked else "utf-8"
        options: dict[str, Any] = {"encoding": encoding, "errors": "backslashreplace", "newline": ""}
        if path and path != plain_name(path):
            file: IO[str] = gzip.open(path, "wt", compresslevel=6, **options)  # noqa: SIM115
        else:
            file = open(path or sys.stdout.fileno(), "w", closefd=bool(path), **options)  # noqa: SIM115
        with file:
            return self._write_csv(file) if kind == Format.CSV else self._write_lines(file)

    def _cells_of(self, outcome: Outcome) -> Mapping[str, Any]:
        if self.returns:
            return self.returns.cells_of(outcome)
        return {ERROR: outcome.value} if outcome.is_error else as_one_dict(outcome.value)

    def _added(self) -> list[str]:
        if self.returns:
            return list(self.returns.kinds)
        names = dict.fromkeys(name for outcome in self.outcomes for name in self._cells_of(outcome))
        return [*(name for name in names if name != ERROR), *[ERROR] * (self.always_has_error or ERROR in names)]

    def _write_lines(self, file: IO[str]) -> None:
        for row, outcome in zip(self.table.rows(), self.outcomes, strict=True):
            whole = {ERROR if outcome.is_error else "prediction": outcome.value}
            cells = self._cells_of(outcome) if self.returns else whole
            added = dict(zip(free_names(cells, row.record), cells.values(), strict=True))
            file.write(json.dumps(row.record | added, ensure_ascii=False, default=json_value) + "\n")

    def _write_csv(self, file: IO[str]) -> None:
        # A CSV's own cells stay as they were. In another format, such a text was never a formula.
        untouched = len(self.table.titles) if self.table.format == Format.CSV else 0
        csv.writer(file, delimiter=self.table.delimiter).writerows(
            [*row[:untouched], *(cell_text(_as_scalar(cell), self.escape_formulas) for cell in row[untouched:])]
            for row in self._grid()
        )

    def _grid(self) -> Iterator[list[Any]]:
        """The header, and then each row."""
        if not (titles := self.table.titles):
            return
        added = self._added()
        yield [*titles.values(), *free_names(added, titles)]
        for row, outcome in zip(self.table.rows(), self.outcomes, strict=True):
            yield [*map(row.record.get, titles), *map(self._cells_of(outcome).get, added)]

    def _write_parquet(self, path: Path) -> None:
        """A Parquet file's own columns are copied, and so keep their types."""
        import pyarrow

        if isinstance(table := self.table, TableFile) and table.format == Format.PARQUET:
            schema, batches = sheets.parquet_batches(table.path)
        else:
            own = _Columns(list(table.titles), (row.record for row in table.rows()), {})
            schema, batches = own.schema, map(own.batch_of, _in_batches(row.record for row in table.rows()))
        kinds = self.returns.kinds if self.returns else {ERROR: str} if self.always_has_error else {}
        added, cells = (
            _Columns(self._added(), map(self._cells_of, self.outcomes), kinds),
            map(self._cells_of, self.outcomes),
        )
        for field, name in zip(added.schema, free_names(added.schema.names, schema.names), strict=True):
            schema = schema.append(field.with_name(name))
        # Spark would take its own note for the whole schema, and not see the new columns.
        notes = {key: note for key, note in (schema.metadata or {}).items() if not key.startswith(b"org.apache.spark")}
        rows = (batch.columns + added.batch_of(list(islice(cells, len(batch)))).columns for batch in batches)
        sheets.write_parquet(path, pyarrow.schema(schema, notes), rows)


class _Columns:
    """Turns records into Arrow's batches. It reads them all first if any column has no kind, to find its type."""

    def __init__(self, names: list[str], records: Iterable[Mapping[str, Any]], kinds: Mapping[str, Kind]) -> None:
        import pyarrow

        self._found = found = {name: sheets.ParquetColumn(_as_text) for name in names if name not in kinds}
        for batch in _in_batches(records if found else ()):
            for name, column in found.items():
                column.see([record.get(name) for record in batch])
        self.schema = pyarrow.schema(
            {name: found[name].type if name in found else arrow_type(kinds[name]) for name in names}
        )

    def batch_of(self, records: list[Mapping[str, Any]]) -> Any:
        import pyarrow

        values = {name: [record.get(name) for record in records] for name in self.schema.names}
        arrays = {name: self._found[name].array(own) if name in self._found else own for name, own in values.items()}
        return pyarrow.record_batch(arrays, self.schema)


def _in_batches(records: Iterable[Mapping[str, Any]]) -> Iterator[list[Mapping[str, Any]]]:
    left = iter(records)
    return iter(lambda: list(islice(left, sheets.BATCH_ROWS)), [])


def _as_scalar(value: Any) -> Any:
    """A number, a text or None. Lists and dicts become JSON."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=json_value)
    return json_value(value)


def _as_text(value: Any) -> str:
    return str(_as_scalar(value)).encode(errors="backslashreplace").decode()
