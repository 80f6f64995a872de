"""Predict for every row of a local file."""

import json
import os
import re
import shlex
import sys
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import uvloop

from sagemaker_hf_inference.codecs import sheets
from sagemaker_hf_inference.codecs.columns import ScriptColumns
from sagemaker_hf_inference.codecs.tables import CSV, Reading, Row, TableFile, plain
from sagemaker_hf_inference.core.errors import StartupError, is_disk_error
from sagemaker_hf_inference.core.messages import Request, message_in, value_in
from sagemaker_hf_inference.core.progress import progress_bar
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import snapshot
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.tools import journal, outputs
from sagemaker_hf_inference.tools.local_model import local_model
from sagemaker_hf_inference.tools.scored_rows import ScoredRows, format_for

_CHUNK_ROWS = 256
_PARAMETER = re.compile(r'(?<=set )"\w+": (?:"\w+"|true|false|[1-9][0-9]*)')
_SETTINGS_THAT_COUNT = ("task", "parameters", "engine", "precision", "csv_column", "csv_header", "max_sequence_length")


@dataclass
class _Run:
    model: str
    table: TableFile
    output: Path | None
    settings: Settings
    rows: int = 0
    reads_parameters: bool = False  # from the settings, as the default prediction does
    columns: ScriptColumns | None = None  # if a script is given them

    def request_for(self, row: Row) -> Request:
        value = self.columns.added_to(row.request, self.table.record_of(row.original)) if self.columns else row.request
        return Request("transform", json.dumps(value, default=plain).encode(), {"content-type": "application/json"})


def score_file(
    model: str, source: Path, output: Path | None, settings: Settings, reading: Reading, *, resumes: bool = False
) -> None:
    _check_paths(source, output, resumes=resumes)
    for path in {output, journal.path_for(output) or output}:
        outputs.require_apart(path, {"the input": source, "the model": model, "the samples": settings.samples})
    run = _Run(model, TableFile(source, settings, reading), output, settings)
    if format_for(output, run.table) == sheets.PARQUET:
        sheets.require_parquet()
    run.rows = sum(1 for _ in run.table.rows())  # a fault on the last line should show now, not after an hour
    if not run.rows:
        raise StartupError(f"{source} has no rows of data.")
    try:
        with journal.opened(journal.path_for(output), resumes=resumes) as outcomes:
            uvloop.run(_score(run, outcomes))
            ScoredRows(run.table, outcomes, escape_formulas=settings.csv_escape_formulas).write(output)
            truncated = sum(is_truncated for _, _, is_truncated in outcomes)
            errors = [(row, message) for row, (status, message, _) in enumerate(outcomes, 1) if status >= 400]
    except sheets.TooLargeError as error:
        raise StartupError(f"{error} To finish in text, give --resume --output {_as_text(run)}") from None
    except OSError as error:
        if not is_disk_error(error):
            raise
        raise StartupError(f"The predictions cannot be written: {error}. Make room there, and in TMPDIR.") from None
    if truncated:
        print(f"{truncated} rows were longer than the model reads, and were truncated.", file=sys.stderr)
    if errors:
        row, message = errors[0]
        raise StartupError(
            f"{len(errors)} of {run.rows} rows have an error in place of a prediction; row {row}: {message}"
            + _how_to_follow(message, run)
        )


def _how_to_follow(message: str, run: _Run) -> str:
    """What to do here about an error that was worded for a request."""
    if run.columns and "unexpected keyword argument" in message:  # as from model(inputs, **data)
        return "\nIf the script is not to get the row's columns, add --no-columns."
    if run.reads_parameters and (found := _PARAMETER.search(message)):
        example = shlex.quote(json.dumps((run.settings.parameters or {}) | json.loads(f"{{{found[0]}}}")))
        return f"\nParameters for every row go in a variable, as in SAGEMAKER_HF_PARAMETERS={example}"
    return ""


def _check_paths(source: Path, output: Path | None, *, resumes: bool) -> None:
    if not source.is_file():
        raise StartupError(
            f"There is no file {source}. Give a CSV, JSON Lines, .xlsx or Parquet file, or an s3:// prefix."
        )
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise StartupError(f"--output must name a file, in a folder that exists; not {output}.")
    if resumes and not journal.path_for(output):
        raise StartupError("--resume needs the file in --output that the earlier run was to write.")


async def _score(run: _Run, outcomes: journal.Journal) -> None:
    async with local_model(run.model, run.settings) as model:
        files = model.current.version.files
        if run.output and not _is_earlier_output(run, files):
            outputs.require_outside(run.output, run.model, files)
        assert model.description
        run.reads_parameters = model.description.uses_defaults("predict")
        if run.table.reading.with_columns and not model.description.uses_defaults("preprocess", "predict"):
            run.columns = ScriptColumns(run.table.columns, files.sources.values())
        outcomes.begin(_about(run, files))
        if outcomes.count:
            print(f"Going on after row {outcomes.count} of {run.rows}.", file=sys.stderr)
        rows = islice(run.table.rows(), outcomes.count, None)
        with progress_bar("Predicting", run.rows, done=outcomes.count, unit="rows") as advance:
            while chunk := list(islice(rows, _CHUNK_ROWS)):
                async for response in model.answer_all(map(run.request_for, chunk)):
                    value = message_in(response.body) if response.status >= 400 else value_in(response.body)
                    outcomes.add((response.status, value, bool(response.usage.truncated)))
                    advance(1)


def _is_earlier_output(run: _Run, model: LocalModel) -> bool:
    """Whether the output is a table with the input's columns and more, and not one that the script names."""
    assert run.output
    name = os.fsencode(run.output.resolve().name)
    if not run.output.is_file() or any(name in source for source in model.sources.values()):
        return False
    try:
        earlier = TableFile(run.output, replace(run.settings, csv_header=None), Reading())
        with closing(earlier.rows()) as rows, closing(run.table.rows()) as own_rows:
            return earlier.record_of(next(rows).original).keys() > run.table.record_of(next(own_rows).original).keys()
    except (StartupError, StopIteration):
        return False


def _as_text(run: _Run) -> str:
    """A free name for the output as text. It has the same stem, by which the journal is found."""
    assert run.output
    endings = [".csv" if format_for(Path("a.csv"), run.table) == CSV else ".jsonl", ".txt", ".out"]
    names = [run.output.with_suffix(ending) for ending in endings]
    return shlex.quote(str(next((name for name in names if not name.exists()), names[-1])))


def _about(run: _Run, model: LocalModel) -> dict[str, str]:
    """What must not change within one output. Other tables may lie in the model's folder, and come and go."""
    code = sorted(text for path, text in model.sources.items() if path.startswith(os.path.dirname(model.script or "")))
    ours = {os.path.realpath(path) for path in (run.table.path, run.output or run.table.path)}
    stamps = {path: stamp for path, stamp in snapshot.data_stamps(model).items() if os.path.realpath(path) not in ours}
    files = sorted((os.path.relpath(path, model.folder), stamp) for path, stamp in stamps.items())
    settings = [getattr(run.settings, one) for one in _SETTINGS_THAT_COUNT]
    return {
        "the input": journal.digest_of_file(run.table.path),
        "the script": journal.digest_of(code),
        "the model's files": journal.digest_of(files),
        "the options": journal.digest_of(run.table.reading, settings),
    }
