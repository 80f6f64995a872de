"""Predict for every row of one local file."""

import hashlib
import os
import shlex
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from sagemaker_hf_inference.codecs import sheets
from sagemaker_hf_inference.codecs.tables import Format, Reading, TableFile
from sagemaker_hf_inference.core.disk import atomic_file, require_apart
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.progress import progress_bar
from sagemaker_hf_inference.models.source import LocalModel, require_outside
from sagemaker_hf_inference.tools.scoring import journal, whole_files, workers
from sagemaker_hf_inference.tools.scoring.options import Options
from sagemaker_hf_inference.tools.scoring.predicting import predict_files, predict_rows
from sagemaker_hf_inference.tools.scoring.requests import adapter_key
from sagemaker_hf_inference.tools.scoring.storage import Folder
from sagemaker_hf_inference.tools.scoring.tally import Tally
from sagemaker_hf_inference.tools.scoring.tuning import with_large_batches
from sagemaker_hf_inference.tools.scoring.whole_files import FileNames
from sagemaker_hf_inference.tools.scoring.writing import Scored, Table, format_for, reporting_full_disk


def score_file(model: str, source: Path, output: Path | None, options: Options, *, resumes: bool = False) -> None:
    settings = options.settings
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise StartupError(f"--output must name a file, in a folder that exists; not {output}.")
    if not (journal_path := journal.path_for(output)) and resumes:
        raise StartupError("--resume needs the file in --output that the earlier run was to write.")
    for path in {output, journal_path or output}:
        require_apart(path, {"the input": source, "the model": model, "the samples": settings.samples})
    is_whole = whole_files.is_whole(source.name, options.reading, text_lines=settings.text_lines, documents=False)
    table = FileNames([source.name]) if is_whole else TableFile(source, settings, options.reading)
    if (kind := format_for(output, table)) == Format.PARQUET:
        sheets.require_parquet()
    if not (total := sum(1 for _ in table.rows())):  # a fault on the last line should show now, not after an hour
        raise StartupError(f"{source} has no rows of data.")
    adapter_key(options.adapter_column, table.titles, source, "--adapter-column")
    try:
        with reporting_full_disk(), journal.opened(journal_path) as outcomes:
            with workers.started(model, settings, 1, with_large_batches) as running:
                if output and not _is_earlier_output(output, table, running.files, options):
                    require_outside(output, model, running.files)
                done = outcomes.begin(_digests(source, output, running.files, options), resumes=resumes)
                tally = _predict(source, table, total, done, outcomes, running, options)
            with atomic_file(output) if output else nullcontext() as draft:
                Scored(table, outcomes, options.returns, False, settings.csv_escape_formulas).write(draft, kind)
    except sheets.TooLargeError as error:
        # The same stem finds the same journal.
        endings = (format_for(Path("text.csv"), table).value, ".txt", ".out")
        names = [(output or source).with_suffix(ending) for ending in endings]
        free = next((name for name in names if not name.exists()), names[-1])
        raise StartupError(f"{error} To finish in text, give --resume --output {shlex.quote(str(free))}") from None
    tally.conclude()


def _predict(
    source: Path,
    table: Table,
    total: int,
    done: int,
    outcomes: journal.Journal,
    running: workers.Workers,
    options: Options,
) -> Tally:
    if done:
        print(f"Going on after row {done} of {total}.", file=sys.stderr)
    with progress_bar("Predicting", total, done=done, unit="rows") as advance:
        if isinstance(table, TableFile):
            return predict_rows(table, done, outcomes, running, options, advance)
        return predict_files(Folder(str(source.parent)), [source.name], done, outcomes, running, options, advance)


def _is_earlier_output(output: Path, table: Table, model: LocalModel, options: Options) -> bool:
    """Whether the output is a table with the input's columns and more, and not one that the script names."""
    if not output.is_file() or any(os.fsencode(output.resolve().name) in code for code in model.sources.values()):
        return False
    try:
        earlier = TableFile(output, replace(options.settings, csv_header=None), Reading())
        return next(earlier.rows()).record.keys() > next(table.rows()).record.keys()
    except (StartupError, StopIteration):
        return False


def _digests(source: Path, output: Path | None, model: LocalModel, options: Options) -> dict[str, str]:
    content = hashlib.sha256()
    with source.open("rb") as file:
        while block := file.read(2**20):
            content.update(block)
    tables = {os.path.realpath(path) for path in (source, output or source)}
    return {"the input": content.hexdigest()} | options.digests(model, tables.__contains__)
