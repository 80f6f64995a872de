"""The CloudWatch alarms that we make for an endpoint, and reading anyone's."""

from collections.abc import Collection, Mapping
from functools import partial

from sagemaker_hf_inference.aws import api, versions
from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.fields import Fields, as_request
from sagemaker_hf_inference.aws.undo import Undo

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


def for_health(
    account: Account, endpoint: str, variant: str, latency: float | None, *, asynchronous: bool
) -> dict[str, Fields]:
    """The alarms for errors and latency, by name. One that exists keeps what its operator has made of it."""
    dimensions = [{"Name": "EndpointName", "Value": endpoint}, {"Name": "VariantName", "Value": variant}]
    seconds = latency or (_ASYNC_LATENCY_SECONDS if asynchronous else _LATENCY_SECONDS)
    errors, slow = name_of(endpoint, "errors"), name_of(endpoint, "latency")
    own = {
        errors: {"MetricName": "Invocation5XXErrors", "Threshold": _ERROR_RATE},
        slow: {"MetricName": "ModelLatency", "Threshold": seconds * 1e6},  # in microseconds
    }
    planned = {name: _COMMON | {"AlarmName": name, "Dimensions": dimensions} | one for name, one in own.items()}
    planned |= definitions(account, planned)
    if latency:
        planned[slow] |= {"Threshold": own[slow]["Threshold"]}
    return planned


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


def describe(account: Account, names: Collection[str], kind: str = "MetricAlarm") -> dict[str, Fields]:
    if not names:  # which would list them all
        return {}
    found = account.find_all("cloudwatch", "describe_alarms", f"{kind}s", AlarmNames=list(names), AlarmTypes=[kind])
    return {alarm["AlarmName"]: alarm for alarm in found}


def describe_either_kind(account: Account, names: Collection[str], ours: Collection[str]) -> dict[str, Fields]:
    """Metric and composite alarms by name. The second call is saved for `ours`, which are never composite."""
    found = describe(account, names)
    return found | describe(account, {*names} - {*found, *ours}, "CompositeAlarm")


def definitions(account: Account, names: Collection[str]) -> dict[str, Fields]:
    """Alarms as the requests that would put them."""
    return {
        name: {key: value for key, value in api.accepted_by("cloudwatch", "PutMetricAlarm", one).items() if value != []}
        for name, one in describe(account, names).items()
    }


def put(account: Account, undo: Undo, endpoint: str, planned: Mapping[str, Fields], tags: Mapping[str, str]) -> None:
    """Create those of our alarms that are missing, and update those that differ."""
    existing = definitions(account, planned)
    for name, alarm in planned.items():
        if name not in existing:
            undo.add_removal(f"the alarm {name}", partial(remove, account, [name]))
            tagged = alarm | {"Tags": {**tags, versions.OWNER_TAG: endpoint}}
            account.call("cloudwatch", "put_metric_alarm", **as_request(tagged))
        elif alarm != existing[name]:
            restore = partial(account.call, "cloudwatch", "put_metric_alarm", **existing[name])
            undo.add(f"put back the alarm {name}", restore)
            account.call("cloudwatch", "put_metric_alarm", **alarm)


def remove(account: Account, names: Collection[str]) -> None:
    if found := describe(account, names):
        account.call("cloudwatch", "delete_alarms", AlarmNames=list(found))
