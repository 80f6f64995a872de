"""Our image is built in the user's account, once, and nothing else stays. integ/test_image.py really builds it."""

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import boto3
import pytest

from sagemaker_hf_inference import AwsError, deploy
from sagemaker_hf_inference.aws.images import recipe
from sagemaker_hf_inference.aws.images.recipe import Recipe
from tests.support.accounts import SERVERLESS, USUAL, their_endpoint
from tests.support.aws_basics import NUMBER, error
from tests.support.fake_aws import ROLE
from tests.support.fake_codebuild import OCI, install_programs, receive_pushes

REPOSITORY = f"{NUMBER}.dkr.ecr.us-east-1.amazonaws.com/sagemaker-hf-inference"
TOOLKIT = (
    f"{NUMBER}.dkr.ecr.us-east-1.amazonaws.com/huggingface-pytorch-inference:2.6.0-transformers4.49.0-gpu-py312-cu124"
)
NO_IMAGE = USUAL | {"image": None}


def leftovers(aws):
    repositories = boto3.client("ecr").describe_repositories()["repositories"]
    running = [one for one in aws.codebuild.builds.values() if one["buildStatus"] == "IN_PROGRESS"]
    roles = [one["RoleName"] for one in boto3.client("iam").list_roles()["Roles"]]
    return [
        *aws.codebuild.projects,
        *running,
        *roles,
        *aws.state()["objects"],
        *(one["repositoryName"] for one in repositories),
    ]


def image_of(aws):
    return aws.live()[2]["PrimaryContainer"]["Image"]


def test_a_build_says_what_it_creates_shows_its_log_and_is_not_repeated(aws, cli):
    first = cli("build")
    assert re.fullmatch(rf"{REPOSITORY}:cpu-0\.1\.0-\w{{12}}\n", first.stdout)
    for words in ("CodeBuild project sagemaker-hf-image-", "a new role", "creates the ECR repository", "\nbuilding\n"):
        assert first.stderr.count(words) == 1
    assert leftovers(aws) == ["sagemaker-hf-inference"]
    aws.calls.clear()
    assert cli("build", "--for", "ml.c7i.xlarge").stdout == first.stdout and aws.changes == []


@pytest.mark.parametrize(
    ("flags", "kind", "words"),
    [
        ("--for ml.g5.xlarge", "gpu", "linux/amd64 .*Dockerfile.gpu"),
        ("--for ml.c7gd.large", "cpu-arm", "linux/arm64 .*Dockerfile.cpu"),
        ("--tensorflow", "tensorflow", "Dockerfile.tensorflow"),
        ("--for ml.inf2.xlarge --base-image a/b:1", "neuronx", "BASE_IMAGE=a/b:1 --file=docker/Dockerfile.neuronx"),
        ("--for ml.inf1.xlarge --base-image a/b:1", "neuron", "EXTRAS=mms .*Dockerfile.neuronx"),
    ],
)
def test_each_instance_type_gets_its_image(aws, cli, flags, kind, words):
    assert cli("build", *flags.split()).stdout.startswith(f"{REPOSITORY}:{kind}-0")
    assert re.search(words, aws.codebuild.notes)
    assert (aws.last("CreateProject")["environment"]["type"] == "ARM_CONTAINER") == kind.endswith("arm")


def test_the_tag_follows_the_content(monkeypatch):
    tags, context = {Recipe("cpu").tag, Recipe("cpu").tag, Recipe("cpu", "a/b:1").tag}, recipe._context()
    for name in ("docker/pins.txt", "src/sagemaker_hf_inference/server/http/page/main.js"):
        monkeypatch.setattr(recipe, "_context", lambda name=name: context | {name: context[name] + b" "})
        tags.add(Recipe("cpu").tag)
    assert len(tags) == 4


