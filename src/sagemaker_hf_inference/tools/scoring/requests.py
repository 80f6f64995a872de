"""A row as the request that an endpoint would get for it."""

import json
from typing import Any

from sagemaker_hf_inference.codecs.columns import ScriptColumns, normal_name
from sagemaker_hf_inference.codecs.tables import Row, json_value
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import ADAPTER_HEADER, Description, Request
from sagemaker_hf_inference.models.source import LocalModel


class RowRequests:
    def __init__(
        self,
        titles: dict[str, str],
        model: LocalModel,
        description: Description,
        adapter_key: str | None,
        *,
        with_columns: bool,
    ) -> None:
        """`titles` has each column's name as written, by its key in a record. `adapter_key` names each row's."""
        self._adapter_key, self.columns = adapter_key, None
        if with_columns and not description.uses_defaults("preprocess", "predict"):
            self.columns = ScriptColumns(titles, model.sources.values())

    def __call__(self, row: Row) -> Request:
        value: Any = self.columns.added_to(row.request, row.record) if self.columns else row.request
        headers = {"content-type": "application/json"}
        if self._adapter_key and (name := row.record.get(self._adapter_key)) is not None and name == name:  # not NaN
            headers[ADAPTER_HEADER] = str(int(name) if isinstance(name, float) and name.is_integer() else name)
        return Request("transform", json.dumps(value, default=json_value).encode(), headers, is_row=True)


def adapter_key(column: str | None, titles: dict[str, str], table: object, flag: str) -> str | None:
    keys = {normal_name(key): key for key in titles} | {key: key for key in titles}
    if column and (key := keys.get(column, keys.get(normal_name(column)))) is None:
        raise StartupError(f"{table} has no column {column!r}. Give {flag} one of: {', '.join(titles)}.")
    return key if column else None
