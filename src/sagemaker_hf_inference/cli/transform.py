"""`sagemaker-hf transform`: a file or a folder on this machine, a data set on Ray, or a SageMaker batch job."""

import os
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from sagemaker_hf_inference.aws.options import JobOptions
from sagemaker_hf_inference.cli import common
from sagemaker_hf_inference.cli.sagemaker import as_options
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import FIELDS, Settings, flag_name

_INPUT_HELP = "A file, a folder, a pattern in quotes, or an s3:// prefix. Of tables, pictures, sound or documents."
_RETURNS_HELP = """The form of a script's answer, for the same columns in every file: '{"label": str}'."""
_ADDRESS = re.compile(r"local|auto|ray://.*|[^/\s]+:\d+")


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Let --ray stand alone, as typer has no flag whose value may be left out."""
        bare = (
            one == "--ray" and not _ADDRESS.fullmatch(after) for one, after in zip(args, [*args[1:], ""], strict=False)
        )
        return super().parse_args(
            ctx, ["--ray=local" if is_bare else one for one, is_bare in zip(args, bare, strict=True)]
        )


@common.with_flags(fields(JobOptions))
def transform(
    model: common.Model,
    source: Annotated[str, Argument(metavar="INPUT", help=_INPUT_HELP)],
    output: Annotated[str, Option(help="A file, a folder or an s3:// prefix.", show_default="standard output")] = "",
    ray: Annotated[str | None, Option(metavar="[ADDRESS]", help="Run on Ray: here, or on that cluster.")] = None,
    returns: Annotated[str | None, Option(metavar="FORM", help=_RETURNS_HELP)] = None,
    sheet: Annotated[str | None, Option(help="Of a workbook that has several.")] = None,
    with_columns: Annotated[bool, Option("--with-columns/--no-columns", help="Give a script the whole row.")] = True,
    resume: Annotated[bool, Option("--resume", help="Go on with one file's run. A folder's always does.")] = False,
    adapter: Annotated[list[str] | None, Option(metavar="NAME[=SOURCE]", help="The adapter for all rows.")] = None,
    adapter_column: Annotated[str | None, Option(help="The column that names each row's adapter.")] = None,
    **flags: Any,
) -> None:
    """Predict for every row of a data set: on this machine, on Ray, or for s3:// alone in a SageMaker batch job."""
    settings = common.start(**{name: flags[name] for name in (*common.MODEL_SETTINGS, "batch_hooks", "csv_column")})
    settings = common.with_chosen_adapter(settings, adapter or [], chooses=not adapter_column)
    if source.startswith("s3://") and not ray:
        if sheet or not with_columns or resume or returns:
            raise StartupError(
                "--sheet, --no-columns, --resume and --returns are for a local file. Leave them out of a job."
            )
        if adapter_column or any("=" in one for one in adapter or ()):
            raise StartupError(
                "A job has the adapters in its model's adapters/. Name one with --adapter NAME, or on each line of "
                'JSON Lines with "adapter_id".'
            )
        flags["env"] = [*(flags["env"] or ()), *(f"SAGEMAKER_HF_DEFAULT_ADAPTER={name}" for name in adapter or ())]
        return _run_job(model, source, output, flags)
    from sagemaker_hf_inference.codecs.media_types import MediaType
    from sagemaker_hf_inference.codecs.tables import Reading
    from sagemaker_hf_inference.tools.scoring import folder, one_file
    from sagemaker_hf_inference.tools.scoring.options import Options
    from sagemaker_hf_inference.tools.scoring.returns import Returns

    _require_no_job(source, output, flags, is_on_ray=bool(ray))
    is_one_file = os.path.isfile(source) and not ray
    content_type = MediaType.parse(flags["content_type"] or "")
    encoding = flags["encoding"] or content_type.parameter("charset")
    reading = Reading(encoding, sheet, with_columns, content_type.without("charset") or None)
    settings = _with_text_lines(settings, by_default=os.path.isfile(source))
    options = Options(settings, reading, adapter_column, Returns.parse(returns) if returns else None)
    if is_one_file:
        return one_file.score_file(model, Path(source), Path(output) if output else None, options, resumes=resume)
    if not ray:
        return folder.score_folder(source, output, options, folder.on_this_machine(model, options))
    from sagemaker_hf_inference.tools.scoring.cluster import on_ray

    return folder.score_folder(source, output, options, on_ray(model, options, ray))


def _run_job(model: str, source: str, output: str, flags: dict[str, Any]) -> None:
    from sagemaker_hf_inference.aws import batch_job

    if not (flags["role"] and flags["instance_type"] and output.startswith("s3://")):
        raise StartupError(
            "A SageMaker job needs --role, --instance-type and an s3:// --output. To score the files here, add --ray."
        )
    batch_job.transform(JobOptions(model, source=source, output=output, **as_options(flags)))
    if not flags["dry_run"]:
        print(f"Done. Each file's answers are under {output}, in JSON Lines, as its name with .out added.")


def _require_no_job(source: str, output: str, flags: dict[str, Any], *, is_on_ray: bool) -> None:
    for_a_job = [flag_name(one) for one in fields(JobOptions) if flags.get(one.name) and one.metadata["flag"].panel]
    if for_a_job and is_on_ray:
        raise StartupError(f"Ray is no SageMaker job. Leave out {', '.join(for_a_job)}, or --ray.")
    if for_a_job or (output.startswith("s3://") and not is_on_ray):
        raise StartupError(
            f"A local file is scored here. Leave out {', '.join(for_a_job) or 'the s3:// --output'}, and set any "
            "variables in the shell. For a SageMaker job, upload the file and give its s3:// URI."
        )
    if not is_on_ray and (uris := [one for one in (source, output) if "://" in one]):
        raise StartupError(f"Only Ray reads and writes at {uris[0]}. Add --ray.")


def _with_text_lines(settings: Settings, *, by_default: bool) -> Settings:
    """Unless the variable says otherwise, one .txt file has an input on each line, and a folder has documents."""
    is_set = any(map(os.environ.get, FIELDS["text_lines"].metadata["variables"]))
    return settings if is_set else replace(settings, text_lines=by_default)
