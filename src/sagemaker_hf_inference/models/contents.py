"""Which files of a model's folder may leave the machine: the one rule for `package`, `optimize` and uploads."""

import gzip
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.logs import listed
from sagemaker_hf_inference.models.adapter import BASE, Adapter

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
    folder: Path, script: str | None, is_output: Callable[[Path], bool], selection: "Selection | None" = None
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


ARCHIVE_NOTE = "sagemaker-hf-archive.json"
OPTIMIZED_NOTE = "sagemaker-hf.json"


def is_packaged(path: Path) -> bool:
    """Whether a file is an archive from `package`, whose first member is its note. A tar starts with that name."""
    if not path.is_file():
        return False
    start = ARCHIVE_NOTE.encode() + b"\0"
    try:
        with gzip.open(path) as file:
            return file.read(len(start)) == start
    except (OSError, EOFError, zlib.error):
        return False


def optimized_copies(names: set[str]) -> list[str]:
    """Among a model's files, the folders from `optimize` that copy it. One with another model is a part of it."""
    own = {name for name in names if name.endswith((".json", ".py")) and name != OPTIMIZED_NOTE}
    folders = [name.removesuffix(OPTIMIZED_NOTE) for name in sorted(names) if name.endswith(f"/{OPTIMIZED_NOTE}")]
    return [folder for folder in folders if any(folder + name in names for name in own)]


logger = logging.getLogger(__name__)

_FINAL_WEIGHTS = ("*model*.safetensors", "*pytorch_model*.bin", "adapter_model.bin", "tf_model*", "model_index.json")
_CHECKPOINT = re.compile(r"(tmp-)?checkpoint-\d+|last-checkpoint|checkpoints|global_step\d+")
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler)(_\d+)?\.(pt|bin)|rng_state(_\d+)?\.pth|random_states_\d+\.pkl|.*_optim_states\.pt"
    r"|events\.out\.tfevents\..*"
)
_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Selection:
    exclude: Sequence[str] = ()
    include: Sequence[str] = ()

    def apply(self, files: dict[str, Path]) -> dict[str, Path]:
        """The files to keep. Those given and those returned are by their names in an archive."""
        for pattern in self.include:
            if not any(_matches(name, pattern) for name in files):
                raise StartupError(f"--include {pattern} matches no file. Secrets and tools' folders never go in.")
        for pattern in self.exclude:
            if not any(_matches(name, pattern) for name in files):
                logger.warning("--exclude %s matches no file", pattern)
        optional = [name for name in files if not any(_matches(name, pattern) for pattern in self.include)]
        excluded = {name for name in optional if any(_matches(name, pattern) for pattern in self.exclude)}
        for find, reason in [(_earlier_outputs, "an earlier run wrote them"), (_leftovers, "only training needs them")]:
            if found := find([name for name in optional if name not in excluded], files):
                logger.warning(
                    "Left out, as %s (%.1f MB): %s. `package --include NAME` keeps one",
                    reason,
                    sum(files[name].stat().st_size for name in found) / 1e6,
                    listed(sorted(set(found.values())), _NAMES_SHOWN),
                )
                excluded |= found.keys()
        return {name: path for name, path in files.items() if name not in excluded}


def is_checkpoint(folder_name: str) -> bool:
    return bool(_CHECKPOINT.fullmatch(folder_name))


def is_training_state(name: str) -> bool:
    """Whether a file is only for going on with training."""
    return bool(_TRAINING_STATE.fullmatch(name))


def _earlier_outputs(names: list[str], files: dict[str, Path]) -> dict[str, str]:
    """Those that `package` or `optimize` wrote into the folder, each with the name to report it by."""
    found = {name: name for name in names if is_packaged(files[name])}
    for folder in optimized_copies(set(files)):
        found |= {name: folder for name in names if name.startswith(folder) and folder != f"{BASE}/"}
    code = _code_in({name: path for name, path in files.items() if name not in found}) if found else b""

    def is_loaded(output: str) -> bool:
        last = PurePosixPath(output).name  # any script may speak of a model.tar.gz
        return last != "model.tar.gz" and bool(re.search(rb"""["'/]%s["'/]""" % re.escape(os.fsencode(last)), code))

    kept = set(filter(is_loaded, set(found.values())))
    return {name: output for name, output in found.items() if output not in kept}


def _code_in(files: dict[str, Path]) -> bytes:
    return b"".join(path.read_bytes() for name, path in files.items() if name.endswith(".py") and path.is_file())


def _leftovers(names: list[str], files: dict[str, Path]) -> dict[str, str]:
    """Those that training left beside a final model, each with the name to report it by."""
    if not any("/" not in name and _matches(name, pattern) for name in files for pattern in _FINAL_WEIGHTS):
        return {}
    code, found = _code_in(files), {}
    for name in names:
        first, _, below = name.partition("/")
        if below and is_checkpoint(first):
            if not _is_named_in(code, first):
                found[name] = f"{first}/"
        elif is_training_state(last := PurePosixPath(name).name) and last.encode() not in code:
            found[name] = f"{first}/" if first == "runs" else name
    return found


def _is_named_in(code: bytes, checkpoint: str) -> bool:
    """Whether a script may load from this folder, by its name or by a pattern."""
    stem = re.escape(checkpoint.rstrip("0123456789"))
    return bool(re.search(rf"""["'/]({re.escape(checkpoint)}["'/]|{stem}["'*{{%])""".encode(), code))


def _matches(name: str, pattern: str) -> bool:
    """Whether a pattern is for this file or a folder above it. One without a slash is for a name at any depth."""
    path, pattern = PurePosixPath(name), pattern.removeprefix("./").rstrip("/")
    candidates = map(str, (path, *path.parents[:-1])) if "/" in pattern else path.parts
    return any(fnmatchcase(one, pattern) for one in candidates)
