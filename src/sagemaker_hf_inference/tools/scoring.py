"""Predict for every row of a local file."""

import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import uvloop

from sagemaker_hf_inference.atomic import atomic_file
from sagemaker_hf_inference.codecs.tables import TableFile
from sagemaker_hf_inference.errors import StartupError, is_disk_error
from sagemaker_hf_inference.messages import Request, message_in, value_in
from sagemaker_hf_inference.progress import progress_bar
from sagemaker_hf_inference.settings import Settings
from sagemaker_hf_inference.tools.local_model import local_model
from sagemaker_hf_inference.tools.scored_rows import ScoredRows


def score_file(model: str, source: Path, output: Path | None, settings: Settings, encoding: str | None) -> None:

    if not source.is_file():
        raise StartupError(f"There is no file {source}. Give a CSV or JSON Lines file, or an s3:// prefix.")
    if output and (output.is_dir() or not output.parent.is_dir() or (output.exists() and output.samefile(source))):
        raise StartupError(f"--output must name a file other than the input, in a folder that exists; not {output}.")
    table = TableFile(source, settings, encoding)
    if not sum(map(len, table.pieces())):  # a fault on the last line should show now, not after an hour
        raise StartupError(f"{source} has no rows of data.")
    try:
        with tempfile.TemporaryFile("w+") as spool:
            scored = ScoredRows(table, spool)
            uvloop.run(_score(model, settings, table, scored, source.stat().st_size))
            # Excel reads UTF-8 rightly only with a mark, so a file that had one, or was not UTF-8, gets one.
            form = "utf-8-sig" if output and table.is_csv and table.encoding != "utf-8" else "utf-8"
            with (
                atomic_file(output) if output else nullcontext(sys.stdout.fileno()) as draft,
                open(draft, "w", encoding=form, errors="backslashreplace", newline="", closefd=bool(output)) as file,
            ):
                scored.write(file, escape_formulas=settings.csv_escape_formulas)
    except OSError as error:
        if not is_disk_error(error):
            raise
        raise StartupError(f"The predictions cannot be written: {error}. Make room there, and in TMPDIR.") from None
    if scored.errors:
        raise StartupError(
            f"{scored.errors} of {scored.count} rows have an error in place of a prediction; {scored.first_error}"
        )


async def _score(source: str, settings: Settings, table: TableFile, scored: ScoredRows, size: int) -> None:

    async with local_model(source, settings) as model:
        done = truncated = 0
        with progress_bar("Predicting", size) as advance:
            for piece in table.pieces():
                requests = [Request("transform", row.request, {"content-type": "application/json"}) for row in piece]
                responses = [response async for response in model.answer_all(requests)]
                for row, response in zip(piece, responses, strict=True):
                    truncated += bool(response.usage.truncated)
                    error = message_in(response.body) if response.status >= 400 else None
                    scored.add(row.kept, value_in(response.body), error)
                advance(table.position - done)
                done = table.position
    if truncated:
        print(f"{truncated} rows were longer than the model reads, and were truncated.", file=sys.stderr)
