"""Our image in the user's ECR registry, which is built only if it is not there yet."""

import base64
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sagemaker_hf_inference.aws.account import Account, CallError
from sagemaker_hf_inference.aws.api import Fields, as_request
from sagemaker_hf_inference.aws.images.codebuild import BuildOptions, CodeBuild
from sagemaker_hf_inference.aws.images.recipe import Recipe, kind_for
from sagemaker_hf_inference.aws.instances import Instance
from sagemaker_hf_inference.aws.options import Options
from sagemaker_hf_inference.aws.undo import Undo, undone_on_failure
from sagemaker_hf_inference.aws.version import Version
from sagemaker_hf_inference.core.errors import AwsError

REPOSITORY = "sagemaker-hf-inference"

_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
_BUILT = re.compile(rf".+\.dkr\.ecr\.[^/]+/{REPOSITORY}:([a-z]+(?:-arm)?)-[\w.]+-[0-9a-f]{{12}}")
_TOOLKITS = re.compile(r"(?:.+/)?huggingface-(pytorch|tensorflow)-inference(-neuronx?)?[:@].+")


@dataclass(frozen=True)
class Image:
    account: Account
    recipe: Recipe
    options: BuildOptions

    @classmethod
    def needed_by(cls, account: Account, options: Options, instance: Instance, earlier: str = "") -> "Image":
        recipe = Recipe(needed_kind(options, instance, earlier), options.base_image)
        return cls(account, recipe, BuildOptions(options.bucket, options.build_role, options.tags))

    @property
    def uri(self) -> str:
        account = self.account
        return f"{account.id}.dkr.ecr.{account.region}.{account.partition['dnsSuffix']}/{REPOSITORY}:{self.recipe.tag}"

    def build_if_missing(self, *, local: bool = False) -> bool:
        """Build and push it, and say whether that was needed. It stays even if the deployment that wanted it fails."""
        if self._described():
            return False
        with tempfile.TemporaryDirectory() as scratch, undone_on_failure() as undo:
            self.recipe.write(context := Path(scratch, "context"))
            version = Version("image", self.account, self.options.bucket, scratch)
            builder = _LocalDocker(self) if local else CodeBuild(version, self.options, self.recipe, self.uri)
            print(f"Building {self.uri}\n{builder.plan}", file=sys.stderr)
            self._create_repository(undo)
            try:
                builder.run(undo, context)
            except AwsError:
                if not self._described():  # else another command pushed the same image first
                    raise
            self._check()
        return True

    @property
    def _which(self) -> Fields:
        return {"repositoryName": REPOSITORY, "imageIds": [{"imageTag": self.recipe.tag}]}

    def _described(self) -> Fields:
        return next(iter(self.account.find("ecr", "describe_images", **self._which).get("imageDetails", [])), {})

    def _create_repository(self, undo: Undo) -> None:
        if not self.account.find("ecr", "describe_repositories", repositoryNames=[REPOSITORY]):
            print(f"It creates the ECR repository {REPOSITORY}, which stays.", file=sys.stderr)
            undo.add_removal(f"the repository {REPOSITORY}", self._delete_repository_if_empty)
            tags = as_request({"Tags": self.options.tags}).get("Tags")
            create = partial(self.account.call, "ecr", "create_repository", repositoryName=REPOSITORY)
            create(imageTagMutability="IMMUTABLE", **{"tags": tags} if tags else {})

    def _delete_repository_if_empty(self) -> None:
        with suppress(CallError):  # ECR refuses once another command has pushed to it, and an empty one costs nothing
            self.account.call("ecr", "delete_repository", repositoryName=REPOSITORY)

    def _check(self) -> None:
        if self.account.dry_run:
            return
        if not (image := self._described()):
            raise AwsError(f"The build ended, but {self.uri} is not in the registry. See its log above.")
        if (manifest := image.get("imageManifestMediaType", _MANIFEST)) != _MANIFEST:
            self.account.call("ecr", "batch_delete_image", **self._which)  # or the next run would take it for good
            raise AwsError(
                f"Docker pushed a manifest of the type {manifest}, which SageMaker refuses, so the image was deleted. "
                "Upgrade Docker, or build it the other way: with --local, or without."
            )


class _LocalDocker:
    plan = "This machine's Docker builds and pushes it."

    def __init__(self, image: Image) -> None:
        self._account, self._recipe, self._uri = image.account, image.recipe, image.uri
        self._docker(["docker", "info"], stdout=subprocess.DEVNULL)

    def run(self, undo: Undo, context: Path) -> None:
        self._docker(self._recipe.command(uri := self._uri), cwd=context)
        grants = self._account.call("ecr", "get_authorization_token").get("authorizationData", [])
        password = base64.b64decode(grants[0]["authorizationToken"]).partition(b":")[2] if grants else b""
        self._docker(["docker", "login", "--username=AWS", "--password-stdin", uri.partition("/")[0]], password)
        self._docker(["docker", "push", uri])

    def _docker(self, command: list[str], given: bytes = b"", cwd: Path | None = None, stdout: int = 2) -> None:
        """Its output goes to standard error, since ours is the image's URI."""
        if self._account.dry_run:
            print(shlex.join(command))
            return
        try:
            subprocess.run(command, input=given, cwd=cwd, stdout=stdout, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = error.strerror if isinstance(error, OSError) else "see above for why"
            raise AwsError(
                f"`docker {command[1]}` failed ({reason}). To build in your AWS account instead, leave out --local."
            ) from None


def needed_kind(options: Options, instance: Instance, earlier: str) -> str:
    """The kind of image for a deployment. Unless an engine is given, it has TensorFlow if the `earlier` one had."""
    had = toolkit_framework(earlier) or built_kind(earlier) or ""
    tensorflow = options.engine == "tensorflow" if options.engine else had.startswith("tensorflow")
    return kind_for(instance, tensorflow=tensorflow)


def built_kind(uri: str) -> str | None:
    """The kind of an image that this or another release built."""
    return found[1] if (found := _BUILT.fullmatch(uri)) else None


def toolkit_framework(uri: str) -> str | None:
    """The framework of one of AWS's images with the toolkit that we replace."""
    return found[1] if (found := _TOOLKITS.fullmatch(uri)) else None


def leaves_the_toolkit(earlier: str, uri: str) -> bool:
    return bool(toolkit_framework(earlier)) and not toolkit_framework(uri)
