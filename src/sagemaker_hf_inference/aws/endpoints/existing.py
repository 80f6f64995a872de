"""What an update starts from: the endpoint as the requests that would create it, less what `--unset` names."""

import logging
from collections.abc import Iterable
from copy import deepcopy

from sagemaker_hf_inference.aws import scripts
from sagemaker_hf_inference.aws.account import BUSY, Account
from sagemaker_hf_inference.aws.api import VARIANT, Fields, accepted_by, given, merged
from sagemaker_hf_inference.aws.endpoints import components
from sagemaker_hf_inference.aws.endpoints.components import COMPONENT, Component
from sagemaker_hf_inference.aws.endpoints.scaling import Target
from sagemaker_hf_inference.aws.options import OPTION_VARIABLES, EndpointOptions, users_tags
from sagemaker_hf_inference.aws.version import OWNER_TAG, UNGUARDED_TAG, is_ours
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.core.settings import other_names

logger = logging.getLogger(__name__)

RESOURCES = ("Model", "EndpointConfig", "Endpoint", COMPONENT)
NETWORK = ("VpcConfig", "EnableNetworkIsolation")
CAPTURE_OPTIONS = [{"CaptureMode": "Input"}, {"CaptureMode": "Output"}]

_VARIABLES = "Model.PrimaryContainer.Environment"
_VARIANT, _ASYNC = f"EndpointConfig.{VARIANT}", "EndpointConfig.AsyncInferenceConfig.OutputConfig"
_START, _NEEDS = (f"{COMPONENT}.Specification.{part}" for part in ("StartupParameters", "ComputeResourceRequirements"))
# The fields that each name of --unset removes.
_UNSET = {
    "image": [f"Model.PrimaryContainer.{name}" for name in ("Image", "ImageConfig")],
    "vpc": ["Model.VpcConfig", "EndpointConfig.VpcConfig"],
    "network-isolation": ["Model.EnableNetworkIsolation", "EndpointConfig.EnableNetworkIsolation"],
    "kms-key": ["EndpointConfig.KmsKeyId", "EndpointConfig.DataCaptureConfig.KmsKeyId", f"{_ASYNC}.KmsKeyId"],
    "capture": ["EndpointConfig.DataCaptureConfig"],
    "async": ["EndpointConfig.AsyncInferenceConfig"],
    "async-output": [f"{_ASYNC}.S3OutputPath", f"{_ASYNC}.S3FailurePath"],
    "ami-version": [f"{_VARIANT}.InferenceAmiVersion"],
    "volume-size": [f"{_VARIANT}.VolumeSizeInGB"],
    "startup-timeout": [f"{one}.ContainerStartupHealthCheckTimeoutInSeconds" for one in (_VARIANT, _START)],
    "download-timeout": [f"{one}.ModelDataDownloadTimeoutInSeconds" for one in (_VARIANT, _START)],
    "serverless": [f"{_VARIANT}.ServerlessConfig"],
    "memory": [f"{_VARIANT}.ServerlessConfig.MemorySizeInMB", f"{_NEEDS}.MinMemoryRequiredInMb"],
    "cpus": [f"{_NEEDS}.NumberOfCpuCoresRequired"],
    "accelerators": [f"{_NEEDS}.NumberOfAcceleratorDevicesRequired"],
    "max-concurrency": [f"{_VARIANT}.ServerlessConfig.MaxConcurrency"],
    "canary": [f"Endpoint.DeploymentConfig.{kind}UpdatePolicy" for kind in ("BlueGreen", "Rolling")],
    "alarm": ["Endpoint.DeploymentConfig.AutoRollbackConfiguration"],
    "code": [f"{_VARIABLES}.{name}" for name in scripts.VARIABLES],
    **{flag: [f"{_VARIABLES}.{one}" for one in (name, *other_names(name))] for flag, name in OPTION_VARIABLES.items()},
    # These are no fields of the resources, and are left out where they are worked out.
    **dict.fromkeys(["multi-model", "bucket", "autoscaling", "scaling-target"], ()),
}


