"""An endpoint's configuration: the earlier one, with what the options change."""

from sagemaker_hf_inference.aws.api import VARIANT, Fields, given, merged
from sagemaker_hf_inference.aws.artifacts import is_multi_model, uri_in
from sagemaker_hf_inference.aws.endpoints.existing import CAPTURE_OPTIONS, NETWORK, Existing
from sagemaker_hf_inference.aws.endpoints.hosting import MANAGED, Hosting, managed_bounds
from sagemaker_hf_inference.aws.images.image import leaves_the_toolkit
from sagemaker_hf_inference.aws.instances import Instance
from sagemaker_hf_inference.aws.model import Model
from sagemaker_hf_inference.aws.options import EndpointOptions, Kind
from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.core.errors import AwsError

STARTUP_TIMEOUT = {"ContainerStartupHealthCheckTimeoutInSeconds": 1200}  # to download, install and compile

_SERVERLESS_SIZE = {"MemorySizeInMB": 4096, "MaxConcurrency": 10}
_ROUTING = {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}  # the default, at random, queues behind long requests
_CAPTURE = {
    "InitialSamplingPercentage": 100,
    "CaptureOptions": CAPTURE_OPTIONS,
    # Other types are stored in base64.
    "CaptureContentTypeHeader": {"JsonContentTypes": [media_types.JSON], "CsvContentTypes": [media_types.CSV]},
}


def new_config(options: EndpointOptions, before: Existing, kept: Fields, hosting: Hosting, model: Model) -> Fields:
    """`kept` is the earlier configuration, less what is unset."""
    config = merged(kept, given(KmsKeyId=options.kms_key, Tags=options.tags))
    variant = config.get(VARIANT, {}) | {"VariantName": hosting.variant}
    if hosting.kind is Kind.SERVERLESS:
        size = given(MemorySizeInMB=options.memory, MaxConcurrency=options.max_concurrency)
        variant["ServerlessConfig"] = _SERVERLESS_SIZE | variant.get("ServerlessConfig", {}) | size
    else:
        variant = _on_instances(variant, before, hosting, model.container["Image"])
    config[VARIANT] = variant | given(InferenceAmiVersion=options.ami_version, VolumeSizeInGB=options.volume_size)
    if before.has_components:
        return _for_components(options, before, config, hosting, model)
    config[VARIANT] |= timeouts(options)

    # What is new gets the endpoint's key. What was there keeps its own, unless --kms-key is given.
    inherited_key, given_key = given(KmsKeyId=config.get("KmsKeyId")), given(KmsKeyId=options.kms_key)
    if options.capture:
        capture = config.get("DataCaptureConfig") or _CAPTURE | inherited_key
        config["DataCaptureConfig"] = capture | {"EnableCapture": True, "DestinationS3Uri": options.capture}
    if "DataCaptureConfig" in config:
        config["DataCaptureConfig"] |= given_key
    queue = config.pop("AsyncInferenceConfig", {})
    if hosting.kind is Kind.ASYNC:
        output = queue.get("OutputConfig", inherited_key) | given_key
        earlier, failures = output.get("S3OutputPath"), output.get("S3FailurePath")
        if hosting.is_new_kind or not earlier:
            output["S3OutputPath"] = answers = options.async_output or earlier or model.version.uri("answers/")
            # Without a place for them, failed requests leave nothing in S3.
            if not failures or (earlier and failures == _failures_for(earlier)):
                output["S3FailurePath"] = _failures_for(answers)
        config["AsyncInferenceConfig"] = queue | {"OutputConfig": output}
    return config


def timeouts(options: EndpointOptions) -> Fields:
    return given(
        ContainerStartupHealthCheckTimeoutInSeconds=options.startup_timeout,
        ModelDataDownloadTimeoutInSeconds=options.download_timeout,
    )


def _for_components(
    options: EndpointOptions, before: Existing, config: Fields, hosting: Hosting, model: Model
) -> Fields:
    """Here the role and the network are the endpoint's, and SageMaker fits the instances to the copies."""
    variant, (low, high) = config[VARIANT], hosting.instances.bounds or (1, 1)
    if low < high:
        bounds = {"Status": "ENABLED", "MinInstanceCount": low, "MaxInstanceCount": high}
        variant[MANAGED] = variant.get(MANAGED, {}) | bounds
    elif managed_bounds(variant) and (hosting.instances.is_given or not hosting.instances.bounds):
        del variant[MANAGED]
    network = {name: model.fields[name] for name in NETWORK if model.fields.get(name)}
    if not before:
        return config | network | {"ExecutionRoleArn": model.fields["ExecutionRoleArn"]}
    if any(network.get(name) != before.resources["Model"].get(name) for name in NETWORK):
        raise AwsError(
            f"The components of {options.name} share its network, which cannot change. Deploy under another name."
        )
    ami = variant.get("InferenceAmiVersion")
    is_same_type = variant["InstanceType"] == before.variant["InstanceType"]
    if ami != before.variant.get("InferenceAmiVersion") and is_same_type and not options.ami_version and ami:
        raise AwsError(
            f"This image needs newer drivers than {options.name} has. If its other components run on them too, "
            f"add --ami-version {ami}."
        )
    return config