@pytest.mark.slow
def test_a_wheel_has_the_dockerfiles_and_the_context_builds_the_same_package(tmp_path):
    def wheel_of(folder):
        output = tmp_path / f"from-{folder.name}"
        subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", output, folder], check=True)
        wheel = zipfile.ZipFile(next(output.iterdir()))
        return {name: wheel.read(name) for name in wheel.namelist()}

    root = Path(__file__).parents[3]
    (checkout := tmp_path / "checkout").mkdir()
    subprocess.run(
        ["cp", "-a", "src", "docker", "pyproject.toml", "README.md", "LICENSE", checkout], cwd=root, check=True
    )
    Recipe("cpu").write(tmp_path / "context")
    released, rebuilt = wheel_of(checkout), wheel_of(tmp_path / "context")
    for file in (root / "docker").iterdir():
        assert released.pop(f"sagemaker_hf_inference/docker/{file.name}") == file.read_bytes()
    code, other_code = ({name: one[name] for name in one if ".dist-info/" not in name} for one in (released, rebuilt))
    assert code == other_code
    about = "sagemaker_hf_inference-0.1.0.dist-info/"
    assert released[about + "entry_points.txt"] == rebuilt[about + "entry_points.txt"]
    needs = (
        set(re.findall(rb'Requires-Dist: (.*?)(?:; .*(extra == "\S+"))?\n', one[about + "METADATA"]))
        for one in (released, rebuilt)
    )
    assert next(needs) == next(needs) != set()


def test_a_deployment_with_no_image_builds_ours_and_an_update_keeps_it(aws, model):
    deploy(model, **NO_IMAGE)
    assert (built := image_of(aws)).startswith(f"{REPOSITORY}:cpu-") and f"push {built}" in aws.codebuild.notes
    aws.calls.clear()
    deploy(model, name="reviews", instance_type="ml.c5.large")
    assert image_of(aws) == built and "ecr" not in {service for service, *_ in aws.calls}
    deploy(name="reviews", instance_type="ml.g5.xlarge")
    assert ":gpu-" in image_of(aws) and aws.live()[1]["InferenceAmiVersion"].endswith("gpu-4-1")


def test_unsetting_an_image_takes_this_releases(aws):
    deploy("an/id", **USUAL)
    deploy(name="reviews", instance_type="ml.g5.xlarge")
    assert image_of(aws) == "image:1"
    deploy(name="reviews", unset=["image"])
    assert image_of(aws) == f"{REPOSITORY}:{Recipe('gpu').tag}"


def test_a_batch_job_with_no_image(aws, cli, model):
    boto3.client("s3").create_bucket(Bucket="data")
    boto3.client("s3").put_object(Bucket="data", Key="a.txt", Body=b"a")
    flags = ["--output", "s3://data/out", "--role", ROLE, "--instance-type", "ml.g5.xlarge"]
    assert cli("transform", model, "s3://data/a.txt", *flags).exit_code == 0
    assert f"push {aws.last('CreateModel')['PrimaryContainer']['Image']}" in aws.codebuild.notes
    assert aws.last("CreateTransformJob")["TransformResources"]["TransformAmiVersion"].endswith("580")


def test_a_mistake_or_a_dry_run_builds_nothing(aws, model, capsys):
    with pytest.raises(AwsError, match="needs an alarm"):
        deploy(model, **NO_IMAGE, canary=10)
    deploy(model, **NO_IMAGE, dry_run=True)
    assert aws.changes == []
    assert re.search("(?s)iam.create_role.*codebuild.start_build.*sagemaker.create_endpoint", capsys.readouterr().out)


def test_instances_that_autoscaling_adds_during_a_build_are_kept(aws):
    deploy("an/id", **USUAL, max_instances=9)
    aws.before = lambda operation: operation == "StartBuild" and aws.sagemaker.resize("reviews", 5)
    deploy(name="reviews", unset=["image"])
    assert aws.sagemaker.count("reviews") == 5


@pytest.mark.parametrize(
    ("log", "words"),
    [("No space left on device", "FAILED.*docker buildx"), ("429 Too Many Requests", "in --base-image")],
)
def test_a_failed_build_leaves_nothing(aws, model, capsys, log, words):
    aws.codebuild.variables = {"BUILD_ERROR": log}
    with pytest.raises(AwsError, match=words):
        deploy(model, **NO_IMAGE)
    assert log in capsys.readouterr().err and leftovers(aws) == [] and aws.state()["buckets"] == []


def test_an_interrupted_build_is_stopped(aws, cli):
    def interrupt(operation):
        if operation == "BatchGetBuilds":
            raise KeyboardInterrupt

    aws.before = interrupt
    assert cli("build", "--tag", "team=search").exit_code == 130
    assert "StopBuild" in aws.operations and leftovers(aws) == []


def test_a_manifest_that_sagemaker_would_refuse_is_not_kept(aws, cli):
    aws.codebuild.manifest_type = OCI
    assert "which SageMaker refuses" in cli("build").output and leftovers(aws) == []


