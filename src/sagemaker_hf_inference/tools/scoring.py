"""Predict for every row of a local file."""

import hashlib
import json
import os
import re
import shlex
import sys
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import uvloop

from sagemaker_hf_inference.codecs import sheets
from sagemaker_hf_inference.codecs.columns import ScriptColumns, normal_name
from sagemaker_hf_inference.codecs.tables import Format, Reading, Row, TableFile, json_value
from sagemaker_hf_inference.core.disk import require_apart
from sagemaker_hf_inference.core.errors import StartupError, is_disk_error
from sagemaker_hf_inference.core.messages import ADAPTER_HEADER, Request, message_in, value_in
from sagemaker_hf_inference.core.progress import progress_bar
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import lora_files, snapshot
from sagemaker_hf_inference.models.source import LocalModel, require_outside
from sagemaker_hf_inference.tools import journal
from sagemaker_hf_inference.tools.local_model import local_model
from sagemaker_hf_inference.tools.scored_rows import format_for, write_scored

_CHUNK_ROWS = 256
_PARAMETER = re.compile(r'(?<=set )"\w+": (?:"\w+"|true|false|[1-9][0-9]*)')
_SETTINGS_THAT_COUNT = ("task", "parameters", "engine", "precision", "csv_column", "csv_header", "max_sequence_length")


def score_file(
    model: str,
    source: Path,
    output: Path | None,
    settings: Settings,
    reading: Reading,
    adapter_column: str | None = None,
    *,
    resumes: bool = False,
) -> None:
    if not source.is_file():
        raise StartupError(
            f"There is no file {source}. Give a CSV, JSON Lines, .xlsx or Parquet file, or an s3:// prefix."
        )
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise StartupError(f"--output must name a file, in a folder that exists; not {output}.")
    if not (journal_path := journal.path_for(output)) and resumes:
        raise StartupError("--resume needs the file in --output that the earlier run was to write.")
    for path in {output, journal_path or output}:
        require_apart(path, {"the input": source, "the model": model, "the samples": settings.samples})
    table = TableFile(source, settings, reading)
    if output and format_for(output.suffix, table) == Format.PARQUET:
        sheets.require_parquet()
    if not (total := sum(1 for _ in table.rows())):  # a fault on the last line should show now, not after an hour
        raise StartupError(f"{source} has no rows of data.")
    scoring = _Scoring(model, table, total, output, settings, adapter_column and _key_of(adapter_column, table))
    try:
        with journal.opened(journal_path) as outcomes:
            uvloop.run(scoring.predict(outcomes, resumes=resumes))
            write_scored(table, outcomes, output, escape_formulas=settings.csv_escape_formulas)
            truncated = sum(outcome.is_truncated for outcome in outcomes)
            errors = [(row, outcome.value) for row, outcome in enumerate(outcomes, 1) if outcome.is_error]
    except sheets.TooLargeError as error:
        # The same stem finds the same journal.
        names = [(output or source).with_suffix(ending) for ending in (format_for(".csv", table).value, ".txt", ".out")]
        free = next((name for name in names if not name.exists()), names[-1])
        raise StartupError(f"{error} To finish in text, give --resume --output {shlex.quote(str(free))}") from None
    except OSError as error:
        if not is_disk_error(error):
            raise
        raise StartupError(f"The predictions cannot be written: {error}. Make room there, and in TMPDIR.") from None
    if truncated:
        print(f"{truncated} rows were longer than the model reads, and were truncated.", file=sys.stderr)
    if errors:
        row, message = errors[0]
        summary = f"{len(errors)} of {total} rows have an error in place of a prediction"
        raise StartupError(f"{summary}; row {row}: {message}{scoring.advice_on(message)}")


def _key_of(column: str, table: TableFile) -> str:
    keys = {normal_name(key): key for key in table.titles} | {key: key for key in table.titles}
    if (key := keys.get(column, keys.get(normal_name(column)))) is None:
        raise StartupError(
            f"{table.path} has no column {column!r}. Give --adapter-column one of: {', '.join(table.titles)}."
        )
    return key


