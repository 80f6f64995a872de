"""An endpoint's configuration: the earlier one, with what the options change."""

import re

from sagemaker_hf_inference.aws.containers import Model
from sagemaker_hf_inference.aws.endpoints.existing import CAPTURE_OPTIONS
from sagemaker_hf_inference.aws.endpoints.options import Hosting
from sagemaker_hf_inference.aws.fields import VARIANT, Fields, given, merged
from sagemaker_hf_inference.aws.instances import Instance
from sagemaker_hf_inference.aws.options import Controls
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.errors import AwsError

DEFAULT_VARIANT = "AllTraffic"

_START_SECONDS = 1200  # room to download, install requirements and compile
_ROUTING = {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}  # the default, at random, queues behind long requests
_CAPTURE = {
    "InitialSamplingPercentage": 100,
    "CaptureOptions": CAPTURE_OPTIONS,
    # Other types are stored in base64.
    "CaptureContentTypeHeader": {"JsonContentTypes": [media_types.JSON], "CsvContentTypes": [media_types.CSV]},
}


def plan(earlier: Fields, hosting: Hosting, controls: Controls, model: Model, instances: int) -> Fields:
    config = merged(earlier, given(KmsKeyId=controls.kms_key, Tags=dict(controls.tags)))
    variant = {"VariantName": DEFAULT_VARIANT} | config.get(VARIANT, {})
    if hosting.serverless:
        size = {"MemorySizeInMB": hosting.memory, "MaxConcurrency": hosting.max_concurrency}
        variant = merged(variant, given(ServerlessConfig=size, InferenceAmiVersion=controls.ami_version))
    else:
        variant = _on_instances(variant, hosting, controls, model.container["Image"], instances)
    config[VARIANT] = variant

    # What is new gets the endpoint's key. What was there keeps its own, unless --kms-key is given.
    inherited_key, given_key = given(KmsKeyId=config.get("KmsKeyId")), given(KmsKeyId=controls.kms_key)
    if controls.capture:
        capture = config.get("DataCaptureConfig") or _CAPTURE | inherited_key
        config["DataCaptureConfig"] = capture | {"EnableCapture": True, "DestinationS3Uri": controls.capture}
    if "DataCaptureConfig" in config:
        config["DataCaptureConfig"] |= given_key
    queue = config.pop("AsyncInferenceConfig", {})
    if hosting.asynchronous:
        output = queue.get("OutputConfig", inherited_key) | given_key
        config["AsyncInferenceConfig"] = queue | {"OutputConfig": _with_places(output, hosting.async_output, model)}
    return config


def _on_instances(variant: Fields, hosting: Hosting, controls: Controls, image: str, count: int) -> Fields:
    instance = Instance(str(hosting.instance_type))
    variant = merged(variant, {"ServerlessConfig": None})
    if Instance(variant.get("InstanceType", "")).family != instance.family:
        variant.pop("InferenceAmiVersion", None)
    defaults = given(
        ContainerStartupHealthCheckTimeoutInSeconds=_START_SECONDS, InferenceAmiVersion=instance.endpoint_ami(image)
    )
    # An asynchronous instance takes its own work from a queue, and SageMaker routes by the model where there are many.
    if not (hosting.asynchronous or hosting.multi_model):
        defaults["RoutingConfig"] = _ROUTING
    elif hosting.asynchronous and variant.get("RoutingConfig") == _ROUTING:
        del variant["RoutingConfig"]
    chosen = given(
        InstanceType=instance.type,
        InitialInstanceCount=count,
        InferenceAmiVersion=controls.ami_version,
        VolumeSizeInGB=hosting.volume_size,
        ContainerStartupHealthCheckTimeoutInSeconds=hosting.startup_timeout,
        ModelDataDownloadTimeoutInSeconds=hosting.download_timeout,
    )
    return defaults | variant | chosen


def _with_places(output: Fields, given_answers: str | None, model: Model) -> Fields:
    """Add where answers and failures go. Without a place for them, a failed request leaves nothing in S3."""
    earlier, version = output.get("S3OutputPath"), model.version
    answers = given_answers or earlier or version.bucket.uri(f"sagemaker-hf/{version.owner}/answers/")
    failures = output.get("S3FailurePath")
    if not failures or (earlier and failures == _failures_for(earlier)):
        failures = _failures_for(answers)
    return output | {"S3OutputPath": answers, "S3FailurePath": failures}


def _failures_for(answers: str) -> str:
    """A place below the answers, where the role can already write."""
    return re.sub("/*$", "/failures/", answers, count=1)


def check(config: Fields, model: Model) -> None:
    """Refuse what SageMaker would refuse only after the upload, or after minutes of starting."""
    variant = config[VARIANT]
    if "ServerlessConfig" in variant:
        _check_serverless(config, model)
        return
    instance = Instance(variant.get("InstanceType", ""))
    if instance.has_gpu and model.container.get("Mode") == "MultiModel":
        raise AwsError(
            "On a GPU, SageMaker runs a multi-model endpoint only with Triton's image. Choose a CPU instance type."
        )
    if instance.has_local_storage and "VolumeSizeInGB" in variant:
        raise AwsError(
            f"The disk of {instance.type} has a fixed size. Leave out --volume-size, or add --unset volume-size."
        )


def _check_serverless(config: Fields, model: Model) -> None:
    variant = config[VARIANT]
    if "VpcConfig" in model.fields:
        raise AwsError("A serverless endpoint cannot have a VPC. Give --instance-type instead.")
    if model.fields.get("EnableNetworkIsolation"):
        raise AwsError("A serverless endpoint cannot have network isolation. Give --instance-type instead.")
    if "DataCaptureConfig" in config:
        raise AwsError("A serverless endpoint cannot have data capture. Give --instance-type instead.")
    if "InferenceAmiVersion" in variant:
        raise AwsError("A serverless endpoint cannot have --ami-version.")
    if "ModelDataSource" in model.container:
        raise AwsError("A serverless endpoint cannot have its model in an S3 prefix. Give a .tar.gz or a folder.")
    size = variant["ServerlessConfig"]
    if size.get("ProvisionedConcurrency", 0) > size["MaxConcurrency"]:
        raise AwsError("--max-concurrency must not be below the endpoint's provisioned concurrency.")
