"""Turn what the user named as the model into a local folder, with the script that goes with it."""

import logging
import os
import re
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from sagemaker_hf_inference.core.disk import walk
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import AdapterSource
from sagemaker_hf_inference.core.progress import progress_bar
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import archive
from sagemaker_hf_inference.models.adapter import BASE, CONFIG, Adapter
from sagemaker_hf_inference.models.contents import ARCHIVE_NOTE, is_junk, is_left_out, is_packaged
from sagemaker_hf_inference.models.files import newest_saved_model, read_note

logger = logging.getLogger(__name__)

MODEL_CONFIGS = ("config.json", "model_index.json", "modules.json", CONFIG)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_IN_HUB_CACHE = re.compile(r"models--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})[/\\]?$")
_ARCHIVE_ENDINGS = (".tar.gz", ".tgz", ".tar", ".mar", ".zip")


@dataclass(frozen=True)
class LocalModel:
    folder: str
    script: str | None = None
    requirements: str | None = None
    packages: str | None = None  # where those were installed
    version: str = "1"
    commit: str | None = None  # of a Hub model
    sources: dict[str, bytes] = field(default_factory=dict, repr=False)  # Python files by path, as they once were
    adapters: dict[str, AdapterSource] = field(default_factory=dict, repr=False)

    @property
    def is_from_hub(self) -> bool:
        return self.commit is not None


def fetch(source: str, settings: Settings, scratch: Path) -> LocalModel:
    """Make `source` local. Archives are unpacked under `scratch`; the user's own files are only read."""
    if folder := as_folder(source, settings, scratch):
        if settings.revision:
            logger.warning("The revision %r is ignored, as %s is no Hub id", settings.revision, source)
        read_note(folder / ARCHIVE_NOTE)  # which refuses a later format
        return _from_mar(folder, settings) or _with_script(folder, find_script(folder, settings))
    return _from_hub(require_hub_id(source), settings)


def as_folder(source: str, settings: Settings, scratch: Path) -> Path | None:
    """The folder that a path, an archive or an s3:// URI stands for. None leaves a Hub id."""
    path = Path(source).expanduser()
    if source.startswith("s3://"):
        path = download_from_s3(source, Path(tempfile.mkdtemp(prefix="download-", dir=scratch)))
    if path.is_file():
        path = archive.unpack(path, Path(tempfile.mkdtemp(prefix="model-", dir=scratch)))
    return unwrap(path.resolve(), settings) if path.is_dir() else None


def hub_id_in(name: str) -> str | None:
    """The Hub id of a model that was loaded by this name, as far as that shows."""
    if cached := _IN_HUB_CACHE.search(name):
        return cached[1].replace("--", "/")
    return name if is_hub_id(name) and not os.path.exists(name) else None


def fetch_base(adapter: Adapter, settings: Settings) -> Path:
    """The folder of the model that an adapter goes on, from this machine or else from the Hub."""
    from sagemaker_hf_inference.models import hub

    name, revision = adapter.base_name, adapter.config.get("revision")
    if cached := _IN_HUB_CACHE.search(name):
        name, revision = cached[1].replace("--", "/"), cached[2]
    try:
        return adapter.local_base() or hub.download(require_hub_id(name), replace(settings, revision=revision))
    except StartupError as error:
        reason = str(error).replace("HF_MODEL_REVISION", f'"revision" in {CONFIG}')  # the variable is the adapter's
        raise StartupError(
            f"{adapter.folder} holds an adapter for {adapter.base_name or 'a model that it does not name'}. {reason}\n"
            f"Save that model in {adapter.folder / BASE}, or correct base_model_name_or_path in {CONFIG}.",
            error.status,
        ) from None


def require_outside(output: Path, source: str, model: LocalModel) -> None:
    """Refuse an output that is a file of the model, of its script or of its base, by any path or link."""
    adapter = Adapter.of(Path(model.folder))
    folders = [source, model.folder, model.script and os.path.dirname(model.script), adapter and adapter.local_base()]
    for folder in [Path(one).expanduser() for one in folders if one and output.is_file()]:
        files = filter(os.path.isfile, walk([folder], lambda entry: not is_junk(entry.name)))
        if output.resolve().is_relative_to(folder.resolve()) or any(map(output.samefile, files)):
            raise StartupError(
                f"The output would be written over {output}, one of the model's files in {folder}. "
                "Name another in --output, or remove that file first."
            )


def is_hub_id(source: str) -> bool:
    return bool(_HUB_ID.fullmatch(source)) and not source.endswith(_ARCHIVE_ENDINGS)


def require_hub_id(source: str) -> str:
    if not is_hub_id(source):
        raise StartupError(
            f"There is no folder or archive at {source}. Give a model folder, a model.tar.gz or a Hub id.", 404
        )
    return source


