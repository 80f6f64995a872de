"""Which files of a model's folder may leave the machine: the one rule for `package`, `optimize` and uploads."""

import fnmatch
import gzip
import logging
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.logs import listed
from sagemaker_hf_inference.models.adapter import BASE, Adapter

logger = logging.getLogger(__name__)

Files = dict[str, Path]  # by their names in an archive

# By these notes, a later run knows what `package` and `optimize` have written.
ARCHIVE_NOTE = "sagemaker-hf-archive.json"
OPTIMIZED_NOTE = "sagemaker-hf.json"
ENGINES = "sagemaker-hf-engines"  # the folder in which `optimize` stores what it has compiled

CHECKPOINT = re.compile(r"(tmp-)?checkpoint-\d+|last-checkpoint|checkpoints|global_step\d+")
TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler)(_\d+)?\.(pt|bin)|rng_state(_\d+)?\.pth|random_states_\d+\.pkl|.*_optim_states\.pt"
    r"|events\.out\.tfevents\..*"
)
_FINAL_WEIGHTS = ("*model*.safetensors", "*pytorch_model*.bin", "adapter_model.bin", "tf_model*", "model_index.json")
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


@dataclass(frozen=True)
class Selection:
    """The patterns of --exclude and --include."""

    exclude: Sequence[str] = ()
    include: Sequence[str] = ()

    def apply(self, files: Files) -> Files:
        """The files less those that are excluded, or that training or an earlier run left, unless they are included."""
        for pattern in self.include:
            if not _matching(files, [pattern]):
                raise StartupError(f"--include {pattern} matches no file. Secrets and tools' folders never go in.")
        for pattern in self.exclude:
            if not _matching(files, [pattern]):
                logger.warning("--exclude %s matches no file", pattern)
        included = _matching(files, self.include)
        excluded = _matching(files, self.exclude) - included
        for find, reason in [(_earlier_outputs, "an earlier run wrote them"), (_leftovers, "only training needs them")]:
            if found := {name: shown for name, shown in find(files) if name not in included and name not in excluded}:
                size, names = sum(files[name].stat().st_size for name in found) / 1e6, sorted(set(found.values()))
                advice = "`package --include NAME` keeps one"
                logger.warning("Left out, as %s (%.1f MB): %s. %s", reason, size, listed(names, 8), advice)
                excluded |= found.keys()
        return {name: path for name, path in files.items() if name not in excluded}


