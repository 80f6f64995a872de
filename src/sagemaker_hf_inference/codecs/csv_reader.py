"""Read CSV as people and spreadsheets save it. Where a file could mean two things, refuse it and say why."""

import csv
import io
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from sagemaker_hf_inference.codecs.text import LINE_END, check_line_count
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.limits import Limit
from sagemaker_hf_inference.settings import Settings

Fields = tuple[str, ...]  # columns that make one input together, such as question and context
Input = str | dict[str, str]
Row = tuple[int, list[str]]  # the line that it starts on, and its cells

TEXT_COLUMNS = ("inputs", "text", "sentence")
ANY_TASK_FIELDS: tuple[Fields, ...] = (("question", "context"), ("text", "text_pair"))

_DELIMITERS = (",", ";", "\t")
_HEADER_SEARCH_ROWS = 25
_DELIMITER_LINE = re.compile(r'"?sep=([,;\t|])"?[,;\t]*(?=[\r\n])', re.IGNORECASE)  # Excel reads and writes this
_WHOLE_LINE_CELL = re.compile(rf'(?:[ \t]*"([^"]*(?:""[^"]*)*)"[ \t]*|([^\r\n]*))(?:{LINE_END.pattern}|\Z)')

csv.field_size_limit(sys.maxsize)  # the limit on the body bounds a cell


@dataclass
class Table:
    inputs: list[Input]
    names: list[str]  # of the columns; empty if there are none
    has_header: bool  # in the text itself, rather than from the setting


@dataclass
class Header:
    line: int  # the last one above the data
    delimiter: str
    names: list[str]
    columns: dict[str, int]  # the ones that we read
    is_in_text: bool = False


def read_csv(text: str, settings: Settings, task_fields: Sequence[Fields] = ANY_TASK_FIELDS) -> Table:
    check_line_count(text, settings)
    Limit.VALUES.check(max(map(text.count, (*_DELIMITERS, "|"))), settings)
    header = find_layout(text, settings, task_fields)
    inputs = [value for value, _ in islice(read_rows(text, header, settings), settings.max_inputs + 1)]
    Limit.INPUTS.check(len(inputs), settings)
    if not inputs and not settings.batch_job:
        raise InferenceError("The CSV has no rows of data. Put one input on each line below the header.")
    return Table(inputs, header.names, has_header=header.is_in_text)


def find_layout(text: str, settings: Settings, task_fields: Sequence[Fields] = ANY_TASK_FIELDS) -> Header:
    if not settings.batch_job and re.match(r"\s*```\w*[\r\n]", text):
        raise InferenceError("The CSV is wrapped in a Markdown code fence. Remove the lines with ``` on them.")
    named = None if settings.batch_job else _DELIMITER_LINE.match(text)
    delimiters, text = ((named[1],), text[named.end() :]) if named else (_DELIMITERS, text)
    if settings.csv_column:
        wanted: list[Fields] = [(normal_name(settings.csv_column),)]
    else:
        wanted = [*task_fields, *((name,) for name in TEXT_COLUMNS)]
    header = _find_header(text, delimiters, wanted, settings) or _supplied_header(wanted, settings)
    if header is None:
        _require_one_column(text, delimiters, wanted, settings)
        header = Header(0, ",", [], {"inputs": 0})
    return replace(header, line=max(header.line, bool(named)), is_in_text=header.line > 0)


def read_rows(
    text: str, header: Header, settings: Settings, lines_before: int = 0
) -> Iterator[tuple[Input, list[str]]]:
    """Each input, with all the cells of its row. `text` may be a later part of the file."""
    first, width = lines_before + 1, max(_width(header.names), 1)
    for line, cells in _rows(text, header.delimiter, first) if len(header.names) > 1 else _whole_lines(text, first):
        blank = _is_blank(cells)
        if line > header.line and (settings.batch_job or not blank):
            values = {name: "" if blank else _cell(line, cells, header, name, width) for name in header.columns}
            yield values if len(values) > 1 else values.popitem()[1], cells


def _find_header(text: str, delimiters: Sequence[str], wanted: list[Fields], settings: Settings) -> Header | None:
    # A chunk of a batch job may start anywhere in the file, so nothing in it can be taken for a title.
    depth = 1 if settings.batch_job or settings.csv_header else _HEADER_SEARCH_ROWS
    found = []
    for delimiter in delimiters:
        rows = _rows(text, delimiter, strict=False, with_blank=settings.batch_job)
        for position, (line, cells) in enumerate(islice(rows, depth)):
            columns = _match(cells, wanted)
            # Below the first row, a lone "text" or "sentence" is more likely a text than a header.
            if columns and (position == 0 or _width(cells) > 1 or "inputs" in columns or settings.csv_column):
                found.append(Header(line, delimiter, cells, columns))
                break
    header = min(found, key=lambda header: (header.line, -len(header.names)), default=None)
    if header and settings.csv_header and _names(header.names) != _names(_split_setting(settings.csv_header)[1]):
        return None if settings.batch_job else header
    return header


