"""SageMaker's "model": an image, its variables, its network, and where the weights are."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from sagemaker_hf_inference.aws import api, artifacts, isolation, scripts, uploads, variables, versions
from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.fields import Fields, as_request, given, merged
from sagemaker_hf_inference.aws.options import Container, Controls
from sagemaker_hf_inference.aws.repacking import Repacked
from sagemaker_hf_inference.aws.undo import Undo
from sagemaker_hf_inference.aws.versions import Version as Version
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.core.settings import Settings


@dataclass(frozen=True)
class Baseline:
    """What a new model starts from."""

    earlier: Fields = field(default_factory=dict)  # the model that it replaces
    upload: str | None = None  # that model's files, if we uploaded them
    has_new_key: bool = False  # which they are not encrypted with
    default_variables: Mapping[str, str] = field(default_factory=dict)

    @property
    def container(self) -> Fields:
        return self.earlier.get("PrimaryContainer", {})


@dataclass
class Model:
    version: Version
    fields: Fields
    artifacts: artifacts.Artifacts
    own_tags: dict[str, str]

    @property
    def container(self) -> Fields:
        return self.fields["PrimaryContainer"]

    @property
    def request(self) -> Fields:
        tags = {versions.OWNER_TAG: self.version.owner, **self.own_tags}
        return as_request(merged(self.fields, {"ModelName": self.version.name, "Tags": tags}))

    def create(self, undo: Undo, kms_key: str | None) -> None:
        account, bucket = self.version.account, self.version.bucket
        bucket.create_if_needed(undo)
        for uri, source in self.artifacts.uploads.items():
            with tempfile.TemporaryDirectory() as scratch:
                if isinstance(source, Repacked):
                    source = (
                        Path(f"{source.source.removeprefix('s3://')}, packed again")
                        if account.dry_run
                        else source.write(Path(scratch))
                    )
                bucket.upload(undo, source, uri, kms_key)
        delete = partial(account.remove, "sagemaker", "delete_model", ModelName=self.version.name)
        undo.add_removal(f"the model {self.version.name}", delete)
        account.call("sagemaker", "create_model", **self.request)


def environment_for(container: Container, baseline: Baseline) -> dict[str, str]:
    """The variables of the new container, before any override."""
    earlier, chosen = baseline.container.get("Environment", {}), _given_variables(container)
    earlier = merged(earlier, dict.fromkeys(scripts.outdated_variables(container.code, earlier)))
    has_model = container.model not in ("", artifacts.uri_in(baseline.container))
    carried = variables.carried_over(earlier, chosen, has_model=has_model)
    return variables.with_defaults(carried | chosen, baseline.default_variables)


def _given_variables(container: Container) -> dict[str, str]:
    return {**container.environment, **given(HF_MODEL_ID=artifacts.hub_id(container))}


def plan(version: Version, container: Container, controls: Controls, override: Fields, baseline: Baseline) -> Model:
    """Work out the model and check it. This changes nothing."""
    account, earlier = version.account, baseline.container
    account.given_variables = _given_variables(container)
    own = given(Image=container.image) | {"Environment": environment_for(container, baseline)}
    role = container.role and account.role_arn(container.role)
    fields = merged(baseline.earlier, {"PrimaryContainer": {"Environment": None}})
    fields = merged(fields, {"PrimaryContainer": own} | given(ExecutionRoleArn=role) | controls.model_fields)
    environment = _environment_of(merged(fields, override))
    settings = Settings.read(environment)  # a bad value would otherwise show only minutes later
    variables.check(environment, settings)

    files = artifacts.plan(version, container, settings, earlier, has_new_key=baseline.has_new_key)
    if files.uri != artifacts.uri_in(earlier) or container.multi_model != artifacts.is_multi_model(earlier):
        replaced = [*artifacts.DATA_FIELDS, *([] if container.multi_model else ["MultiModelConfig"])]
        fields = merged(fields, {"PrimaryContainer": dict.fromkeys(replaced)})
        fields["PrimaryContainer"] |= artifacts.data_fields(files.uri, multi_model=container.multi_model)
    fields = merged(fields, override)
    if "VpcConfig" in fields and len(fields["VpcConfig"]) < 2:
        raise AwsError("A VPC takes both --subnet and --security-group.")

    # An upload passes from version to version, and goes with the last one that uses it.
    upload = files.uri if files.uploads else baseline.upload if _uses(fields, baseline.upload) else None
    model = Model(version, fields, files, given(**{versions.UPLOAD_TAG: upload}))
    api.check("CreateModel", model.request)
    if fields.get("EnableNetworkIsolation"):
        isolation.check(account, files, environment)
    return model


def _uses(model: Fields, upload: str | None) -> bool:
    """Whether a model names any file of an upload, in whichever field."""
    return upload is not None and upload.rstrip("/") in str(model["PrimaryContainer"])


def _environment_of(fields: Fields) -> dict[str, str]:
    environment = fields["PrimaryContainer"].get("Environment", {})
    if not isinstance(environment, dict) or not all(isinstance(value, str) for value in environment.values()):
        raise AwsError("In --override, Environment must give each variable a text. Put quotes around numbers.")
    return environment


def remove_model(account: Account, owner: str, name: str, successor: Model | None = None) -> None:
    """Delete a model of ours, and its upload unless its `successor` still uses that."""
    model = account.find("sagemaker", "describe_model", ModelName=name)
    if model and versions.is_ours(owner, name, tags := versions.tags_of(account, model["ModelArn"])):
        if (upload := tags.get(versions.UPLOAD_TAG)) and not (successor and _uses(successor.fields, upload)):
            uploads.remove(account, upload)
        account.call("sagemaker", "delete_model", ModelName=name)
