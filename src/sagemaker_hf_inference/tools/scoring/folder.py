"""Predict for all the files in a folder or a pattern. A second run does only what the first has not."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Protocol

from sagemaker_hf_inference.codecs import sheets
from sagemaker_hf_inference.codecs.tables import Format
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.logs import listed
from sagemaker_hf_inference.core.progress import progress_bar
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.tools.scoring import workers
from sagemaker_hf_inference.tools.scoring.journal import Outcome
from sagemaker_hf_inference.tools.scoring.listing import STATE, find_inputs
from sagemaker_hf_inference.tools.scoring.options import Options, digest
from sagemaker_hf_inference.tools.scoring.parts import Job, Part, parts_of
from sagemaker_hf_inference.tools.scoring.returns import Returns
from sagemaker_hf_inference.tools.scoring.storage import Folder, Storage, storage_at
from sagemaker_hf_inference.tools.scoring.tally import Tally
from sagemaker_hf_inference.tools.scoring.tuning import with_large_batches
from sagemaker_hf_inference.tools.scoring.whole_files import FileNames
from sagemaker_hf_inference.tools.scoring.writing import Scored, format_named, reporting_full_disk

FILES_TABLE = "predictions.jsonl"
_NOTES_AT_ONCE = 16

Advance = Callable[[Part, int, float], None]  # is told of rows that are done, and of what share of the part they are


class Runner(Protocol):
    """What scores the parts: this machine's workers, or Ray."""

    @property
    def files(self) -> LocalModel: ...

    def score(self, job: Job, parts: list[Part], advance: Advance) -> Iterator[tuple[Part, Tally]]:
        """Each part once, in any order."""


@dataclass
class _Here:
    running: workers.Workers
    files: LocalModel

    def score(self, job: Job, parts: list[Part], advance: Advance) -> Iterator[tuple[Part, Tally]]:
        return ((part, job.score(part, self.running, partial(advance, part), keeps_rows=True)) for part in parts)


@contextmanager
def on_this_machine(model: str, options: Options) -> Iterator[Runner]:
    with workers.started(model, options.settings, options.settings.workers, with_large_batches) as running:
        yield _Here(running, running.files)


def score_folder(source: str, output: str, options: Options, runner: AbstractContextManager[Runner]) -> None:
    inputs, files = find_inputs(source, output or os.devnull)
    if not output:
        raise StartupError("Several files need --output, with the folder for their predictions.")
    parts = parts_of(files, options)
    runs = [part for part in parts if not part.is_table]
    if len(runs) == len(parts) and (options.settings.csv_column or options.adapter_column or options.reading.sheet):
        raise StartupError(f"Each file at {source} is one input. Leave out --column, --adapter-column and --sheet.")
    outputs, state, table_name = _places(output, parts)
    targets = [part.files[0].name for part in parts if part.is_table] + [table_name] * bool(runs)
    folders = {state, *(str(folder) for name in targets for folder in Path(name).parents)}
    there = {file.name for file in outputs.files(folders.__contains__)}
    _require_free(inputs, outputs, state, [file.name for file in files], targets, there)
    if (files_format := format_named(Path(table_name)) or Format.JSON_LINES) == Format.PARQUET:
        sheets.require_parquet()
    if not options.reading.content_type and any(file.name.endswith(".txt") for run in runs for file in run.files):
        print("Each .txt file is one input. For one on each line, set SAGEMAKER_HF_TEXT_LINES=true.", file=sys.stderr)
    data = {*(inputs.place_of(file.name) for file in files), *map(outputs.place_of, targets)}
    with reporting_full_disk(), runner as running, outputs.claimed(state):
        settings = options.settings
        model = digest(options.digests(running.files, data.__contains__), settings.csv_escape_formulas)
        job = Job(inputs, outputs, state, options, Returns.of_task(running.files, settings), files_format, model)
        tallies = _score(job, parts, there, running)
        if runs and not any(tallies[part].faults for part in runs):
            _join(job, runs, table_name)
        _tidy(job, parts, targets, there)
    total = Tally()
    for part in parts:
        total.add(tallies[part])
    where = outputs.root if len(runs) < len(parts) else outputs.place_of(table_name)
    print(f"{total.rows:,} rows are in {where}", file=sys.stderr)
    total.conclude()


