"""Read the inputs in a CSV, as people and spreadsheets save it.

Most of this is about finding the delimiter and the header. Where a line could be either the header or a row of data,
the file is refused, with the reason.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median_low

from sagemaker_hf_inference.codecs.columns import normal_name
from sagemaker_hf_inference.codecs.csv_rows import lines_of, loose_rows, split_rows, whole_lines, width_of
from sagemaker_hf_inference.codecs.text import check_line_count
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings

Fields = tuple[str, ...]  # columns that make one input together, such as question and context
Input = str | dict[str, str]

TEXT_COLUMNS = ("inputs", "text", "sentence")
ANY_TASK_FIELDS: tuple[Fields, ...] = (("question", "context"), ("text", "text_pair"))

_DELIMITERS = ",;\t"
_DELIMITER_LINE = re.compile(r'"?sep=([,;\t|:^~])"?[,;\t]*(?=[\r\n])', re.IGNORECASE)  # as Excel reads and writes
_NUMBER = re.compile(r"\s*[+-]?\d[\d.,:/ -]*")  # or a date
_SEARCH_ROWS = 25
_MAX_ADJOINING_TITLES = 2  # a title and a subtitle


@dataclass
class Header:
    line: int  # the last one above the data
    delimiter: str
    names: list[str]
    columns: dict[str, int]  # the ones that we read, each with its index
    is_in_text: bool = False

    @property
    def starts_with_number(self) -> bool:
        """Whether its first name looks like a row's id or date."""
        return 0 not in self.columns.values() and bool(_NUMBER.fullmatch(self.names[0]))

    def input_in(self, cells: list[str]) -> Input:
        values = {name: cells[index] if index < len(cells) else "" for name, index in self.columns.items()}
        return values if len(values) > 1 else values.popitem()[1]


def read_csv(
    text: str, settings: Settings, task_fields: Sequence[Fields] = ANY_TASK_FIELDS
) -> tuple[Header, list[Input]]:
    check_line_count(text, settings)
    named = _DELIMITER_LINE.match(text)
    Limit.VALUES.check(max(map(text.count, _DELIMITERS + (named[1] if named else ""))), settings)
    header = find_header(text, wanted_columns(settings, task_fields), settings)
    inputs = list(map(header.input_in, islice(read_rows(lines_of(text), header, settings), settings.max_inputs + 1)))
    Limit.INPUTS.check(len(inputs), settings)
    if not inputs and not settings.batch_job:
        raise InferenceError("The CSV has no rows of data. Put one input on each line below the header.")
    return header, inputs


def wanted_columns(settings: Settings, task_fields: Sequence[Fields] = ANY_TASK_FIELDS) -> list[Fields]:
    """The sets of columns that can be an input, the best first."""
    if settings.csv_column:
        return [(normal_name(settings.csv_column),)]
    return [*task_fields, *((name,) for name in TEXT_COLUMNS)]


def read_rows(lines: Iterable[str], header: Header, settings: Settings) -> Iterator[list[str]]:
    """The cells of each row below the header. Only a batch job keeps blank rows, as it pairs answers by position."""
    width, limit, is_one_column = max(width_of(header.names), 1), settings.max_request_bytes, len(header.names) < 2
    needed = max(header.columns.values()) + 1
    lines = ("\n" if number < header.line else line for number, line in enumerate(lines, 1))  # a title may have a quote
    for line, cells in whole_lines(lines, limit) if is_one_column else split_rows(lines, header.delimiter, limit):
        is_blank = not (cells if is_one_column else width_of(cells))  # in one column, "" is an empty text
        if line <= header.line or (is_blank and not settings.batch_job):
            continue
        if not is_blank and (len(cells) < needed or width_of(cells) > width):
            raise InferenceError(
                f"Line {line} of the CSV has {len(cells)} columns, but the header has {width}. Give each row all "
                f"columns and each column a name, and put double quotes around any text that has {header.delimiter!r}."
            )
        yield [] if is_blank else cells


