"""Look for a model's script and its requirements, without unpacking the model."""

import logging
import re
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.core.progress import announced
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import archive
from sagemaker_hf_inference.models.contents import ARCHIVE_NOTE, is_junk
from sagemaker_hf_inference.models.source import unwrap

logger = logging.getLogger(__name__)

VARIABLES = ("SAGEMAKER_PROGRAM", "SAGEMAKER_SUBMIT_DIRECTORY", "SAGEMAKER_HF_CODE")

_USUAL_FOLDERS = {".", "code"}
_MAX_ARCHIVE_BYTES, _MAX_FILE_BYTES = 2**28, 2**20  # that are read in search of requirements
_REQUIREMENTS = re.compile(r"(\./)?([^/]+/)?code/requirements\.txt")


class ScriptPlace:
    """Where a container with these variables looks for its script."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        settings = Settings.read({name: variables.get(name, "") for name in (*VARIABLES, "SAGEMAKER_BASE_DIR")})
        self.file_name = settings.script_name
        model = PurePosixPath(settings.base_dir, "model")
        names = [one for one in (settings.code, settings.submit_directory) if one and not one.startswith("s3://")]
        named = [PurePosixPath(name.removeprefix("file://")) for name in names]
        folders = {str(one.relative_to(model) if one.is_relative_to(model) else one) for one in named}
        outside = {folder for folder in folders if folder.startswith("/")}
        self.is_usual = folders <= _USUAL_FOLDERS
        self.is_outside_the_model = bool(outside)  # such as in the image
        # The files of a model that would be taken for the script. A manifest names a handler.
        self.paths = {str(PurePosixPath(folder, self.file_name)) for folder in (folders - outside) | _USUAL_FOLDERS}
        self.paths.add("MAR-INF/MANIFEST.json")

    def is_filled_in(self, account: Account, model: str) -> bool:
        """Whether a folder, an archive or an s3:// URI holds the script. Raises CallError if S3 cannot be read."""
        path = Path(model).expanduser()
        if not (model.startswith("s3://") or path.is_file()):
            settings = Settings(program=self.file_name)
            return path.is_dir() and any((unwrap(path, settings) / name).is_file() for name in self.paths)
        with announced(f"Looking for a script in {model}"):
            return self._is_among(self._names_in(account, model))

    def _is_among(self, names: Iterable[str]) -> bool:
        files = []
        for path in map(PurePosixPath, names):
            if str(path) in self.paths:
                return True
            if not any(map(is_junk, path.parts)):
                files.append(path.parts)
        # As the server does, step into a folder that wraps all the rest.
        while len({parts[:1] for parts in files}) == 1 and all(one[1:] for one in files) and files[0][0] != "code":
            files = [parts[1:] for parts in files]
            if not self.paths.isdisjoint(map("/".join, files)):
                return True
        return False

    def _names_in(self, account: Account, model: str) -> Iterator[str]:
        """A model's files. Our archives start with their note and are sorted, so reading those can stop early."""
        if model.startswith("s3://") and model.endswith("/"):
            yield from (uri.removeprefix(model) for uri, _ in account.objects(model) if not uri.endswith("/"))
            return
        is_sorted, last = False, max(self.paths)
        for number, (member, _) in enumerate(_members(account, model)):
            if is_sorted and member.name > last:
                return
            is_sorted |= number == 0 and member.name == ARCHIVE_NOTE
            if not member.isdir():
                yield member.name


def requirements_in(account: Account, model: str) -> bytes:
    """Those of an s3:// prefix, or of an archive if they come before the bulk of its weights."""
    if model.endswith("/"):
        with account.open(f"{model}code/requirements.txt") as stream:
            return stream.read(_MAX_FILE_BYTES)
    for member, requirements in _members(account, model):
        if requirements is not None or member.offset_data + member.size > _MAX_ARCHIVE_BYTES:
            return requirements or b""
    return b""


def _members(account: Account, model: str) -> Iterator[tuple[tarfile.TarInfo, bytes | None]]:
    """The entries of an archive, here or in S3, each with its text if it is the script's requirements."""
    try:
        opened = account.open(model) if model.startswith("s3://") else Path(model).expanduser().open("rb")
        with opened as stream, tarfile.open(fileobj=stream, mode="r|*") as tar:
            for member in tar:
                file = tar.extractfile(member) if member.isfile() and _REQUIREMENTS.fullmatch(member.name) else None
                yield member, file.read(_MAX_FILE_BYTES) if file else None
    except (tarfile.TarError, *archive.DAMAGE) as error:
        logger.warning("Could not see what %s holds: %s", model, error)