def test_who_may_not_create_roles_is_told_the_role_to_ask_for(aws, cli):
    def deny(operation):
        if operation == "CreateRole":
            raise error("AccessDenied")

    aws.before = deny
    trust, allowed = re.findall(r"^Its .*?: (\{.*)", cli("build").output, re.MULTILINE)
    assert leftovers(aws) == [] and "*" not in [
        action[-1] for one in json.loads(allowed)["Statement"] for action in one["Action"]
    ]
    boto3.client("iam").create_role(RoleName="Builder", AssumeRolePolicyDocument=trust)
    boto3.client("iam").put_role_policy(RoleName="Builder", PolicyName="build", PolicyDocument=allowed)
    for instance_type in ("ml.c5.large", "ml.g5.xlarge"):
        assert cli("build", "--for", instance_type, "--build-role", "Builder").exit_code == 0
    assert leftovers(aws) == ["Builder", "sagemaker-hf-inference"]


def test_a_local_docker_engine(aws, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "leave out --local" in cli("build", "--local").output and aws.changes == []
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    for name, value in install_programs(tmp_path).items():
        monkeypatch.setenv(name, value)
    aws.before = lambda operation: operation == "DescribeImages" and receive_pushes((tmp_path / "notes").read_text())
    result = cli("build", "--local")
    assert result.exit_code == 0 and f"push {result.stdout}" in (tmp_path / "notes").read_text()
    assert aws.changes == ["CreateRepository"]


def toolkits_endpoint(**parts):
    variables = {
        "SAGEMAKER_PROGRAM": "entry.py",
        "SAGEMAKER_SUBMIT_DIRECTORY": "/opt/ml/model/code",
        "HF_TASK": "fill-mask",
    }
    their_endpoint(container={"Image": TOOLKIT, "Environment": variables}, **parts)


def test_a_move_from_the_toolkit_changes_only_the_server_and_can_be_taken_back(aws, cli):
    toolkits_endpoint(variant={"InstanceType": "ml.g5.xlarge", "InitialInstanceCount": 2})
    config, variant, model = aws.live()
    printed = cli("deploy", "--name", "reviews", "--canary", "50", "--create-alarms").stdout
    new_config, new_variant, new_model = aws.live()
    assert new_model["PrimaryContainer"] == model["PrimaryContainer"] | {"Image": f"{REPOSITORY}:{Recipe('gpu').tag}"}
    assert all(new_model[name] == model[name] for name in ("ExecutionRoleArn", "VpcConfig", "EnableNetworkIsolation"))
    assert all(new_config[name] == config[name] for name in ("KmsKeyId", "DataCaptureConfig"))
    changed = {name for name, _ in new_variant.items() - variant.items()}
    assert changed == {"ModelName", "InferenceAmiVersion", "ContainerStartupHealthCheckTimeoutInSeconds"}

    assert cli(*re.search("To go back: sagemaker-hf (.*)", printed)[1].split()).exit_code == 0
    assert aws.live()[2]["PrimaryContainer"] == model["PrimaryContainer"] and "InferenceAmiVersion" not in aws.live()[1]


@pytest.mark.parametrize(
    ("options", "moves"),
    [
        ({"capture": "s3://audit/new"}, False),
        ({"min_instances": 2}, False),
        ({"create_alarms": True}, False),
        ({"env": {"A": "b"}}, False),
        ({"min_instances": 2, "unset": ["image"]}, True),
        ({"precision": "int8"}, True),
        ({"create_alarms": True, "test_request": __file__}, True),
        ({"role": ROLE, "instance_type": "ml.m5.xlarge"}, True),
    ],
)
def test_another_change_leaves_the_toolkit_in_place(aws, capsys, options, moves):
    toolkits_endpoint()
    deploy(name="reviews", **options)
    assert (image_of(aws) != TOOLKIT) == moves == ("add --unset image" not in capsys.readouterr().out)


def test_a_serverless_endpoint_with_tensorflow_gets_the_server_for_that(aws):
    deploy("an/id", **SERVERLESS | {"image": TOOLKIT.replace("pytorch", "tensorflow")})
    del aws.live()[2]["PrimaryContainer"]["Environment"]["SAGEMAKER_HF_SERVER"]
    deploy(name="reviews")
    assert ":tensorflow-" in image_of(aws)
    assert aws.live()[2]["PrimaryContainer"]["Environment"]["SAGEMAKER_HF_SERVER"] == "native"
