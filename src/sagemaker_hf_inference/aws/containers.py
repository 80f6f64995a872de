"""SageMaker's "model": an image, its variables, and where the weights are."""

import re
import secrets
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.aws import uploads
from sagemaker_hf_inference.aws.account import OWNER_TAG, Account, Undo, tag_list
from sagemaker_hf_inference.errors import AwsError
from sagemaker_hf_inference.models.source import find_script, require_hub_id
from sagemaker_hf_inference.settings import Settings

_NAME = re.compile(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?")
_UPLOAD_TAG = "sagemaker-hf:upload"


@dataclass
class Container:
    model: str
    image: str
    role: str
    environment: Mapping[str, str] = field(default_factory=dict)
    code: str | None = None
    multi_model: bool = False


def versioned(name: str) -> str:
    """A new name for each deployment, since models and configurations cannot be changed."""
    if not _NAME.fullmatch(name):
        raise AwsError(f"The name {name!r} must be up to 63 letters, digits and inner hyphens.")
    return f"{name[:40].rstrip('-')}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


def create_model(
    account: Account, undo: Undo, bucket: uploads.Bucket, owner: str, name: str, container: Container
) -> None:
    environment = {key: str(value) for key, value in container.environment.items()}
    settings = Settings.read(environment, code=container.code)  # a bad value would otherwise show only minutes later
    role, prefix = account.role_arn(container.role), f"sagemaker-hf/{owner}/{name}"
    path, uri = Path(container.model).expanduser(), None
    is_remote = container.model.startswith("s3://")
    if container.code and (is_remote or path.is_file()):
        raise AwsError("--code cannot be added to an archive. Give the model's folder, or use `sagemaker-hf package`.")
    if container.multi_model and not is_remote:
        uri = bucket.upload_each(path, prefix, settings)
    elif path.exists():
        uri = bucket.upload(path, f"{prefix}/model.tar.gz", settings)
    elif not is_remote:
        environment["HF_MODEL_ID"] = require_hub_id(container.model)
        uri = _upload_code(bucket, f"{prefix}/model.tar.gz", settings) if container.code else None

    data = _model_data(uri or container.model, container.multi_model) if uri or is_remote else {}
    account.call(
        "sagemaker",
        "create_model",
        ModelName=name,
        ExecutionRoleArn=role,
        PrimaryContainer={"Image": container.image, "Environment": environment, **data},
        Tags=tag_list(owner, **({_UPLOAD_TAG: uri} if uri else {})),
    )
    undo.add(f"delete the model {name}", lambda: account.call("sagemaker", "delete_model", ModelName=name))


def remove_model(account: Account, owner: str, name: str, still_used: str = "") -> None:
    """Delete a model and its upload, unless that is where the model `still_used` lies."""
    model = account.find("sagemaker", "describe_model", ModelName=name)
    if model and (tags := account.tags(model["ModelArn"])).get(OWNER_TAG) == owner:
        if _UPLOAD_TAG in tags and not still_used.startswith(tags[_UPLOAD_TAG]):
            uploads.remove(account, tags[_UPLOAD_TAG])
        account.call("sagemaker", "delete_model", ModelName=name)


def _upload_code(bucket: uploads.Bucket, key: str, settings: Settings) -> str:
    with tempfile.TemporaryDirectory() as folder:
        script = find_script(Path(folder), settings)
        assert script
        Path(folder, "code").symlink_to(script.parent)
        return bucket.upload(Path(folder), key, Settings(program=settings.program))


def _model_data(uri: str, multi_model: bool) -> dict[str, Any]:
    if multi_model:
        return {"Mode": "MultiModel", "ModelDataUrl": uri.rstrip("/") + "/"}
    if uri.endswith("/"):
        return {
            "ModelDataSource": {"S3DataSource": {"S3Uri": uri, "S3DataType": "S3Prefix", "CompressionType": "None"}}
        }
    return {"ModelDataUrl": uri}


def variables(
    env: Mapping[str, str] | None, task: str | None, server: str | None, precision: str | None
) -> dict[str, str]:
    flags = {"HF_TASK": task, "SAGEMAKER_HF_SERVER": server, "SAGEMAKER_HF_PRECISION": precision}
    return {**(env or {}), **{name: value for name, value in flags.items() if value}}
