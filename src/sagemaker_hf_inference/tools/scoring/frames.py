"""The kinds of batch that a `Scorer` takes: read their rows, and give them back with more columns.

None of these libraries is imported for a batch of another.
"""

import io
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from sagemaker_hf_inference.core.schemas import FLOAT32, Kind
from sagemaker_hf_inference.tools.scoring.returns import JSON, arrow_type

Added = Mapping[str, tuple[Kind, list[Any]]]  # each new column's kind and values, by its name

_PANDAS_TYPES = {str: "string", JSON: "string", int: "Int64", float: "float64", bool: "boolean", FLOAT32: FLOAT32}


def is_a(value: Any, library: str, *kinds: str) -> bool:
    module = sys.modules.get(library)
    return bool(module) and isinstance(value, tuple(getattr(module, kind) for kind in kinds))


def names_in(batch: Any) -> list[Any]:
    if is_a(batch, "pyarrow", "Table", "RecordBatch"):
        return batch.schema.names
    if is_a(batch, "pandas", "DataFrame") or isinstance(batch, Mapping):
        return list(batch.keys())
    raise TypeError(
        "A Scorer takes an Arrow table, a pandas DataFrame, a datasets.Dataset or a dict of columns, and got a "
        f"{type(batch).__name__}. Give it to Ray's map_batches or Spark's mapInArrow, or put texts in a column."
    )


def records_in(batch: Any, names: Sequence[Any]) -> list[dict[str, Any]]:
    """Only these columns. A missing value is None, and a picture is its file's bytes."""
    columns = [_values_in(name, batch[name]) for name in names]
    if len({len(column) for column in columns}) > 1:
        raise ValueError(f"The columns {', '.join(map(str, names))} must have the same length.")
    return [dict(zip(map(str, names), map(_plain, cells), strict=True)) for cells in zip(*columns, strict=True)]


def with_columns(batch: Any, added: Added, *, as_arrow: bool) -> Any:
    """With `as_arrow`, a dict gets Arrow's arrays, which keep their types where all values are missing."""
    if is_a(batch, "pandas", "DataFrame"):
        batch, series = batch.copy(deep=False), sys.modules["pandas"].Series
        for name, (kind, values) in added.items():
            batch[name] = series(values, dtype=object if isinstance(kind, list | dict) else _PANDAS_TYPES[kind]).array
        return batch
    if isinstance(batch, Mapping) and not as_arrow:
        has_arrays = any(is_a(column, "numpy", "ndarray") for column in batch.values())
        return {**batch, **{name: _as_numpy(*column) if has_arrays else column[1] for name, column in added.items()}}
    import pyarrow

    arrays = {name: pyarrow.array(values, arrow_type(kind)) for name, (kind, values) in added.items()}
    if isinstance(batch, Mapping):
        return {**batch, **arrays}
    for name, array in arrays.items():
        batch = batch.append_column(name, array)
    return batch


def _values_in(name: Any, column: Any) -> Sequence[Any]:
    if hasattr(column, "to_pylist"):
        return column.to_pylist()
    if is_a(column, "pandas", "Series"):
        return [None if is_missing else one for one, is_missing in zip(column.tolist(), column.isna(), strict=True)]
    if isinstance(column, str | bytes) or not hasattr(column, "__len__") or is_a(column, "pandas", "DataFrame"):
        raise TypeError(
            f"The column {name!r} must be one list with a value for each row. A Scorer takes whole batches."
        )
    return column.tolist() if getattr(column, "ndim", 0) == 1 and column.dtype.kind != "M" else column


def _plain(cell: Any) -> Any:
    if isinstance(cell, float) and cell != cell:
        return None
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:  # as datasets stores a picture or a recording
        return cell["bytes"]
    if is_a(cell, "numpy", "ndarray") and cell.dtype == "uint8" and cell.ndim == 3:  # as Ray reads a picture
        from PIL import Image

        cell = Image.fromarray(cell.squeeze(-1) if cell.shape[-1] == 1 else cell)
    if is_a(cell, "PIL.Image", "Image"):
        (cell if cell.mode in ("RGB", "RGBA", "L", "P") else cell.convert("RGB")).save(
            file := io.BytesIO(), "PNG", compress_level=1
        )
        return file.getvalue()
    return cell


def _as_numpy(kind: Kind, values: list[Any]) -> Any:
    import numpy as np

    if kind in (float, FLOAT32):
        return np.array(values, dtype=kind)
    return np.fromiter(values, object, len(values))
