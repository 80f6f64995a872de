"""Run one build in CodeBuild, with a project, a role and a source that last only as long as it does."""

import json
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from sagemaker_hf_inference.aws.account import CallError, LostContactError, patiently, polls
from sagemaker_hf_inference.aws.api import Fields, as_request, given
from sagemaker_hf_inference.aws.images.recipe import Recipe
from sagemaker_hf_inference.aws.undo import Undo, temporarily
from sagemaker_hf_inference.aws.version import OWNER_TAG, Version
from sagemaker_hf_inference.codecs.text import printable
from sagemaker_hf_inference.core.errors import AwsError

LOG_GROUP = "/aws/codebuild/sagemaker-hf"

_SERVICE, _POLICY = "codebuild", "build"
_MINUTES = 90
_ROLE_POLLS = 7  # CodeBuild sees a new role only after some seconds
_X86 = {"type": "LINUX_CONTAINER", "image": "aws/codebuild/standard:7.0", "computeType": "BUILD_GENERAL1_MEDIUM"}
_ARM = _X86 | {"type": "ARM_CONTAINER", "image": "aws/codebuild/amazonlinux-aarch64-standard:3.0"}
_PULL = ["ecr:BatchCheckLayerAvailability", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"]
_PUSH = ["ecr:InitiateLayerUpload", "ecr:UploadLayerPart", "ecr:CompleteLayerUpload", "ecr:PutImage"]


@dataclass(frozen=True)
class BuildOptions:
    bucket: str | None = None
    role: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)


