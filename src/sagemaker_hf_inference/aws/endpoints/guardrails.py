"""How SageMaker moves traffic to a new version, and the alarms on which it moves it back."""

import logging
from collections.abc import Collection

from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.api import Fields, given, merged
from sagemaker_hf_inference.aws.endpoints import alarms
from sagemaker_hf_inference.aws.instances import Instance
from sagemaker_hf_inference.aws.options import EndpointOptions
from sagemaker_hf_inference.core.errors import AwsError

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 300  # after each shift; our alarms take three minutes to fire
_WITHOUT = (
    "To deploy without automatic rollback, leave out --alarm, --canary and --create-alarms, "
    "and add --unset alarm --unset canary."
)


def deployment_config(options: EndpointOptions, config: Fields, created_alarms: Collection[str]) -> Fields:
    """SageMaker's DeploymentConfig. The last `config` carries over, as a team's rule for this endpoint."""
    earlier_alarms = alarms.watched_by(config)
    needs_wait = options.alarms or ("canary" in options.unset and earlier_alarms)
    if options.canary:
        shift = {"Type": "CANARY", "CanarySize": {"Type": "CAPACITY_PERCENT", "Value": options.canary}}
        config = _blue_green(config, shift | {"LinearStepSize": None})
    elif needs_wait and not config.keys() & {"BlueGreenUpdatePolicy", "RollingUpdatePolicy"}:
        config = _blue_green(config, {"Type": "ALL_AT_ONCE"})
    # --alarm replaces the alarms that it gave before, and not those of --create-alarms.
    kept = [name for name in earlier_alarms if not options.alarms or name in alarms.all_names(options.name)]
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


def check(options: EndpointOptions, config: Fields, variant: Fields, *, is_update: bool) -> None:
    is_unsupported = "ServerlessConfig" in variant or Instance(variant.get("InstanceType", "")).family == "inf1"
    if is_unsupported and (options.canary or options.alarms):
        raise AwsError(
            "SageMaker has no canaries or automatic rollback for serverless and inf1 endpoints. "
            "Use --test-request in place of --canary and --alarm."
        )
    if options.canary and not alarms.watched_by(config):
        raise AwsError("--canary needs an alarm to roll back on. Add --alarm NAME or --create-alarms.")
    shift = config.get("BlueGreenUpdatePolicy", {}).get("TrafficRoutingConfiguration", {})
    if is_update and shift.get("Type") == "CANARY" and variant.get("InitialInstanceCount") == 1:
        logger.warning("A canary may be half of the instances at most, so with one SageMaker may refuse it")


def check_alarms(account: Account, config: Fields, to_be_created: Collection[str], *, is_update: bool) -> None:
    """Refuse an alarm that could never roll back, or that would at once."""
    names = [] if account.is_offline else alarms.watched_by(config)
    states = alarms.states(account, names, to_be_created)
    for name in names:
        if name not in states and name not in to_be_created:
            raise AwsError(
                f"There is no alarm {name!r} in {account.region}. Name one that exists with --alarm and, in an update, "
                f"add --unset alarm. {_WITHOUT}"
            )
        if is_update and states.get(name) == "ALARM":
            raise AwsError(f"The alarm {name!r} is firing, so SageMaker would roll the update back. {_WITHOUT}")
