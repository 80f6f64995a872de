"""Read an endpoint as the requests that would create it, which is what an update starts from."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from sagemaker_hf_inference.aws import api, polling, versions
from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.fields import VARIANT, Fields, given, merged
from sagemaker_hf_inference.core.errors import AwsError

logger = logging.getLogger(__name__)

RESOURCES = ("Model", "EndpointConfig", "Endpoint")
CAPTURE_OPTIONS = [{"CaptureMode": "Input"}, {"CaptureMode": "Output"}]

_BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")


@dataclass
class Existing:
    """An endpoint as it is before the deployment. Empty, and false, where there is none yet."""

    description: Fields = field(default_factory=dict)
    resources: dict[str, Fields] = field(default_factory=lambda: {name: {} for name in RESOURCES})
    own_tags: dict[str, str] = field(default_factory=dict)  # all those of its model, if we made that
    is_ours: bool = False  # whether we created the endpoint itself

    def __bool__(self) -> bool:
        return bool(self.description)

    @property
    def variant(self) -> Fields:
        return self.resources["EndpointConfig"].get(VARIANT, {})

    @property
    def container(self) -> Fields:
        return self.resources["Model"].get("PrimaryContainer", {})

    @property
    def instances(self) -> int:
        return instance_count(self.description)


def describe(account: Account, name: str) -> Fields:
    return account.find("sagemaker", "describe_endpoint", EndpointName=name)


def settled(account: Account, name: str, is_stale: Callable[[Fields], bool] = lambda _: False) -> Fields:
    """Wait until an endpoint is not changing, as until then it can be neither updated nor deleted."""
    return polling.wait(partial(describe, account, name), name, "EndpointStatus", _BUSY, is_stale)


def when_idle(account: Account, name: str) -> Fields:
    """Like `settled`, for a command's first call, where a failure is more likely a mistake than a passing one."""
    endpoint = describe(account, name)
    return settled(account, name) if endpoint.get("EndpointStatus") in _BUSY and not account.dry_run else endpoint


def instance_count(endpoint: Fields) -> int:
    variants = endpoint.get("ProductionVariants", [])
    return sum(one.get("DesiredInstanceCount", one.get("CurrentInstanceCount", 0)) for one in variants)


def read(account: Account, name: str) -> Existing:
    endpoint: Fields = {}
    with account.offline_if_unreadable():
        endpoint = when_idle(account, name)
    if not endpoint:
        return Existing()
    if (status := endpoint["EndpointStatus"]) not in ("InService", *_BUSY):
        raise AwsError(f"The endpoint {name} is {status}, and cannot be updated. Delete it first.")

    config = account.find("sagemaker", "describe_endpoint_config", EndpointConfigName=endpoint["EndpointConfigName"])
    _require_one_variant(name, config)
    model = account.find("sagemaker", "describe_model", ModelName=config[VARIANT][0]["ModelName"])
    container = _only_container(name, model)
    model_tags, config_tags, endpoint_tags = (
        versions.tags_of(account, arn)
        for arn in (model["ModelArn"], config["EndpointConfigArn"], endpoint["EndpointArn"])
    )
    if stack := endpoint_tags.get("aws:cloudformation:stack-name"):
        logger.warning("The CloudFormation stack %s manages %s, and its next update will undo this one", stack, name)

    config[VARIANT] = merged(config[VARIANT][0], {"ModelName": None})
    config = merged(config, _live_capture(endpoint, config))
    # An update that names no canary or alarm may leave those of the one before it in the description.
    is_unguarded = versions.UNGUARDED_TAG in config_tags
    guardrails = given(DeploymentConfig=None if is_unguarded else endpoint.get("LastDeploymentConfig"))
    resources = {
        "Model": _as_created("Model", model | {"Containers": None, "PrimaryContainer": container}, model_tags),
        "EndpointConfig": _as_created("EndpointConfig", config, config_tags),
        "Endpoint": _as_created("Endpoint", guardrails, endpoint_tags),
    }
    own_tags = model_tags if versions.is_ours(name, model["ModelName"], model_tags) else {}
    return Existing(endpoint, resources, own_tags, endpoint_tags.get(versions.OWNER_TAG) == name)


def _as_created(resource: str, description: Fields, tags: dict[str, str]) -> Fields:
    fields = api.accepted_by("sagemaker", f"Create{resource}", description)
    # A description spells out defaults, some of which a request for this kind of endpoint may not name.
    kept = {name: value for name, value in fields.items() if value and name != f"{resource}Name"}
    return kept | {"Tags": versions.users_tags(tags)}


def _live_capture(endpoint: Fields, config: Fields) -> Fields:
    """The capture in force, which an earlier update may have retained from another configuration."""
    if not (live := endpoint.get("DataCaptureConfig")):
        return {}
    capture = given(
        EnableCapture=live.get("EnableCapture"),
        InitialSamplingPercentage=live.get("CurrentSamplingPercentage"),
        DestinationS3Uri=live.get("DestinationS3Uri"),
        KmsKeyId=live.get("KmsKeyId"),
    )
    if "DataCaptureConfig" not in config:
        capture["CaptureOptions"] = CAPTURE_OPTIONS
    return {"DataCaptureConfig": capture}


def _require_one_variant(name: str, config: Fields) -> None:
    if not config:
        raise _unsupported(name, "a configuration that was deleted, so its settings cannot be read")
    if len(config[VARIANT]) > 1 or config.get("ShadowProductionVariants"):
        raise _unsupported(name, "several variants")
    if not config[VARIANT][0].get("ModelName"):
        raise _unsupported(name, "inference components")
    if config[VARIANT][0].get("InstancePools"):
        raise _unsupported(name, "pools of several instance types")


def _only_container(name: str, model: Fields) -> Fields:
    if not model:
        raise _unsupported(name, "a model that was deleted, so its network and variables cannot be read")
    containers = model.get("Containers") or [model["PrimaryContainer"]]
    if len(containers) > 1:
        raise _unsupported(name, "several containers")
    if containers[0].get("ModelPackageName"):
        raise _unsupported(name, "a model package")
    # A description may give an archive's place in both forms, where a request takes one.
    return merged(containers[0], {"ModelDataSource": None} if containers[0].get("ModelDataUrl") else {})


def _unsupported(name: str, what: str) -> AwsError:
    return AwsError(
        f"{name} has {what}. An update from here would lose part of it, so nothing was changed. "
        "Deploy under another name, or update it with the tool that made it."
    )