class CodeBuild:
    def __init__(self, version: Version, options: BuildOptions, recipe: Recipe, uri: str) -> None:
        self._version, self._account, self._recipe, self._uri = version, version.account, recipe, uri
        self._name, self._source = f"sagemaker-hf-{version.name}", version.uri(f"{version.name}.zip")
        self._role = options.role and self._account.role_arn(options.role, "CodeBuild")
        self._tags = {**options.tags, OWNER_TAG: version.owner}
        self._log_token: str | None = None
        self._is_log_readable, self._is_rate_limited = True, False

    @property
    def plan(self) -> str:
        role = f"It runs as {self._role}." if self._role else "It runs as a new role of that name, deleted with it."
        return (
            f"It creates {self._source} and the CodeBuild project {self._name}, and deletes both when done. {role}\n"
            f"The role may read that file, push to the repository, and write the log {LOG_GROUP}. "
            "CodeBuild bills by the minute."
        )

    def run(self, undo: Undo, context: Path) -> None:
        account, version = self._account, self._version
        version.create_bucket_if_needed(undo)
        with temporarily() as cleanup:
            role = self._role or self._create_role(cleanup)
            version.upload(cleanup, Path(shutil.make_archive(str(context), "zip", context)), self._source, None)
            self._create_project(cleanup, role)
            started = account.call(_SERVICE, "start_build", projectName=self._name)
            if not account.dry_run:
                self._watch(cleanup, started["build"])

    def _policies(self) -> tuple[Fields, Fields]:
        """Who may assume the role, and what it may do. They suit every later build too, so users can keep one."""
        account, (registry, _, path) = self._account, self._uri.partition("/")
        source = {"ArnLike": {"aws:SourceArn": account.arn(_SERVICE, "project/sagemaker-hf-image-*")}}
        trust = {"Principal": {"Service": "codebuild.amazonaws.com"}, "Action": "sts:AssumeRole", "Condition": source}
        folder = self._source.removeprefix("s3://").rpartition("/")[0]
        allowed = {
            "*": ["ecr:GetAuthorizationToken"],
            f"arn:{account.partition['name']}:s3:::{folder}/*": ["s3:GetObject", "s3:GetObjectVersion"],
            account.arn("logs", f"log-group:{LOG_GROUP}:*"): [
                *("logs:CreateLogGroup", "logs:CreateLogStream", "logs:PutLogEvents")
            ],
        }
        if (base := self._recipe.base_image or "").startswith(f"{registry}/"):
            allowed[self._repository_arn(base.partition("/")[2])] = _PULL
        allowed[self._repository_arn(path)] = _PULL + _PUSH
        return _policy([trust]), _policy([{"Action": actions, "Resource": arn} for arn, actions in allowed.items()])

    def _repository_arn(self, image: str) -> str:
        return self._account.arn("ecr", f"repository/{image.partition('@')[0].partition(':')[0]}")

    def _create_role(self, cleanup: Undo) -> str:
        account, role, (trust, allowed) = self._account, {"RoleName": self._name}, self._policies()

        def delete() -> None:
            if account.find("iam", "get_role", **role):
                account.remove("iam", "delete_role_policy", **role, PolicyName=_POLICY)
                account.remove("iam", "delete_role", **role)

        cleanup.add_removal(f"the role {self._name}", delete)
        try:
            request = as_request(role, AssumeRolePolicyDocument=json.dumps(trust), Tags=self._tags)
            made = account.call("iam", "create_role", **request)
            account.call_on_new(
                "iam", "put_role_policy", **role, PolicyName=_POLICY, PolicyDocument=json.dumps(allowed)
            )
        except CallError as error:
            raise AwsError(
                f"{error}\nIf you may not create roles, have one made as below, and name it in --build-role.\n"
                f"Its trust policy: {json.dumps(trust)}\nIts permissions: {json.dumps(allowed)}"
            ) from None
        return made["Role"]["Arn"] if made else f"the ARN of {self._name}"

    def _create_project(self, cleanup: Undo, role: str) -> None:
        account = self._account
        request = {
            "name": self._name,
            "source": {"type": "S3", "location": self._source.removeprefix("s3://"), "buildspec": self._buildspec()},
            "artifacts": {"type": "NO_ARTIFACTS"},
            "environment": (_ARM if self._recipe.is_arm else _X86) | {"privilegedMode": True},  # which Docker needs
            "serviceRole": role,
            "timeoutInMinutes": _MINUTES,
            "logsConfig": {"cloudWatchLogs": {"status": "ENABLED", "groupName": LOG_GROUP}},
            "tags": [{"key": key, "value": value} for key, value in self._tags.items()],
        }
        delete = partial(account.remove, _SERVICE, "delete_project", name=self._name)
        cleanup.add_removal(f"the CodeBuild project {self._name}", delete)
        for attempt in polls(_ROLE_POLLS):
            try:
                account.call(_SERVICE, "create_project", **request)
                return
            except CallError as error:
                if self._role or "sts:AssumeRole" not in str(error) or attempt == _ROLE_POLLS - 1:
                    raise

    def _buildspec(self) -> str:
        password = shlex.join(["aws", "ecr", "get-login-password", "--region", self._account.region])
        login = shlex.join(["docker", "login", "--username=AWS", "--password-stdin", self._uri.partition("/")[0]])
        commands = [
            f"{password} | {login}",
            *map(shlex.join, [self._recipe.command(self._uri), ["docker", "push", self._uri]]),
        ]
        return json.dumps({"version": 0.2, "phases": {"build": {"commands": commands}}})

    def _watch(self, cleanup: Undo, build: Fields) -> None:
        account, which = self._account, build["id"]

        def stop() -> None:
            if not build.get("buildComplete"):
                account.call(_SERVICE, "stop_build", id=which)

        cleanup.add_removal(f"the build {which}", stop)
        for _ in polls():
            try:
                found = patiently(lambda: account.find(_SERVICE, "batch_get_builds", ids=[which]), which)
            except LostContactError as error:  # unlike an endpoint, a build is not worth leaving behind
                raise AwsError(str(error).splitlines()[0]) from None
            build = next(iter(found.get("builds", [])), build)
            self._print_new_lines(build.get("logs", {}).get("streamName"))
            if build.get("buildComplete"):
                break
        if build["buildStatus"] != "SUCCEEDED":
            contexts = (context for phase in build.get("phases", []) for context in phase.get("contexts", []))
            reasons = " ".join(filter(None, (context.get("message") for context in contexts)))
            advice = f"Its log is above, and in {LOG_GROUP}."
            if self._is_rate_limited:
                advice = (
                    "Docker Hub limits downloads from CodeBuild's shared addresses. "
                    "Give a copy of the base image from another registry in --base-image, or try again later."
                )
            raise AwsError(f"The build ended as {build['buildStatus']}. {printable(reasons)}\n{advice}")

    def _print_new_lines(self, stream: str | None) -> None:
        while stream and self._is_log_readable:
            where = given(logGroupName=LOG_GROUP, logStreamName=stream, nextToken=self._log_token)
            try:
                page = self._account.find("logs", "get_log_events", startFromHead=True, **where)
            except CallError as error:
                self._is_log_readable = False
                print(f"The build goes on, but its log cannot be shown. {error}", file=sys.stderr)
                return
            for line in (printable(event["message"]) for event in page.get("events", [])):
                self._is_rate_limited |= "toomanyrequests" in line.lower().replace(" ", "")
                print(line, file=sys.stderr)
            if page.get("nextForwardToken", self._log_token) == self._log_token:
                return
            self._log_token = page["nextForwardToken"]


def _policy(statements: list[Fields]) -> Fields:
    return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **one} for one in statements]}
