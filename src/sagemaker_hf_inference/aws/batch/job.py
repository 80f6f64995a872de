"""Run a batch transform job, and wait for it."""

import logging
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sagemaker_hf_inference.aws import api, container_logs, containers, polling, variables, versions
from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.batch import inputs
from sagemaker_hf_inference.aws.fields import Fields, as_request, given, merged
from sagemaker_hf_inference.aws.instances import Instance
from sagemaker_hf_inference.aws.options import Container, Controls, Override, read_override
from sagemaker_hf_inference.aws.undo import Undo, undone_on_failure
from sagemaker_hf_inference.aws.uploads import Bucket
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.core.errors import AwsError

logger = logging.getLogger(__name__)

_BUSY = ("InProgress", "Stopping")
_SECONDS_FOR_A_REQUEST = 3600  # the most allowed


@dataclass(frozen=True)
class Job:
    source: str
    output: str
    name: str
    instance_type: str
    instances: int = 1
    content_type: str | None = None
    encoding: str | None = None
    max_payload: int | None = None
    bucket: str | None = None
    override: Override | None = None


def transform(account: Account, job: Job, container: Container, controls: Controls) -> None:
    """Run a job over the files under its source. Only its answers are left behind."""
    name = versions.new_name(job.name)
    override = read_override(job.override, ("Model", "TransformJob"))
    _require_outside(job.source, {"--output": job.output, "--capture": controls.capture})
    files = inputs.inspect(account, job.source, job.content_type, job.encoding, dict(container.environment))
    environment = files.variables | dict(container.environment)
    # A job's own variables may be ten times as long as a model's, but it can have only a few.
    long = {key: value for key, value in environment.items() if len(value.encode()) > variables.MAX_VALUE_BYTES}
    container = replace(container, environment={key: value for key, value in environment.items() if key not in long})

    with tempfile.TemporaryDirectory() as scratch:
        version = containers.Version(account, Bucket(account, job.bucket), job.name, name, Path(scratch))
        model = containers.plan(version, container, controls, override["Model"], containers.Baseline())
        if "ModelDataSource" in model.container:
            raise AwsError("SageMaker cannot run a batch job on a model in an S3 prefix. Give a .tar.gz or a folder.")
        if model.container.get("ModelDataUrl", "").startswith(job.source):
            raise AwsError(
                f"The model would lie at {model.container['ModelDataUrl']}, and be taken for an input. "
                "Give the files a prefix of their own."
            )
        fields = _fields(job, files, controls, container.image) | given(Environment=long)
        fields = merged(fields, override["TransformJob"])
        ours = {"TransformJobName": name, "ModelName": name, "Tags": {versions.OWNER_TAG: job.name}}
        request = as_request(merged(fields, ours))
        api.check("CreateTransformJob", request)
        with undone_on_failure() as undo:
            model.create(undo, controls.kms_key)
            _run(account, undo, request)
    try:
        containers.remove_model(account, job.name, name)
    except AwsError as error:
        logger.warning("The job is done, but its model %s was not removed. %s", name, error)


def _require_outside(source: str, outputs: dict[str, str | None]) -> None:
    """Refuse to write where the input is. A prefix is any start of a key, so s3://b/in takes in s3://b/in-scored/."""
    for flag, output in outputs.items():
        if output and (output.rstrip("/") + "/").startswith(source):
            raise AwsError(
                f"{flag} {output} starts with the input's prefix, {source}, so the next job would take in what this "
                f"one writes. Give {flag} a prefix that starts otherwise."
            )


def _fields(job: Job, files: inputs.Inputs, controls: Controls, image: str) -> Fields:
    instance = Instance(job.instance_type)
    count = job.instances
    key = controls.kms_key
    if 0 < files.files < count:
        print(f"SageMaker shares out whole files, so only {files.files} instances are started", file=sys.stderr)
        count = files.files
    return given(
        MaxPayloadInMB=job.max_payload or files.payload_megabytes,
        BatchStrategy="MultiRecord" if files.is_split else "SingleRecord",
        ModelClientConfig={"InvocationsTimeoutInSeconds": _SECONDS_FOR_A_REQUEST},
        TransformInput={
            "DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": job.source}},
            "ContentType": files.content_type,
            "SplitType": "Line" if files.is_split else "None",
            "CompressionType": "Gzip" if files.is_gzip else "None",
        },
        # Each of our answers ends in a line break already.
        TransformOutput=given(
            S3OutputPath=job.output, Accept=media_types.JSON_LINES, AssembleWith="None", KmsKeyId=key
        ),
        TransformResources=given(
            InstanceType=instance.type,
            InstanceCount=count,
            VolumeKmsKeyId=None if instance.has_local_storage else key,  # refused for a disk that encrypts itself
            TransformAmiVersion=controls.ami_version or instance.batch_ami(image),
        ),
        DataCaptureConfig=controls.capture and given(DestinationS3Uri=controls.capture, KmsKeyId=key),
        Tags=dict(controls.tags),
    )


def _run(account: Account, undo: Undo, request: Fields) -> None:
    name = request["TransformJobName"]
    describe = partial(account.find, "sagemaker", "describe_transform_job", TransformJobName=name)

    def stop() -> None:
        if polling.with_retries(describe, name).get("TransformJobStatus") == "InProgress":
            account.call("sagemaker", "stop_transform_job", TransformJobName=name)

    undo.add(f"stop the job {name}", stop)
    account.call_on_new("sagemaker", "create_transform_job", **request)
    if account.dry_run:
        return
    print(f"Started the job {name}", file=sys.stderr)
    state = polling.wait(describe, name, "TransformJobStatus", _BUSY, is_stale=lambda state: not state)
    if state.get("TransformJobStatus") != "Completed":
        reason = state.get("FailureReason", "it was stopped")
        log = container_logs.last_lines(account, container_logs.JOBS, f"{name}/")
        message = f"The job {name} did not complete: {reason}\n{log}"
        if "payload" in (reason + log).lower():
            limit = request.get("MaxPayloadInMB", 0)
            advice = "raise --max-payload" if limit < inputs.MAX_PAYLOAD_MB else "split it"
            message += f"\nIf a line is longer than {limit} MB, {advice}."
        if any(words in reason + log for words in ("SAGEMAKER_HF_", 'set "')):
            message += "\nA job takes variables as --env NAME=VALUE, and parameters as JSON in SAGEMAKER_HF_PARAMETERS."
        raise AwsError(message)