def _from_hub(model_id: str, settings: Settings) -> LocalModel:
    from sagemaker_hf_inference.models import hub  # huggingface_hub takes a while to import

    folder, mounted = hub.download(model_id, settings), Path(settings.base_dir, "model")
    script = find_script(folder, settings, mounted)
    if script and not script.is_relative_to(folder):
        folder = hub.download(model_id, settings, for_script=True)
    model = replace(_with_script(folder, script), commit=folder.name)
    code = Path(model.script or model.requirements or "")
    if code.is_relative_to(folder) and not settings.trust_remote_code:
        raise StartupError(
            f"{model_id} comes with {code.relative_to(folder)}, which would run code on this machine. "
            "Read it, then set HF_TRUST_REMOTE_CODE=true to allow that, or give a script of your own with --code."
        )
    return model


def _from_mar(folder: Path, settings: Settings) -> LocalModel | None:
    if not (facts := archive.mar_model(folder)):
        return None
    script = archive.mar_file(folder, facts.get("handler")) or find_script(folder, settings)
    model = replace(_with_script(folder, script), version=facts.get("modelVersion", "1.0"))
    requirements = archive.mar_file(folder, facts.get("requirementsFile"))
    return replace(model, requirements=str(requirements)) if requirements else model


def _with_script(folder: Path, script: Path | None) -> LocalModel:
    requirements = (script.parent if script else folder) / "requirements.txt"
    if not script or (script.parent == folder and not requirements.is_file()):
        requirements = folder / "code/requirements.txt"
    newest = newest_saved_model(folder)
    version = str(int(newest.name)) if newest and newest.name.isdecimal() else "1"
    listed = str(requirements) if requirements.is_file() else None
    return LocalModel(str(folder), str(script) if script else None, listed, version=version)


def unwrap(folder: Path, settings: Settings) -> Path:
    """Step into the one folder that `tar czf model.tar.gz my-model/` wraps around a model."""
    entries = [entry for entry in folder.iterdir() if not is_left_out(entry) and not is_packaged(entry)]
    if len(entries) != 1 or not entries[0].is_dir() or entries[0].name == "code":
        return folder
    # A lone folder with no sign of a model, such as `weights/`, is a layout that some load_fn expects.
    inner = unwrap(entries[0], settings)
    if any((inner / name).exists() for name in (*MODEL_CONFIGS, "code", "MAR-INF", settings.script_name)):
        logger.info("The model is wrapped in the folder %s; serving from there", entries[0].name)
        return inner
    return folder


def find_script(folder: Path, settings: Settings, mounted: Path | None = None) -> Path | None:
    """Find the user's script. `mounted` is SageMaker's model folder, which can hold the script for a Hub model."""
    name = settings.script_name
    places = [folder / "code", folder]
    if mounted and settings.model_id:
        places = [mounted / "code", mounted, *places]
    if settings.submit_directory and not settings.submit_directory.startswith("s3://"):
        places.append(Path(settings.submit_directory.removeprefix("file://")))
    if settings.code:
        code = Path(settings.code).expanduser()
        if not code.is_dir():
            raise StartupError(f"--code is {settings.code!r}, but must be the folder that holds {name}.")
        places.insert(0, code)
    for place in places:
        if (place / name).is_file():
            return (place / name).absolute()
    if name != Settings.program or settings.code:
        raise StartupError(
            f"The script {name} is in none of these folders: {', '.join(map(str, places))}. "
            "Put it in the first, or correct SAGEMAKER_PROGRAM."
        )
    if others := sorted(path.name for path in folder.glob("code/*.py")):
        logger.warning("code/ has %s but no %s. To use one, name it in SAGEMAKER_PROGRAM", ", ".join(others), name)
    return None


def split_s3_uri(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def download_from_s3(uri: str, target: Path) -> Path:
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, key = split_s3_uri(uri)
    try:
        client = boto3.client("s3")
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key)
        objects = {entry["Key"]: entry for page in pages for entry in page.get("Contents", [])}
        is_file = key in objects and not key.endswith("/")
        prefix = key.rstrip("/") + "/" if key else ""
        below = {name: name.removeprefix(prefix) for name in objects if name.startswith(prefix) and name[-1] != "/"}
        places = {key: "model.tar.gz"} if is_file else below
        if not places:
            raise StartupError(f"There is nothing at {uri}. Give a model.tar.gz, or a model folder's prefix.", 404)
        with progress_bar(f"Downloading {uri}", sum(objects[name]["Size"] for name in places)) as advance:
            for name, place in places.items():
                if archive.leads_outside(place):
                    raise StartupError(f"{uri} is refused: the key {name!r} would lead outside the model's folder.")
                (target / place).parent.mkdir(parents=True, exist_ok=True)
                client.download_file(bucket, name, str(target / place), Callback=advance)
                stored_at = objects[name]["LastModified"].timestamp()  # by this, `transform --resume` knows the model
                os.utime(target / place, (stored_at, stored_at))
    except (BotoCoreError, ClientError) as error:
        raise StartupError(f"{uri} cannot be read: {error}. Check the URI and your AWS credentials.") from None
    except OSError as error:
        raise StartupError(f"{uri} cannot be stored: {error}. Make room in TMPDIR.", 507) from None
    return target / "model.tar.gz" if is_file else target