def find_header(text: str, wanted: list[Fields], settings: Settings, delimiters: str = _DELIMITERS) -> Header:
    """The header in the text, or else that of the settings, or else that of one column with no name."""
    # A chunk of a batch job may start anywhere in the file, so its first line may be any text.
    if not settings.batch_job and re.match(r"\s*```\w*[\r\n]", text):
        raise InferenceError("The CSV is wrapped in a Markdown code fence. Remove the lines with ``` on them.")
    if named := None if settings.batch_job else _DELIMITER_LINE.match(text):
        delimiters, text = named[1], text[named.end() :]
    search = _HeaderSearch(text, wanted, settings, delimiters)
    header = search.own_or_supplied(settings.csv_header) if settings.csv_header else search.own_or_none()
    if repeated := [field for field in header.columns if _normal(header.names).count(field) > 1]:
        raise InferenceError(f"The CSV has several columns named {repeated[0]!r}. Rename all but one.")
    return replace(header, line=max(header.line, bool(named)))


@dataclass
class _Row:
    line: int
    cells: list[str]
    follows_blank: bool
    width: int  # up to its last filled cell
    filled: int

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("#")


@dataclass
class _Candidate:
    """A row that names the input's column, with the filled rows around it."""

    header: Header
    above: list[_Row]
    row: _Row
    below: list[_Row]

    @property
    def usual_length(self) -> int:
        return median_low([len(row.cells) for row in self.below] or [0])

    def is_title(self, row: _Row) -> bool:
        """Whether a row above cannot be a row of this table, or its header.

        It must be narrower than the header, and have two of three signs: a single cell, fewer cells than the usual row
        below, and a blank row or a # that sets it apart.
        """
        if self.usual_length < 2 or row.width >= self.row.width:
            return False
        is_short = len(row.cells) < self.usual_length or row.width < median_low(one.width for one in self.below)
        if self.row.follows_blank or row.is_comment:
            return row.filled == 1 or is_short
        # Many single cells in the input's column are rather texts whose other columns are empty.
        is_among_texts = row.width - 1 in self.header.columns.values() and len(self.above) > _MAX_ADJOINING_TITLES
        return row.filled == 1 and is_short and not is_among_texts

    def may_be_header(self, *, is_named: bool) -> bool:
        """Whether it is in doubt, below rows that are no titles. "text" on a line among other texts is just a text."""
        if self.row.width > 1:
            return self.usual_length > 1
        is_set_apart = self.row.follows_blank or all(row.is_comment for row in self.above)
        return is_named or is_set_apart or "inputs" in self.header.columns


