"""Read the inputs in a CSV, as people and spreadsheets save it."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median_low

from sagemaker_hf_inference.codecs.columns import normal_name
from sagemaker_hf_inference.codecs.csv_rows import is_blank, lines_of, split_rows, whole_lines, width_of
from sagemaker_hf_inference.codecs.text import check_line_count
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings

Fields = tuple[str, ...]  # columns that make one input together, such as question and context
Input = str | dict[str, str]

TEXT_COLUMNS = ("inputs", "text", "sentence")
ANY_TASK_FIELDS: tuple[Fields, ...] = (("question", "context"), ("text", "text_pair"))


@dataclass
class Table:
    inputs: list[Input]
    header: "Header"


def read_csv(text: str, settings: Settings, task_fields: Sequence[Fields] = ANY_TASK_FIELDS) -> Table:
    check_line_count(text, settings)
    Limit.VALUES.check(max(map(text.count, NAMED_DELIMITERS if "sep=" in text[:5].lower() else DELIMITERS)), settings)
    header = find_header(text, wanted_columns(settings, task_fields), settings)
    inputs = [value for value, _ in islice(read_rows(lines_of(text), header, settings), settings.max_inputs + 1)]
    Limit.INPUTS.check(len(inputs), settings)
    if not inputs and not settings.batch_job:
        raise InferenceError("The CSV has no rows of data. Put one input on each line below the header.")
    return Table(inputs, header)


def wanted_columns(settings: Settings, task_fields: Sequence[Fields] = ANY_TASK_FIELDS) -> "Wanted":
    if settings.csv_column:
        return [(normal_name(settings.csv_column),)]
    return [*task_fields, *((name,) for name in TEXT_COLUMNS)]


def read_rows(lines: Iterable[str], header: "Header", settings: Settings) -> Iterator[tuple[Input, list[str]]]:
    """Each input, with all the cells of its row."""
    width, limit, is_one_column = max(width_of(header.names), 1), settings.max_request_bytes, len(header.names) < 2
    # What is above the header has been read already, and a quote in a title is no fault.
    skipped = max(header.line - 1, 0)
    lines = ("\n" if number < skipped else line for number, line in enumerate(lines))
    for line, cells in whole_lines(lines, limit) if is_one_column else split_rows(lines, header.delimiter, limit):
        blank = not cells if is_one_column else is_blank(cells)  # writers put "" for an empty text in one column
        if line > header.line and (settings.batch_job or not blank):
            values = {name: "" if blank else _cell(line, cells, header, name, width) for name in header.columns}
            yield values if len(values) > 1 else values.popitem()[1], cells


def _cell(line: int, cells: list[str], header: "Header", name: str, width: int) -> str:
    if width_of(cells) > width or header.columns[name] >= len(cells):
        raise InferenceError(
            f"Line {line} of the CSV has {len(cells)} columns, but the header has {width}. Give each row all columns "
            f"and each column a name, and put double quotes around any text with {header.delimiter!r} in it."
        )
    return cells[header.columns[name]]


Wanted = Sequence[tuple[str, ...]]  # the sets of columns that can be an input, the best first

DELIMITERS = (",", ";", "\t")
NAMED_DELIMITERS = ",;\t|:^~"  # on a first line such as "sep=|", which Excel reads and writes

_SEARCH_ROWS = 25
_MAX_ADJOINING_TITLES = 2  # a title and a subtitle
_DELIMITER_LINE = re.compile(rf'"?sep=([{NAMED_DELIMITERS}])"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_NUMBER = re.compile(r"\s*[+-]?\d[\d.,:/ -]*")  # or a date


@dataclass
class Header:
    line: int  # the last one above the data
    delimiter: str
    names: list[str]
    columns: dict[str, int]  # the ones that we read
    is_in_text: bool = False


@dataclass
class _Row:
    line: int
    cells: list[str]
    follows_blank: bool
    width: int  # up to its last filled cell
    filled: int


def find_header(text: str, wanted: Wanted, settings: Settings, delimiters: Sequence[str] = DELIMITERS) -> Header:
    """The header in the text, or else that of the settings, or else that of one column with no name."""
    if not settings.batch_job and re.match(r"\s*```\w*[\r\n]", text):
        raise InferenceError("The CSV is wrapped in a Markdown code fence. Remove the lines with ``` on them.")
    if named := None if settings.batch_job else _DELIMITER_LINE.match(text):
        delimiters, text = (named[1],), text[named.end() :]
    heads = _heads(text, delimiters)
    # A chunk of a batch job may start anywhere in the file, so nothing in it can be taken for a title.
    depth = 1 if settings.batch_job or settings.csv_header else _SEARCH_ROWS
    candidates = [
        (position, Header(row.line, delimiter, row.cells, columns, is_in_text=True))
        for delimiter, rows in heads.items()
        for position, row in enumerate(rows[:depth])
        if (columns := _match(row.cells, wanted)) and (row.line == 1 or not settings.batch_job)
    ]
    candidates.sort(key=lambda found: (found[1].line, -len(found[1].names)))
    if settings.csv_header:
        header = _own_or_supplied(candidates[0][1] if candidates else None, settings.csv_header, wanted, settings)
    else:
        header = _chosen(candidates, heads, text, wanted, settings)
    names = _names(header.names)
    if repeated := [field for field in header.columns if names.count(field) > 1]:
        raise InferenceError(f"The CSV has several columns named {repeated[0]!r}. Rename all but one.")
    return replace(header, line=max(header.line, bool(named)))


def _heads(text: str, delimiters: Sequence[str]) -> dict[str, list[_Row]]:
    """The first rows under each delimiter. Those that the text lacks share one reading, which may pass many blanks."""
    absent = [one for one in delimiters if one not in text]
    read = functools.cache(lambda one: list(islice(_filled_rows(text, one), 2 * _SEARCH_ROWS)))
    return {one: read(absent[0] if one in absent else one) for one in delimiters}


def _filled_rows(text: str, delimiter: str) -> Iterator[_Row]:
    follows_blank = False
    for line, cells in split_rows(lines_of(text), delimiter, strict=False):
        if filled := sum(map(bool, map(str.strip, cells))):
            yield _Row(line, cells, follows_blank, width_of(cells), filled)
        follows_blank = not filled


def _chosen(
    candidates: list[tuple[int, Header]], heads: dict[str, list[_Row]], text: str, wanted: Wanted, settings: Settings
) -> Header:
    """The first candidate that has only titles above it. Without one, the text must be a single column."""
    doubts = []
    for position, header in candidates:
        rows = heads[header.delimiter]
        if _starts_with_number(header):
            if not position:
                doubts.append(f"If line {header.line} is the header, give its first column a name that is no number.")
        elif not position or (
            _are_titles(rows, position, header) and not _has_other_delimiter(heads, header.delimiter)
        ):
            return header
        elif _may_be_header(rows, position, is_named=bool(settings.csv_column) or "inputs" in header.columns):
            doubts.append(f"If line {header.line} is the header, remove the lines above it, which could be rows.")
    if reason := _why_not_one_column(text, list(heads), settings):
        advice = [_advice(wanted), *doubts[:1], "If the CSV cannot have a header, give one in SAGEMAKER_HF_CSV_HEADER."]
        raise InferenceError(" ".join([reason, *advice]))
    if doubts:
        raise InferenceError(
            f"It is not clear where the CSV's header is. {doubts[0]} "
            f"If each line is a text, add the header {settings.csv_column or 'inputs'!r} as line 1."
        )
    if settings.csv_column and not settings.batch_job:
        raise InferenceError(f"The CSV has no column {settings.csv_column!r}, which SAGEMAKER_HF_CSV_COLUMN names.")
    return Header(0, ",", [], {"inputs": 0})


def _are_titles(rows: list[_Row], position: int, found: Header) -> bool:
    """Whether no row above this one can be a row of its table, or the header of that table.

    Each must be narrower than it, and have two of three signs: a single cell, fewer cells than the usual row below,
    and a blank row or a # that sets it apart.
    """
    above, header, below = rows[:position], rows[position], rows[position + 1 :]
    length = median_low([len(row.cells) for row in below] or [0])
    width = median_low([row.width for row in below] or [0])

    def is_title(row: _Row) -> bool:
        is_short = len(row.cells) < length or row.width < width
        if header.follows_blank or _is_comment(row):
            return row.filled == 1 or is_short
        # Many lone cells in the input's column are rather texts whose other columns are empty.
        is_among_texts = row.width - 1 in found.columns.values() and position > _MAX_ADJOINING_TITLES
        return row.filled == 1 and is_short and not is_among_texts

    return length > 1 and all(row.width < header.width and is_title(row) for row in above)


def _is_comment(row: _Row) -> bool:
    return row.cells[0].startswith("#")


def _has_other_delimiter(heads: dict[str, list[_Row]], delimiter: str) -> bool:
    """Whether another delimiter parts every row alike, so that the first is no title but a row like the others."""
    lengths = ({len(row.cells) for row in rows} for other, rows in heads.items() if other != delimiter)
    return any(len(found) == 1 and found != {1} for found in lengths)


def _may_be_header(rows: list[_Row], position: int, *, is_named: bool) -> bool:
    """Whether a row with a column's name in it is in doubt. "text" on a line among other texts is just a text."""
    if rows[position].width == 1:
        return is_named or rows[position].follows_blank or all(map(_is_comment, rows[:position]))
    return median_low([len(row.cells) for row in rows[position + 1 :]] or [0]) > 1


