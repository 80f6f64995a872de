"""Install a script's requirements.txt into a folder of its own, which needs no root and changes no other model."""

import logging
import os
import re
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.progress import announced
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.source import LocalModel

logger = logging.getLogger(__name__)

_PIP_INSTALL = ("-m", "pip", "install", "--no-input", "--disable-pip-version-check")
_ARN = re.compile(r"arn:[^:]+:codeartifact:([^:]+):([^:]+):repository/([^/]+)/([^/]+)")
_WEIGHTS = shutil.ignore_patterns("*.safetensors", "*.bin", "*.h5", "*.onnx", "*.pt", "*.pth", ".git", ".venv")
_PASSWORD = re.compile(r"(://[^/:@\s]*:)[^@\s]+@")
_TORCH_CONFLICT = re.compile(r"requested \(constraint\) torch\b")
_PIP_STEP = re.compile(
    r"^\s*(Collecting \w[\w.-]*|Building wheel for \w[\w.-]*|Installing collected packages: [\w., -]+)", re.MULTILINE
)
_REASON_LINES = 20

Watch = Callable[[int], AbstractContextManager[object]]  # is told of pip's process group while that runs


def with_packages(model: LocalModel, settings: Settings, scratch: Path, watch: Watch = nullcontext) -> LocalModel:
    """The model with its requirements installed. A package that the server has is used if it fits."""
    if model.requirements is None:
        return model
    file, root = Path(model.requirements), Path(tempfile.mkdtemp(prefix="packages-", dir=scratch))
    venv.create(root, symlinks=True, with_pip=find_spec("pip") is None)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(root)}))
    # Through this pip sees our packages, yet will not remove them, as they lie outside its environment.
    ours = packages / "server.pth"
    ours.write_text("".join(f"{path}\n" for path in sys.path if path.endswith(("site-packages", "dist-packages"))))
    # pip builds a local package where it lies, and the model's folder is never written to.
    copy = shutil.copytree(file.parent, root / "code", ignore=_WEIGHTS, copy_function=shutil.copyfile)
    for folder in (copy, *filter(Path.is_dir, copy.rglob("*"))):
        folder.chmod(0o700)
    # Left free, pip takes the newest torchvision for timm, and with that gigabytes of another torch.
    torch = next(iter(metadata.distributions(name="torch")), None)
    (pins := root / "constraints.txt").write_text(f"torch=={torch.version}" if torch else "")
    status, output = _run_pip(file, root, ["--constraint", str(pins)], settings, watch)
    if status and _TORCH_CONFLICT.search(output):
        logger.warning("%s needs another torch than the installed one, so that is downloaded at every start", file)
        status, output = _run_pip(file, root, [], settings, watch)
    lines = output.strip().splitlines() or ["there was nothing to install"]
    if status:
        raise StartupError("\n".join([f"{file} cannot be installed. Correct it; pip says:", *lines[-_REASON_LINES:]]))
    logger.info("pip: %s", lines[-1])
    ours.unlink()
    return replace(model, packages=str(packages))


def _run_pip(file: Path, root: Path, flags: list[str], settings: Settings, watch: Watch) -> tuple[int, str]:
    """pip's exit status, and its output with passwords masked."""
    environ, token, log = {**os.environ, "TMPDIR": str(root), "PIP_USER": "0"}, "", root / "pip.log"
    if settings.repository_arn:
        environ["PIP_INDEX_URL"], token = _code_artifact(settings.repository_arn)
    command, code = [f"{root}/bin/python", *_PIP_INSTALL, *flags, "--requirement", file.name], root / "code"
    with (
        log.open("wb") as out,
        subprocess.Popen(command, cwd=code, env=environ, stdout=out, stderr=out, start_new_session=True) as pip,
        watch(pip.pid),
        announced(f"Installing {file}", partial(_pip_status, log)),
    ):
        try:
            pip.wait(settings.load_timeout)
        except subprocess.TimeoutExpired:
            os.killpg(pip.pid, signal.SIGKILL)
            raise StartupError(
                f"{file} was not installed within {settings.load_timeout:g} s. "
                "See that the index can be reached, or raise SAGEMAKER_HF_LOAD_TIMEOUT.",
                504,
            ) from None
    output = log.read_text(errors="replace")
    return pip.returncode, _PASSWORD.sub(r"\1****@", output.replace(token, "****") if token else output)


def _pip_status(log: Path) -> str:
    """What pip is doing. Only packages' names are repeated, as a URL may hold a password."""
    steps = _PIP_STEP.findall(log.read_text(errors="replace"))
    return steps[-1].lower()[:200] if steps else ""


def activate(packages: str) -> None:
    """Put packages ahead of the server's own, so that a version which the script pins is the one that it gets."""
    sys.path.insert(0, packages)
    site.addsitedir(packages)


def _code_artifact(arn: str) -> tuple[str, str]:
    """The URL of the repository's index, and the token that is in it."""
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    if not (match := _ARN.fullmatch(arn)):
        form = "arn:aws:codeartifact:REGION:ACCOUNT:repository/DOMAIN/REPOSITORY"
        raise StartupError(f"CA_REPOSITORY_ARN is {arn!r}, but must be of the form {form}.")
    region, owner, domain, repository = match.groups()
    logging.getLogger("botocore").setLevel(logging.WARNING)  # at DEBUG it logs replies, and so the token
    try:
        client, where = boto3.client("codeartifact", region_name=region), {"domain": domain, "domainOwner": owner}
        token = client.get_authorization_token(**where)["authorizationToken"]
        endpoint = client.get_repository_endpoint(**where, repository=repository, format="pypi")["repositoryEndpoint"]
    except (BotoCoreError, ClientError) as error:
        raise StartupError(
            f"CodeArtifact did not let us in: {error}. The role needs codeartifact:GetAuthorizationToken, "
            "GetRepositoryEndpoint and ReadFromRepository, and sts:GetServiceBearerToken."
        ) from None
    return endpoint.replace("://", f"://aws:{quote(token, safe='')}@", 1).rstrip("/") + "/simple/", token
