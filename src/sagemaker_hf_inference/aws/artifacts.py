"""Decide where a container finds its weights and script, and what must be uploaded for that."""

import logging
import os
import tempfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from sagemaker_hf_inference.aws.account import CallError, s3_object
from sagemaker_hf_inference.aws.api import Fields
from sagemaker_hf_inference.aws.options import Options
from sagemaker_hf_inference.aws.scripts import ScriptPlace
from sagemaker_hf_inference.aws.version import Version
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import archive, contents, source
from sagemaker_hf_inference.models.files import read_note

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Upload:
    """An archive that is yet to be written. Until then nothing is downloaded, so a dry run is quick."""

    stored: str | None = None  # a folder, an archive or an s3:// URI, whose files go in
    old_script: Collection[str] = ()  # those of them that do not, and with them all of code/
    local: source.LocalModel | None = None  # a model, or a folder with only code/, whose files go in too
    is_unchanged: bool = False  # `stored` is a local archive, which goes as it is

    def archive(self, scratch: Path, *, dry_run: bool) -> Path:
        """Write the archive in `scratch`, and give its path. A dry run gives only a name to print."""
        output, path = scratch / "model.tar.gz", Path(self.stored or "").expanduser()
        if self.is_unchanged:
            return path
        title = self.stored or (self.local and self.local.folder)
        if dry_run:
            return Path(f"{title}, packed{' again' if self.stored else ''}".removeprefix("s3://"))
        files = _files_of(self.stored, scratch) if self.stored else {}
        if self.old_script:
            files = {name: files[name] for name in files.keys() - self.old_script if not name.startswith("code/")}
        if self.local:
            # The model may lie in the script's folder, and goes in once.
            files |= contents.files_to_ship(Path(self.local.folder), self.local.script, [path] if self.stored else [])
        archive.write(files, output, str(title))
        return output


def _files_of(model: str, scratch: Path) -> dict[str, Path]:
    """Of an archive or a download, every file: its owner chose them, so none is left out as it would be of a folder."""
    path = Path(model).expanduser()
    if model.startswith("s3://"):
        path = source.download_from_s3(model, scratch / "download")
    elif path.is_dir():
        return contents.files_to_ship(source.unwrap(path, Settings()), None, [])
    folder = source.unwrap(archive.unpack(path, scratch / "model") if path.is_file() else path, Settings())
    read_note(note := folder / contents.ARCHIVE_NOTE)  # which refuses a later format
    files = (Path(place, name) for place, _, names in os.walk(folder, followlinks=True) for name in names)
    return {str(file.relative_to(folder)): file for file in files if file.is_file() and file != note}


@dataclass
class Artifacts:
    uri: str | None = None  # what SageMaker puts in /opt/ml
    uploads: dict[str, Upload] = field(default_factory=dict)  # by their URIs


