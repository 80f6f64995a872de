"""Say how an endpoint or a batch job is doing."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from sagemaker_hf_inference.aws import artifacts
from sagemaker_hf_inference.aws.account import Account, CallError
from sagemaker_hf_inference.aws.endpoints import alarms, existing, guardrails
from sagemaker_hf_inference.aws.endpoints.scaling import Target
from sagemaker_hf_inference.aws.fields import VARIANT, Fields
from sagemaker_hf_inference.core.errors import AwsError

Fact = tuple[str, object]

_FAILED = ("Failed", "OutOfService", "UpdateRollbackFailed", "Stopped")


@dataclass
class Status:
    facts: list[Fact]
    has_failed: bool


def read(account: Account, name: str) -> Status:
    if endpoint := existing.describe(account, name):
        state, facts = endpoint["EndpointStatus"], _of_endpoint(account, endpoint)
    elif job := account.find("sagemaker", "describe_transform_job", TransformJobName=name):
        state, facts = job["TransformJobStatus"], _of_job(job)
    else:
        raise AwsError(f"There is no endpoint or batch job {name} in {account.region}. Check the name and --region.")
    return Status([("Status", state), *(fact for fact in facts if fact[1])], state in _FAILED)


def _of_job(job: Fields) -> Iterator[Fact]:
    yield "Failure", job.get("FailureReason")
    yield "Instances", "{InstanceCount} x {InstanceType}".format_map(job["TransformResources"])
    yield "Input", job["TransformInput"]["DataSource"]["S3DataSource"]["S3Uri"]
    yield "Output", job["TransformOutput"]["S3OutputPath"]


def _of_endpoint(account: Account, endpoint: Fields) -> Iterator[Fact]:
    yield "Last failure", endpoint.get("FailureReason")
    yield "Changed", f"{endpoint['LastModifiedTime']:%Y-%m-%d %H:%M %z}"
    yield "Configuration", endpoint.get("EndpointConfigName")
    yield "Moving to", endpoint.get("PendingDeploymentSummary", {}).get("EndpointConfigName")
    if "EndpointConfigName" in endpoint:
        yield from _if_readable("Settings", lambda: _of_config(account, endpoint))
    yield from _if_readable("Alarm", lambda: _of_alarms(account, endpoint))


def _of_config(account: Account, endpoint: Fields) -> Iterator[Fact]:
    config = account.find("sagemaker", "describe_endpoint_config", EndpointConfigName=endpoint["EndpointConfigName"])
    for variant in config.get(VARIANT, []):
        yield from _of_variant(account, endpoint, variant)
    output = config.get("AsyncInferenceConfig", {}).get("OutputConfig", {})
    capture = config.get("DataCaptureConfig", {})
    yield "Answers", output.get("S3OutputPath")
    yield "Failed requests", output.get("S3FailurePath")
    yield "KMS key", config.get("KmsKeyId")
    yield "Capture", capture.get("EnableCapture", True) and capture.get("DestinationS3Uri")


def _of_variant(account: Account, endpoint: Fields, variant: Fields) -> Iterator[Fact]:
    name = variant["VariantName"]
    live: Fields = next((one for one in endpoint.get(VARIANT, []) if one["VariantName"] == name), {})
    yield "Variant", name
    if size := variant.get("ServerlessConfig"):
        yield "Serverless", "{MemorySizeInMB} MB, {MaxConcurrency} requests at once".format_map(size)
    else:
        running, wanted = live.get("CurrentInstanceCount", 0), live.get("DesiredInstanceCount", 0)
        yield "Instances", f"{running} x {variant.get('InstanceType', 'several types')}, {wanted} wanted"
        yield "Host image", variant.get("InferenceAmiVersion")
        yield from _if_readable("Autoscaling", lambda: _of_scaling(Target(account, endpoint["EndpointName"], name)))
    if "ModelName" in variant:
        yield from _of_model(account.find("sagemaker", "describe_model", ModelName=variant["ModelName"]))


def _of_scaling(target: Target) -> Iterator[Fact]:
    if scaling := target.read():
        rules = ", ".join(scaling.policies) or "no policy"
        suspended = "; suspended" if any(scaling.suspended.values()) else ""
        yield "Autoscaling", f"{scaling.min_instances} to {scaling.max_instances}, by {rules}{suspended}"


def _of_model(model: Fields) -> Iterator[Fact]:
    for container in model.get("Containers") or [model.get("PrimaryContainer", {})]:
        yield "Image", container.get("Image")
        yield "Model", container.get("Environment", {}).get("HF_MODEL_ID") or artifacts.uri_in(container)
    yield "VPC", ", ".join(name for names in model.get("VpcConfig", {}).values() for name in names)
    yield "Network isolation", model.get("EnableNetworkIsolation") and "on"


def _of_alarms(account: Account, endpoint: Fields) -> Iterator[Fact]:
    watched = guardrails.alarm_names(endpoint.get("LastDeploymentConfig", {}))
    ours = alarms.all_names(endpoint["EndpointName"])
    for name, alarm in sorted(alarms.describe_either_kind(account, {*watched, *ours}, ours).items()):
        yield "Alarm", f"{name}: {alarm['StateValue']}"


def _if_readable(title: str, read: Callable[[], Iterable[Fact]]) -> Iterator[Fact]:
    """The facts from `read`, or why they cannot be read, so that one missing permission does not hide the rest."""
    try:
        yield from read()
    except CallError as error:
        yield title, f"cannot be read. {error}"
