"""Say how an endpoint or a batch job is doing: its state, and its containers' logs from CloudWatch."""

import re
import time
from collections.abc import Iterator
from datetime import datetime, timezone

from sagemaker_hf_inference.aws.account import Account, CallError, patiently, polls
from sagemaker_hf_inference.aws.api import VARIANT, Fields, given
from sagemaker_hf_inference.aws.artifacts import uri_in
from sagemaker_hf_inference.aws.endpoints import alarms
from sagemaker_hf_inference.aws.endpoints.scaling import Target
from sagemaker_hf_inference.core.errors import AwsError

Facts = Iterator[tuple[str, object]]

FAILED = ("Failed", "OutOfService", "UpdateRollbackFailed", "Stopped")
JOBS, ENDPOINTS = "/aws/sagemaker/TransformJobs", "/aws/sagemaker/Endpoints/"  # an endpoint has a group of its own

_LAST_LINES, _MAX_PAGES = 30, 10
_DEFAULT_MINUTES = 60
_LATE_MILLISECONDS = 120_000  # instances send their lines in batches, and so out of order
_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a log may hold what a caller sent


def status(account: Account, name: str) -> tuple[str, Facts]:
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


def last_lines(account: Account, group: str, prefix: str, since: datetime | None = None) -> str:
    """The end of the newest log among the instances started `since`, and of SageMaker's own log of its requests.

    Streams are chosen by when they were made. By their last event, which can lag an hour, an old instance would win.
    """
    start, ends = since.timestamp() * 1000 if since else 0, []
    try:
        where = {"logGroupName": group, "logStreamNamePrefix": prefix}
        streams = account.find_all("logs", "describe_log_streams", "logStreams", **where)
        new = sorted((one["creationTime"], one["logStreamName"]) for one in streams if one["creationTime"] >= start)
        for stream in {name.endswith("/data-log"): name for _, name in new}.values():
            ends += [f"The last lines of {group} {stream}:", *_end_of(account, group, stream)]
    except CallError as error:
        return f"Its log, {group}, cannot be read. {error}"
    return "\n".join(ends) or f"No new instance wrote to {group}. Check the image, the role and the network."


def _end_of(account: Account, group: str, stream: str) -> list[str]:
    events: list[Fields] = []
    token = None
    for _ in range(_MAX_PAGES):  # a page may be short, or empty, with more before it
        which = given(logGroupName=group, logStreamName=stream, nextToken=token)
        page = account.find("logs", "get_log_events", limit=_LAST_LINES, **which)
        events[:0] = page.get("events", [])
        if len(events) >= _LAST_LINES or page.get("nextBackwardToken") == token:
            break
        token = page.get("nextBackwardToken")
    return [printable(event["message"]) for event in events[-_LAST_LINES:]]


def log_lines(account: Account, name: str, minutes: float | None, *, follow: bool) -> Iterator[str]:
    """The lines of all instances of an endpoint or a batch job, in order of time."""
    where = _place_of(account, name)
    minutes = minutes or (None if where["logGroupName"] == JOBS else _DEFAULT_MINUTES)
    start = max(0, int((time.time() - 60 * minutes) * 1000)) if minutes else 0
    seen: dict[str, int] = {}

    def events() -> Iterator[Fields]:
        return account.find_all("logs", "filter_log_events", "events", startTime=start, **where)

    for number in polls(None if follow else 1):
        for event in patiently(lambda: list(events()), name) if number else events():
            if event["eventId"] not in seen:
                seen[event["eventId"]] = event["timestamp"]
                when = datetime.fromtimestamp(event["timestamp"] / 1000, timezone.utc)
                instance = event["logStreamName"].partition("/")[2] or event["logStreamName"]
                yield f"{when:%Y-%m-%dT%H:%M:%SZ} {instance} {printable(event['message'])}"
        start = max(start, max(seen.values(), default=0) - _LATE_MILLISECONDS)
        seen = {event: when for event, when in seen.items() if when >= start}


def _place_of(account: Account, name: str) -> Fields:
    """The log group and streams for a name. A log outlasts its endpoint, and one that is starting has none yet."""
    of_endpoint = {"logGroupName": ENDPOINTS + name}
    for where in (of_endpoint, {"logGroupName": JOBS, "logStreamNamePrefix": f"{name}/"}):
        if account.find("logs", "describe_log_streams", limit=1, **where).get("logStreams"):
            return where
    if account.describe("Endpoint", name):
        return of_endpoint
    raise AwsError(f"No endpoint or batch job {name} has a log in {account.region}. Check the name and --region.")


def printable(text: str) -> str:
    return _CONTROL.sub("", text).rstrip()
