"""An endpoint's configuration: the earlier one, with what the options change."""

import re

from sagemaker_hf_inference.aws import artifacts
from sagemaker_hf_inference.aws.containers import Model
from sagemaker_hf_inference.aws.endpoints.existing import CAPTURE_OPTIONS, Existing
from sagemaker_hf_inference.aws.endpoints.options import Hosting
from sagemaker_hf_inference.aws.fields import VARIANT, Fields, given, merged
from sagemaker_hf_inference.aws.instances import Instance
from sagemaker_hf_inference.aws.options import Controls
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.core.errors import AwsError

DEFAULT_VARIANT = "AllTraffic"

_SERVERLESS_SIZE = {"MemorySizeInMB": 4096, "MaxConcurrency": 10}
_START_SECONDS = 1200  # room to download, install requirements and compile
_ROUTING = {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}  # the default, at random, queues behind long requests
_CAPTURE = {
    "InitialSamplingPercentage": 100,
    "CaptureOptions": CAPTURE_OPTIONS,
    # Other types are stored in base64.
    "CaptureContentTypeHeader": {"JsonContentTypes": [media_types.JSON], "CsvContentTypes": [media_types.CSV]},
}


def plan(
    before: Existing, kept: Fields, hosting: Hosting, controls: Controls, model: Model, count: int, *, is_new_kind: bool
) -> Fields:
    """`kept` is the earlier configuration, less what is unset.

    Our defaults are for a new kind of endpoint and for what is unset. Else what the endpoint did without stays away.
    """
    config = merged(kept, given(KmsKeyId=controls.kms_key, Tags=dict(controls.tags)))
    variant = {"VariantName": DEFAULT_VARIANT} | config.get(VARIANT, {})
    if hosting.serverless:
        size = given(MemorySizeInMB=hosting.memory, MaxConcurrency=hosting.max_concurrency)
        size = _SERVERLESS_SIZE | variant.get("ServerlessConfig", {}) | size
        variant |= given(ServerlessConfig=size, InferenceAmiVersion=controls.ami_version)
    else:
        defaults = _defaults(before, hosting, model.container["Image"], is_new_kind=is_new_kind)
        variant = defaults | _on_instances(variant, hosting, controls, count)
        if is_new_kind and hosting.asynchronous and variant.get("RoutingConfig") == _ROUTING:
            del variant["RoutingConfig"]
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
        if is_new_kind or "S3OutputPath" not in output:
            output = _with_places(output, hosting.async_output, model)
        config["AsyncInferenceConfig"] = queue | {"OutputConfig": output}
    return config


def _defaults(before: Existing, hosting: Hosting, image: str, *, is_new_kind: bool) -> Fields:
    instance = Instance(str(hosting.instance_type))
    defaults: Fields = {"ContainerStartupHealthCheckTimeoutInSeconds": _START_SECONDS}
    # An asynchronous instance takes its own work from a queue, and SageMaker routes by the model where there are many.
    if not (hosting.asynchronous or hosting.multi_model):
        defaults["RoutingConfig"] = _ROUTING
    defaults = {name: value for name, value in defaults.items() if is_new_kind or name in before.variant}
    # The host's driver is the exception, as another image or GPU may not start without it.
    is_same = (image, instance.family) == (before.container.get("Image"), _family(before.variant))
    if not is_same or "InferenceAmiVersion" in before.variant:
        defaults |= given(InferenceAmiVersion=instance.endpoint_ami(image))
    return defaults


def _family(variant: Fields) -> str:
    return Instance(variant.get("InstanceType", "")).family


def _on_instances(variant: Fields, hosting: Hosting, controls: Controls, count: int) -> Fields:
    instance = Instance(str(hosting.instance_type))
    variant = merged(variant, {"ServerlessConfig": None})
    if _family(variant) != instance.family:
        variant.pop("InferenceAmiVersion", None)
    chosen = given(
        InstanceType=instance.type,
        InitialInstanceCount=count,
        InferenceAmiVersion=controls.ami_version,
        VolumeSizeInGB=hosting.volume_size,
        ContainerStartupHealthCheckTimeoutInSeconds=hosting.startup_timeout,
        ModelDataDownloadTimeoutInSeconds=hosting.download_timeout,
    )
    return variant | chosen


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


def _outputs_in_the_model(config: Fields, container: Fields) -> dict[str, str]:
    """The places, by their flags, that lie under an S3 prefix from which each new instance downloads its model."""
    prefix = artifacts.uri_in(container) if "ModelDataSource" in container else None
    outputs = {
        "--async-output": config.get("AsyncInferenceConfig", {}).get("OutputConfig", {}).get("S3OutputPath"),
        "--capture": config.get("DataCaptureConfig", {}).get("DestinationS3Uri"),
    }
    return {flag: uri for flag, uri in outputs.items() if prefix and uri and f"{uri}/".startswith(prefix)}


def check(before: Existing, config: Fields, model: Model) -> None:
    """Refuse what SageMaker would refuse only after the upload, or after minutes of starting."""
    as_before = _outputs_in_the_model(before.resources["EndpointConfig"], before.container)
    if inside := _outputs_in_the_model(config, model.container).items() - as_before.items():
        flag, uri = min(inside)
        raise AwsError(
            f"{uri} is under the model's prefix, so new instances would take what is written there for part of the "
            f"model. Give {flag} a place outside it."
        )
    variant = config[VARIANT]
    if "ServerlessConfig" in variant:
        _check_serverless(config, model)
        return
    instance = Instance(variant.get("InstanceType", ""))
    if instance.has_gpu and artifacts.is_multi_model(model.container):
        raise AwsError(
            "On a GPU, SageMaker runs a multi-model endpoint only with Triton's image. Choose a CPU instance type."
        )
    if instance.has_local_storage and "VolumeSizeInGB" in variant:
        raise AwsError(
            f"The disk of {instance.type} has a fixed size. "
            "Leave out --volume-size and, in an update, add --unset volume-size."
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
        raise AwsError("A serverless endpoint cannot have --ami-version. Leave it out.")
    if "ModelDataSource" in model.container:
        raise AwsError("A serverless endpoint cannot have its model in an S3 prefix. Give a .tar.gz or a folder.")
    size = variant["ServerlessConfig"]
    if size.get("ProvisionedConcurrency", 0) > size["MaxConcurrency"]:
        raise AwsError(f"--max-concurrency must be {size['ProvisionedConcurrency']} or more, which is provisioned.")
