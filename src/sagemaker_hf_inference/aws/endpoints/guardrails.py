"""How SageMaker moves traffic to a new version, and the alarms on which it moves it back."""

import logging
from collections.abc import Collection

from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.endpoints import alarms
from sagemaker_hf_inference.aws.endpoints.options import Safeguards
from sagemaker_hf_inference.aws.fields import Fields, given, merged
from sagemaker_hf_inference.aws.instances import Instance
from sagemaker_hf_inference.core.errors import AwsError

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 300  # after each shift; our alarms take three minutes to fire
_WITHOUT = (
    "To deploy without automatic rollback, leave out --alarm, --canary and --create-alarms, "
    "and add --unset alarm --unset canary."
)


def plan(
    endpoint: str, earlier: Fields, safeguards: Safeguards, created_alarms: Collection[str], *, ends_canary: bool
) -> Fields:
    """SageMaker's DeploymentConfig. The last one carries over, as a team's rule for this endpoint."""
    config = dict(earlier)
    needs_wait = safeguards.alarms or (ends_canary and alarm_names(config))
    if safeguards.canary:
        shift = {"Type": "CANARY", "CanarySize": {"Type": "CAPACITY_PERCENT", "Value": safeguards.canary}}
        config = _blue_green(merged(config, {"RollingUpdatePolicy": None}), shift | {"LinearStepSize": None})
    elif needs_wait and not config.keys() & {"BlueGreenUpdatePolicy", "RollingUpdatePolicy"}:
        config = _blue_green(config, {"Type": "ALL_AT_ONCE"})
    if not config:
        return {}
    # --alarm replaces the alarms that it gave before, and not those of --create-alarms.
    kept = [name for name in alarm_names(config) if not safeguards.alarms or name in alarms.all_names(endpoint)]
    watched = dict.fromkeys([*safeguards.alarms, *kept, *created_alarms])
    rollback = given(Alarms=[{"AlarmName": name} for name in watched])
    return merged(config, {"AutoRollbackConfiguration": rollback or None})


def _blue_green(config: Fields, shift: Fields) -> Fields:
    policy = config.get("BlueGreenUpdatePolicy", {})
    # A wait of 0, which is AWS's default, would leave the alarms no time.
    wait = policy.get("TrafficRoutingConfiguration", {}).get("WaitIntervalInSeconds") or _WATCH_SECONDS
    changes = {
        "TrafficRoutingConfiguration": shift | {"WaitIntervalInSeconds": wait},
        "TerminationWaitInSeconds": policy.get("TerminationWaitInSeconds") or _WATCH_SECONDS,
    }
    return merged(config, {"BlueGreenUpdatePolicy": changes})


def alarm_names(config: Fields) -> list[str]:
    return [alarm["AlarmName"] for alarm in config.get("AutoRollbackConfiguration", {}).get("Alarms", [])]


def check(config: Fields, safeguards: Safeguards, variant: Fields, *, is_update: bool) -> None:
    is_unsupported = "ServerlessConfig" in variant or Instance(variant.get("InstanceType", "")).family == "inf1"
    if is_unsupported and (safeguards.canary or safeguards.alarms):
        raise AwsError(
            "SageMaker has no canaries or automatic rollback for serverless and inf1 endpoints. "
            "Use --test-request in place of --canary and --alarm."
        )
    if safeguards.canary and not alarm_names(config):
        raise AwsError("--canary needs an alarm to roll back on. Add --alarm NAME or --create-alarms.")
    shift = config.get("BlueGreenUpdatePolicy", {}).get("TrafficRoutingConfiguration", {})
    if is_update and shift.get("Type") == "CANARY" and variant.get("InitialInstanceCount") == 1:
        logger.warning("A canary may be half of the instances at most, so with one SageMaker may refuse it")


def check_alarms(account: Account, config: Fields, to_be_created: Collection[str], *, is_update: bool) -> None:
    """Refuse an alarm that could never roll back, or that would at once."""
    names = alarm_names(config)
    found = alarms.describe_either_kind(account, names, to_be_created)
    for name in [] if account.is_offline else names:
        if name not in found and name not in to_be_created:
            raise AwsError(
                f"There is no alarm {name!r} in {account.region}. Name one that exists with --alarm and, in an update, "
                f"add --unset alarm. {_WITHOUT}"
            )
        if is_update and found.get(name, {}).get("StateValue") == "ALARM":
            raise AwsError(f"The alarm {name!r} is firing, so SageMaker would roll the update back. {_WITHOUT}")
