"""Predict for every row of a local file."""

import logging
import os
import sys
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import uvloop

from sagemaker_hf_inference.codecs import sheets
from sagemaker_hf_inference.codecs.tables import Reading, TableFile
from sagemaker_hf_inference.errors import StartupError, is_disk_error
from sagemaker_hf_inference.logs import listed
from sagemaker_hf_inference.messages import Request, message_in, value_in
from sagemaker_hf_inference.models import snapshot
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.progress import progress_bar
from sagemaker_hf_inference.settings import Settings
from sagemaker_hf_inference.tools import journal
from sagemaker_hf_inference.tools.local_model import local_model
from sagemaker_hf_inference.tools.scored_rows import ScoredRows, format_for

logger = logging.getLogger(__name__)

_CHUNK_ROWS = 256
_NAMES_SHOWN = 10
_SETTINGS_THAT_COUNT = ("task", "parameters", "engine", "precision", "csv_column", "csv_header", "max_sequence_length")


@dataclass
class _Run:
    model: str
    table: TableFile
    output: Path | None
    settings: Settings
    rows: int = 0


def score_file(
    model: str, source: Path, output: Path | None, settings: Settings, reading: Reading, *, resumes: bool = False
) -> None:
    _check_paths(source, output, resumes=resumes)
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
        )


def _check_paths(source: Path, output: Path | None, *, resumes: bool) -> None:
    if not source.is_file():
        raise StartupError(
            f"There is no file {source}. Give a CSV, JSON Lines, .xlsx or Parquet file, or an s3:// prefix."
        )
    if output and (output.is_dir() or not output.parent.is_dir() or (output.exists() and output.samefile(source))):
        raise StartupError(f"--output must name a file other than the input, in a folder that exists; not {output}.")
    if resumes and not journal.path_for(output):
        raise StartupError("--resume needs the file in --output that the earlier run was to write.")


async def _score(run: _Run, outcomes: journal.Journal) -> None:
    async with local_model(run.model, run.settings) as model:
        files = model.current.version.files
        if files.script and run.table.other_columns:
            _report_columns(run.table)
        outcomes.begin(_about(run, files))
        if outcomes.count:
            print(f"Going on after row {outcomes.count} of {run.rows}.", file=sys.stderr)
        rows = islice(run.table.rows(), outcomes.count, None)
        with progress_bar("Predicting", run.rows, done=outcomes.count, unit="rows") as advance:
            while chunk := list(islice(rows, _CHUNK_ROWS)):
                requests = [Request("transform", row.request, {"content-type": "application/json"}) for row in chunk]
                async for response in model.answer_all(requests):
                    value = message_in(response.body) if response.status >= 400 else value_in(response.body)
                    outcomes.add((response.status, value, bool(response.usage.truncated)))
                    advance(1)


def _report_columns(table: TableFile) -> None:
    """Say which columns the script gets. A hook that reads a missing or misspelled one just takes its default."""
    shown = listed(list(table.other_columns), _NAMES_SHOWN)
    if table.reading.with_columns:
        print(f"The script is given these columns, spelled exactly so: {shown}", file=sys.stderr)
    else:
        logger.warning("The script is not given the columns %s. If it reads one, add --with-columns", shown)


def _about(run: _Run, model: LocalModel) -> dict[str, str]:
    """What must not change within one output. Other tables may lie in the model's folder, and come and go."""
    code = sorted(text for path, text in model.sources.items() if path.startswith(os.path.dirname(model.script or "")))
    stamps = {os.path.relpath(path, model.folder): stamp for path, stamp in snapshot.data_stamps(model).items()}
    ours = {os.path.relpath(path, model.folder) for path in (run.table.path, run.output or run.table.path)}
    files = sorted(item for item in stamps.items() if item[0] not in ours)
    settings = [getattr(run.settings, one) for one in _SETTINGS_THAT_COUNT]
    return {
        "the input": journal.digest_of_file(run.table.path),
        "the script": journal.digest_of(code),
        "the model's files": journal.digest_of(files),
        "the options": journal.digest_of(run.table.reading, settings),
    }
