"""The options of `deploy` and `transform`. Each field is an argument in Python, a flag, its help and its check."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta

from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.core.settings import FIELDS, EngineName, Flag, Precision, Server, flag_name, other_names
from sagemaker_hf_inference.core.validation import expected

File = str | os.PathLike[str]
S3Prefix = Annotated[str, Meta(pattern="^s3://", description="an s3:// prefix")]
Positive = Annotated[float, Meta(gt=0)]
Count = Annotated[int, Meta(ge=1)]

# The options that reach the container as variables.
OPTION_VARIABLES = {
    "revision": "HF_MODEL_REVISION",
    "task": "HF_TASK",
    "server": "SAGEMAKER_HF_SERVER",
    "engine": "SAGEMAKER_HF_ENGINE",
    "precision": "SAGEMAKER_HF_PRECISION",
}
_JOB_VARIABLES = {"csv_column": "SAGEMAKER_HF_CSV_COLUMN", "batch_hooks": "SAGEMAKER_HF_BATCH_HOOKS"}
_CONTROLS, _KIND, _UPDATE = "Network, encryption and tags", "Kind of endpoint", "Updates and roll-outs"
_COMPONENTS = "Inference components: several models on one endpoint"
_NAME = re.compile(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?")


class Kind(Enum):
    """Of an endpoint, as its flag names it."""

    REAL_TIME = "real-time"
    SERVERLESS = "serverless"
    ASYNC = "async"
    MULTI_MODEL = "multi-model"


def _option(text: str, panel: str | None = "SageMaker", **flag: str) -> Any:
    return field(default=None, metadata={"flag": Flag(text, panel=panel, **flag)})


def _setting(name: str) -> Any:
    """An option that is also a flag of the commands that run a model here."""
    return field(default=None, metadata=FIELDS[name].metadata)


def _listed(names: Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


@dataclass(kw_only=True)
class Options:
    """What endpoints and batch jobs share. In an update, what is left out stays as it is."""

    model: File | None = field(default=None, kw_only=False)
    name: str
    code: str | None = _setting("code")
    revision: str | None = _setting("revision")
    task: str | None = _setting("task")
    engine: EngineName | None = _setting("engine")
    precision: Precision | None = _setting("precision")

    role: str | None = _option("The name or ARN of the role that SageMaker runs the model as.")
    image: str | None = _option("The URI of an image in your registry.", default="ours, built in your account")
    base_image: str | None = _option("To build ours on. Inferentia needs it.", default="from Docker Hub")
    build_role: str | None = _option("The role that CodeBuild builds ours as.", default="a temporary one")
    instance_type: str | None = _option("Such as ml.c7i.xlarge.")
    ami_version: str | None = _option("The host's image, with its drivers.", default="by the instance type")
    server: Server | None = _option("What runs the workers.", default="mms, as in the images; native if serverless")
    env: Mapping[str, str] = _option("For the container.", metavar="NAME=VALUE")
    override: File | Mapping[str, Any] | None = _option("JSON or YAML with raw API fields.", metavar="FILE")
    bucket: str | None = _option("For uploads.", default="sagemaker-REGION-ACCOUNT")
    region: str | None = _option("Of AWS.", default="your profile's")
    dry_run: bool = _option("Print the changes and the calls, and change nothing.")

    subnets: Sequence[str] = _option("Of a VPC.", _CONTROLS, name="--subnet", metavar="ID")
    security_groups: Sequence[str] = _option("Of that VPC.", _CONTROLS, name="--security-group", metavar="ID")
    network_isolation: bool = _option("Give the container no network.", _CONTROLS)
    kms_key: str | None = _option("For the volume, and what goes to S3.", _CONTROLS, metavar="KEY")
    tags: Mapping[str, str] = _option("For all that is created.", _CONTROLS, name="--tag", metavar="KEY=VALUE")
    capture: S3Prefix | None = _option("Record requests and answers there.", _CONTROLS, metavar="S3_URI")

    def __post_init__(self) -> None:
        self.env, self.tags = {name: str(value) for name, value in (self.env or {}).items()}, dict(self.tags or {})
        self.subnets, self.security_groups = _listed(self.subnets), _listed(self.security_groups)
        # An empty text, as from a shell's variable that is not set, must not pass for "keep it".
        for flag, text in {"MODEL": self.model, "--role": self.role, "--image": self.image}.items():
            if text == "":
                raise AwsError(f"{flag} is empty. Give it a value, or leave it out.")
        if self.image and (self.base_image or self.build_role):
            raise AwsError("--base-image and --build-role are for building an image. Leave them out, or --image.")
        _check_name(self.name)
        for option in fields(self):
            has_check = any(get_origin(kind) in (Annotated, Literal) for kind in get_args(option.type))
            # The variables are checked later, as the container will read them.
            if has_check and option.name not in OPTION_VARIABLES and (value := getattr(self, option.name)) != "":
                try:
                    msgspec.convert(value, option.type)
                except msgspec.ValidationError:
                    raise AwsError(f"{flag_name(option)} is {value!r}, but must be {expected(option.type)}.") from None
        if reserved := sorted(self.tags.keys() - users_tags(self.tags).keys()):
            raise AwsError(f"The tag {reserved[0]} starts with a prefix that AWS or we keep. Give it another name.")

    @property
    def given(self) -> dict[str, str]:
        """The flag of each option that has a value, by the option's name."""
        values = ((one, getattr(self, one.name)) for one in fields(self) if one.name != "name")
        chosen = (one for one, value in values if value is not False and value not in (None, [], {}))
        return {one.name: flag_name(one) if one.metadata else one.name.upper() for one in chosen}

    @property
    def variables(self) -> dict[str, str]:
        """For the container: `env`, and the options that are variables there. Those win."""
        values = {name: getattr(self, option, None) for option, name in (OPTION_VARIABLES | _JOB_VARIABLES).items()}
        texts = {name: str(value).lower() if isinstance(value, bool) else value for name, value in values.items()}
        return overlaid(self.env, {name: text for name, text in texts.items() if text})


