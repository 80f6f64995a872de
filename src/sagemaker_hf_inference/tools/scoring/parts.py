"""A data set's units of work: each table, and runs of whole files. One can be done again at any time, on any machine.

A part is done once its note is written, after its output. The note says what that was made from.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec

from sagemaker_hf_inference.codecs.tables import Format, TableFile
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.tools.scoring import journal, whole_files
from sagemaker_hf_inference.tools.scoring.journal import Outcome
from sagemaker_hf_inference.tools.scoring.options import Options, digest
from sagemaker_hf_inference.tools.scoring.predicting import predict_files, predict_rows
from sagemaker_hf_inference.tools.scoring.returns import Returns
from sagemaker_hf_inference.tools.scoring.storage import File, Storage
from sagemaker_hf_inference.tools.scoring.tally import Tally
from sagemaker_hf_inference.tools.scoring.workers import Workers
from sagemaker_hf_inference.tools.scoring.writing import Scored

FORMAT = 1  # of the notes
_MEAN_FILES = 64  # in a run of whole files

Advance = Callable[[int, float], None]  # is told of rows that are done, and of what share of its part they are


class Note(msgspec.Struct):
    format: int
    made_from: str
    tally: Tally


@dataclass(frozen=True)
class Part:
    files: tuple[File, ...]
    is_table: bool

    @cached_property
    def key(self) -> str:
        return digest(self.files[0].name)[:32]

    @cached_property
    def size(self) -> int:
        return sum(file.size for file in self.files) + 1


def parts_of(files: Sequence[File], options: Options) -> list[Part]:
    """A run ends at a name with a certain hash, so that a new file changes only the run that it falls in."""
    tables, runs = [], [list[File]()]
    for file in files:
        if not whole_files.is_whole(file.name, options.reading, text_lines=options.settings.text_lines):
            tables.append(Part((file,), is_table=True))
            continue
        runs[-1].append(file)
        if zlib.crc32(file.name.encode(errors="surrogateescape")) % _MEAN_FILES == 0:
            runs.append([])
    return tables + [Part(tuple(run), is_table=False) for run in runs if run]


@dataclass(frozen=True)
class Job:
    """All that a machine needs to score a part, beside the model."""

    inputs: Storage
    outputs: Storage
    state: str  # our own folder in `outputs`
    options: Options
    of_task: Returns | None  # for the formats that have columns, unless the options name others
    files_format: Format  # of the table of whole files
    model: str  # a digest of all but the input that the predictions depend on

    def output_of(self, part: Part) -> str:
        """For whole files, it holds their outcomes until those of all are joined."""
        return part.files[0].name if part.is_table else f"{self.state}/{part.key}.rows"

    def note_of(self, part: Part) -> str:
        return f"{self.state}/{part.key}.note"

    def earlier_tally(self, part: Part) -> Tally | None:
        """That of a part whose note is there and still holds."""
        with suppress(StartupError, OSError, msgspec.DecodeError), self.outputs.reading(self.note_of(part)) as path:
            note = msgspec.json.decode(path.read_bytes(), type=Note)
            if (note.format, note.made_from) == (FORMAT, self._made_from(part)) and not note.tally.may_pass:
                return note.tally
        return None

    def returns_for(self, kind: Format) -> Returns | None:
        return self.options.returns or (None if kind == Format.JSON_LINES else self.of_task)

    def score(self, part: Part, workers: Workers, advance: Advance, *, keeps_rows: bool) -> Tally:
        """With `keeps_rows`, a table that is interrupted goes on at its next row. A file's fault is not raised."""
        try:
            self.outputs.remove(self.note_of(part))
            if part.is_table:
                tally = self._score_table(part, workers, advance, keeps_rows)
            else:
                tally = self._score_files(part, workers, advance)
            with self.outputs.writing(self.note_of(part)) as draft:
                draft.write_text(json.dumps(msgspec.to_builtins(Note(FORMAT, self._made_from(part), tally))))
        except (StartupError, InferenceError) as error:
            name = part.files[0].name
            return Tally(faults=[str(error) if name in str(error) else f"{name}: {error}"])
        return tally

    def outcomes_of(self, part: Part) -> Iterator[Outcome]:
        """Of a run of whole files that is done."""
        with self.outputs.reading(self.output_of(part)) as path, path.open("rb") as lines:
            yield from (Outcome(*json.loads(line)) for line in lines)

    def _made_from(self, part: Part) -> str:
        return digest(self.model, part.files, part.is_table or self.returns_for(self.files_format))

    def _score_table(self, part: Part, workers: Workers, advance: Advance, keeps_rows: bool) -> Tally:
        (file,), settings = part.files, self.options.settings
        kept = Path(self.outputs.root, self.state, f"{part.key}.{self._made_from(part)[:16]}") if keeps_rows else None
        with self.inputs.reading(file.name) as path, journal.opened(kept, "Run the command again to go on") as outcomes:
            table = TableFile(path, settings, self.options.reading)
            total = sum(1 for _ in table.rows())
            options = replace(self.options, returns=self.returns_for(table.format))
            options = options if total else replace(options, adapter_column=None)
            advance(0, (done := outcomes.begin({}, resumes=True)) / (total or 1))
            tally = predict_rows(table, done, outcomes, workers, options, lambda n: advance(n, n / total), file.name)
            with self.outputs.writing(file.name) as draft:
                Scored(table, outcomes, options.returns, True, settings.csv_escape_formulas).write(draft, table.format)
        return tally

    def _score_files(self, part: Part, workers: Workers, advance: Advance) -> Tally:
        names = [file.name for file in part.files]
        options = replace(self.options, returns=self.returns_for(self.files_format))
        with journal.opened(None) as outcomes:
            outcomes.begin({}, resumes=False)
            tally = predict_files(
                self.inputs, names, 0, outcomes, workers, options, lambda n: advance(n, n / len(names))
            )
            with self.outputs.writing(self.output_of(part)) as draft:
                draft.write_text("".join(json.dumps(one) + "\n" for one in outcomes))
        return tally