class Existing:
    """An endpoint as it is before the deployment. Empty, and false, where there is none yet.

    If it has inference components, or is to have them, then its model and its autoscaling are those of `component`.
    """

    def __init__(self, account: Account, options: EndpointOptions) -> None:
        self._account, self._name = account, options.name
        self.description: Fields = {}
        self.resources: dict[str, Fields] = {resource: {} for resource in RESOURCES}
        self.own_tags: dict[str, str] = {}  # all those of its model, if we made that
        self.is_ours = True  # unless another tool created the endpoint itself
        self.component: Component | None = None
        self.adapter: Component | None = None  # of that component, if the deployment is of one
        with account.offline_if_unreadable():
            self.description = when_idle(account, options.name)
        model = self._read_endpoint() if self else None
        if model:
            self._read_model(model)
        elif self or options.component or (options.min_instances == 0 and not any(options.kinds.values())):
            self.component, self.adapter = components.to_deploy(account, options)
            self._read_component(self.component)
        self.variant: Fields = self.resources["EndpointConfig"].get(VARIANT, {})
        self.container: Fields = self.resources["Model"].get("PrimaryContainer", {})
        self.instances = instance_count(self.description)
        component = None if self.component is None else self.component.name
        self.target = Target(account, options.name, self.variant.get("VariantName", "AllTraffic"), component)
        self.scaling = self.target.read() if "InstanceType" in self.variant else None

    def __bool__(self) -> bool:
        return bool(self.description)

    @property
    def has_components(self) -> bool:
        return self.component is not None

    def _read_endpoint(self) -> str | None:
        """Give the name of its model, unless it has components instead."""
        account, name, endpoint = self._account, self._name, self.description
        if (status := endpoint["EndpointStatus"]) not in ("InService", *BUSY):
            raise AwsError(f"The endpoint {name} is {status}, and cannot be updated. Delete it first.")
        config = account.describe("EndpointConfig", endpoint["EndpointConfigName"])
        _refuse_if(not config, name, "a configuration that was deleted, so its settings cannot be read")
        variant, *others = config[VARIANT]
        _refuse_if(others or config.get("ShadowProductionVariants"), name, "several variants")
        _refuse_if(variant.get("InstancePools"), name, "pools of several instance types")
        if "ServerlessConfig" in variant:  # its description gives the disk's fixed size, which a request may not
            variant.pop("VolumeSizeInGB", None)
        model = variant.pop("ModelName", None)
        config_tags, endpoint_tags = map(account.tags_of, (config["EndpointConfigArn"], endpoint["EndpointArn"]))
        if stack := endpoint_tags.get("aws:cloudformation:stack-name"):
            logger.warning("The CloudFormation stack %s manages %s, and its next update will undo this", stack, name)
        # An update that names no canary or alarm may leave those of the one before it in the description.
        guardrails = None if UNGUARDED_TAG in config_tags else endpoint.get("LastDeploymentConfig")
        self._keep("EndpointConfig", merged(config | {VARIANT: variant}, _live_capture(endpoint, config)), config_tags)
        self._keep("Endpoint", {"DeploymentConfig": guardrails}, endpoint_tags)
        self.is_ours = endpoint_tags.get(OWNER_TAG) == name
        return model

    def _read_model(self, model_name: str) -> None:
        name, model = self._name, self._account.describe("Model", model_name)
        _refuse_if(not model, name, "a model that was deleted, so its network and variables cannot be read")
        container, *others = model.get("Containers") or [model["PrimaryContainer"]]
        _refuse_if(others, name, "several containers")
        _refuse_if(container.get("ModelPackageName"), name, "a model package")
        if container.get("ModelDataUrl"):  # a description may give an archive's place in both forms; a request may not
            container.pop("ModelDataSource", None)
        tags = self._account.tags_of(model["ModelArn"])
        self._keep("Model", model | {"Containers": None, "PrimaryContainer": container}, tags)
        self.own_tags = tags if is_ours(name, model_name, tags) else {}

    def _read_component(self, component: Component) -> None:
        if not component:  # a new one starts from the endpoint's role, network and tags
            config, tags = self.resources["EndpointConfig"], self.resources["Endpoint"].get("Tags", {})
            self._keep("Model", {name: config.get(name) for name in ("ExecutionRoleArn", *NETWORK)}, tags)
            self._keep(COMPONENT, {}, tags)
            return
        model = component.specification.get("ModelName")
        _refuse_if(not model, component.name, "a container of its own, or one for each instance type, and no model")
        self._read_model(str(model))
        specification = merged(component.specification, {"ModelName": None, "Container": None})
        fields = {"Specification": specification, "RuntimeConfig": {"CopyCount": component.copies}}
        self._keep(COMPONENT, fields, self._account.tags_of(component.description[f"{COMPONENT}Arn"]))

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