@dataclass(kw_only=True)
class EndpointOptions(Options):
    min_instances: int | None = _option("With 0, an idle endpoint has none.", _KIND, default="1")
    max_instances: int | None = _option("Scale with the load up to this.", _KIND)
    scaling_target: Positive | None = _option("Requests in progress on each instance.", _KIND, default="8")
    volume_size: int | None = _option("Of each instance's disk.", _KIND, metavar="GB")
    startup_timeout: int | None = _option("For the container to load.", _KIND, default="1200", metavar="SECONDS")
    download_timeout: int | None = _option("For the model to come from S3.", _KIND, metavar="SECONDS")
    serverless: bool | None = _option("Pay by the request, with no instances.", _KIND)
    memory: Count | None = _option("MB, if serverless or a component.", _KIND, default="4096; 1024 for a component")
    max_concurrency: Annotated[int, Meta(ge=1, le=200)] | None = _option("If serverless.", _KIND, default="10")
    asynchronous: bool | None = _option("Queue requests; answer to S3.", _KIND, name="--async")
    async_output: S3Prefix | None = _option("The place for those answers.", _KIND, metavar="S3_URI")
    multi_model: bool | None = _option("MODEL holds many models.", _KIND)

    component: str | None = _option("The one to add or update.", _COMPONENTS, metavar="NAME")
    adapter_of: str | None = _option("MODEL is a LoRA adapter for this one.", _COMPONENTS, metavar="COMPONENT")
    min_copies: Annotated[int, Meta(ge=0)] | None = _option(
        "The fewest that run.", _COMPONENTS, default="1; 0 if the endpoint scales to zero"
    )
    max_copies: Count | None = _option("Scale with the load up to this.", _COMPONENTS)
    cpus: Annotated[float, Meta(ge=0.25)] | None = _option("Set aside for each copy.", _COMPONENTS)
    accelerators: Count | None = _option("GPUs or chips for each copy.", _COMPONENTS, default="1, if there are any")

    unset: Sequence[str] = _option("Remove code, task, image, vpc, env:NAME and so on.", _UPDATE, metavar="SETTING")
    canary: Annotated[int, Meta(ge=1, le=50)] | None = _option("The percent of instances to update first.", _UPDATE)
    alarms: Sequence[str] = _option("Roll back if this alarm fires.", _UPDATE, name="--alarm", metavar="NAME")
    create_alarms: bool = _option("Make CloudWatch alarms for errors and latency.", _UPDATE)
    alarm_latency: Positive | None = _option("That alarm's mean, in seconds.", _UPDATE, default="10; 600 if --async")
    test_request: File | None = _option("Send this to the new version; roll back if it fails.", _UPDATE, metavar="FILE")
    target_model: str | None = _option("For that request, with --multi-model.", _UPDATE)

    def __post_init__(self) -> None:
        self.unset, self.alarms = _listed(self.unset), _listed(self.alarms)
        self.asynchronous = True if self.async_output else self.asynchronous
        super().__post_init__()
        if sum(map(bool, self.kinds.values())) > 1:
            raise AwsError("Choose one of --serverless, --async and --multi-model.")
        if self.max_instances is not None and self.max_instances < (self.min_instances or 1):
            raise AwsError("--max-instances must be 1 or more, and not below --min-instances.")
        if self.max_copies is not None and self.max_copies < (self.min_copies or 1):
            raise AwsError("--max-copies must not be below --min-copies.")
        for name in (self.component, self.adapter_of):
            if name is not None:
                _check_name(name)
        if self.adapter_of and self.component in (None, self.adapter_of):
            raise AwsError("--adapter-of needs a name of its own for the adapter. Add --component NAME.")
        if self.alarm_latency and not self.create_alarms:
            raise AwsError("--alarm-latency needs --create-alarms.")
        if self.target_model and not self.test_request:
            raise AwsError("--target-model needs --test-request.")

    @property
    def kinds(self) -> dict[Kind, bool | None]:
        """Whether each kind is asked for, declined, or left as it is."""
        return {Kind.SERVERLESS: self.serverless, Kind.ASYNC: self.asynchronous, Kind.MULTI_MODEL: self.multi_model}


@dataclass(kw_only=True)
class JobOptions(Options):
    """Of a batch transform job."""

    source: str
    output: str
    csv_column: str | None = _setting("csv_column")
    batch_hooks: bool | None = _setting("batch_hooks")
    encoding: str | None = _option("Of the input.", panel=None, default="UTF-8")
    name: str = field(default="transform", metadata={"flag": Flag("The start of the job's name.", panel="SageMaker")})
    instances: Count | None = _option("They share out the files.", default="1")
    content_type: str | None = _option("Of the input.", panel=None, default="by the file's name")
    max_payload: Annotated[int, Meta(ge=1, le=100)] | None = _option("MB in a request.", default="by the longest line")


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise AwsError(f"The name {name!r} must be up to 63 letters, digits and inner hyphens.")


def overlaid(variables: Mapping[str, str], over: Mapping[str, str]) -> dict[str, str]:
    """Both sets of variables, less those of the first that give a setting of the second under another name."""
    outranked = {other for name in over for other in other_names(name)}
    return {name: value for name, value in variables.items() if name not in outranked} | dict(over)


def users_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """The tags that are neither ours nor AWS's own."""
    return {key: value for key, value in tags.items() if not key.lower().startswith(("sagemaker-hf:", "aws:"))}
