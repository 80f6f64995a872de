"""Split lines of CSV into the rows that a spreadsheet would show."""

import csv
import io
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice, tee

from sagemaker_hf_inference.core.errors import InferenceError

Row = tuple[int, list[str]]  # the line that it starts on, and its cells

_QUOTED_CELL = re.compile(r'[ \t]*"([^"]*(?:""[^"]*)*)"\s*')
_reader = partial(csv.reader, skipinitialspace=True)

csv.field_size_limit(sys.maxsize)  # the limit on a request bounds a row


def lines_of(text: str) -> Iterator[str]:
    """The lines, with their ends. Python on Windows writes two carriage returns unless it is told not to."""
    return io.StringIO(text.replace("\r\r\n", "\r\n"), newline="")


def split_rows(lines: Iterable[str], delimiter: str, max_length: int = sys.maxsize) -> Iterator[Row]:
    """Rows of several cells. A stray quote is an error."""
    taken: list[str] = []
    line, length = 1, 0

    def take(text: str) -> str:
        nonlocal length
        if (length := length + len(text)) > max_length and taken:
            raise _stray_quote(line, "its cell never ends")
        taken.append(text)
        return text

    try:
        for cells in _reader(map(take, lines), delimiter=delimiter, strict=True):
            if len(taken) > 1:
                # We take a quote after a space to open a cell. A spreadsheet does not, and may see whole rows here.
                shown = [len(one) for one in csv.reader(taken, delimiter=delimiter) if one]
                if len(shown) > 1 and set(shown) == {len(cells)}:
                    raise _stray_quote(line, "after a space, it would join several rows")
            yield line, cells
            line, length = line + len(taken), 0
            taken.clear()
    except csv.Error as error:
        raise _stray_quote(line, str(error)) from None


def loose_rows(text: str, delimiter: str, title_lines: int) -> Iterator[Row]:
    """Rows for trying a delimiter, so a stray quote is no error. One in the first `title_lines` ends with its line."""
    lines, unread = tee(lines_of(text))
    reader, line = _reader(lines, delimiter=delimiter), 1
    for cells in reader:
        taken = list(islice(unread, reader.line_num + 1 - line))
        try:
            if len(taken) > 1 and line <= title_lines:
                next(_reader(taken, delimiter=delimiter, strict=True))
            yield line, cells
        except csv.Error:
            yield line, taken[:1]
            yield from enumerate((next(_reader([one], delimiter=delimiter)) for one in taken[1:]), line + 1)
        line += len(taken)


def whole_lines(lines: Iterable[str], max_length: int = sys.maxsize) -> Iterator[Row]:
    """Rows of one cell each: a quoted cell, or else the line as it stands. A blank line has no cell."""
    unread, put_back = iter(lines), deque[str]()
    line = 1

    def take() -> str:
        return put_back.popleft() if put_back else next(unread, "")

    while first := take():
        taken, length = [first], len(first)
        is_open = first.startswith('"') and first.count('"') % 2 == 1
        while is_open and (more := take()):
            if (length := length + len(more)) > max_length:
                raise _stray_quote(line, "its cell never ends")
            taken.append(more)
            is_open = more.count('"') % 2 == 0
        if quoted := '"' in first and _QUOTED_CELL.fullmatch("".join(taken)):
            yield line, [quoted[1].replace('""', '"')]
            line += len(taken)
        else:
            put_back.extendleft(taken[:0:-1])
            yield line, [first.rstrip("\r\n")] if first.strip() else []
            line += 1


def width_of(cells: list[str]) -> int:
    """The number of cells, less the empty ones that spreadsheets add on the right. A blank row has none."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _stray_quote(line: int, reason: str) -> InferenceError:
    return InferenceError(
        f"Line {line} of the CSV has a stray quote ({reason}). "
        'Put double quotes around the whole cell, with no space outside them, and write each quote inside it as "".'
    )
