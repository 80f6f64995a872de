"""Write predictions as CSV: a header, and a row for each dict."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings

VALUE_COLUMN = "prediction"  # for what is not a dict, and so has no name

_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")


def dicts_in(prediction: Any) -> Iterator[Mapping[str, Any]]:
    prediction = _as_python(prediction)
    if isinstance(prediction, Mapping):
        yield prediction
    elif isinstance(prediction, list | tuple):
        for item in map(_as_python, prediction):
            yield from dicts_in(item) if _holds_dicts(item) else [{VALUE_COLUMN: item}]
    else:
        yield {VALUE_COLUMN: prediction}


def as_one_dict(prediction: Any) -> Mapping[str, Any]:
    """A prediction as exactly one row. Several dicts become one cell of JSON."""
    dicts = list(dicts_in(prediction))
    return dicts[0] if len(dicts) == 1 else {VALUE_COLUMN: prediction}


def write_csv(dicts: Iterable[Mapping[str, Any]], settings: Settings, *, header: bool = True) -> bytes:
    rows = list(dicts)
    escape_formulas = settings.csv_escape_formulas
    names = list(dict.fromkeys(name for row in rows for name in row))
    Limit.ANSWER_BYTES.check(len(rows) * len(names), settings)  # each row has a cell for every other row's keys
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    if header:
        writer.writerow(cell_text(name, escape_formulas) for name in names)
    writer.writerows([cell_text(row.get(name), escape_formulas) for name in names] for row in rows)
    return buffer.getvalue().encode(errors="backslashreplace")


def cell_text(value: Any, escape_formulas: bool) -> str:
    value = _as_python(value)
    if isinstance(value, str):
        needs_escape = escape_formulas and _FORMULA_START.match(value) and not _NUMBER.fullmatch(value.strip())
        return "'" + value if needs_escape else value
    if value is None:
        return ""
    return str(value) if isinstance(value, int | float) else write_json(value).decode().strip('"')


def _as_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _holds_dicts(value: Any) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, list | tuple) and all(map(_holds_dicts, value)))
