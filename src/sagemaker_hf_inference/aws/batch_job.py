"""Run a batch transform job, and wait for it."""

import logging
import sys
import tempfile

from sagemaker_hf_inference.aws import api, batch_inputs, monitoring
from sagemaker_hf_inference.aws.account import Account, patiently
from sagemaker_hf_inference.aws.api import Fields, as_request, given, merged
from sagemaker_hf_inference.aws.artifacts import Source
from sagemaker_hf_inference.aws.images.image import Image
from sagemaker_hf_inference.aws.instances import Instance
from sagemaker_hf_inference.aws.model import Model, remove_model, variables_for
from sagemaker_hf_inference.aws.model_checks import MAX_VARIABLE_BYTES
from sagemaker_hf_inference.aws.options import JobOptions
from sagemaker_hf_inference.aws.undo import Undo, undone_on_failure
from sagemaker_hf_inference.aws.version import OWNER_TAG, Version
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.core.errors import AwsError

logger = logging.getLogger(__name__)

_SECONDS_FOR_A_REQUEST = 3600  # the most allowed
_MAX_FILES_AT_ONCE = 64  # a batch that runs, and one that waits


def transform(options: JobOptions) -> None:
    """Run a job over the files under its source. Only its answers are left behind."""
    override = api.read_override(options.override, ("Model", "TransformJob"))
    # A prefix is any start of a key, so s3://b/in takes in s3://b/in-scored/.
    for flag, output in {"--output": options.output, "--capture": options.capture}.items():
        if output and (output.rstrip("/") + "/").startswith(options.source):
            raise AwsError(
                f"{flag} {output} starts with the input's prefix, {options.source}, so the next job would take in what "
                f"this one writes. Give {flag} a prefix that starts otherwise."
            )
    with tempfile.TemporaryDirectory() as scratch:
        version = Version.of(options, scratch)
        name, source = version.name, Source(version, options)
        inputs = batch_inputs.inspect(version.account, options)
        variables = {"SAGEMAKER_HF_KEEP_COLUMNS": "true"} | inputs.variables | variables_for(source)
        # A job's own variables may be ten times as long as a model's, but it can have only a few.
        long = {key: value for key, value in variables.items() if len(value.encode()) > MAX_VARIABLE_BYTES}
        is_given = options.image or override["Model"].get("PrimaryContainer", {}).get("Image")
        image = None if is_given else Image.needed_by(version.account, options, Instance(str(options.instance_type)))
        ours = {"PrimaryContainer": {"Image": image.uri}} if image else {}
        model = Model(source, ours, merged(variables, dict.fromkeys(long)), override["Model"])
        if "ModelDataSource" in model.container:
            raise AwsError("SageMaker cannot run a batch job on a model in an S3 prefix. Give a .tar.gz or a folder.")
        if (uri := model.container.get("ModelDataUrl", "")).startswith(options.source):
            raise AwsError(f"The model at {uri} would be taken for an input. Give the files a prefix of their own.")
        fields = merged(
            _fields(options, inputs, model.container["Image"]), given(Environment=long), override["TransformJob"]
        )
        request = as_request(fields, TransformJobName=name, ModelName=name, Tags={OWNER_TAG: version.owner})
        api.check("TransformJob", request)
        if image:
            image.build_if_missing()
        with undone_on_failure() as undo:
            model.create(undo, options.kms_key)
            _run(version.account, undo, request)
    try:
        remove_model(version.account, version.owner, name)
    except AwsError as error:
        logger.warning("The job is done, but its model %s was not removed. %s", name, error)


def _fields(options: JobOptions, inputs: batch_inputs.Inputs, image: str) -> Fields:
    instance, count, key = Instance(str(options.instance_type)), options.instances or 1, options.kms_key
    if 0 < inputs.files < count:
        print(f"SageMaker shares out whole files, so only {inputs.files} instances are started", file=sys.stderr)
        count = inputs.files
    payload = options.max_payload or inputs.payload_megabytes
    # A whole file is one input, so only those that arrive together make a batch. SageMaker limits their size in all.
    at_once = min(batch_inputs.MAX_PAYLOAD_MB // payload, _MAX_FILES_AT_ONCE)
    return given(
        MaxPayloadInMB=payload,
        MaxConcurrentTransforms=None if inputs.is_split else at_once,
        BatchStrategy="MultiRecord" if inputs.is_split else "SingleRecord",
        ModelClientConfig={"InvocationsTimeoutInSeconds": _SECONDS_FOR_A_REQUEST},
        TransformInput={
            "DataSource": {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": options.source}},
            "ContentType": inputs.content_type,
            "SplitType": "Line" if inputs.is_split else "None",
            "CompressionType": "Gzip" if inputs.is_gzip else "None",
        },
        # Each of our answers ends in a line break already.
        TransformOutput=given(
            S3OutputPath=options.output, Accept=media_types.JSON_LINES, AssembleWith="None", KmsKeyId=key
        ),
        TransformResources=given(
            InstanceType=instance.type,
            InstanceCount=count,
            VolumeKmsKeyId=None if instance.has_local_storage else key,  # refused for a disk that encrypts itself
            TransformAmiVersion=options.ami_version or instance.batch_ami(image),
        ),
        DataCaptureConfig=options.capture and given(DestinationS3Uri=options.capture, KmsKeyId=key),
        Tags=options.tags,
    )


def _run(account: Account, undo: Undo, request: Fields) -> None:
    name = request["TransformJobName"]

    def stop() -> None:
        if patiently(lambda: account.describe("TransformJob", name), name).get("TransformJobStatus") == "InProgress":
            account.call("sagemaker", "stop_transform_job", TransformJobName=name)

    undo.add(f"stop the job {name}", stop)
    account.call_on_new("sagemaker", "create_transform_job", **request)
    if account.dry_run:
        return
    print(f"Started the job {name}", file=sys.stderr)
    state = account.wait("TransformJob", name, is_stale=lambda state: not state)
    if state.get("TransformJobStatus") != "Completed":
        log = monitoring.last_lines(account, monitoring.JOBS, f"{name}/")
        message = f"The job {name} did not complete: {state.get('FailureReason', 'it was stopped')}\n{log}"
        if "payload" in message.lower():
            limit = request.get("MaxPayloadInMB", 0)
            advice = "raise --max-payload" if limit < batch_inputs.MAX_PAYLOAD_MB else "split it"
            message += f"\nIf a line is longer than {limit} MB, {advice}."
        if "SAGEMAKER_HF_" in message or 'set "' in message:
            message += "\nA job takes variables as --env NAME=VALUE, and parameters as JSON in SAGEMAKER_HF_PARAMETERS."
        raise AwsError(message)
