"""A stand-in for CodeBuild, which runs a buildspec's commands in its source. moto's reports success and runs nothing.

The commands find a `docker` and an `aws` of ours. That `docker` only takes notes, unless it is told to use buildah.
"""

import io
import json
import os
import shlex
import subprocess
import tempfile
import zipfile
from fnmatch import fnmatchcase
from pathlib import Path

import boto3
import yaml

from tests.support.aws_basics import NUMBER, error, place, write_log

DOCKER_V2, OCI = "application/vnd.docker.distribution.manifest.v2+json", "application/vnd.oci.image.manifest.v1+json"
PUSH = ("BatchCheckLayerAvailability", "InitiateLayerUpload", "UploadLayerPart", "CompleteLayerUpload", "PutImage")
DOCKER = r"""#!/bin/bash
set -eu
echo "$*" >>"$NOTES"
case $1 in
login) [ -n "$(cat)" ] ;;
push) grep -q '^login' "$NOTES" && grep -qF -- "--tag=$2 " "$NOTES" && echo "pushed $2" ;;
buildx)
  [ -z "${BUILD_ERROR:-}" ] || { echo "$BUILD_ERROR"; exit 1; }
  flags=()
  for flag in "${@:3}"; do
    case $flag in
    --file=*) test -f "${flag#*=}" && flags+=("$flag") ;;
    --output=*oci-mediatypes=false*) flags+=(--format=docker) ;;
    --output=* | --provenance=*) ;;
    *) flags+=("$flag") ;;
    esac
  done
  echo "building"
  [ -z "${BUILDAH+set}" ] || eval buildah bud --isolation chroot "$BUILDAH" '"${flags[@]}"'
  ;;
esac
"""


def install_programs(folder):
    """Give the variables under which `docker` and `aws` are ours."""
    for name, text in {"docker": DOCKER, "aws": "#!/bin/sh\necho password"}.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    (folder / "notes").touch()
    return {"PATH": f"{folder}:{os.environ['PATH']}", "NOTES": str(folder / "notes")}


def receive_pushes(notes, manifest_type=None):
    """Put in ECR what `docker` has noted as pushed, with the type of manifest that BuildKit makes under those flags."""
    is_plain = "oci-mediatypes=false" in notes and "--provenance=false" in notes
    manifest = {"schemaVersion": 2, "mediaType": manifest_type or (DOCKER_V2 if is_plain else OCI), "layers": []}
    for uri in (line.split()[1] for line in notes.splitlines() if line.startswith("push ")):
        repository, tag = uri.partition("/")[2].split(":")
        image = {"imageTag": tag, "imageManifest": json.dumps(manifest | {"annotations": {"for": uri}})}
        boto3.client("ecr").put_image(repositoryName=repository, **image)


class CodeBuild:
    def __init__(self):
        self.projects, self.builds, self.notes = {}, {}, ""
        self.variables = {}  # for the commands: BUILD_ERROR, or BUILDAH with its further flags
        self.manifest_type = None
        self._roles_seen = set()

    def create_project(self, **project):
        role = project["serviceRole"]
        if role not in self._roles_seen and "/sagemaker-hf" in role:  # IAM takes a while to spread
            self._roles_seen.add(role)
            raise error("InvalidInputException", f"CodeBuild is not authorized to perform: sts:AssumeRole on {role}")
        (trust,) = boto3.client("iam").get_role(RoleName=role.split("/")[-1])["Role"]["AssumeRolePolicyDocument"][
            "Statement"
        ]
        arn = f"arn:aws:codebuild:us-east-1:{NUMBER}:project/{project['name']}"
        assert trust["Principal"] == {"Service": "codebuild.amazonaws.com"}
        assert fnmatchcase(arn, trust["Condition"]["ArnLike"]["aws:SourceArn"])
        assert project["name"] not in self.projects
        self.projects[project["name"]] = project
        return {"project": {"name": project["name"], "arn": arn}}

    def delete_project(self, name):
        self.projects.pop(name, None)
        return {}

    def start_build(self, projectName):
        which = f"{projectName}:{len(self.builds)}"
        self.builds[which] = {"id": which, "projectName": projectName, "buildStatus": "IN_PROGRESS", "polls": 0}
        return {"build": {"id": which, "buildStatus": "IN_PROGRESS", "buildComplete": False}}

    def stop_build(self, id):
        self.builds[id] |= {"buildStatus": "STOPPED", "buildComplete": True}
        return {}

    def batch_get_builds(self, ids):
        build = self.builds[ids[0]]
        build["polls"] += 1
        if build["polls"] == 2 and not build.get("buildComplete"):  # at the first, it is still queued and has no log
            self._run(build, self.projects[build["projectName"]])
        build["buildComplete"] = build["buildStatus"] != "IN_PROGRESS"
        return {"builds": [{key: value for key, value in build.items() if key != "polls"}]}

    def _run(self, build, project):
        source, group = project["source"], project["logsConfig"]["cloudWatchLogs"]["groupName"]
        assert source["type"] == "S3" and project["environment"]["privilegedMode"]
        build["logs"] = {"groupName": group, "streamName": (stream := build["id"].split(":")[1])}
        needed = [("s3:GetObject", f"arn:aws:s3:::{source['location']}"), ("ecr:GetAuthorizationToken", "*")]
        log = f"arn:aws:logs:us-east-1:{NUMBER}:log-group:{group}:log-stream:{stream}"
        needed += [(f"logs:{action}", log) for action in ("CreateLogGroup", "CreateLogStream", "PutLogEvents")]
        spec, build["buildStatus"] = yaml.safe_load(source["buildspec"]), "SUCCEEDED"
        assert spec["version"] == 0.2
        with tempfile.TemporaryDirectory() as programs, tempfile.TemporaryDirectory() as folder:
            archive = boto3.client("s3").get_object(**place(source["location"]))["Body"].read()
            zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
            environment = os.environ | install_programs(Path(programs)) | self.variables
            for command in (command for phase in spec["phases"].values() for command in phase["commands"]):
                how = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
                ran = subprocess.run(["sh", "-c", command], cwd=folder, env=environment, **how)
                write_log(group, stream, f"Running command {command}", *filter(None, ran.stdout.splitlines()[-500:]))
                if ran.returncode:
                    contexts = [{"message": f"Error while executing command: {command}"}]
                    build |= {"buildStatus": "FAILED", "phases": [{"phaseType": "BUILD", "contexts": contexts}]}
                    break
                if (words := shlex.split(command))[:2] == ["docker", "push"]:
                    repository = words[2].partition("/")[2].partition(":")[0]
                    needed += [
                        (f"ecr:{one}", f"arn:aws:ecr:us-east-1:{NUMBER}:repository/{repository}") for one in PUSH
                    ]
            self.notes = Path(environment["NOTES"]).read_text()
        assert [one for one in needed if not allows(project["serviceRole"], *one)] == []
        receive_pushes(self.notes, self.manifest_type)


def allows(role, action, resource):
    iam, role = boto3.client("iam"), {"RoleName": role.split("/")[-1]}
    policies = (iam.get_role_policy(**role, PolicyName=name) for name in iam.list_role_policies(**role)["PolicyNames"])
    statements = (one for policy in policies for one in policy["PolicyDocument"]["Statement"])
    return any(action in one["Action"] and fnmatchcase(resource, one["Resource"]) for one in statements)
