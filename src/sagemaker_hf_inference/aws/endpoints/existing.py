"""What an update starts from: the endpoint as the requests that would create it, less what `--unset` names."""

import logging
from collections.abc import Iterable
from copy import deepcopy

from sagemaker_hf_inference.aws import scripts
from sagemaker_hf_inference.aws.account import BUSY, Account
from sagemaker_hf_inference.aws.api import VARIANT, Fields, accepted_by, given, merged
from sagemaker_hf_inference.aws.endpoints.scaling import Target
from sagemaker_hf_inference.aws.options import OPTION_VARIABLES, users_tags
from sagemaker_hf_inference.aws.version import OWNER_TAG, UNGUARDED_TAG, is_ours
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.core.settings import other_names

logger = logging.getLogger(__name__)

RESOURCES = ("Model", "EndpointConfig", "Endpoint")
CAPTURE_OPTIONS = [{"CaptureMode": "Input"}, {"CaptureMode": "Output"}]

_VARIABLES = "Model.PrimaryContainer.Environment"
_VARIANT, _ASYNC = f"EndpointConfig.{VARIANT}", "EndpointConfig.AsyncInferenceConfig.OutputConfig"
# The fields that each name of --unset removes.
_UNSET = {
    "vpc": ["Model.VpcConfig", "EndpointConfig.VpcConfig"],
    "network-isolation": ["Model.EnableNetworkIsolation", "EndpointConfig.EnableNetworkIsolation"],
    "kms-key": ["EndpointConfig.KmsKeyId", "EndpointConfig.DataCaptureConfig.KmsKeyId", f"{_ASYNC}.KmsKeyId"],
    "capture": ["EndpointConfig.DataCaptureConfig"],
    "async": ["EndpointConfig.AsyncInferenceConfig"],
    "async-output": [f"{_ASYNC}.S3OutputPath", f"{_ASYNC}.S3FailurePath"],
    "ami-version": [f"{_VARIANT}.InferenceAmiVersion"],
    "volume-size": [f"{_VARIANT}.VolumeSizeInGB"],
    "startup-timeout": [f"{_VARIANT}.ContainerStartupHealthCheckTimeoutInSeconds"],
    "download-timeout": [f"{_VARIANT}.ModelDataDownloadTimeoutInSeconds"],
    "serverless": [f"{_VARIANT}.ServerlessConfig"],
    "memory": [f"{_VARIANT}.ServerlessConfig.MemorySizeInMB"],
    "max-concurrency": [f"{_VARIANT}.ServerlessConfig.MaxConcurrency"],
    "canary": [f"Endpoint.DeploymentConfig.{kind}UpdatePolicy" for kind in ("BlueGreen", "Rolling")],
    "alarm": ["Endpoint.DeploymentConfig.AutoRollbackConfiguration"],
    "code": [f"{_VARIABLES}.{name}" for name in scripts.VARIABLES],
    **{flag: [f"{_VARIABLES}.{one}" for one in (name, *other_names(name))] for flag, name in OPTION_VARIABLES.items()},
    # These are no fields of the three resources, and are left out where they are worked out.
    **dict.fromkeys(["multi-model", "bucket", "autoscaling", "scaling-target"], ()),
}


