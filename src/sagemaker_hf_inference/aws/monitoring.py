"""Say how an endpoint or a batch job is doing: its state, and its containers' logs from CloudWatch."""

import heapq
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from itertools import chain
from operator import itemgetter

from sagemaker_hf_inference.aws import prices
from sagemaker_hf_inference.aws.account import Account, CallError, patiently, polls
from sagemaker_hf_inference.aws.api import VARIANT, Fields, given
from sagemaker_hf_inference.aws.artifacts import uri_in
from sagemaker_hf_inference.aws.endpoints import alarms, components
from sagemaker_hf_inference.aws.endpoints.components import Component
from sagemaker_hf_inference.aws.endpoints.scaling import Target
from sagemaker_hf_inference.codecs.text import printable
from sagemaker_hf_inference.core.errors import AwsError

Facts = Iterator[tuple[str, object]]

JOBS = "/aws/sagemaker/TransformJobs"
ENDPOINTS, COMPONENTS = "/aws/sagemaker/Endpoints/", "/aws/sagemaker/InferenceComponents/"  # each has its own group

_FAILED = {"Failed", "OutOfService", "UpdateRollbackFailed", "Stopped"}
_NEEDS = {
    "MinMemoryRequiredInMb": "MB",
    "NumberOfCpuCoresRequired": "CPUs",
    "NumberOfAcceleratorDevicesRequired": "accelerators",
}
_LAST_LINES, _MAX_PAGES = 30, 10
_DEFAULT_MINUTES = 60
_LATE_MILLISECONDS = 120_000  # instances send their lines in batches, and so out of order


def status(account: Account, name: str, component: str | None = None) -> tuple[Facts, bool]:
    """Titled facts, of which some are empty, and whether it or any of its components has failed."""
    if component is not None:
        one = components.existing(account, name, component)
        return _of_component(account, name, one), one.status in _FAILED
    if endpoint := account.describe("Endpoint", name):
        try:
            its = components.if_any(account, endpoint)
            listed = [("Component", _summary(one)) for one in its]
        except CallError as error:
            its, listed = [], [("Components", f"cannot be read. {error}")]
        states = {endpoint["EndpointStatus"], *(one.status for one in its)}
        return chain(_of_endpoint(account, endpoint), listed), bool(states & _FAILED)
    if job := account.describe("TransformJob", name):
        return _of_job(job), job["TransformJobStatus"] in _FAILED
    raise AwsError(f"There is no endpoint or batch job {name} in {account.region}. Check the name and --region.")


def _of_job(job: Fields) -> Facts:
    yield "Status", job["TransformJobStatus"]
    yield "Failure", job.get("FailureReason")
    yield "Instances", "{InstanceCount} x {InstanceType}".format_map(job["TransformResources"])
    yield "Input", job["TransformInput"]["DataSource"]["S3DataSource"]["S3Uri"]
    yield "Output", job["TransformOutput"]["S3OutputPath"]


def _of_endpoint(account: Account, endpoint: Fields) -> Facts:
    yield "Status", endpoint["EndpointStatus"]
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
    running, wanted = live.get("CurrentInstanceCount", 0), live.get("DesiredInstanceCount", 0)
    yield "Variant", name
    if size := variant.get("ServerlessConfig"):
        yield "Serverless", "{MemorySizeInMB} MB, {MaxConcurrency} requests at once".format_map(size)
    else:
        yield "Instances", f"{running} x {variant.get('InstanceType', 'several types')}, {wanted} wanted"
        yield "Host image", variant.get("InferenceAmiVersion")
        if (managed := variant.get("ManagedInstanceScaling", {})).get("Status") == "ENABLED":
            bounds = f"{managed.get('MinInstanceCount')} to {managed.get('MaxInstanceCount')}"
            yield "Autoscaling", f"{bounds}, as the components' copies need"
        yield from _if_readable("Autoscaling", _of_scaling(Target(account, endpoint["EndpointName"], name)))
    yield "Price", prices.of_variant(account, variant, running, running)
    if "ModelName" in variant:
        yield from _of_model(account, variant["ModelName"])