def _starts_with_number(header: Header) -> bool:
    return 0 not in header.columns.values() and bool(_NUMBER.fullmatch(header.names[0]))


def _own_or_supplied(own: Header | None, setting: str, wanted: Wanted, settings: Settings) -> Header:
    """The first row if it cannot be a row under the header in the settings, and else that header."""
    delimiter = max(DELIMITERS, key=setting.count)
    names = next(split_rows(lines_of(setting), delimiter))[1]
    columns = _match(names, wanted)
    if own and _names(own.names) == _names(names):
        return own
    if own and not settings.batch_job and not _starts_with_number(own):
        shared = set(_names(own.names)) & set(_names(names)) - {""}
        if not columns or len(shared) > 1 or not max(columns.values()) < width_of(own.names) <= width_of(names):
            return own
        raise InferenceError(
            f"Line {own.line} of the CSV could be its header, or a row under SAGEMAKER_HF_CSV_HEADER. "
            f"Start the CSV with the header {setting!r}, in place of that line or above it."
        )
    if not columns:
        raise InferenceError(f"SAGEMAKER_HF_CSV_HEADER names {_quoted(names)}. {_advice(wanted)}")
    return Header(0, delimiter, names, columns)


def _why_not_one_column(text: str, delimiters: Sequence[str], settings: Settings) -> str | None:
    for delimiter in (one for one in delimiters if one in text):
        rows = list(islice(_filled_rows(text, delimiter), settings.max_inputs))
        starts = {line for line, _ in islice(whole_lines(lines_of(text)), rows[-1].line if rows else 0)}
        # A line that is one quoted cell is one column under any delimiter.
        wide = [row for row in rows if len(row.cells) > 1 and row.line in starts]
        # Writers quote a comma in a text but not a semicolon or a tab, so those must part most rows to count.
        prose = delimiter == ";" and len(rows) == 1 and "; " in text
        if wide and (delimiter == "," or (2 * len(wide) > len(rows) and not prose)):
            row = next((row for row in wide if row.width > 1), wide[0])
            found = f": {_quoted(row.cells)}" if all(map(_could_be_name, row.cells)) else ""
            return f"The CSV has no known header, and line {row.line} has {len(row.cells)} columns{found}."
    return None


def _match(cells: list[str], wanted: Wanted) -> dict[str, int] | None:
    names = _names(cells)
    found = (fields for fields in wanted if all(field in names for field in fields))
    return next(({field: names.index(field) for field in fields} for fields in found), None)


def _names(cells: list[str]) -> list[str]:
    return [normal_name(cell) for cell in cells]


def _could_be_name(cell: str) -> bool:
    """Whether a cell looks like a column's name. Errors may quote those, but never the data."""
    return len(cell) <= 30 and len(cell.split()) <= 3


def _quoted(names: list[str]) -> str:
    return ", ".join(repr(name) for name in names[:20])


def _advice(wanted: Wanted) -> str:
    choices = " or ".join(repr(",".join(fields)) for fields in wanted)
    return f"The header must name {choices}; SAGEMAKER_HF_CSV_COLUMN picks another column."