def files_to_ship(folder: Path, script: str | None, without: list[Path], selection: Selection | None = None) -> Files:
    """The model's files, with a warning for what is left out.

    A script from elsewhere brings its own folder, in the place of code/. An adapter brings its base, if that is a
    folder elsewhere on this machine.
    """
    # The model may lie in either of those folders, and goes in once.
    skipped = {path.resolve() for path in (folder, folder / ARCHIVE_NOTE, *without)}
    left_out: list[Path] = []

    def files_in(place: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[tuple[str, Path]]:
        above = (*above, place.resolve())
        for path in place.iterdir():
            if is_left_out(path):
                left_out.append(path)
            elif path.resolve() in above:
                raise StartupError(f"{path} is a link to a folder that holds it. Remove the link.")
            elif path.resolve() in skipped:
                continue
            elif path.is_dir():
                yield from files_in(path, f"{prefix}{path.name}/", above)
            elif path.is_file():
                yield prefix + path.name, path
            else:
                raise StartupError(f"{path} is a broken link, or no ordinary file. Mend it or remove it.")

    files = dict(files_in(folder))
    if script and Path(script).parent.resolve() == folder.resolve():
        files.pop(f"code/{Path(script).name}", None)  # which would be served in its place
    elif script and not _is_found_in(folder, Path(script)):
        if not Path(script).is_relative_to(folder / "code"):
            files = {name: path for name, path in files.items() if not name.startswith("code/")}
        files |= files_in(Path(script).parent, "code/")
    files = (selection or Selection()).apply(files)
    if (adapter := Adapter.of(folder)) and (base := adapter.local_base()) and not base.is_relative_to(folder.resolve()):
        logger.warning("The adapter's base, %s, goes in too, as %s/", base, BASE)
        files |= {f"{BASE}/{name}": path for name, path in Selection().apply(dict(files_in(base))).items()}
    report_left_out(left_out, folder)
    return files


def _is_found_in(folder: Path, script: Path) -> bool:
    """Whether a container finds the script where it lies: in code/, or by the path in SAGEMAKER_PROGRAM."""
    is_in_code = script.parent.resolve() == (folder / "code").resolve()
    return is_in_code or (script.is_relative_to(folder) and script.name != "inference.py")


def report_left_out(paths: list[Path], folder: Path) -> None:
    """Warn of each credential, and of junk once for each name."""
    if secrets := ", ".join(str(path).removeprefix(f"{folder}/") for path in sorted(paths) if not is_junk(path.name)):
        advice = "Give the endpoint what it needs by its role or by --env"
        logger.warning("Left out, as they may hold secrets: %s. %s", secrets, advice)
    if junk := sorted({path.name for path in paths if is_junk(path.name)}):
        logger.warning("Left out, as no part of a model: %s", listed(junk, 20))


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
    if any(fnmatch.filter([path.name.lower(), target.name.lower()], pattern) for pattern in patterns):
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


def is_packaged(path: Path) -> bool:
    """Whether a file is an archive from `package`, whose first member is its note. A tar starts with that name."""
    start = ARCHIVE_NOTE.encode() + b"\0"
    if path.is_file():
        with suppress(OSError, EOFError, zlib.error), gzip.open(path) as file:
            return file.read(len(start)) == start
    return False


def _earlier_outputs(files: Files) -> Iterator[tuple[str, str]]:
    """The files that `package` or `optimize` wrote into the folder, each with the name to report it by."""
    found = {name: name for name, path in files.items() if is_packaged(path)}
    own = [name for name in files if name.endswith((".json", ".py")) and name != OPTIMIZED_NOTE]
    for folder in sorted(name.removesuffix(OPTIMIZED_NOTE) for name in files if name.endswith(f"/{OPTIMIZED_NOTE}")):
        if folder != f"{BASE}/" and any(folder + name in files for name in own):  # else it is a part of the model
            found |= {name: folder for name in files if name.startswith(folder)}
    code = _code_in(path for name, path in files.items() if name not in found) if found else ""
    for name, shown in found.items():
        last = PurePosixPath(shown).name  # any script may speak of a model.tar.gz
        if last == "model.tar.gz" or not re.search(rf"""["'/]{re.escape(last)}["'/]""", code):
            yield name, shown


def _leftovers(files: Files) -> Iterator[tuple[str, str]]:
    """The files that training left beside a final model, each with the name to report it by."""
    if not _matching([name for name in files if "/" not in name], _FINAL_WEIGHTS):
        return
    code = _code_in(files.values())
    for name in files:
        first, _, below = name.partition("/")
        if below and CHECKPOINT.fullmatch(first):
            stem = re.escape(first.rstrip("0123456789"))  # a script may load it by its name or by a pattern
            if not re.search(rf"""["'/]({re.escape(first)}["'/]|{stem}["'*{{%])""", code):
                yield name, f"{first}/"
        elif TRAINING_STATE.fullmatch(last := PurePosixPath(name).name) and last not in code:
            yield name, f"{first}/" if first == "runs" else name


def _code_in(paths: Iterable[Path]) -> str:
    return "".join(os.fsdecode(path.read_bytes()) for path in paths if path.suffix == ".py")


def _matching(names: Iterable[str], patterns: Sequence[str]) -> set[str]:
    """The files that a pattern is for, or a folder above them. One without a slash is for a name at any depth."""
    found = set()
    for pattern in (pattern.removeprefix("./").rstrip("/") for pattern in patterns):
        for path in map(PurePosixPath, names):
            if fnmatch.filter(map(str, (path, *path.parents[:-1])) if "/" in pattern else path.parts, pattern):
                found.add(str(path))
    return found
