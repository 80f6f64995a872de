"""Which files of a model's folder may leave the machine: the one rule for `package`, `optimize` and uploads."""

import logging
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.models.adapter import BASE, Adapter
from sagemaker_hf_inference.models.selection import Selection

logger = logging.getLogger(__name__)

_JUNK_NAMES = {".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini", "__pycache__", ".ipynb_checkpoints"}
# Tools keep credentials in these too, such as a remote's URL in .git and the Hub's token in .cache.
_TOOL_FOLDERS = {".git", ".hg", ".svn", ".cache", ".venv", ".idea", ".vscode", ".terraform"}
_CREDENTIAL_FOLDERS = ".aws .azure .docker .gcloud .gnupg .gsutil .huggingface .kaggle .kube .oci .secrets .ssh"
_CREDENTIAL_FILES = (
    ".env .env[._-]* *.env .envrc .netrc _netrc .git-credentials .gitconfig .config .pypirc .pip pip.conf .npmrc "
    ".yarnrc* .condarc .boto .s3cfg .passwd-s3fs .dockercfg .pgpass .my.cnf .htpasswd .vault-token .databrickscfg "
    ".*_history *.tfstate *.tfstate.backup *.p12 *.pfx *.jks *.ppk id_rsa id_dsa id_ecdsa id_ed25519"
)
_KEY_ENDINGS = ("", ".pem", ".key", ".json")  # the last for a cloud account's key
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----")
_MAX_KEY_FILE_BYTES = 2**15
_NAMES_SHOWN = 20


def is_left_out(path: Path) -> bool:
    return is_junk(path.name) or _is_credential(path)


def is_junk(name: str) -> bool:
    """Whether an operating system or a tool left this file, rather than the user."""
    return name in _JUNK_NAMES or name in _TOOL_FOLDERS or name.startswith("._")


def _is_credential(path: Path) -> bool:
    """Whether a file or folder holds secrets, by its name, by where it is a link to, or as a private key."""
    target = path.resolve()
    folders = _CREDENTIAL_FOLDERS.split()
    patterns = [*folders, *_CREDENTIAL_FILES.split()]
    if any(fnmatchcase(name.lower(), pattern) for name in {path.name, target.name} for pattern in patterns):
        return True
    if path.is_symlink() and not set(folders).isdisjoint(target.parts):
        return True
    if path.suffix not in _KEY_ENDINGS:
        return False
    try:
        is_small = path.is_file() and path.stat().st_size <= _MAX_KEY_FILE_BYTES
        return is_small and bool(_PRIVATE_KEY.search(path.read_bytes()))
    except (FileNotFoundError, PermissionError):  # neither can be shipped, and a lock file may go at any moment
        return False


def files_to_ship(
    folder: Path, script: str | None, is_output: Callable[[Path], bool], selection: Selection | None = None
) -> dict[str, Path]:
    """The model's files by their names in an archive, with a warning for what is left out.

    A script from elsewhere brings its own folder, in the place of code/. An adapter brings its
    base, if that is a folder elsewhere on this machine.
    """

    def is_taken(path: Path) -> bool:
        return is_output(path) or path.resolve() == folder.resolve()

    left_out: list[Path] = []
    files = dict(_files_in(folder, "", (), is_output, left_out))
    if script and Path(script).parent.resolve() == folder.resolve():
        files.pop(f"code/{Path(script).name}", None)  # which would be served in its place
    elif script and not _is_found_in(folder, Path(script)):
        if not Path(script).is_relative_to(folder / "code"):
            files = {name: path for name, path in files.items() if not name.startswith("code/")}
        # The model may lie inside the script's folder, and goes in once.
        files |= _files_in(Path(script).parent, "code/", (), is_taken, left_out)
    files = (selection or Selection()).apply(files)
    if (adapter := Adapter.of(folder)) and (base := adapter.local_base()) and not base.is_relative_to(folder.resolve()):
        logger.warning("The adapter's base, %s, goes in too, as %s/", base, BASE)
        # The adapter may lie inside its base's folder.
        own = dict(_files_in(base, "", (), is_taken, left_out))
        files |= {f"{BASE}/{name}": path for name, path in Selection().apply(own).items()}
    report_left_out(left_out, folder)
    return files


def _is_found_in(folder: Path, script: Path) -> bool:
    """Whether a container finds the script where it lies: in code/, or by the path in SAGEMAKER_PROGRAM."""
    is_in_code = script.parent.resolve() == (folder / "code").resolve()
    return is_in_code or (script.is_relative_to(folder) and script.name != "inference.py")


def report_left_out(paths: list[Path], folder: Path) -> None:
    """Warn of each credential, and of junk once for each name."""
    credentials = [path for path in sorted(paths) if not is_junk(path.name)]
    if names := [str(path.relative_to(folder) if path.is_relative_to(folder) else path) for path in credentials]:
        logger.warning(
            "Left out, as they may hold secrets: %s. Give the endpoint what it needs by its role or by --env",
            ", ".join(names),
        )
    if junk := sorted({path.name for path in paths if is_junk(path.name)}):
        logger.warning("Left out, as no part of a model: %s", ", ".join(junk[:_NAMES_SHOWN]))


def _files_in(
    folder: Path, prefix: str, above: tuple[Path, ...], is_output: Callable[[Path], bool], left_out: list[Path]
) -> Iterator[tuple[str, Path]]:
    if folder.resolve() in above:
        raise StartupError(f"{folder} is a link to a folder that holds it. Remove the link.")
    for path in folder.iterdir():
        if is_output(path):
            continue
        if is_left_out(path):
            left_out.append(path)
        elif path.is_dir():
            yield from _files_in(path, f"{prefix}{path.name}/", (*above, folder.resolve()), is_output, left_out)
        elif path.is_file():
            yield prefix + path.name, path
        else:
            raise StartupError(f"{path} is a broken link, or no ordinary file. Mend it or remove it.")