@dataclass
class _Scoring:
    source: str  # of the model
    table: TableFile
    total: int
    output: Path | None
    settings: Settings
    adapter_key: str | None  # of the column that names each row's
    reads_parameters: bool = False  # from the settings, as the default prediction does
    columns: ScriptColumns | None = None  # if a script is given them

    async def predict(self, outcomes: journal.Journal, *, resumes: bool) -> None:
        """Load the model, and add an outcome for each row that the journal lacks."""
        async with local_model(self.source, self.settings) as model:
            files = model.current.version.files
            if self.output and not self._is_earlier_output(self.output, files):
                require_outside(self.output, self.source, files)
            assert model.description
            self.reads_parameters = model.description.uses_defaults("predict")
            if self.table.reading.with_columns and not model.description.uses_defaults("preprocess", "predict"):
                self.columns = ScriptColumns(self.table.titles, files.sources.values())
            if done := outcomes.begin(self._digests(files), resumes=resumes):
                print(f"Going on after row {done} of {self.total}.", file=sys.stderr)
            requests = map(self._request_for, islice(self.table.rows(), done, None))
            with progress_bar("Predicting", self.total, done=done, unit="rows") as advance:
                while chunk := list(islice(requests, _CHUNK_ROWS)):
                    async for response in model.answer_all(chunk):
                        value = message_in(response.body) if response.status >= 400 else value_in(response.body)
                        outcomes.add(journal.Outcome(response.status, value, bool(response.usage.truncated)))
                        advance(1)

    def advice_on(self, message: str) -> str:
        """What to do here about an error that was worded for a request."""
        if self.columns and "unexpected keyword argument" in message:  # as from model(inputs, **data)
            return "\nIf the script is not to get the row's columns, add --no-columns."
        if self.reads_parameters and (found := _PARAMETER.search(message)):
            example = shlex.quote(json.dumps((self.settings.parameters or {}) | json.loads(f"{{{found[0]}}}")))
            return f"\nParameters for every row go in a variable, as in SAGEMAKER_HF_PARAMETERS={example}"
        return ""

    def _request_for(self, row: Row) -> Request:
        value = self.columns.added_to(row.request, row.record) if self.columns else row.request
        headers = {"content-type": "application/json"}
        if self.adapter_key and (name := row.record.get(self.adapter_key)) is not None and name == name:  # not NaN
            headers[ADAPTER_HEADER] = str(int(name) if isinstance(name, float) and name.is_integer() else name)
        return Request("transform", json.dumps(value, default=json_value).encode(), headers)

    def _is_earlier_output(self, output: Path, model: LocalModel) -> bool:
        """Whether the output is a table with the input's columns and more, and not one that the script names."""
        if not output.is_file() or any(os.fsencode(output.resolve().name) in code for code in model.sources.values()):
            return False
        try:
            earlier = TableFile(output, replace(self.settings, csv_header=None), Reading())
            return next(earlier.rows()).record.keys() > next(self.table.rows()).record.keys()
        except (StartupError, StopIteration):
            return False

    def _digests(self, model: LocalModel) -> dict[str, str]:
        """What must not change within one output. Other tables may lie in the model's folder, and come and go."""
        content = hashlib.sha256()
        with self.table.path.open("rb") as file:
            while block := file.read(2**20):
                content.update(block)
        code = [text for path, text in model.sources.items() if path.startswith(os.path.dirname(model.script or ""))]
        tables = {os.path.realpath(path) for path in (self.table.path, self.output or self.table.path)}
        stamps = [item for item in snapshot.data_stamps(model).items() if os.path.realpath(item[0]) not in tables]
        files = ((one.name, Path(one.folder, name)) for one in model.adapters.values() for name in lora_files.FILES)
        adapters = [(name, file.stat().st_size, file.stat().st_mtime_ns) for name, file in files if file.exists()]
        return (
            {"the adapters": _digest(adapters, self.adapter_key, self.settings.default_adapter)} if adapters else {}
        ) | {
            "the input": content.hexdigest(),
            "the script": _digest(sorted(code)),
            "the model's files": _digest(
                sorted((os.path.relpath(path, model.folder), stamp) for path, stamp in stamps)
            ),
            "the options": _digest(self.table.reading, [getattr(self.settings, name) for name in _SETTINGS_THAT_COUNT]),
        }


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()
