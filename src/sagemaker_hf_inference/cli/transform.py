"""`sagemaker-hf transform`."""

import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from sagemaker_hf_inference.atomic import atomic_file
from sagemaker_hf_inference.cli import aws_flags, common
from sagemaker_hf_inference.errors import StartupError, is_disk_error
from sagemaker_hf_inference.settings import Settings

if TYPE_CHECKING:
    from sagemaker_hf_inference.codecs.tables import TableFile
    from sagemaker_hf_inference.tools.scored_rows import ScoredRows


def transform(
    model: common.Model,
    source: Annotated[str, Argument(metavar="INPUT", help="A CSV, JSON Lines or text file, or an s3:// prefix.")],
    output: Annotated[str | None, Option(help="A file, or an s3:// prefix.", show_default="standard output")] = None,
    column: Annotated[str | None, Option(help="The column to read.", show_default="inputs, text or sentence")] = None,
    encoding: Annotated[str | None, Option(help="Of a local file.", show_default="UTF-8")] = None,
    task: common.Task = None,
    code: common.Code = None,
    engine: common.Engine = None,
    precision: common.Precision = None,
    role: Annotated[str | None, aws_flags.ROLE] = None,
    image: Annotated[str | None, aws_flags.IMAGE] = None,
    instance_type: aws_flags.InstanceType = None,
    instances: Annotated[int, Option(min=1, help="They share out the files.", rich_help_panel="SageMaker")] = 1,
    name: Annotated[str, Option(help="The start of the job's name.", rich_help_panel="SageMaker")] = "transform",
    content_type: Annotated[str | None, Option(show_default="by the first file", rich_help_panel="SageMaker")] = None,
    server: common.Server = None,
    env: aws_flags.Env = None,
    bucket: aws_flags.Bucket = None,
    region: aws_flags.Region = None,
    dry_run: aws_flags.DryRun = False,
) -> None:
    """Predict for every row of a file: here for a local one, and as a SageMaker batch job for s3://."""
    flags = {"task": task, "code": code, "engine": engine, "precision": precision, "csv_column": column}
    settings = common.start(sys.stderr, quiet=True, **flags)
    if not source.startswith("s3://"):
        if role or image or instance_type or dry_run or env or (output or "").startswith("s3://"):
            raise StartupError("A local file is scored here. For a SageMaker job, upload it and give its s3:// URI.")
        _score_file(model, Path(source), Path(output) if output else None, settings, encoding)
        return
    if not (role and image and instance_type and output and output.startswith("s3://")):
        raise StartupError("A SageMaker job needs --role, --image, --instance-type, and an s3:// prefix in --output.")
    from sagemaker_hf_inference.aws import batch, containers
    from sagemaker_hf_inference.aws.account import Account

    more = {"SAGEMAKER_HF_CSV_COLUMN": column, "SAGEMAKER_HF_ENGINE": engine}
    variables = aws_flags.variables(env) | {key: value for key, value in more.items() if value}
    container = containers.Container(model, image, role, containers.variables(variables, task, server, precision), code)
    batch.transform(
        Account(region, dry_run=dry_run), container, source, output, name=name, instance_type=instance_type,
        instances=instances, content_type=content_type, bucket=bucket,
    )  # fmt: skip
    if not dry_run:
        print(f"Done. Each file's answers are under {output}, in JSON Lines, as its name with .out added.")


def _score_file(model: str, source: Path, output: Path | None, settings: Settings, encoding: str | None) -> None:
    import uvloop

    from sagemaker_hf_inference.codecs.tables import TableFile
    from sagemaker_hf_inference.tools.scored_rows import ScoredRows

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


async def _score(source: str, settings: Settings, table: "TableFile", scored: "ScoredRows", size: int) -> None:
    from sagemaker_hf_inference.messages import Request, message_in, value_in
    from sagemaker_hf_inference.progress import progress_bar
    from sagemaker_hf_inference.tools.local_model import local_model

    async with local_model(source, settings) as model:
        done = cut = 0
        with progress_bar("Predicting", size) as advance:
            for piece in table.pieces():
                requests = [Request("transform", row.request, {"content-type": "application/json"}) for row in piece]
                responses = [response async for response in model.answer_all(requests)]
                for row, response in zip(piece, responses, strict=True):
                    cut += bool(response.usage.truncated)
                    error = message_in(response.body) if response.status >= 400 else None
                    scored.add(row.kept, value_in(response.body), error)
                advance(table.position - done)
                done = table.position
    if cut:
        print(f"{cut} rows were longer than the model reads, and were cut.", file=sys.stderr)
