"""Say how an endpoint or a batch job is doing."""

from collections.abc import Iterator

from sagemaker_hf_inference.aws.account import Account, CallError
from sagemaker_hf_inference.aws.api import VARIANT, Fields
from sagemaker_hf_inference.aws.artifacts import uri_in
from sagemaker_hf_inference.aws.endpoints import alarms
from sagemaker_hf_inference.aws.endpoints.scaling import Target
from sagemaker_hf_inference.core.errors import AwsError

Facts = Iterator[tuple[str, object]]

FAILED = ("Failed", "OutOfService", "UpdateRollbackFailed", "Stopped")


def read(account: Account, name: str) -> tuple[str, Facts]:
    """SageMaker's word for the state, and titled facts, of which some are empty."""
    if endpoint := account.describe("Endpoint", name):
        return endpoint["EndpointStatus"], _of_endpoint(account, endpoint)
    if job := account.describe("TransformJob", name):
        return job["TransformJobStatus"], _of_job(job)
    raise AwsError(f"There is no endpoint or batch job {name} in {account.region}. Check the name and --region.")


def _of_job(job: Fields) -> Facts:
    yield "Failure", job.get("FailureReason")
    yield "Instances", "{InstanceCount} x {InstanceType}".format_map(job["TransformResources"])
    yield "Input", job["TransformInput"]["DataSource"]["S3DataSource"]["S3Uri"]
    yield "Output", job["TransformOutput"]["S3OutputPath"]


def _of_endpoint(account: Account, endpoint: Fields) -> Facts:
    yield "Last failure", endpoint.get("FailureReason")
    yield "Changed", f"{endpoint['LastModifiedTime']:%Y-%m-%d %H:%M %z}"
    yield "Configuration", endpoint.get("EndpointConfigName")
    yield "Moving to", endpoint.get("PendingDeploymentSummary", {}).get("EndpointConfigName")
    if "EndpointConfigName" in endpoint:
        yield from _if_readable("Settings", _of_config(account, endpoint))
    yield from _if_readable("Alarm", _of_alarms(account, endpoint))


def _of_config(account: Account, endpoint: Fields) -> Facts:
    config = account.describe("EndpointConfig", endpoint["EndpointConfigName"])
    for variant in config.get(VARIANT, []):
        yield from _of_variant(account, endpoint, variant)
    output = config.get("AsyncInferenceConfig", {}).get("OutputConfig", {})
    capture = config.get("DataCaptureConfig", {})
    yield "Answers", output.get("S3OutputPath")
    yield "Failed requests", output.get("S3FailurePath")
    yield "KMS key", config.get("KmsKeyId")
    yield "Capture", capture.get("EnableCapture", True) and capture.get("DestinationS3Uri")


def _of_variant(account: Account, endpoint: Fields, variant: Fields) -> Facts:
    name = variant["VariantName"]
    live: Fields = next((one for one in endpoint.get(VARIANT, []) if one["VariantName"] == name), {})
    yield "Variant", name
    if size := variant.get("ServerlessConfig"):
        yield "Serverless", "{MemorySizeInMB} MB, {MaxConcurrency} requests at once".format_map(size)
    else:
        running, wanted = live.get("CurrentInstanceCount", 0), live.get("DesiredInstanceCount", 0)
        yield "Instances", f"{running} x {variant.get('InstanceType', 'several types')}, {wanted} wanted"
        yield "Host image", variant.get("InferenceAmiVersion")
        yield from _if_readable("Autoscaling", _of_scaling(Target(account, endpoint["EndpointName"], name)))
    model = account.describe("Model", variant["ModelName"]) if "ModelName" in variant else {}
    for container in model.get("Containers") or [model.get("PrimaryContainer", {})]:
        yield "Image", container.get("Image")
        yield "Model", container.get("Environment", {}).get("HF_MODEL_ID") or uri_in(container)
    yield "VPC", ", ".join(name for names in model.get("VpcConfig", {}).values() for name in names)
    yield "Network isolation", model.get("EnableNetworkIsolation") and "on"


def _of_scaling(target: Target) -> Facts:
    if found := target.registration():
        rules = ", ".join(policy["PolicyName"] for policy in target.policies()) or "no policy"
        suspended = "; suspended" if any(found.get("SuspendedState", {}).values()) else ""
        yield "Autoscaling", f"{found['MinCapacity']} to {found['MaxCapacity']}, by {rules}{suspended}"


def _of_alarms(account: Account, endpoint: Fields) -> Facts:
    watched = alarms.watched_by(endpoint.get("LastDeploymentConfig", {}))
    ours = alarms.all_names(endpoint["EndpointName"])
    for name, state in sorted(alarms.states(account, {*watched, *ours}, ours).items()):
        yield "Alarm", f"{name}: {state}"


def _if_readable(title: str, facts: Facts) -> Facts:
    """The facts, or why they cannot be read, so that one missing permission does not hide the rest."""
    try:
        yield from facts
    except CallError as error:
        yield title, f"cannot be read. {error}"