def _on_instances(variant: Fields, before: Existing, hosting: Hosting, image: str) -> Fields:
    """Our defaults are for a new kind of endpoint and for what is unset. Else what the endpoint lacked stays away."""
    instance, variant = hosting.instance, merged(variant, {"ServerlessConfig": None})
    defaults: Fields = {} if before.has_components else dict(STARTUP_TIMEOUT)
    # An asynchronous instance takes its own work from a queue, and SageMaker routes by the model where there are many.
    if hosting.kind is Kind.REAL_TIME:
        defaults["RoutingConfig"] = _ROUTING
    elif hosting.is_new_kind and hosting.kind is Kind.ASYNC and variant.get("RoutingConfig") == _ROUTING:
        del variant["RoutingConfig"]
    defaults = {name: value for name, value in defaults.items() if hosting.is_new_kind or name in before.variant}
    # The exceptions are what another server, image or GPU may not start without.
    if leaves_the_toolkit(before.container.get("Image", ""), image) and not before.has_components:
        defaults |= STARTUP_TIMEOUT  # the toolkit answers /ping before it has loaded anything
        variant |= given(InferenceAmiVersion=instance.endpoint_ami(image))
    if is_new_family := Instance(before.variant.get("InstanceType", "")).family != instance.family:
        variant.pop("InferenceAmiVersion", None)
    if is_new_family or image != before.container.get("Image") or "InferenceAmiVersion" in before.variant:
        defaults |= given(InferenceAmiVersion=instance.endpoint_ami(image))
    return defaults | variant | {"InstanceType": instance.type, "InitialInstanceCount": hosting.instances.count}


def _failures_for(answers: str) -> str:
    """A place below the answers, where the role can already write."""
    return answers.rstrip("/") + "/failures/"


def _outputs_in_the_model(config: Fields, container: Fields) -> set[tuple[str, str]]:
    """The flags and places that lie under an S3 prefix from which each new instance downloads its model."""
    prefix = uri_in(container) if "ModelDataSource" in container else None
    outputs = {
        "--async-output": config.get("AsyncInferenceConfig", {}).get("OutputConfig", {}).get("S3OutputPath"),
        "--capture": config.get("DataCaptureConfig", {}).get("DestinationS3Uri"),
    }
    return {(flag, uri) for flag, uri in outputs.items() if prefix and uri and f"{uri}/".startswith(prefix)}


def _has_unsupported_capture(config: Fields, container: Fields) -> bool:
    return "DataCaptureConfig" in config and ("AsyncInferenceConfig" in config or is_multi_model(container))


def check_config(before: Existing, config: Fields, model: Model) -> None:
    """Refuse what SageMaker would refuse only after the upload, or after minutes of starting."""
    as_before = _outputs_in_the_model(before.resources["EndpointConfig"], before.container)
    for flag, uri in sorted(_outputs_in_the_model(config, model.container) - as_before):
        raise AwsError(
            f"{uri} is under the model's prefix, so new instances would take what is written there for part of the "
            f"model. Give {flag} a place outside it."
        )
    variant = config[VARIANT]
    instance = Instance(variant.get("InstanceType", ""))
    if instance.has_gpu and is_multi_model(model.container):
        raise AwsError("On a GPU, SageMaker serves many models only with Triton's image. Choose a CPU instance type.")
    if instance.has_local_storage and "VolumeSizeInGB" in variant:
        raise AwsError(
            f"The disk of {instance.type} has a fixed size. "
            "Leave out --volume-size and, in an update, add --unset volume-size."
        )
    if _has_unsupported_capture(config, model.container) and not _has_unsupported_capture(
        before.resources["EndpointConfig"], before.container
    ):
        raise AwsError(
            "SageMaker captures no data with --async or --multi-model. "
            "Leave out --capture and, in an update, add --unset capture."
        )
    if not (size := variant.get("ServerlessConfig")):
        return
    unsupported = {
        "a VPC. Give --instance-type instead": "VpcConfig" in model.fields,
        "network isolation. Give --instance-type instead": model.fields.get("EnableNetworkIsolation"),
        "data capture. Give --instance-type instead": "DataCaptureConfig" in config,
        "--ami-version. Leave it out": "InferenceAmiVersion" in variant,
        "its model in an S3 prefix. Give a .tar.gz or a folder": "ModelDataSource" in model.container,
    }
    for what in filter(unsupported.get, unsupported):
        raise AwsError(f"A serverless endpoint cannot have {what}.")
    if size.get("ProvisionedConcurrency", 0) > size["MaxConcurrency"]:
        raise AwsError(f"--max-concurrency must be {size['ProvisionedConcurrency']} or more, which is provisioned.")