@dataclass(frozen=True)
class Source:
    """What a new container's weights and script come from: the options, and the container that it replaces."""

    version: Version
    options: Options
    earlier: Fields = field(default_factory=dict)  # that container, less what is unset
    earlier_upload: str | None = None  # its files, if we uploaded them
    has_new_key: bool = False  # for KMS, which that upload is not encrypted with
    multi_model: bool = False
    drops_code: bool = False

    @property
    def model(self) -> str:
        """As it was given, or "" if it stays."""
        return os.fspath(self.options.model or "")

    @cached_property
    def hub_id(self) -> str | None:
        is_stored = self.multi_model or self.model.startswith("s3://") or Path(self.model).expanduser().exists()
        return None if is_stored or not self.model else source.require_hub_id(self.model)

    @property
    def files(self) -> str | None:
        """The folder, archive or URI to start from: the one given, or the earlier container's if the model stays."""
        if self.model and not self.hub_id:
            return self.model.rstrip("/") + "/" if self.multi_model and self.model.startswith("s3://") else self.model
        earlier_id = self.earlier.get("Environment", {}).get("HF_MODEL_ID")
        if self.model and (self.model != earlier_id or self.options.code):
            return None
        return None if earlier_id and self.drops_code else uri_in(self.earlier)  # beside a Hub model, its script

    def artifacts(self, settings: Settings, place: ScriptPlace) -> Artifacts:
        """`settings` and `place` are those of the new container."""
        files, script = self.files, self._script_alone(place)
        needs_new_key = self.has_new_key and files == uri_in(self.earlier) and files != self.model

        def upload_of(model: str) -> Upload:
            if model.startswith("s3://") or Path(model).expanduser().is_file():
                return Upload(model, place.paths, script, is_unchanged=not script)
            # The folders that the variables name are the container's, and cannot be searched here.
            program = settings.program if script or place.is_usual else Settings.program
            here = replace(settings, program=program, code=self.options.code, submit_directory=None)
            return Upload(local=source.fetch(model, here, self.version.scratch))

        if files and self.multi_model:
            if files.startswith("s3://"):
                self._check_many_in_s3(files, needs_new_key=needs_new_key)
                return Artifacts(files)
            folder, prefix = Path(files).expanduser(), self.version.uri(f"{self.version.name}/")
            models = models_in(folder)
            contents.report_left_out([one for one in _entries(folder) if one not in models.values()], folder)
            return Artifacts(prefix, {prefix + name: upload_of(str(one)) for name, one in models.items()})

        if files and self.drops_code and self._has_script(files, place):
            upload = Upload(files, place.paths)
        elif files and (script or not files.startswith("s3://")):
            upload = upload_of(files)
        elif script or (files and needs_new_key):
            upload = Upload(files, local=script)
        else:
            return Artifacts(files)
        uri = self.version.uri(f"{self.version.name}/model.tar.gz")
        return Artifacts(uri, {uri: upload})

    def _has_script(self, files: str, place: ScriptPlace) -> bool:
        try:
            return place.is_filled_in(self.version.account, files)
        except CallError as error:  # only the role must be able to read it
            if files != self.model:
                raise AwsError(f"The script in {files} cannot be removed. Give a MODEL without one. {error}") from None
            logger.warning("%s is deployed as it is, with any script that it has. %s", files, error)
            return False

    def _script_alone(self, place: ScriptPlace) -> source.LocalModel | None:
        """A folder whose code/ is the folder of --code."""
        if not (code := self.options.code):
            return None
        if not Path(code, place.file_name).expanduser().is_file():
            raise AwsError(f"--code is {code!r}, but must be the folder that holds {place.file_name}.")
        folder = Path(tempfile.mkdtemp(prefix="script-", dir=self.version.scratch))
        (folder / "code").symlink_to(Path(code).expanduser().absolute())
        return source.fetch(str(folder), Settings(program=place.file_name, code=code), self.version.scratch)

    def _check_many_in_s3(self, prefix: str, *, needs_new_key: bool) -> None:
        with suppress(CallError):  # only the role must be able to read it
            config = s3_object(f"{prefix}config.json")
            if prefix.endswith(".tar.gz/") or self.version.account.find("s3", "head_object", **config):
                raise _not_many(self.model or prefix)
        drops_code = self.drops_code and not self.model
        changes = {"--code": self.options.code, "--unset code": drops_code, "Another KMS key": needs_new_key}
        for flag in filter(changes.get, changes):
            raise AwsError(f"{flag} cannot change the models under {prefix}. Give a local folder of models as MODEL.")


def uri_in(container: Fields) -> str | None:
    """Where the files of one of SageMaker's containers are."""
    return container.get("ModelDataUrl") or container.get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri")


def is_multi_model(container: Fields) -> bool:
    return container.get("Mode") == "MultiModel"


def models_in(folder: Path) -> dict[str, Path]:
    """The folders and archives of a multi-model endpoint, by their names in S3."""
    models = [entry for entry in _entries(folder) if not contents.is_left_out(entry)]
    if all(model.name == "code" for model in models) or any((folder / mark).exists() for mark in source.MODEL_CONFIGS):
        raise _not_many(folder)
    named: dict[str, Path] = {}
    for model in models:
        name = model.name.removesuffix(".tar.gz") + ".tar.gz"
        if (first := named.setdefault(name, model)) != model:
            raise AwsError(f"{folder} has both {first.name} and {model.name}, but only one can be {name}. Rename one.")
    return named


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in sorted(folder.glob("*")) if entry.is_dir() or entry.name.endswith(".tar.gz")]


def _not_many(model: object) -> AwsError:
    return AwsError(
        f"For a multi-model endpoint, {model} must hold a folder or a .tar.gz for each model. To serve one model, "
        "leave out --multi-model and, in an update, add --unset multi-model."
    )