def _places(output: str, parts: list[Part]) -> tuple[Storage, str, str]:
    """The output's folder, our own in that, and the name of the table of whole files, which `output` may give."""
    folder, _, name = output.rpartition("/")
    has_tables = any(part.is_table for part in parts)
    if has_tables and os.path.isfile(output):
        raise StartupError(f"Each table gets an output of its own, so --output must be a folder; not {output}.")
    if has_tables or not format_named(Path(name)) or os.path.isdir(output):
        return storage_at(output), STATE, FILES_TABLE
    return storage_at(folder or ("/" if output.startswith("/") else ".")), f"{STATE}-{name}", name


def _require_free(
    inputs: Storage, outputs: Storage, state: str, names: list[str], targets: list[str], there: set[str]
) -> None:
    """Refuse to write over an input, or over what no run of ours has written."""
    read = {_real(inputs, name) for name in names}
    if lost := [name for name in targets if _real(outputs, name) in read]:
        raise StartupError(f"The output would be written over the input, {listed(lost)}. Name another in --output.")
    if len(set(targets)) < len(targets):
        raise StartupError(
            f"The input has a table named {FILES_TABLE}, as that of its other files would be. Rename it."
        )
    is_ours = any(name.startswith(f"{state}/") for name in there)
    if not is_ours and (taken := [name for name in targets if name in there]):
        raise StartupError(
            f"{outputs.root} has {listed(taken)} already, which `transform` did not write. Name another --output."
        )


def _real(storage: Storage, name: str) -> str:
    return os.path.realpath(storage.place_of(name)) if isinstance(storage, Folder) else storage.place_of(name)


def _score(job: Job, parts: list[Part], there: set[str], runner: Runner) -> dict[Part, Tally]:
    noted = [part for part in parts if {job.note_of(part), job.output_of(part)} <= there]
    with ThreadPoolExecutor(_NOTES_AT_ONCE) as threads:
        tallies = {part: one for part, one in zip(noted, threads.map(job.earlier_tally, noted), strict=True) if one}
    if done := sum(len(part.files) for part in tallies):
        print(f"An earlier run has done {done:,} of {sum(len(part.files) for part in parts):,} files.", file=sys.stderr)
    left, shares, rows = [part for part in parts if part not in tallies], dict[str, float](), 0

    def advance(part: Part, count: int, share: float) -> None:
        nonlocal rows
        rows += count
        shares[part.key] = shares.get(part.key, 0) + share
        move(share * part.size)

    # Counting all rows first would be a pass over the whole data set, so the time that is left goes by bytes.
    with progress_bar("Predicting", sum(part.size for part in left), unit="rows", count=lambda: rows) as move:
        for part, tallies[part] in runner.score(job, left, advance) if left else ():
            advance(part, 0, 1 - shares.get(part.key, 0))
            for fault in tallies[part].faults:
                print(f"Going on without {fault}", file=sys.stderr)
    return tallies


@dataclass
class _Joined:
    job: Job
    runs: list[Part]

    def __iter__(self) -> Iterator[Outcome]:
        return chain.from_iterable(map(self.job.outcomes_of, self.runs))


def _join(job: Job, runs: list[Part], name: str) -> None:
    table, kind = FileNames(file.name for part in runs for file in part.files), job.files_format
    outcomes: Iterable[Outcome] = _Joined(job, runs)
    try:
        with job.outputs.writing(name) as draft:
            escapes = job.options.settings.csv_escape_formulas
            Scored(table, outcomes, job.returns_for(kind), True, escapes).write(draft, kind)
    except sheets.TooLargeError as error:
        raise StartupError(f"{error} Name a .csv, .jsonl or .parquet file in --output.") from None


def _tidy(job: Job, parts: list[Part], targets: list[str], there: set[str]) -> None:
    """Remove the outcomes of runs that are no longer in the table, and what killed processes have left."""
    wanted = {job.output_of(part) for part in parts} | {job.note_of(part) for part in parts}
    for name in there - wanted:
        if name.startswith(f"{job.state}/") and not name.endswith((".note", "/lock")):
            job.outputs.remove(name)
    if isinstance(job.outputs, Folder):
        job.outputs.remove_drafts([*targets, f"{job.state}/lock"])
