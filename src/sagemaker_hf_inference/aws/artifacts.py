"""Decide where a container finds its weights and script, and what must be uploaded for that."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from sagemaker_hf_inference.aws.fields import Fields
from sagemaker_hf_inference.aws.options import Container
from sagemaker_hf_inference.aws.uploads import Bucket
from sagemaker_hf_inference.errors import AwsError
from sagemaker_hf_inference.models import contents
from sagemaker_hf_inference.models.source import LocalModel, fetch, find_script, require_hub_id
from sagemaker_hf_inference.settings import Settings

DATA_FIELDS = ("ModelDataUrl", "ModelDataSource", "Mode")


@dataclass
class Artifacts:
    uri: str | None = None  # what SageMaker puts in /opt/ml
    uploads: dict[str, Path | LocalModel] = field(default_factory=dict)  # by their URIs


def hub_id(container: Container) -> str | None:
    is_stored = container.multi_model or container.model.startswith("s3://") or _path(container).exists()
    return None if is_stored else require_hub_id(container.model)


def plan(container: Container, settings: Settings, bucket: Bucket, prefix: str, scratch: Path) -> Artifacts:
    path, is_remote = _path(container), container.model.startswith("s3://")
    if container.code and (is_remote or path.is_file()):
        raise AwsError("--code cannot be added to an archive. Give the model's folder, or use `sagemaker-hf package`.")
    if is_remote:
        return Artifacts(container.model)
    if container.multi_model:
        folder = bucket.uri(f"{prefix}/")
        models = _models_in(path)
        if container.code and (packed := next((one for one in models.values() if one.is_file()), None)):
            raise AwsError(
                f"--code cannot be added to the archive {packed}. Put the model's folder in its place, "
                "or add the script to each model with `sagemaker-hf package`."
            )
        return Artifacts(folder, {folder + name: _source(one, settings, scratch) for name, one in models.items()})
    if not path.exists():
        if not container.code:
            return Artifacts()
        path, settings = _script_alone(settings, scratch), Settings(program=settings.program)
    uri = bucket.uri(f"{prefix}/model.tar.gz")
    return Artifacts(uri, {uri: _source(path, settings, scratch)})


def data_fields(uri: str | None, *, multi_model: bool) -> Fields:
    if not uri:
        return {}
    if multi_model:
        return {"Mode": "MultiModel", "ModelDataUrl": uri.rstrip("/") + "/"}
    if uri.endswith("/"):
        source = {"S3Uri": uri, "S3DataType": "S3Prefix", "CompressionType": "None"}
        return {"ModelDataSource": {"S3DataSource": source}}
    return {"ModelDataUrl": uri}


def _path(container: Container) -> Path:
    return Path(container.model).expanduser()


def _source(path: Path, settings: Settings, scratch: Path) -> Path | LocalModel:
    return fetch(str(path), settings, scratch) if path.is_dir() else path


def _script_alone(settings: Settings, scratch: Path) -> Path:
    """A folder with only code/, to go with a Hub model."""
    folder = Path(tempfile.mkdtemp(prefix="script-", dir=scratch))
    script = find_script(folder, settings)
    assert script
    (folder / "code").symlink_to(script.parent)
    return folder


def _models_in(folder: Path) -> dict[str, Path]:
    """The folders and archives of a multi-model endpoint, by their names in S3."""
    entries = [entry for entry in sorted(folder.glob("*")) if entry.is_dir() or entry.name.endswith(".tar.gz")]
    models = [entry for entry in entries if not contents.is_left_out(entry)]
    contents.report_left_out([entry for entry in entries if entry not in models], folder)
    if not models or (folder / "config.json").exists():
        raise AwsError(f"With --multi-model, {folder} must hold a folder or a .tar.gz for each model.")
    named: dict[str, Path] = {}
    for model in models:
        name = model.name.removesuffix(".tar.gz") + ".tar.gz"
        if name in named:
            raise AwsError(
                f"{folder} has both {named[name].name} and {model.name}, and only one can be served as {name}. "
                "Rename or remove one."
            )
        named[name] = model
    return named
