"""SageMaker's "model": an image, its variables, its network, and where the weights are."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from sagemaker_hf_inference.aws import api, artifacts, isolation, uploads, variables, versions
from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.fields import Fields, as_request, given, merged
from sagemaker_hf_inference.aws.options import Container, Controls
from sagemaker_hf_inference.aws.undo import Undo
from sagemaker_hf_inference.errors import AwsError
from sagemaker_hf_inference.settings import Settings

_UPLOAD_TAG = "sagemaker-hf:upload"


@dataclass(frozen=True)
class Version:
    """One deployment or job: where it goes, and what its resources are called."""

    account: Account
    bucket: uploads.Bucket
    owner: str  # the endpoint's name, or the start of the job's
    name: str
    scratch: Path


@dataclass(frozen=True)
class Baseline:
    """What a new model starts from."""

    earlier: Fields = field(default_factory=dict)  # the model that it replaces
    our_variables: Collection[str] = ()  # of that model
    default_variables: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Model:
    version: Version
    fields: Fields
    artifacts: artifacts.Artifacts
    our_variables: Collection[str]

    @property
    def container(self) -> Fields:
        return self.fields["PrimaryContainer"]

    @property
    def request(self) -> Fields:
        upload = {_UPLOAD_TAG: self.artifacts.uri} if self.artifacts.uploads else {}
        tags = {versions.OWNER_TAG: self.version.owner, **upload, **variables.record(self.our_variables)}
        return as_request(merged(self.fields, {"ModelName": self.version.name, "Tags": tags}))

    def create(self, undo: Undo, kms_key: str | None) -> None:
        account, bucket = self.version.account, self.version.bucket
        bucket.create_if_needed(undo)
        for uri, source in self.artifacts.uploads.items():
            bucket.upload(undo, source, uri, kms_key)
        delete = partial(account.remove, "sagemaker", "delete_model", ModelName=self.version.name)
        undo.add_removal(f"the model {self.version.name}", delete)
        account.call("sagemaker", "create_model", **self.request)


def plan(version: Version, container: Container, controls: Controls, override: Fields, baseline: Baseline) -> Model:
    """Work out the model and check it. This changes nothing."""
    account = version.account
    ours = {**container.environment, **given(HF_MODEL_ID=artifacts.hub_id(container))}
    account.given_variables = ours
    earlier = baseline.earlier.get("PrimaryContainer", {})
    carried = variables.carried_over(earlier.get("Environment", {}), ours, baseline.our_variables)
    environment = {**baseline.default_variables, **carried, **ours}

    replaced = ["Environment", *artifacts.DATA_FIELDS, *([] if container.multi_model else ["MultiModelConfig"])]
    fields = merged(baseline.earlier, {"PrimaryContainer": dict.fromkeys(replaced)})
    own = {"Image": container.image, "Environment": environment}
    fields = merged(fields, {"PrimaryContainer": own, "ExecutionRoleArn": account.role_arn(container.role)})
    fields = merged(merged(fields, controls.model_fields), override)
    environment = _environment_of(fields)
    settings = Settings.read(environment, code=container.code)  # a bad value would otherwise show only minutes later
    variables.check(environment, settings)
    if "VpcConfig" in fields and len(fields["VpcConfig"]) < 2:
        raise AwsError("A VPC takes both --subnet and --security-group.")

    prefix = f"sagemaker-hf/{version.owner}/{version.name}"
    files = artifacts.plan(container, settings, version.bucket, prefix, version.scratch)
    data = artifacts.data_fields(files.uri, multi_model=container.multi_model)
    fields = merged(merged(fields, {"PrimaryContainer": data}), override)
    model = Model(version, fields, files, {*ours, *baseline.default_variables.keys() - carried.keys()})
    api.check("CreateModel", model.request)
    if fields.get("EnableNetworkIsolation"):
        isolation.check(account, files, environment)
    return model


def _environment_of(fields: Fields) -> dict[str, str]:
    environment = fields["PrimaryContainer"].get("Environment", {})
    if not isinstance(environment, dict) or not all(isinstance(value, str) for value in environment.values()):
        raise AwsError("In --override, Environment must give each variable a text. Put quotes around numbers.")
    return environment


def remove_model(account: Account, owner: str, name: str, still_used: str = "") -> None:
    """Delete a model of ours and its upload, unless that is where the model `still_used` lies."""
    model = account.find("sagemaker", "describe_model", ModelName=name)
    if model and versions.is_ours(owner, name, tags := versions.tags_of(account, model["ModelArn"])):
        if _UPLOAD_TAG in tags and not still_used.startswith(tags[_UPLOAD_TAG].rstrip("/")):
            uploads.remove(account, tags[_UPLOAD_TAG])
        account.call("sagemaker", "delete_model", ModelName=name)
