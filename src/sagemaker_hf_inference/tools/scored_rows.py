"""Write a file's rows again, with their predictions beside them."""

import csv
import json
from collections.abc import Iterable
from typing import IO, Any

from sagemaker_hf_inference.codecs.csv_writer import as_one_dict, cell_text
from sagemaker_hf_inference.codecs.tables import TableFile


class ScoredRows:
    """Rows with their predictions. They wait in `spool`, since a CSV's header depends on every prediction."""

    def __init__(self, table: TableFile, spool: IO[str]) -> None:
        self._table, self._spool = table, spool
        self._columns: dict[str, None] = {}
        self.count = 0
        self.first_error: str | None = None
        self.errors = 0

    def add(self, kept: Any, prediction: Any, error: str | None) -> None:
        self.count += 1
        if error is not None:
            self.errors, self.first_error = self.errors + 1, self.first_error or f"row {self.count}: {error}"
            added = {"error": error}
        else:
            added = dict(as_one_dict(prediction)) if self._table.is_csv else {"prediction": prediction}
        self._columns |= dict.fromkeys(added)
        self._spool.write(json.dumps([kept, added]) + "\n")

    def write(self, output: IO[str], *, escape_formulas: bool) -> None:
        self._spool.seek(0)
        rows = map(json.loads, self._spool)
        if not self._table.is_csv:
            for kept, added in rows:
                record = kept if isinstance(kept, dict) else {"inputs": kept}
                output.write(
                    json.dumps(record | {_free(n, record): v for n, v in added.items()}, ensure_ascii=False) + "\n"
                )
            return
        header = self._table.header
        names = (header and header.names) or ["inputs"]
        writer = csv.writer(output, delimiter=header.delimiter if header else ",")
        writer.writerow([*names, *(_free(name, names) for name in self._columns)])
        for cells, added in rows:
            own = [*cells, *[""] * len(names)][: len(names)]
            writer.writerow([*own, *(cell_text(added.get(name), escape_formulas) for name in self._columns)])


def _free(name: str, taken: Iterable[str]) -> str:
    """A column name that is not taken, as a file with the true labels often has `label` already."""
    return _free(f"predicted_{name}", taken) if name.lower() in {one.strip().lower() for one in taken} else name
