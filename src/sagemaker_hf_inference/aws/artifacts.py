"""Decide where a container finds its weights and script, and what must be uploaded for that."""

import logging
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from sagemaker_hf_inference.aws import scripts
from sagemaker_hf_inference.aws.account import Account, CallError
from sagemaker_hf_inference.aws.fields import Fields
from sagemaker_hf_inference.aws.options import Container
from sagemaker_hf_inference.aws.repacking import Repacked
from sagemaker_hf_inference.aws.versions import Version
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import contents
from sagemaker_hf_inference.models.source import (
    DEFAULT_SCRIPT,
    LocalModel,
    fetch,
    require_hub_id,
    split_s3_uri,
)

logger = logging.getLogger(__name__)

DATA_FIELDS = ("ModelDataUrl", "ModelDataSource", "Mode")

_MARKS_OF_ONE_MODEL = ("config.json", "adapter_config.json", "model_index.json", "modules.json")

Upload = Path | LocalModel | Repacked


@dataclass
class Artifacts:
    uri: str | None = None  # what SageMaker puts in /opt/ml
    uploads: dict[str, Upload] = field(default_factory=dict)  # by their URIs


def hub_id(container: Container) -> str | None:
    """The Hub id that was given as the model, if one was."""
    is_stored = container.multi_model or container.model.startswith("s3://") or _path(container.model).exists()
    return None if is_stored or not container.model else require_hub_id(container.model)


def uri_in(fields: Fields) -> str | None:
    """Where the files of a container of SageMaker's are."""
    return fields.get("ModelDataUrl") or fields.get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri")


def is_multi_model(fields: Fields) -> bool:
    return fields.get("Mode") == "MultiModel"


def data_fields(uri: str | None, *, multi_model: bool) -> Fields:
    if not uri:
        return {}
    if multi_model:
        return {"Mode": "MultiModel", "ModelDataUrl": uri}
    if uri.endswith("/"):
        source = {"S3Uri": uri, "S3DataType": "S3Prefix", "CompressionType": "None"}
        return {"ModelDataSource": {"S3DataSource": source}}
    return {"ModelDataUrl": uri}


def source_of(container: Container, earlier: Fields) -> str | None:
    """The files to start from: those given, or the `earlier` container's if the model stays."""
    if container.model and not hub_id(container):
        is_prefix = container.multi_model and container.model.startswith("s3://")
        return container.model.rstrip("/") + "/" if is_prefix else container.model
    earlier_id = earlier.get("Environment", {}).get("HF_MODEL_ID")
    if container.model and (container.model != earlier_id or container.code):
        return None
    return None if earlier_id and container.drops_code else uri_in(earlier)  # beside a Hub model, they are its script


def plan(
    version: Version, container: Container, settings: Settings, earlier: Fields, *, has_new_key: bool
) -> Artifacts:
    """`has_new_key` says that the `earlier` container's files are an upload of ours, made with another KMS key."""
    source = source_of(container, earlier)
    is_uploaded_again = has_new_key and source == uri_in(earlier) and source != container.model
    script = _script_alone(container.code, settings, version.scratch) if container.code else None
    upload_of = partial(_upload, code=container.code, script=script, settings=settings, scratch=version.scratch)
    prefix = f"sagemaker-hf/{version.owner}/{version.name}/"
    if source and container.multi_model:
        _check_many(version.account, container, source, is_uploaded_again=is_uploaded_again)
        if source.startswith("s3://"):
            return Artifacts(source)
        models, folder = models_in(_path(source)), version.bucket.uri(prefix)
        contents.report_left_out([one for one in _entries(_path(source)) if one not in models.values()], _path(source))
        return Artifacts(folder, {folder + name: upload_of(str(one)) for name, one in models.items()})

    upload: Upload | None = script
    if source and container.drops_code and _has_script(version.account, container, source, settings):
        upload = Repacked(source, scripts.paths(settings))
    elif source and (script or not source.startswith("s3://")):
        upload = upload_of(source)
    elif source and is_uploaded_again:
        upload = Repacked(source)
    if not upload:
        return Artifacts(source)
    uri = version.bucket.uri(f"{prefix}model.tar.gz")
    return Artifacts(uri, {uri: upload})


def _path(source: str) -> Path:
    return Path(source).expanduser()


def _has_script(account: Account, container: Container, source: str, settings: Settings) -> bool:
    try:
        return scripts.is_in(account, source, settings)
    except CallError as error:  # only the role must be able to read it
        if source != container.model:
            raise AwsError(f"The script cannot be taken out of {source}. Give a MODEL without one. {error}") from None
        logger.warning("%s is deployed as it is, with any script that it has. %s", source, error)
        return False


def _upload(source: str, code: str | None, script: LocalModel | None, settings: Settings, scratch: Path) -> Upload:
    if source.startswith("s3://") or _path(source).is_file():
        return Repacked(source, scripts.paths(settings), script) if script else _path(source)
    # The folders that the variables name are the container's, and cannot be searched here.
    program = settings.program if script or scripts.is_in_a_usual_folder(settings) else DEFAULT_SCRIPT
    return fetch(source, replace(settings, program=program, code=code, submit_directory=None), scratch)


def _script_alone(code: str, settings: Settings, scratch: Path) -> LocalModel:
    """A folder whose code/ is the folder `code`."""
    name = scripts.file_name(settings)
    if not (_path(code) / name).is_file():
        raise AwsError(f"--code is {code!r}, but must be the folder that holds {name}.")
    folder = Path(tempfile.mkdtemp(prefix="script-", dir=scratch))
    (folder / "code").symlink_to(_path(code).absolute())
    return fetch(str(folder), Settings(program=settings.program, code=code), scratch)


def _check_many(account: Account, container: Container, source: str, *, is_uploaded_again: bool) -> None:
    if not source.startswith("s3://"):
        return
    bucket, prefix = split_s3_uri(source)
    with suppress(CallError):  # only the role must be able to read it
        if prefix.endswith(".tar.gz/") or account.find("s3", "head_object", Bucket=bucket, Key=f"{prefix}config.json"):
            raise _not_many(container.model or source)
    changes = {
        "--code": container.code,
        "--unset code": container.drops_code and not container.model,
        "Another KMS key": is_uploaded_again,
    }
    if flag := next((flag for flag, is_given in changes.items() if is_given), None):
        raise AwsError(f"{flag} cannot change the models under {source}. Give a local folder of models as MODEL.")


def _not_many(source: object) -> AwsError:
    return AwsError(
        f"For a multi-model endpoint, {source} must hold a folder or a .tar.gz for each model. To serve one model, "
        "leave out --multi-model and, in an update, add --unset multi-model."
    )


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in sorted(folder.glob("*")) if entry.is_dir() or entry.name.endswith(".tar.gz")]


def models_in(folder: Path) -> dict[str, Path]:
    """The folders and archives of a multi-model endpoint, by their names in S3."""
    models = [entry for entry in _entries(folder) if not contents.is_left_out(entry)]
    if all(model.name == "code" for model in models) or any((folder / mark).exists() for mark in _MARKS_OF_ONE_MODEL):
        raise _not_many(folder)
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
