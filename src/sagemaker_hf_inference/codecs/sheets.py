"""Read the rows of an Excel workbook or a Parquet file, and write them."""

import datetime
import decimal
import io
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError, MissingExtraError

BATCH_ROWS = 1024
_GROUP_BATCHES, _GROUP_BYTES = 64, 2**25  # the most in a Parquet file's row group
_MAX_CELL_LENGTH, _MAX_SHEET_ROWS = 32_767, 2**20
_MAX_EXACT_NUMBER = 10**15  # Excel keeps 15 digits


class TooLargeError(InferenceError):
    """A cell is too long for a workbook, or there are too many rows."""


def require_parquet() -> None:
    if not find_spec("pyarrow"):
        raise MissingExtraError("A Parquet file", "parquet")


def workbook_rows(path: Path, sheet: str | None) -> Iterator[list[Any]]:
    """A sheet's values. Those of formulas are as the spreadsheet last computed them."""
    import openpyxl

    data = path.read_bytes()  # given a name, openpyxl would judge the file by its ending
    try:
        books = [openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=one) for one in (True, False)]
        name = _sheet_in(books[0], sheet)
        for book in books:
            book[name].reset_dimensions()  # which some programs write wrongly
        for computed, written in zip(*(book[name].iter_rows() for book in books), strict=True):
            yield list(map(_value_of, computed, written))
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, OSError, SyntaxError, EOFError) as error:
        raise InferenceError(f"It is no whole .xlsx workbook ({error}). Save it again, or as CSV.") from None


def _sheet_in(book: Any, wanted: str | None) -> str:
    names = [one.title for one in book.worksheets]
    if wanted and wanted in names:
        return wanted
    filled = [one.title for one in book.worksheets if one.sheet_state == "visible" and any(map(any, one.values))]
    if wanted is None and len(filled) <= 1:
        return (filled or names)[0]
    raise InferenceError(f"It has the sheets {', '.join(map(repr, filled))}. Name one with --sheet.")


def _value_of(cell: Any, as_written: Any) -> Any:
    if cell.value is None and as_written.data_type == "f" and cell.data_type != "str":
        raise InferenceError(
            f"The formula in {as_written.coordinate} was never computed. Open the file in a spreadsheet, and save it."
        )
    is_day = isinstance(cell.value, datetime.datetime) and cell.value.time() == datetime.time()
    return cell.value.date() if is_day else cell.value


def write_workbook(path: Path, rows: Iterable[list[Any]], as_text: Callable[[Any], str]) -> None:
    """Write one sheet of values. What Excel has no type for goes through `as_text`."""
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell_for(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value.encode(errors="replace").decode()))
        cell.data_type = "s"  # and so never a formula
        return cell

    for number, values in enumerate(rows, 1):
        row = [value if _fits_a_cell(value) else as_text(value) for value in values]
        if number > _MAX_SHEET_ROWS or any(isinstance(one, str) and len(one) > _MAX_CELL_LENGTH for one in row):
            sheet.close()
            raise TooLargeError(f"Row {number} does not fit in a workbook.")
        sheet.append(list(map(cell_for, row)))
    book.save(path)


def _fits_a_cell(value: Any) -> bool:
    if isinstance(value, int):
        return abs(value) < _MAX_EXACT_NUMBER
    if isinstance(value, datetime.datetime | datetime.time):
        return value.tzinfo is None
    return isinstance(value, str | float | decimal.Decimal | datetime.date | datetime.timedelta | None)


def parquet_batches(path: Path) -> tuple[Any, Iterator[Any]]:
    """A file's schema, and its rows in batches of which only one is in memory."""
    require_parquet()
    import pyarrow.parquet

    @contextmanager
    def opened() -> Iterator[Any]:
        try:
            with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                yield file
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise InferenceError(f"It is no whole Parquet file ({error}). Export it again.") from None

    def batches() -> Iterator[Any]:
        with opened() as file:
            yield from file.iter_batches(BATCH_ROWS, use_threads=False)

    with opened() as file:
        return file.schema_arrow, batches()


def parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    for batch in parquet_batches(path)[1]:
        try:
            yield from batch.to_pylist()
        except (ValueError, OverflowError) as error:
            raise InferenceError(f"It has a value that Python cannot hold ({error}). Leave its column out.") from None


class ParquetColumn:
    """Finds a column's type from all its values. One that Parquet has no type for goes through `as_text`."""

    def __init__(self, as_text: Callable[[Any], str]) -> None:
        import pyarrow

        self.type, self._as_text, self._is_text = pyarrow.null(), as_text, False
        self._is_exact = True  # as a float

    def see(self, values: list[Any]) -> None:
        import pyarrow.parquet

        self._is_exact &= not any(isinstance(value, int) and abs(value) > 2**53 for value in values)
        try:
            kinds = (pyarrow.schema({"": kind}) for kind in (self.type, pyarrow.array(values).type))
            schema = pyarrow.unify_schemas(list(kinds), promote_options="permissive")
            # Arrow has types that Parquet lacks, such as that of an empty dict, and only writing shows it.
            pyarrow.parquet.write_table(schema.empty_table(), pyarrow.BufferOutputStream())
            self.type = schema.types[0]
        except (pyarrow.ArrowException, OverflowError, UnicodeError):
            self._is_text = True
        if self._is_text or (pyarrow.types.is_floating(self.type) and not self._is_exact):
            self.type, self._is_text = pyarrow.string(), True

    def array(self, values: list[Any]) -> Any:
        import pyarrow

        texts = (None if value is None else self._as_text(value) for value in values)
        return pyarrow.array(list(texts) if self._is_text else values, self.type)


def write_parquet(path: Path, schema: Any, batches: Iterable[list[Any]]) -> None:
    """Each batch has an array for each column."""
    import pyarrow.parquet

    group: list[Any] = []
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for arrays in batches:
            group.append(pyarrow.RecordBatch.from_arrays(arrays, schema=schema))
            if len(group) == _GROUP_BATCHES or sum(one.nbytes for one in group) > _GROUP_BYTES:
                writer.write_table(pyarrow.Table.from_batches(group))
                group = []
        if group:
            writer.write_table(pyarrow.Table.from_batches(group))
