"""Batch transform jobs."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from sagemaker_hf_inference.aws import containers
from sagemaker_hf_inference.aws.account import Account, Undo, tag_list
from sagemaker_hf_inference.aws.uploads import Bucket
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.csv_reader import read_csv
from sagemaker_hf_inference.codecs.files import content_type_of_file
from sagemaker_hf_inference.codecs.text import split_lines
from sagemaker_hf_inference.errors import AwsError, InferenceError
from sagemaker_hf_inference.models import s3
from sagemaker_hf_inference.settings import Settings

_BY_LINE = (media_types.JSON, media_types.JSON_LINES, media_types.CSV)
_BUSY = ("InProgress", "Stopping")
_SECONDS_FOR_A_REQUEST = 3600  # the most allowed: a megabyte of short texts is ten thousand of them


def transform(
    account: Account, container: containers.Container, source: str, output: str, *, name: str, instance_type: str,
    instances: int, content_type: str | None, bucket: str | None,
) -> None:  # fmt: skip
    """Run a job over the files under `source`, and wait for it. Only its answers are left behind."""
    job, (source_bucket, prefix) = containers.versioned(name), s3.split(source)
    listing = account.find("s3", "list_objects_v2", Bucket=source_bucket, Prefix=prefix)
    keys = [entry["Key"] for entry in listing.get("Contents", []) if entry["Size"]]
    if not keys and not account.dry_run:
        raise AwsError(f"There is nothing at {source}. Give a file, or the prefix of several.")
    if keys and len(keys) < instances:
        print(f"SageMaker shares out whole files, so only {len(keys)} instances are started", file=sys.stderr)
        instances = len(keys)
    first = next(iter(keys), prefix)
    content_type = content_type or content_type_of_file(Path(first.removesuffix(".gz")), b"{")
    kind = media_types.MediaType.parse(content_type).kind
    if kind == media_types.CSV and keys and not first.endswith(".gz"):
        container = _with_csv_header(account, container, source_bucket, first)

    with Undo() as undo:
        containers.create_model(account, undo, Bucket(account, bucket, undo), name, job, container)
        account.call(
            "sagemaker",
            "create_transform_job",
            TransformJobName=job,
            ModelName=job,
            MaxPayloadInMB=1 if kind in _BY_LINE else 100,
            BatchStrategy="MultiRecord" if kind in _BY_LINE else "SingleRecord",
            ModelClientConfig={"InvocationsTimeoutInSeconds": _SECONDS_FOR_A_REQUEST},
            TransformInput={
                "DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": source}},
                "ContentType": content_type,
                "SplitType": "Line" if kind in _BY_LINE else "None",
                "CompressionType": "Gzip" if first.endswith(".gz") else "None",
            },
            # Each of our answers ends in a line break already.
            TransformOutput={"S3OutputPath": output, "Accept": media_types.JSON_LINES, "AssembleWith": "None"},
            TransformResources={"InstanceType": instance_type, "InstanceCount": instances},
            Tags=tag_list(name),
        )
        describe = partial(account.find, "sagemaker", "describe_transform_job", TransformJobName=job)
        stop = partial(account.call, "sagemaker", "stop_transform_job", TransformJobName=job)
        undo.add(f"stop the job {job}", lambda: describe().get("TransformJobStatus") == "InProgress" and stop())
        state = account.wait(describe, "TransformJobStatus", _BUSY)
        if not account.dry_run and state.get("TransformJobStatus") != "Completed":
            log = account.last_log_lines("/aws/sagemaker/TransformJobs", f"{job}/")
            raise AwsError(f"The job {job} did not complete: {state.get('FailureReason', 'it was stopped')}\n{log}")
    containers.remove_model(account, name, job)


def _with_csv_header(account: Account, container: containers.Container, bucket: str, key: str) -> containers.Container:
    """Add the CSV's header to the container's variables, since only a file's first chunk has it."""
    start = account.find("s3", "get_object", Bucket=bucket, Key=key, Range="bytes=0-65535")["Body"].read()
    settings, line = (
        Settings.read(container.environment, batch_job=True),
        split_lines(start.decode("utf-8-sig", "replace"))[0],
    )
    try:
        has_header = read_csv(line, settings).has_header
    except InferenceError as error:
        raise AwsError(f"s3://{bucket}/{key}: {error} Pass variables with --env.") from None
    header = {"SAGEMAKER_HF_CSV_HEADER": line} if has_header else {}
    return replace(container, environment=header | dict(container.environment))
