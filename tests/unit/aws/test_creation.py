"""What each option makes of a new endpoint, and what `delete` leaves."""

import inspect
import io
import json
import pickle
import tarfile
import zipfile

import boto3
import pytest

from sagemaker_hf_inference import AwsError, delete, deploy
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.snapshot import data_stamps
from sagemaker_hf_inference.models.source import fetch
from tests.support.accounts import BUCKET, KEY, SERVERLESS, USUAL, VPC, their_endpoint
from tests.support.fake_aws import ROLE, error, place

GPU_AMI, NEURON_AMI = "al2023-ami-sagemaker-inference-gpu-4-1", "al2-ami-sagemaker-inference-neuron-2"


def test_deploy_update_and_delete(aws, model, tmp_path):
    deploy(model, **USUAL, max_instances=3, precision="int8", env={"A": "b"}, create_alarms=True)
    _, variant, made = aws.live()
    container, first = made["PrimaryContainer"], aws.state()
    assert container["Environment"] == {"A": "b", "SAGEMAKER_HF_PRECISION": "int8"}
    assert variant["RoutingConfig"] == {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}
    assert boto3.client("s3").download_file(**place(container["ModelDataUrl"]), Filename=tmp_path / "m.tar.gz") is None
    assert fetch(str(tmp_path / "m.tar.gz"), Settings(), tmp_path).script.endswith("code/inference.py")

    deploy(model, **USUAL | {"instance_type": "ml.c5.large"})
    second = aws.state()
    assert [len(second[kind]) for kind in ("endpoints", "configs", "models", "objects")] == [1, 1, 1, 1]
    assert (second["scaling"], second["alarms"]) == (first["scaling"], first["alarms"])
    assert second["objects"] != first["objects"]

    delete("reviews")
    assert {kind for kind, held in aws.state().items() if held} == {"buckets"}


def test_a_revision_goes_to_the_container(aws):
    deploy("org/model", **USUAL, revision="v2")
    assert aws.live()[2]["PrimaryContainer"]["Environment"] == {"HF_MODEL_ID": "org/model", "HF_MODEL_REVISION": "v2"}


