"""What an image is made from: the installed package, one of its Dockerfiles, and that file's arguments."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path

from sagemaker_hf_inference.aws.instances import Instance
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.core.libraries import DISTRIBUTION, own_version

_PACKAGE = Path(__file__).parents[2]
# AWS's images with the Neuron SDK, by their names in its public registry.
_NEURON_BASES = {
    "neuronx": "neuron/pytorch-inference-neuronx:2.8.0-neuronx-py311-sdk2.26.1-ubuntu22.04",
    "neuron": "neuron/pytorch-inference-neuron:1.13.1-neuron-py310-sdk2.20.2-ubuntu20.04",
}
_INFERENTIA_1 = {"EXTRAS": "mms", "PINS": "/dev/null"}  # its Python is too old for our pins
_IMAGE_NAME = re.compile(r"\w[\w.:/@-]*", re.ASCII)


@dataclass(frozen=True)
class Recipe:
    kind: str  # as `kind_for` gives it
    base_image: str | None = None

    def __post_init__(self) -> None:
        if self.base_image is not None and not _IMAGE_NAME.fullmatch(self.base_image):
            raise AwsError(
                f"--base-image is {self.base_image!r}, but must be an image's name, as in REGISTRY/NAME:TAG."
            )
        if self.kind in _NEURON_BASES and not self.base_image:
            raise AwsError(
                "An image for Inferentia or Trainium is built on AWS's own, from ECR Public. "
                f"Add --base-image REGISTRY/{_NEURON_BASES[self.kind]}."
            )

    @property
    def is_arm(self) -> bool:
        return self.kind.endswith("-arm")

    @cached_property
    def tag(self) -> str:
        """The same wherever the same release is installed, and another as soon as any file or argument differs."""
        files = {name: hashlib.sha256(content).hexdigest() for name, content in _context().items()}
        digest = hashlib.sha256(json.dumps([self.command(""), files], sort_keys=True).encode()).hexdigest()
        return f"{self.kind}-{re.sub(r'[^0-9A-Za-z.]', '_', own_version())}-{digest[:12]}"

    def command(self, uri: str) -> list[str]:
        """What builds the image in the folder of `write`, with the one type of manifest that SageMaker accepts."""
        dockerfile = "neuronx" if self.kind in _NEURON_BASES else self.kind.removesuffix("-arm")
        arguments = {"BASE_IMAGE": self.base_image, **(_INFERENTIA_1 if self.kind == "neuron" else {})}
        return [
            *("docker", "buildx", "build", f"--platform=linux/{'arm64' if self.is_arm else 'amd64'}"),
            *("--provenance=false", "--output=type=docker,oci-mediatypes=false"),
            *(f"--build-arg={name}={value}" for name, value in arguments.items() if value),
            *(f"--file=docker/Dockerfile.{dockerfile}", f"--tag={uri}", "."),
        ]

    def write(self, folder: Path) -> None:
        """Write the build's context, which is laid out as a checkout is."""
        for name, content in _context().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def kind_for(instance: Instance, *, tensorflow: bool = False) -> str:
    """The kind of image that an instance type needs. A serverless endpoint's type is ""."""
    if tensorflow and instance.has_accelerator:
        raise AwsError(
            f"Our TensorFlow image is for a CPU, not {instance.type}. Choose another type, or give your own --image."
        )
    if instance.has_neuron:
        return "neuron" if instance.family == "inf1" else "neuronx"
    kind = "tensorflow" if tensorflow else "gpu" if instance.has_gpu else "cpu"
    return f"{kind}-arm" if instance.is_arm else kind


@cache
def _context() -> dict[str, bytes]:
    names = [file.relative_to(_PACKAGE) for file in _PACKAGE.rglob("*") if file.is_file()]
    own = [name for name in names if not any(part.startswith((".", "__pycache__", "docker")) for part in name.parts)]
    files = {f"src/{_PACKAGE.name}/{name}": _PACKAGE / name for name in own}
    files |= {f"docker/{file.name}": file for file in (_PACKAGE / "docker").glob("[!._]*")}
    return {name: file.read_bytes() for name, file in files.items()} | {"pyproject.toml": _project().encode()}


def _project() -> str:
    """A pyproject.toml for the package as it is installed. JSON's strings and lists are TOML's too."""
    installed = metadata.distribution(DISTRIBUTION)
    by_extra: dict[str, list[str]] = {}
    for requirement in sorted(installed.requires or ()):
        extra = re.search(r'extra == "(.+?)"', requirement)
        by_extra.setdefault(extra[1] if extra else "", []).append(requirement)
    tables: dict[str, Mapping[str, object]] = {
        "build-system": {"requires": ["setuptools>=77"], "build-backend": "setuptools.build_meta"},
        "project": {"name": DISTRIBUTION, "version": installed.version, "dependencies": by_extra.pop("")},
        "project.optional-dependencies": by_extra,
        "project.scripts": {script.name: script.value for script in installed.entry_points},
        "tool.setuptools.package-data": {_PACKAGE.name: ["**/*"]},
    }
    return "".join(
        f"[{title}]\n" + "".join(f"{key} = {json.dumps(table[key])}\n" for key in sorted(table))
        for title, table in tables.items()
    )