def _supplied_header(wanted: list[Fields], settings: Settings) -> Header | None:
    if not settings.csv_header:
        return None
    delimiter, names = _split_setting(settings.csv_header)
    if columns := _match(names, wanted):
        return Header(0, delimiter, names, columns)
    raise InferenceError(f"SAGEMAKER_HF_CSV_HEADER names {_quoted(names)}. {_advice(wanted)}")


def _split_setting(header: str) -> tuple[str, list[str]]:
    delimiter = max(_DELIMITERS, key=header.count)
    return delimiter, next(_rows(header, delimiter))[1]


def _match(cells: list[str], wanted: list[Fields]) -> dict[str, int] | None:
    names = _names(cells)
    for fields in wanted:
        if all(field in names for field in fields):
            if repeated := [field for field in fields if names.count(field) > 1]:
                raise InferenceError(f"The CSV has several columns named {repeated[0]!r}. Rename all but one.")
            return {field: names.index(field) for field in fields}
    return None


def _require_one_column(text: str, delimiters: Sequence[str], wanted: list[Fields], settings: Settings) -> None:
    for delimiter in (one for one in delimiters if one in text):
        rows = list(islice(_rows(text, delimiter, strict=False, with_blank=False), settings.max_inputs))
        starts = {line for line, _ in islice(_whole_lines(text), rows[-1][0] if rows else 0)}
        # A line that is one quoted cell is one column under any delimiter.
        wide = [(line, cells) for line, cells in rows if len(cells) > 1 and line in starts]
        # Writers quote a comma in a text but not a semicolon or a tab, so those must part most rows to count.
        prose = delimiter == ";" and len(rows) == 1 and "; " in text
        if wide and (delimiter == "," or (2 * len(wide) > len(rows) and not prose)):
            line, cells = wide[0]
            found = f": {_quoted(cells)}" if all(_could_be_name(cell) for cell in cells) else ""
            raise InferenceError(
                f"The CSV has no known header, and line {line} has {len(cells)} columns{found}. {_advice(wanted)} "
                "If the body cannot have a header, give one in SAGEMAKER_HF_CSV_HEADER."
            )
    if settings.csv_column and not settings.batch_job:
        raise InferenceError(f"The CSV has no column {settings.csv_column!r}, which SAGEMAKER_HF_CSV_COLUMN names.")


def _cell(line: int, cells: list[str], header: Header, name: str, width: int) -> str:
    if _width(cells) > width or header.columns[name] >= len(cells):
        raise InferenceError(
            f"Line {line} of the CSV has {len(cells)} columns, but the header has {width}. "
            f"Give each row all columns, and put double quotes around any text with {header.delimiter!r} in it."
        )
    return cells[header.columns[name]]


def _rows(text: str, delimiter: str, first: int = 1, *, strict: bool = True, with_blank: bool = True) -> Iterator[Row]:
    lines = io.StringIO(text.replace("\r\r\n", "\r\n"), newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first
    try:
        for cells in reader:
            if with_blank or (cells and not _is_blank(cells)):
                yield line, cells
            line = reader.line_num + first
    except csv.Error as error:
        raise InferenceError(
            f"Line {line} of the CSV has a stray quote ({error}). "
            'Put double quotes around the whole cell, and write each quote inside it as "".'
        ) from None


def _whole_lines(text: str, line: int = 1) -> Iterator[Row]:
    """Rows of one cell each: a quoted cell, or else the line as it stands."""
    for match in _WHOLE_LINE_CELL.finditer(text):
        if match[0]:
            yield line, [match[2] if match[1] is None else match[1].replace('""', '"')]
            line += 1 if match[1] is None else len(LINE_END.findall(match[0]))


def normal_name(name: str) -> str:
    return "_".join(name.replace("\ufeff", "").lower().split())


def _names(cells: list[str]) -> list[str]:
    return [normal_name(cell) for cell in cells]


def _width(cells: list[str]) -> int:
    """The number of cells, less the empty ones that spreadsheets add on the right."""
    return max((position + 1 for position, cell in enumerate(cells) if cell.strip()), default=0)


def _is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def _could_be_name(cell: str) -> bool:
    """Whether a cell looks like a column's name. Errors may quote those, but never the data."""
    return len(cell) <= 30 and len(cell.split()) <= 3


def _quoted(names: list[str]) -> str:
    return ", ".join(repr(name) for name in names[:20])


def _advice(wanted: list[Fields]) -> str:
    choices = " or ".join(repr(",".join(fields)) for fields in wanted)
    return f"The header must name {choices}; SAGEMAKER_HF_CSV_COLUMN picks another column."
