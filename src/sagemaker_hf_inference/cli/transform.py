"""`sagemaker-hf transform`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sagemaker_hf_inference.cli import aws_flags, common
from sagemaker_hf_inference.core.errors import StartupError


def transform(
    model: common.Model,
    source: Annotated[
        str, Argument(metavar="INPUT", help="A CSV, JSON Lines, .xlsx, Parquet or text file, or an s3:// prefix.")
    ],
    output: Annotated[str | None, Option(help="A file, or an s3:// prefix.", show_default="standard output")] = None,
    column: Annotated[str | None, Option(help="The column to read.", show_default="inputs, text or sentence")] = None,
    encoding: Annotated[str | None, Option(help="Of the input.", show_default="UTF-8")] = None,
    sheet: Annotated[str | None, Option(help="Of a workbook that has several.")] = None,
    with_columns: Annotated[
        bool, Option("--with-columns/--no-columns", help='Give a script the whole row, beside "inputs".')
    ] = True,
    resume: Annotated[bool, Option("--resume", help="Go on where a run for this --output was interrupted.")] = False,
    revision: common.Revision = None,
    task: common.Task = None,
    code: common.Code = None,
    engine: common.Engine = None,
    precision: common.Precision = None,
    batch_hooks: common.BatchHooks = None,
    role: Annotated[str | None, aws_flags.ROLE] = None,
    image: Annotated[str | None, aws_flags.IMAGE] = None,
    instance_type: aws_flags.InstanceType = None,
    instances: Annotated[int, Option(min=1, help="They share out the files.", rich_help_panel="SageMaker")] = 1,
    name: Annotated[str, Option(help="The start of the job's name.", rich_help_panel="SageMaker")] = "transform",
    content_type: Annotated[str | None, Option(show_default="by the first file", rich_help_panel="SageMaker")] = None,
    server: aws_flags.Server = None,
    env: aws_flags.Env = None,
    max_payload: Annotated[
        int | None,
        Option(
            metavar="MB",
            min=1,
            max=100,
            help="Of a request.",
            show_default="by the longest line",
            rich_help_panel="SageMaker",
        ),
    ] = None,
    ami_version: aws_flags.AmiVersion = None,
    subnets: aws_flags.Subnets = None,
    security_groups: aws_flags.SecurityGroups = None,
    network_isolation: aws_flags.NetworkIsolation = False,
    kms_key: aws_flags.KmsKey = None,
    tags: aws_flags.Tags = None,
    capture: aws_flags.Capture = None,
    override: aws_flags.Override = None,
    bucket: aws_flags.Bucket = None,
    region: aws_flags.Region = None,
    dry_run: aws_flags.DryRun = False,
) -> None:
    """Predict for every row of a file: here for a local one, and as a SageMaker batch job for s3://."""
    flags = {"task": task, "code": code, "engine": engine, "precision": precision, "csv_column": column}
    settings = common.start(sys.stderr, quiet=True, revision=revision, batch_hooks=batch_hooks, **flags)
    if not source.startswith("s3://"):
        for_a_job = (role, image, instance_type, dry_run, env, max_payload, ami_version, subnets, security_groups,
                     network_isolation, kms_key, tags, capture, override)  # fmt: skip
        given = {"--content-type": content_type, "--instances": instances > 1, "--bucket": bucket, "--server": server}
        for flag in [flag for flag, value in given.items() if value]:
            print(f"{flag} is only for a SageMaker job, and is ignored.", file=sys.stderr)
        if any(for_a_job) or (output or "").startswith("s3://"):
            raise StartupError(
                "A local file is scored here. Leave out SageMaker's flags, set any variables in the shell and give "
                "a local --output. For a SageMaker job, upload the file and give its s3:// URI."
            )
        from sagemaker_hf_inference.codecs.tables import Reading
        from sagemaker_hf_inference.tools.scoring import score_file

        reading = Reading(encoding, sheet, with_columns)
        score_file(model, Path(source), Path(output) if output else None, settings, reading, resumes=resume)
        return
    if sheet or not with_columns or resume:
        raise StartupError(
            "--sheet, --no-columns and --resume are for a local file. Leave them out of a SageMaker job."
        )
    if not (role and image and instance_type and output and output.startswith("s3://")):
        raise StartupError("A SageMaker job needs --role, --image, --instance-type, and an s3:// prefix in --output.")
    from sagemaker_hf_inference.aws import options, variables
    from sagemaker_hf_inference.aws.account import Account
    from sagemaker_hf_inference.aws.batch import job

    environment = variables.from_flags(
        aws_flags.variables(env),
        HF_MODEL_REVISION=revision,
        HF_TASK=task,
        SAGEMAKER_HF_SERVER=server,
        SAGEMAKER_HF_PRECISION=precision,
        SAGEMAKER_HF_ENGINE=engine,
        SAGEMAKER_HF_CSV_COLUMN=column,
        SAGEMAKER_HF_BATCH_HOOKS=None if batch_hooks is None else str(batch_hooks).lower(),
    )
    labels = aws_flags.pairs("--tag", tags)
    job.transform(
        Account(region, dry_run=dry_run),
        job.Job(source, output, name, instance_type, instances, content_type, encoding, max_payload, bucket, override),
        options.Container(model, image, role, environment, code),
        options.Controls(
            subnets or (), security_groups or (), network_isolation, kms_key, labels, capture, ami_version
        ),
    )
    if not dry_run:
        print(f"Done. Each file's answers are under {output}, in JSON Lines, as its name with .out added.")
