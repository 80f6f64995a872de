"""SageMaker's "model": an image, its variables, its network, and where the weights are."""

import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from sagemaker_hf_inference.aws import api, model_checks
from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.api import Fields, as_request, given, merged
from sagemaker_hf_inference.aws.artifacts import Source, is_multi_model, uri_in
from sagemaker_hf_inference.aws.options import overlaid
from sagemaker_hf_inference.aws.scripts import ScriptPlace
from sagemaker_hf_inference.aws.undo import Undo
from sagemaker_hf_inference.aws.version import OWNER_TAG, UPLOAD_TAG, is_ours, remove_uploads
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.core.settings import Settings


class Model:
    def __init__(self, source: Source, earlier: Fields, variables: Mapping[str, str], override: Fields) -> None:
        """Work out the model that replaces `earlier`, and check it. This changes nothing."""
        self.version, options, account = source.version, source.options, source.version.account
        own = given(
            PrimaryContainer=given(Image=options.image) | {"Environment": variables},
            ExecutionRoleArn=options.role and account.role_arn(options.role),
            VpcConfig=given(Subnets=options.subnets, SecurityGroupIds=options.security_groups),
            EnableNetworkIsolation=options.network_isolation or None,
            Tags=options.tags,
        )
        fields = merged(earlier, {"PrimaryContainer": {"Environment": None}}, own)
        variables = merged(fields, override)["PrimaryContainer"].get("Environment", {})
        settings = Settings.read(variables)  # a bad value would otherwise show only minutes later
        model_checks.check_variables(variables, settings)
        model_checks.check_script_is_kept(source, variables)

        self.artifacts = source.artifacts(settings, ScriptPlace(variables))
        if (self.artifacts.uri, source.multi_model) != (uri_in(source.earlier), is_multi_model(source.earlier)):
            old = dict.fromkeys(["ModelDataUrl", "ModelDataSource", "Mode"])
            new = _data_fields(self.artifacts.uri, multi_model=source.multi_model)
            fields["PrimaryContainer"] = merged(fields["PrimaryContainer"], old, new)
        self.fields = merged(fields, override)
        self.container: Fields = self.fields["PrimaryContainer"]
        if "VpcConfig" in self.fields and len(self.fields["VpcConfig"]) < 2:
            raise AwsError("A VPC takes both --subnet and --security-group.")

        # An upload passes from version to version, and goes with the last one that uses it.
        upload = self.artifacts.uri if self.artifacts.uploads else source.earlier_upload
        self.own_tags = {OWNER_TAG: self.version.owner}
        if upload and (self.artifacts.uploads or self.uses(upload)):
            self.own_tags[UPLOAD_TAG] = upload
        api.check("Model", self._request)
        if self.fields.get("EnableNetworkIsolation"):
            model_checks.check_isolated(account, self.artifacts, variables)

    @property
    def _request(self) -> Fields:
        return as_request(self.fields, ModelName=self.version.name, Tags=self.own_tags)

    def uses(self, upload: str) -> bool:
        """Whether it names any file of an upload, in whichever field."""
        return upload.rstrip("/") in str(self.container)

    def create(self, undo: Undo, kms_key: str | None) -> None:
        version, account = self.version, self.version.account
        version.create_bucket_if_needed(undo)
        for uri, upload in self.artifacts.uploads.items():
            with tempfile.TemporaryDirectory() as scratch:
                version.upload(undo, upload.archive(Path(scratch), dry_run=account.dry_run), uri, kms_key)
        delete = partial(account.remove, "sagemaker", "delete_model", ModelName=version.name)
        undo.add_removal(f"the model {version.name}", delete)
        account.call("sagemaker", "create_model", **self._request)


def variables_for(source: Source) -> dict[str, str]:
    """The variables that were given, and the earlier ones less those of a model or a script that is replaced."""
    earlier, code = source.earlier.get("Environment", {}), source.options.code
    chosen = source.options.variables | given(HF_MODEL_ID=source.hub_id)
    dropped = []
    if code:
        has_namesake = Path(code, ScriptPlace(earlier).file_name).expanduser().is_file()
        dropped += ["SAGEMAKER_HF_CODE"] if has_namesake else ["SAGEMAKER_HF_CODE", "SAGEMAKER_PROGRAM"]
    model_id, has_new_files = chosen.get("HF_MODEL_ID"), source.model not in ("", uri_in(source.earlier))
    if (has_new_files or model_id) and model_id != earlier.get("HF_MODEL_ID"):
        # Trust in one repository's code is none in another's.
        dropped += ["HF_MODEL_ID", "HF_MODEL_REVISION", *(["HF_TRUST_REMOTE_CODE"] if model_id else [])]
    return overlaid(merged(earlier, dict.fromkeys(dropped)), chosen)


def _data_fields(uri: str | None, *, multi_model: bool) -> Fields:
    if multi_model:
        return given(Mode=uri and "MultiModel", ModelDataUrl=uri)
    prefix = {"S3DataSource": {"S3Uri": uri, "S3DataType": "S3Prefix", "CompressionType": "None"}}
    place = {"ModelDataSource": prefix} if uri and uri.endswith("/") else given(ModelDataUrl=uri)
    return place | {"MultiModelConfig": None}


def remove_model(account: Account, owner: str, name: str, successor: Model | None = None) -> None:
    """Delete a model of ours, and its upload unless its `successor` still uses that."""
    model = account.describe("Model", name)
    if model and is_ours(owner, name, tags := account.tags_of(model["ModelArn"])):
        if (upload := tags.get(UPLOAD_TAG)) and not (successor and successor.uses(upload)):
            remove_uploads(account, upload)
        account.call("sagemaker", "delete_model", ModelName=name)
