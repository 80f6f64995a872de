"""An endpoint's CloudWatch alarms, and how SageMaker shifts traffic to a new version and rolls back on them."""

import logging
from collections.abc import Collection, Mapping
from functools import partial

from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.api import Fields, accepted_by, as_request, given, merged
from sagemaker_hf_inference.aws.instances import Instance
from sagemaker_hf_inference.aws.options import EndpointOptions, Kind
from sagemaker_hf_inference.aws.undo import Undo
from sagemaker_hf_inference.aws.version import OWNER_TAG
from sagemaker_hf_inference.core.errors import AwsError

logger = logging.getLogger(__name__)

_HEALTH = ("errors", "latency")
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
_WATCH_SECONDS = 300  # after each shift; our alarms take three minutes to fire
_WITHOUT = (
    "To deploy without automatic rollback, leave out --alarm, --canary and --create-alarms, "
    "and add --unset alarm --unset canary."
)


def name_of(endpoint: str, kind: str) -> str:
    return f"sagemaker-hf/{endpoint}/{kind}"


def all_names(endpoint: str) -> list[str]:
    return [name_of(endpoint, kind) for kind in (*_HEALTH, "wake")]


def watched_by(deployment_config: Fields) -> list[str]:
    """The alarms on which SageMaker rolls an update back."""
    return [alarm["AlarmName"] for alarm in deployment_config.get("AutoRollbackConfiguration", {}).get("Alarms", [])]


def for_health(account: Account, options: EndpointOptions, variant: str, kind: Kind) -> dict[str, Fields]:
    """The alarms of --create-alarms, by name. One that exists keeps what its operator has made of it."""
    endpoint, latency = options.name, options.alarm_latency
    dimensions = _dimensions(endpoint, variant)
    microseconds = 1e6 * (latency or (_ASYNC_LATENCY_SECONDS if kind is Kind.ASYNC else _LATENCY_SECONDS))
    own = {
        name_of(endpoint, "errors"): {"MetricName": "Invocation5XXErrors", "Threshold": _ERROR_RATE},
        name_of(endpoint, "latency"): {"MetricName": "ModelLatency", "Threshold": microseconds},
    }
    wanted = {name: _COMMON | {"AlarmName": name, "Dimensions": dimensions} | one for name, one in own.items()}
    wanted |= definitions(account, wanted)
    if latency:
        wanted[name_of(endpoint, "latency")]["Threshold"] = microseconds
    return wanted


def for_renamed_variant(
    account: Account, endpoint: str, variant: str, wanted: Mapping[str, Fields]
) -> dict[str, Fields]:
    """Our health alarms, those that exist and those `wanted`, set to watch the variant under its new name."""
    ours = definitions(account, [name_of(endpoint, kind) for kind in _HEALTH]) | dict(wanted)
    return {name: alarm | {"Dimensions": _dimensions(endpoint, variant)} for name, alarm in ours.items()}


def _dimensions(endpoint: str, variant: str) -> list[Fields]:
    return [{"Name": "EndpointName", "Value": endpoint}, {"Name": "VariantName", "Value": variant}]


def wake_name(endpoint: str, component: str | None = None) -> str:
    return name_of(endpoint, f"{component}/wake" if component else "wake")


def for_waking(endpoint: str, component: str | None = None) -> Fields:
    """The alarm that fires when a request finds no instance of an asynchronous endpoint, or no copy of a component."""
    dimension = {"Name": "InferenceComponentName" if component else "EndpointName", "Value": component or endpoint}
    return _COMMON | {
        "AlarmName": wake_name(endpoint, component),
        "MetricName": "NoCapacityInvocationFailures" if component else "HasBacklogWithoutCapacity",
        "Statistic": "Maximum" if component else "Average",
        "Dimensions": [dimension],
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


def deployment_config(options: EndpointOptions, config: Fields, created_alarms: Collection[str]) -> Fields:
    """SageMaker's DeploymentConfig. The last `config` carries over, as a team's rule for this endpoint."""
    earlier_alarms = watched_by(config)
    needs_wait = options.alarms or ("canary" in options.unset and earlier_alarms)
    if options.canary:
        shift = {"Type": "CANARY", "CanarySize": {"Type": "CAPACITY_PERCENT", "Value": options.canary}}
        config = _blue_green(config, shift | {"LinearStepSize": None})
    elif needs_wait and not config.keys() & {"BlueGreenUpdatePolicy", "RollingUpdatePolicy"}:
        config = _blue_green(config, {"Type": "ALL_AT_ONCE"})
    # --alarm replaces the alarms that it gave before, and not those of --create-alarms.
    kept = [name for name in earlier_alarms if not options.alarms or name in all_names(options.name)]
    rollback = given(Alarms=[{"AlarmName": name} for name in dict.fromkeys([*options.alarms, *kept, *created_alarms])])
    return config and merged(config, {"AutoRollbackConfiguration": rollback or None})


def _blue_green(config: Fields, shift: Fields) -> Fields:
    policy = config.get("BlueGreenUpdatePolicy", {})
    # A wait of 0, which is AWS's default, would leave the alarms no time.
    wait = policy.get("TrafficRoutingConfiguration", {}).get("WaitIntervalInSeconds") or _WATCH_SECONDS
    changes = {
        "TrafficRoutingConfiguration": shift | {"WaitIntervalInSeconds": wait},
        "TerminationWaitInSeconds": policy.get("TerminationWaitInSeconds") or _WATCH_SECONDS,
    }
    return merged(config, {"BlueGreenUpdatePolicy": changes, "RollingUpdatePolicy": None})


def check_deployment_config(options: EndpointOptions, config: Fields, variant: Fields, *, is_update: bool) -> None:
    is_unsupported = "ServerlessConfig" in variant or Instance(variant.get("InstanceType", "")).family == "inf1"
    if is_unsupported and (options.canary or options.alarms):
        raise AwsError(
            "SageMaker has no canaries or automatic rollback for serverless and inf1 endpoints. "
            "Use --test-request in place of --canary and --alarm."
        )
    if options.canary and not watched_by(config):
        raise AwsError("--canary needs an alarm to roll back on. Add --alarm NAME or --create-alarms.")
    shift = config.get("BlueGreenUpdatePolicy", {}).get("TrafficRoutingConfiguration", {})
    if is_update and shift.get("Type") == "CANARY" and variant.get("InitialInstanceCount") == 1:
        logger.warning("A canary may be half of the instances at most, so with one SageMaker may refuse it")


def check_alarms(account: Account, config: Fields, to_be_created: Collection[str], *, is_update: bool) -> None:
    """Refuse an alarm that could never roll back, or that would at once."""
    names = [] if account.is_offline else watched_by(config)
    found = states(account, names, to_be_created)
    for name in names:
        if name not in found and name not in to_be_created:
            raise AwsError(
                f"There is no alarm {name!r} in {account.region}. Name one that exists with --alarm and, in an update, "
                f"add --unset alarm. {_WITHOUT}"
            )
        if is_update and found.get(name) == "ALARM":
            raise AwsError(f"The alarm {name!r} is firing, so SageMaker would roll the update back. {_WITHOUT}")