def _summary(component: Component) -> str:
    size = f"an adapter of {component.base}" if component.base else _copies(component)
    return f"{component.name}: {component.status}, {size}"


def _copies(component: Component) -> str:
    running = component.description.get("RuntimeConfig", {}).get("CurrentCopyCount", 0)
    return f"{running} of {component.copies} copies running"


def _of_component(account: Account, endpoint: str, component: Component) -> Facts:
    yield "Status", component.status
    yield "Last failure", component.description.get("FailureReason")
    yield "Changed", f"{component.description['LastModifiedTime']:%Y-%m-%d %H:%M %z}"
    if component.base:
        yield from [("Adapter of", component.base), ("Model", component.source)]
        return
    needs = component.specification.get("ComputeResourceRequirements", {})
    yield "Copies", _copies(component)
    yield "Each has", ", ".join(f"{needs[name]:g} {unit}" for name, unit in _NEEDS.items() if name in needs)
    yield from _if_readable("Autoscaling", _of_scaling(Target(account, endpoint, "", component.name)))
    if model := component.specification.get("ModelName"):
        yield from _if_readable("Model", _of_model(account, model))


def _of_model(account: Account, name: str) -> Facts:
    model = account.describe("Model", name)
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
        where = given(logGroupName=group, logStreamNamePrefix=prefix)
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


def log_lines(
    account: Account, name: str, component: str | None, minutes: float | None, *, follow: bool
) -> Iterator[str]:
    """The lines of all instances of an endpoint, a component or a batch job, in order of time."""
    places = _places_of(account, name, component)
    minutes = minutes or (None if places[0]["logGroupName"] == JOBS else _DEFAULT_MINUTES)
    start = max(0, int((time.time() - 60 * minutes) * 1000)) if minutes else 0
    seen: dict[str, int] = {}

    def events_in(where: Fields) -> Iterator[Fields]:
        whose = f"{where['logGroupName'].removeprefix(COMPONENTS)} " if len(places) > 1 else ""
        for event in account.find_all("logs", "filter_log_events", "events", startTime=start, **where):
            yield event | {"eventId": whose + event["eventId"], "whose": whose}

    def events() -> Iterator[Fields]:
        return heapq.merge(*map(events_in, places), key=itemgetter("timestamp"))

    for number in polls(None if follow else 1):
        for event in patiently(lambda: list(events()), name) if number else events():
            if event["eventId"] not in seen:
                seen[event["eventId"]] = event["timestamp"]
                when = datetime.fromtimestamp(event["timestamp"] / 1000, timezone.utc)
                instance = event["logStreamName"].partition("/")[2] or event["logStreamName"]
                yield f"{when:%Y-%m-%dT%H:%M:%SZ} {event['whose']}{instance} {printable(event['message'])}"
        start = max(start, max(seen.values(), default=0) - _LATE_MILLISECONDS)
        seen = {event: when for event, when in seen.items() if when >= start}


def _places_of(account: Account, name: str, component: str | None) -> list[Fields]:
    """The log groups and streams for a name. A log outlasts its endpoint, and one that is starting has none yet."""

    def has_log(where: Fields) -> bool:
        return bool(account.find("logs", "describe_log_streams", limit=1, **where).get("logStreams"))

    if component is not None:
        own = {"logGroupName": COMPONENTS + component}
        base = None if has_log(own) else components.existing(account, name, component).base
        return [{"logGroupName": COMPONENTS + (base or component)}]  # an adapter writes to its base's
    of_endpoint = {"logGroupName": ENDPOINTS + name}
    if endpoint := account.describe("Endpoint", name):
        models = [one.name for one in components.if_any(account, endpoint) if not one.base]
        return [{"logGroupName": COMPONENTS + one} for one in models] or [of_endpoint]
    of_job = {"logGroupName": JOBS, "logStreamNamePrefix": f"{name}/"}
    for where in filter(has_log, (of_endpoint, of_job, {"logGroupName": COMPONENTS + name})):
        return [where]
    raise AwsError(f"No endpoint or batch job {name} has a log in {account.region}. Check the name and --region.")
