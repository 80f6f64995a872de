"""Write a file's rows again, with their predictions beside them."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

from sagemaker_hf_inference.codecs import sheets
from sagemaker_hf_inference.codecs.csv_writer import as_one_dict, cell_text
from sagemaker_hf_inference.codecs.tables import Format, TableFile, json_value
from sagemaker_hf_inference.core.disk import atomic_file
from sagemaker_hf_inference.tools.journal import Outcome

_BINARY = (Format.WORKBOOK, Format.PARQUET)
_BY_ENDING = {one.value: one for one in Format} | {".ndjson": Format.JSON_LINES}


def format_for(ending: str, table: TableFile) -> Format:
    """The format to write, by the output's ending. CSV and JSON Lines never turn into each other."""
    named = _BY_ENDING.get(ending.lower())
    if named and (named in _BINARY or table.format in _BINARY):
        return named
    return Format.CSV if table.format in (Format.CSV, Format.WORKBOOK) else Format.JSON_LINES


def write_scored(table: TableFile, outcomes: Iterable[Outcome], output: Path | None, *, escape_formulas: bool) -> None:
    """Write to `output`, or else to standard output. `outcomes` is read more than once."""
    kind = format_for(output.suffix if output else "", table)
    with atomic_file(output) if output else nullcontext() as draft:
        if draft and kind == Format.WORKBOOK:
            return sheets.write_workbook(draft, _grid(table, outcomes, table.titles.values()), _as_text)
        if draft and kind == Format.PARQUET:
            columns = zip(*_grid(table, outcomes, table.titles), strict=True)
            return sheets.write_parquet(draft, {name: cells for name, *cells in columns}, _as_text)
        # Excel reads UTF-8 rightly only with a byte-order mark, so a file that had one, or was not UTF-8, gets one.
        is_for_excel = draft and kind == Format.CSV and (table.format == Format.WORKBOOK or not table.is_plain_utf8)
        encoding, target = "utf-8-sig" if is_for_excel else "utf-8", draft or sys.stdout.fileno()
        with open(target, "w", encoding=encoding, errors="backslashreplace", newline="", closefd=bool(draft)) as file:
            if kind == Format.CSV:
                return _write_csv(file, table, outcomes, escape_formulas)
            return _write_lines(file, table, outcomes)


def _write_lines(file: IO[str], table: TableFile, outcomes: Iterable[Outcome]) -> None:
    for row, outcome in zip(table.rows(), outcomes, strict=True):
        (name,) = _free_names(["error" if outcome.is_error else "prediction"], row.record)
        file.write(json.dumps(row.record | {name: outcome.value}, ensure_ascii=False, default=json_value) + "\n")


def _write_csv(file: IO[str], table: TableFile, outcomes: Iterable[Outcome], escapes: bool) -> None:
    # A CSV's own cells stay as they were. In another format, such a text was never a formula.
    untouched = len(table.titles) if table.format == Format.CSV else 0
    csv.writer(file, delimiter=table.delimiter).writerows(
        [*row[:untouched], *(cell_text(_as_scalar(cell), escapes) for cell in row[untouched:])]
        for row in _grid(table, outcomes, table.titles.values())
    )


def _grid(table: TableFile, outcomes: Iterable[Outcome], titles: Iterable[str]) -> Iterator[list[Any]]:
    """The header, which depends on every prediction, and then each row."""

    def cells_of(outcome: Outcome) -> Any:
        return {"error": outcome.value} if outcome.is_error else as_one_dict(outcome.value)

    added = list(dict.fromkeys(name for outcome in outcomes for name in cells_of(outcome)))
    yield [*titles, *_free_names(added, table.titles)]
    for row, outcome in zip(table.rows(), outcomes, strict=True):
        yield [*map(row.record.get, table.titles), *map(cells_of(outcome).get, added)]


def _as_scalar(value: Any) -> Any:
    """A number, a text or None. Lists and dicts become JSON."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=json_value)
    return json_value(value)


def _as_text(value: Any) -> str:
    return str(_as_scalar(value)).encode(errors="backslashreplace").decode()


def _free_names(wanted: Iterable[str], own: Iterable[str]) -> list[str]:
    """A free column name for each of `wanted`, as a file with the true labels often has `label` already."""
    taken = {name.strip().lower() for name in own}
    names: dict[str, None] = {}
    for name in wanted:
        while name.lower() in taken or name in names:
            name = f"predicted_{name}"
        names[name] = None
    return list(names)
