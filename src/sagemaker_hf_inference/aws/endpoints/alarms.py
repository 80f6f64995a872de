"""The CloudWatch alarms that we make for an endpoint, and reading anyone's."""

from collections.abc import Collection, Mapping
from functools import partial

from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.api import Fields, accepted_by, as_request
from sagemaker_hf_inference.aws.undo import Undo
from sagemaker_hf_inference.aws.version import OWNER_TAG

WAKE_METRIC = "HasBacklogWithoutCapacity"

_ERROR_RATE = 0.01
_LATENCY_SECONDS, _ASYNC_LATENCY_SECONDS = 10, 600
_COMMON = {
    "Namespace": "AWS/SageMaker",
    "Statistic": "Average",
    "Period": 60,
    "EvaluationPeriods": 3,
    "DatapointsToAlarm": 2,
    "ComparisonOperator": "GreaterThanThreshold",
    "TreatMissingData": "notBreaching",  # an idle endpoint reports nothing
}


def name_of(endpoint: str, kind: str) -> str:
    return f"sagemaker-hf/{endpoint}/{kind}"


def all_names(endpoint: str) -> list[str]:
    return [name_of(endpoint, kind) for kind in ("errors", "latency", "wake")]


def watched_by(deployment_config: Fields) -> list[str]:
    """The alarms on which SageMaker rolls an update back."""
    return [alarm["AlarmName"] for alarm in deployment_config.get("AutoRollbackConfiguration", {}).get("Alarms", [])]


def for_health(
    account: Account, endpoint: str, variant: str, latency: float | None, *, asynchronous: bool
) -> dict[str, Fields]:
    """The alarms for errors and latency, by name. One that exists keeps what its operator has made of it."""
    dimensions = [{"Name": "EndpointName", "Value": endpoint}, {"Name": "VariantName", "Value": variant}]
    microseconds = 1e6 * (latency or (_ASYNC_LATENCY_SECONDS if asynchronous else _LATENCY_SECONDS))
    own = {
        name_of(endpoint, "errors"): {"MetricName": "Invocation5XXErrors", "Threshold": _ERROR_RATE},
        name_of(endpoint, "latency"): {"MetricName": "ModelLatency", "Threshold": microseconds},
    }
    wanted = {name: _COMMON | {"AlarmName": name, "Dimensions": dimensions} | one for name, one in own.items()}
    wanted |= definitions(account, wanted)
    if latency:
        wanted[name_of(endpoint, "latency")]["Threshold"] = microseconds
    return wanted


def for_waking(endpoint: str) -> Fields:
    return _COMMON | {
        "AlarmName": name_of(endpoint, "wake"),
        "MetricName": WAKE_METRIC,
        "Dimensions": [{"Name": "EndpointName", "Value": endpoint}],
        "Threshold": 1.0,
        "ComparisonOperator": "GreaterThanOrEqualToThreshold",
        "EvaluationPeriods": 1,
        "DatapointsToAlarm": 1,
    }


def _describe(account: Account, names: Collection[str], kind: str = "MetricAlarm") -> dict[str, Fields]:
    if not names:  # which would list them all
        return {}
    found = account.find_all("cloudwatch", "describe_alarms", f"{kind}s", AlarmNames=list(names), AlarmTypes=[kind])
    return {alarm["AlarmName"]: alarm for alarm in found}


def states(account: Account, names: Collection[str], ours: Collection[str]) -> dict[str, str]:
    """Of metric and composite alarms, by name. `ours` are never composite, and those take a wider permission."""
    found = _describe(account, names)
    found |= _describe(account, {*names} - {*found, *ours}, "CompositeAlarm")
    return {name: alarm["StateValue"] for name, alarm in found.items()}


def definitions(account: Account, names: Collection[str]) -> dict[str, Fields]:
    """Those of the alarms that exist, as the requests that would put them."""
    return {
        name: {key: value for key, value in accepted_by("cloudwatch", "PutMetricAlarm", one).items() if value != []}
        for name, one in _describe(account, names).items()
    }


def put(account: Account, undo: Undo, endpoint: str, wanted: Mapping[str, Fields], tags: Mapping[str, str]) -> None:
    """Create those of our alarms that are missing, and update those that differ."""
    existing, put_alarm = definitions(account, wanted), partial(account.call, "cloudwatch", "put_metric_alarm")
    for name, alarm in wanted.items():
        if name not in existing:
            undo.add_removal(f"the alarm {name}", partial(remove, account, [name]))
            put_alarm(**as_request(alarm, Tags={**tags, OWNER_TAG: endpoint}))
        elif alarm != existing[name]:
            undo.add(f"put back the alarm {name}", partial(put_alarm, **existing[name]))
            put_alarm(**alarm)


def remove(account: Account, names: Collection[str]) -> None:
    if found := _describe(account, names):
        account.call("cloudwatch", "delete_alarms", AlarmNames=list(found))