class _HeaderSearch:
    """The first rows of a text as each delimiter would split them."""

    def __init__(self, text: str, wanted: list[Fields], settings: Settings, delimiters: str) -> None:
        self._text, self._wanted, self._settings = text, wanted, settings
        possible = [one for one in delimiters if one in text or one == delimiters[0]]
        self._heads = {one: list(islice(self._filled_rows(one), 2 * _SEARCH_ROWS)) for one in possible}

    def own_or_none(self) -> Header:
        """The first candidate that has only titles above it. Without one, the text must be a single column."""
        column, doubts = self._settings.csv_column, []
        for found in self._candidates():
            header, line = found.header, found.header.line
            if header.starts_with_number:
                if not found.above:
                    doubts.append(f"If line {line} is the header, give its first column a name that is no number.")
            elif not found.above or (all(map(found.is_title, found.above)) and not self._has_other(header.delimiter)):
                return header
            elif found.may_be_header(is_named=bool(column)):
                doubts.append(f"If line {line} is the header, remove the lines above it, which could be rows.")
        if row := next(filter(None, map(self._row_of_several_columns, self._heads)), None):
            # An error may quote what looks like names of columns, but never the data.
            are_names = all(len(cell) <= 30 and len(cell.split()) <= 3 for cell in row.cells)
            shown = f": {_quoted(row.cells)}" if are_names else ""
            reason = f"The CSV has no known header, and line {row.line} has {len(row.cells)} columns{shown}."
            last_resort = "If the CSV cannot have a header, give one in SAGEMAKER_HF_CSV_HEADER."
            raise InferenceError(" ".join([reason, self._advice(), *doubts[:1], last_resort]))
        if doubts:
            raise InferenceError(
                f"It is not clear where the CSV's header is. {doubts[0]} "
                f"If each line is a text, add the header {column or 'inputs'!r} as line 1."
            )
        if column and not self._settings.batch_job:
            raise InferenceError(f"The CSV has no column {column!r}, which SAGEMAKER_HF_CSV_COLUMN names.")
        return Header(0, ",", [], {"inputs": 0})

    def own_or_supplied(self, supplied: str) -> Header:
        """The first row if it cannot be a row under the header in the settings, and else that header."""
        delimiter = max(_DELIMITERS, key=supplied.count)
        _, names = next(split_rows(lines_of(supplied), delimiter))
        columns = self._columns_in(names)
        own = next((found.header for found in self._candidates() if not found.above), None)
        if own and _normal(own.names) == _normal(names):
            return own
        if own and not self._settings.batch_job and not own.starts_with_number:
            shared = set(_normal(own.names)) & set(_normal(names)) - {""}
            if not columns or len(shared) > 1 or not max(columns.values()) < width_of(own.names) <= width_of(names):
                return own
            raise InferenceError(
                f"Line {own.line} of the CSV could be its header, or a row under SAGEMAKER_HF_CSV_HEADER. "
                f"Start the CSV with the header {supplied!r}, in place of that line or above it."
            )
        if not columns:
            raise InferenceError(f"SAGEMAKER_HF_CSV_HEADER names {_quoted(names)}. {self._advice()}")
        return Header(0, delimiter, names, columns)

    def _candidates(self) -> list[_Candidate]:
        """The highest first, and then the widest. Nothing in a chunk of a batch job can be taken for a title."""
        found = [
            _Candidate(Header(row.line, delimiter, row.cells, columns, True), rows[:index], row, rows[index + 1 :])
            for delimiter, rows in self._heads.items()
            for index, row in enumerate(rows[:_SEARCH_ROWS])
            if (row.line == 1 or not self._settings.batch_job) and (columns := self._columns_in(row.cells))
        ]
        return sorted(found, key=lambda one: (one.row.line, -len(one.row.cells)))

    def _columns_in(self, cells: list[str]) -> dict[str, int]:
        names = _normal(cells)
        fields = next((fields for fields in self._wanted if all(field in names for field in fields)), ())
        return {field: names.index(field) for field in fields}

    def _filled_rows(self, delimiter: str) -> Iterator[_Row]:
        follows_blank = False
        for line, cells in loose_rows(self._text, delimiter, _SEARCH_ROWS):
            if width := width_of(cells):
                yield _Row(line, cells, follows_blank, width, sum(map(bool, map(str.strip, cells))))
            follows_blank = not width

    def _has_other(self, delimiter: str) -> bool:
        """Whether another delimiter splits every row alike, so that the first is no title but a row like the rest."""
        lengths = ({len(row.cells) for row in rows} for other, rows in self._heads.items() if other != delimiter)
        return any(len(found) == 1 and found != {1} for found in lengths)

    def _row_of_several_columns(self, delimiter: str) -> _Row | None:
        """A row which shows that the text is not a single column."""
        if delimiter not in self._text:
            return None
        rows = list(islice(self._filled_rows(delimiter), self._settings.max_inputs))
        starts = {line for line, _ in islice(whole_lines(lines_of(self._text)), rows[-1].line if rows else 0)}
        wide = [row for row in rows if len(row.cells) > 1 and row.line in starts]  # and so not inside a quoted cell
        # Writers quote a comma in a text but not a semicolon or a tab, so those must split most rows to count.
        is_prose = delimiter == ";" and len(rows) == 1 and "; " in self._text
        if wide and (delimiter == "," or (2 * len(wide) > len(rows) and not is_prose)):
            return next((row for row in wide if row.width > 1), wide[0])
        return None

    def _advice(self) -> str:
        choices = " or ".join(repr(",".join(fields)) for fields in self._wanted)
        return f"The header must name {choices}; SAGEMAKER_HF_CSV_COLUMN picks another column."


def _normal(names: list[str]) -> list[str]:
    return [normal_name(name) for name in names]


def _quoted(names: list[str]) -> str:
    return ", ".join(repr(name) for name in names[:20])