class Existing:
    """An endpoint as it is before the deployment. Empty, and false, where there is none yet."""

    def __init__(self, account: Account, name: str) -> None:
        self.description: Fields = {}
        self.resources: dict[str, Fields] = {resource: {} for resource in RESOURCES}
        self.own_tags: dict[str, str] = {}  # all those of its model, if we made that
        self.is_ours = True  # unless another tool created the endpoint itself
        with account.offline_if_unreadable():
            self.description = when_idle(account, name)
        if self.description:
            self._read(account, name)
        self.variant: Fields = self.resources["EndpointConfig"].get(VARIANT, {})
        self.container: Fields = self.resources["Model"].get("PrimaryContainer", {})
        self.instances = instance_count(self.description)
        self.target = Target(account, name, self.variant.get("VariantName", "AllTraffic"))
        self.scaling = self.target.read() if "InstanceType" in self.variant else None

    def __bool__(self) -> bool:
        return bool(self.description)

    def _read(self, account: Account, name: str) -> None:
        endpoint = self.description
        if (status := endpoint["EndpointStatus"]) not in ("InService", *BUSY):
            raise AwsError(f"The endpoint {name} is {status}, and cannot be updated. Delete it first.")
        config = account.describe("EndpointConfig", endpoint["EndpointConfigName"])
        _refuse_if(not config, name, "a configuration that was deleted, so its settings cannot be read")
        variant, *others = config[VARIANT]
        _refuse_if(others or config.get("ShadowProductionVariants"), name, "several variants")
        _refuse_if(not variant.get("ModelName"), name, "inference components")
        _refuse_if(variant.get("InstancePools"), name, "pools of several instance types")
        if "ServerlessConfig" in variant:  # its description gives the disk's fixed size, which a request may not
            variant.pop("VolumeSizeInGB", None)
        model = account.describe("Model", variant.pop("ModelName"))
        _refuse_if(not model, name, "a model that was deleted, so its network and variables cannot be read")
        container, *others = model.get("Containers") or [model["PrimaryContainer"]]
        _refuse_if(others, name, "several containers")
        _refuse_if(container.get("ModelPackageName"), name, "a model package")
        if container.get("ModelDataUrl"):  # a description may give an archive's place in both forms; a request may not
            container.pop("ModelDataSource", None)

        arns = model["ModelArn"], config["EndpointConfigArn"], endpoint["EndpointArn"]
        model_tags, config_tags, endpoint_tags = map(account.tags_of, arns)
        if stack := endpoint_tags.get("aws:cloudformation:stack-name"):
            logger.warning("The CloudFormation stack %s manages %s, and its next update will undo this", stack, name)
        # An update that names no canary or alarm may leave those of the one before it in the description.
        guardrails = None if UNGUARDED_TAG in config_tags else endpoint.get("LastDeploymentConfig")
        self._keep("Model", model | {"Containers": None, "PrimaryContainer": container}, model_tags)
        self._keep("EndpointConfig", merged(config | {VARIANT: variant}, _live_capture(endpoint, config)), config_tags)
        self._keep("Endpoint", {"DeploymentConfig": guardrails}, endpoint_tags)
        self.own_tags = model_tags if is_ours(name, model["ModelName"], model_tags) else {}
        self.is_ours = endpoint_tags.get(OWNER_TAG) == name

    def _keep(self, resource: str, description: Fields, tags: dict[str, str]) -> None:
        fields = accepted_by("sagemaker", f"Create{resource}", description)
        # A description spells out defaults, some of which a request for this kind of endpoint may not name.
        kept = {name: value for name, value in fields.items() if value and name != f"{resource}Name"}
        self.resources[resource] = kept | {"Tags": users_tags(tags)}

    def without(self, unset: Iterable[str]) -> dict[str, Fields]:
        """A copy of the resources, less the settings of these names."""
        kept = deepcopy(self.resources)
        for name in unset:
            removed = [_remove(kept, path) for path in _paths_of(name)]
            if removed and not any(removed) and name != "code":  # no error, so that a command can run twice
                logger.warning("There is no %s to unset", name)
        return kept


def when_idle(account: Account, name: str) -> Fields:
    """An endpoint, once it can be changed. If the first read fails, that is likelier a mistake than a passing fault."""
    endpoint = account.describe("Endpoint", name)
    is_busy = endpoint.get("EndpointStatus") in BUSY
    return account.wait("Endpoint", name) if is_busy and not account.dry_run else endpoint


def instance_count(endpoint: Fields) -> int:
    return sum(one.get("DesiredInstanceCount", one.get("CurrentInstanceCount", 0)) for one in endpoint.get(VARIANT, []))


def _refuse_if(condition: object, name: str, what: str) -> None:
    if condition:
        raise AwsError(
            f"{name} has {what}. An update from here would lose part of it, so nothing was changed. "
            "Deploy under another name, or update it with the tool that made it."
        )


def _live_capture(endpoint: Fields, config: Fields) -> Fields:
    """The capture in force, which an earlier update may have retained from another configuration."""
    if not (live := endpoint.get("DataCaptureConfig")):
        return {}
    capture = given(
        EnableCapture=live.get("EnableCapture"),
        InitialSamplingPercentage=live.get("CurrentSamplingPercentage"),
        DestinationS3Uri=live.get("DestinationS3Uri"),
        KmsKeyId=live.get("KmsKeyId"),
        CaptureOptions=None if "DataCaptureConfig" in config else CAPTURE_OPTIONS,
    )
    return {"DataCaptureConfig": capture}


def _paths_of(name: str) -> Iterable[str]:
    kind, _, key = name.partition(":")
    if key and kind in ("env", "tag"):
        return [f"{_VARIABLES}.{key}"] if kind == "env" else [f"{resource}.Tags.{key}" for resource in RESOURCES]
    if name in _UNSET:
        return _UNSET[name]
    if name.startswith(tuple(f"{resource}." for resource in RESOURCES)) and not name.endswith(".VariantName"):
        return [name]
    raise AwsError(
        f"--unset {name} is unknown. It takes env:NAME, tag:KEY, a field such as EndpointConfig.ExplainerConfig, "
        f"or one of: {', '.join(_UNSET)}."
    )


def _remove(fields: Fields, path: str) -> bool:
    """Delete the field at a dotted path, and say whether it was there. The last name may have dots of its own."""
    if path in fields:
        del fields[path]
        return True
    name, _, rest = path.partition(".")
    return isinstance(fields.get(name), dict) and _remove(fields[name], rest)