@pytest.mark.parametrize("source", ["s3://models/folder/", "s3://models/model.mar"])
def test_a_model_that_is_fetched_again_has_the_same_stamps(aws, tmp_path, source):
    """By those, an interrupted `transform` tells whether it may go on."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as mar:
        mar.writestr("config.json", "{}")
    (s3 := boto3.client("s3")).create_bucket(Bucket="models")
    for key, body in [("folder/config.json", b"{}"), ("model.mar", packed.getvalue())]:
        s3.put_object(Bucket="models", Key=key, Body=body)
    first, second = (list(data_stamps(fetch(source, Settings(), tmp_path)).values()) for _ in range(2))
    assert first == second != []


def test_every_flag_reaches_its_field(aws, model, cli, tmp_path, request_file):
    override = {
        "Model": {"PrimaryContainer": {"Environment": {"RAW": "1"}}},
        "EndpointConfig": {"ProductionVariants": [{"EnableSSMAccess": True, "RoutingConfig": None}]},
        "Endpoint": {"Tags": [{"Key": "raw", "Value": "yes"}]},
    }
    (tmp_path / "more.json").write_text(json.dumps(override))
    result = cli(
        "deploy", model, "--name", "reviews", "--role", ROLE, "--image", "image:1", "--instance-type", "ml.m5.xlarge",
        "--subnet", "subnet-1", "--subnet", "subnet-2", "--security-group", "sg-1", "--network-isolation",
        "--kms-key", KEY, "--tag", "team=a=b", "--capture", "s3://audit/c", "--volume-size", 100,
        "--startup-timeout", 900, "--download-timeout", 600, "--max-instances", 3, "--scaling-target", 2.5,
        "--ami-version", GPU_AMI, "--override", tmp_path / "more.json", "--create-alarms", "--alarm-latency", 0.5,
        "--canary", 20, "--test-request", request_file,
    )  # fmt: skip
    assert result.exit_code == 0, result.output
    (config, variant, made), state = aws.live(), aws.state()
    assert (made["VpcConfig"], made["EnableNetworkIsolation"]) == (VPC, True)
    assert made["PrimaryContainer"]["Environment"] == {"RAW": "1"}
    assert variant == {
        "VariantName": "AllTraffic",
        "ModelName": made["ModelName"],
        "InstanceType": "ml.m5.xlarge",
        "InitialInstanceCount": 1,
        "VolumeSizeInGB": 100,
        "ContainerStartupHealthCheckTimeoutInSeconds": 900,
        "ModelDataDownloadTimeoutInSeconds": 600,
        "InferenceAmiVersion": GPU_AMI,
        "EnableSSMAccess": True,
    }
    capture, upload = (
        config["DataCaptureConfig"],
        boto3.client("s3").head_object(Bucket=BUCKET, Key=state["objects"][0]),
    )
    assert (capture["DestinationS3Uri"], capture["EnableCapture"], len(capture["CaptureOptions"])) == (
        "s3://audit/c",
        True,
        2,
    )
    assert config["KmsKeyId"] == capture["KmsKeyId"] == upload["SSEKMSKeyId"] == KEY
    assert [(tags["team"], tags.get("raw")) for tags in state["tags"].values()] == [
        ("a=b", None),
        ("a=b", None),
        ("a=b", "yes"),
    ]
    assert aws.last("PutScalingPolicy")["TargetTrackingScalingPolicyConfiguration"]["TargetValue"] == 2.5
    assert state["alarms"]["sagemaker-hf/reviews/latency"]["Threshold"] == 500_000
    assert "CANARY" in str(aws.last("CreateEndpoint")["DeploymentConfig"])
    assert aws.sagemaker.requests[0]["Body"] == request_file.read_bytes()


@pytest.mark.parametrize(
    ("instance_type", "image", "ami"),
    [
        *((f"ml.{kind}", "ours:1", GPU_AMI) for kind in ("g4dn.xlarge", "g5.xlarge", "g6e.xlarge", "p4d.24xlarge")),
        ("ml.g5.xlarge", "theirs:2.6-gpu-cu124-ubuntu22.04", None),
        ("ml.g5.xlarge", "host:443/cu12-team/ours:cu130", GPU_AMI),
        ("ml.inf2.xlarge", "ours:1", NEURON_AMI),
        ("ml.trn1.2xlarge", "ours:1", NEURON_AMI),
        ("ml.inf1.xlarge", "ours:1", None),
        ("ml.c7i.xlarge", "ours:1", None),
    ],
)
def test_the_host_image_suits_the_instance(aws, instance_type, image, ami):
    deploy("an/id", **USUAL | {"instance_type": instance_type, "image": image})
    assert aws.live()[1].get("InferenceAmiVersion") == ami
    assert aws.state()["buckets"] == []


def test_a_serverless_hub_model_with_a_script(aws, model):
    boto3.client("iam").create_role(RoleName="Hosting", AssumeRolePolicyDocument="{}")
    deploy("an/id", **SERVERLESS | {"role": "Hosting"}, memory=2048, code=f"{model}/code")
    _, variant, made = aws.live()
    assert (made["PrimaryContainer"]["Environment"]["HF_MODEL_ID"], made["ExecutionRoleArn"]) == ("an/id", ROLE)
    assert variant["ServerlessConfig"] == {"MemorySizeInMB": 2048, "MaxConcurrency": 10}
    body = boto3.client("s3").get_object(**place(made["PrimaryContainer"]["ModelDataUrl"]))["Body"].read()
    with tarfile.open(fileobj=io.BytesIO(body)) as tar:
        assert "code/inference.py" in tar.getnames()


@pytest.mark.parametrize(
    ("given", "answers"),
    [("s3://mine/answers", "s3://mine/answers"), (None, f"s3://{BUCKET}/sagemaker-hf/reviews/answers/")],
)
def test_an_asynchronous_endpoint_has_a_place_for_failures(aws, given, answers):
    deploy("s3://mine/model.tar.gz", **USUAL, asynchronous=True, async_output=given, kms_key=KEY)
    config, _, made = aws.live()
    failures = f"{answers.rstrip('/')}/failures/"
    assert config["AsyncInferenceConfig"] == {
        "OutputConfig": {"S3OutputPath": answers, "S3FailurePath": failures, "KmsKeyId": KEY}
    }
    assert made["PrimaryContainer"]["Environment"]["MMS_MAX_REQUEST_SIZE"] == str(2**30)
    assert aws.state()["buckets"] == ([] if given else [BUCKET])


def test_delete_leaves_what_others_made(aws, model, tmp_path):
    deploy(str(tmp_path), **USUAL, multi_model=True)
    container = aws.live()[2]["PrimaryContainer"]
    theirs = place(container["ModelDataUrl"])["Key"] + "theirs.tar.gz"
    assert (container["Mode"], aws.state()["objects"]) == ("MultiModel", [theirs.replace("theirs", "model")])
    boto3.client("s3").put_object(Bucket=BUCKET, Key=theirs, Body=b"")
    delete("reviews")
    assert aws.state()["objects"] == [theirs]


def test_an_update_does_not_make_an_endpoint_ours_to_delete(aws, model):
    their_endpoint()
    deploy(model, **USUAL)
    with pytest.raises(AwsError, match="did not make"):
        delete("reviews")
    assert "theirs" in aws.sagemaker.models and "theirs" in aws.sagemaker.configs


def test_delete_needs_no_permission_for_alarms(aws, model, caplog):
    def deny(operation):
        if operation == "DescribeAlarms":
            raise error("AccessDenied")

    deploy(model, **USUAL)
    aws.before = deny
    delete("reviews")
    assert not aws.state()["models"] and "sagemaker-hf/reviews/" in caplog.text


@pytest.mark.parametrize("command", ["deploy", "transform"])
def test_the_help_names_the_server_that_the_images_run(cli, command):
    assert "mms, as in the images" in cli(command, "--help").output


def test_a_flag_beats_a_variable_of_another_name(aws):
    deploy("an/id", **USUAL, task="fill-mask", env={"SAGEMAKER_HF_TASK": "summarization"})
    assert Settings.read(aws.live()[2]["PrimaryContainer"]["Environment"]).task == "fill-mask"


def test_deploy_is_an_ordinary_function(aws):
    defaults = {name: one.default for name, one in inspect.signature(deploy).parameters.items()}
    pickle.loads(pickle.dumps(deploy))(**defaults | USUAL | {"model": "an/id"})
    assert aws.live()[1]["InstanceType"] == USUAL["instance_type"]
    with pytest.raises(TypeError, match="instance_typo"):
        deploy("an/id", **USUAL, instance_typo="ml.m5.large")
