"""Read the inputs in a CSV, as people and spreadsheets save it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from sagemaker_hf_inference.codecs.columns import normal_name
from sagemaker_hf_inference.codecs.csv_header import DELIMITERS, NAMED_DELIMITERS, Header, Wanted, find_header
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
    header: Header


def read_csv(text: str, settings: Settings, task_fields: Sequence[Fields] = ANY_TASK_FIELDS) -> Table:
    check_line_count(text, settings)
    Limit.VALUES.check(max(map(text.count, NAMED_DELIMITERS if "sep=" in text[:5].lower() else DELIMITERS)), settings)
    header = find_header(text, wanted_columns(settings, task_fields), settings)
    inputs = [value for value, _ in islice(read_rows(lines_of(text), header, settings), settings.max_inputs + 1)]
    Limit.INPUTS.check(len(inputs), settings)
    if not inputs and not settings.batch_job:
        raise InferenceError("The CSV has no rows of data. Put one input on each line below the header.")
    return Table(inputs, header)


def wanted_columns(settings: Settings, task_fields: Sequence[Fields] = ANY_TASK_FIELDS) -> Wanted:
    if settings.csv_column:
        return [(normal_name(settings.csv_column),)]
    return [*task_fields, *((name,) for name in TEXT_COLUMNS)]


def read_rows(lines: Iterable[str], header: Header, settings: Settings) -> Iterator[tuple[Input, list[str]]]:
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


def _cell(line: int, cells: list[str], header: Header, name: str, width: int) -> str:
    if width_of(cells) > width or header.columns[name] >= len(cells):
        raise InferenceError(
            f"Line {line} of the CSV has {len(cells)} columns, but the header has {width}. Give each row all columns "
            f"and each column a name, and put double quotes around any text with {header.delimiter!r} in it."
        )
    return cells[header.columns[name]]
