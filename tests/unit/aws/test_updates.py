"""What an update carries over, what it changes, and what it says of that."""

import json

import boto3
import pytest
from botocore.awsrequest import AWSResponse

from sagemaker_hf_inference import AwsError, deploy
from sagemaker_hf_inference.aws.account import Account
from tests.support.accounts import CAPTURE, KEY, SERVERLESS, USUAL, VPC, their_autoscaling, their_endpoint
from tests.support.fake_aws import place

GPU = USUAL | {"instance_type": "ml.g5.xlarge"}
OPEN = {"EnableNetworkIsolation": None, "VpcConfig": None}


def environment(aws):
    return aws.live()[2]["PrimaryContainer"]["Environment"]


def users_tags(aws):
    config, _, model = aws.live()
    arns = [model["ModelArn"], config["EndpointConfigArn"], aws.sagemaker.endpoints["reviews"]["EndpointArn"]]
    return [{key: value for key, value in aws.sagemaker.tags[arn].items() if ":" not in key} for arn in arns]


def test_all_that_we_were_not_told_to_change_carries_over_and_goes_on_doing_so(aws, model):
    extra = {
        "ChannelName": "draft",
        "S3DataSource": {"S3Uri": "s3://a/b/", "S3DataType": "S3Prefix", "CompressionType": "None"},
    }
    of_container = {"AdditionalModelDataSources": [extra], "ImageConfig": {"RepositoryAccessMode": "Vpc"}}
    of_variant = {
        "VolumeSizeInGB": 64,
        "CoreDumpConfig": {"DestinationS3Uri": "s3://a/dumps"},
        "InitialVariantWeight": 2.0,
        "RoutingConfig": {"RoutingStrategy": "RANDOM"},
        "ContainerStartupHealthCheckTimeoutInSeconds": 3000,
    }
    of_config = {"MetricsConfig": {"EnableEnhancedMetrics": True}}
    their_endpoint(container=of_container, variant=of_variant, config=of_config)
    aws.sagemaker.tags[aws.sagemaker.models["theirs"]["ModelArn"]]["aws:cloudformation:stack-name"] = "stack"
    aws.sagemaker.resize("reviews", 3)
    variables = dict(environment(aws))
    for image in ("image:2", "image:3"):
        deploy(model, **USUAL | {"image": image})
        config, variant, made = aws.live()
        assert (made["VpcConfig"], made["EnableNetworkIsolation"], environment(aws)) == (VPC, True, variables)
        assert made["PrimaryContainer"].items() >= (of_container | {"Image": image}).items()
        assert config.items() >= (of_config | {"KmsKeyId": KEY, "DataCaptureConfig": CAPTURE}).items()
        assert variant.items() >= (of_variant | {"VariantName": "blue", "InitialInstanceCount": 3}).items()
        assert users_tags(aws) == [{"team": "search"}] * 3
        assert boto3.client("s3").head_object(**place(made["PrimaryContainer"]["ModelDataUrl"]))["SSEKMSKeyId"] == KEY


def test_someones_copy_of_our_model_is_theirs(aws, model):
    their_endpoint(model={"Tags": [{"Key": "sagemaker-hf:made-for", "Value": "reviews"}]})
    deploy(model, **USUAL)
    assert "DATABASE_URL" in environment(aws) and "theirs" in aws.sagemaker.models


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("s3://a/m.tar.gz", {}, {"SAGEMAKER_HF_TASK": "fill-mask"}),
        ("new/id", {"task": "summarization"}, {"HF_MODEL_ID": "new/id", "HF_TASK": "summarization"}),
        ("old/id", {}, {"HF_MODEL_ID": "old/id", "HF_MODEL_REVISION": "v1", "SAGEMAKER_HF_TASK": "fill-mask"}),
    ],
)
def test_no_carried_variable_keeps_the_old_model_or_beats_a_flag(aws, source, options, expected):
    variables = {"HF_MODEL_ID": "old/id", "HF_MODEL_REVISION": "v1", "SAGEMAKER_HF_TASK": "fill-mask"}
    their_endpoint(model=OPEN, container={"Environment": variables})
    deploy(source, **USUAL, **options)
    assert environment(aws) == expected
    assert aws.live()[2]["PrimaryContainer"].get("ModelDataUrl") == {
        "new/id": None,
        "old/id": "s3://theirs/m.tar.gz",
    }.get(source, source)


def test_flags_change_only_their_own_part(aws, model):
    their_endpoint()
    deploy(model, **USUAL, subnets="subnet-9", capture="s3://audit/new", kms_key="alias/new", tags={"tier": "1"})
    config, _, made = aws.live()
    assert made["VpcConfig"] == VPC | {"Subnets": ["subnet-9"]}
    assert config["DataCaptureConfig"] == CAPTURE | {"DestinationS3Uri": "s3://audit/new", "KmsKeyId": "alias/new"}
    assert users_tags(aws) == [{"team": "search", "tier": "1"}] * 3


def test_capture_that_an_earlier_update_retained_stays(aws, model):
    their_endpoint(config={"DataCaptureConfig": None})
    live = {"EnableCapture": True, "CurrentSamplingPercentage": 5, "DestinationS3Uri": "s3://audit/x", "KmsKeyId": KEY}
    aws.sagemaker.endpoints["reviews"]["DataCaptureConfig"] = live | {"CaptureStatus": "Started"}
    deploy(model, **USUAL)
    assert (
        aws.live()[0]["DataCaptureConfig"].items()
        >= {"InitialSamplingPercentage": 5, "DestinationS3Uri": "s3://audit/x"}.items()
    )


def test_unset(aws, model, caplog):
    their_endpoint(
        variant={"VolumeSizeInGB": 64, "EnableSSMAccess": True, "ContainerStartupHealthCheckTimeoutInSeconds": 60}
    )
    names = ["vpc", "network-isolation", "kms-key", "capture", "volume-size", "startup-timeout", "env:DATABASE_URL",
             "tag:team", "EndpointConfig.ProductionVariants.EnableSSMAccess", "env:MISSPELT"]  # fmt: skip
    deploy(model, **USUAL, unset=names)
    config, variant, made = aws.live()
    assert not {"VpcConfig", "KmsKeyId", "DataCaptureConfig", "VolumeSizeInGB", "EnableSSMAccess"} & {
        *config,
        *variant,
        *made,
    }
    assert (made["EnableNetworkIsolation"], variant["ContainerStartupHealthCheckTimeoutInSeconds"]) == (False, 1200)
    assert (list(environment(aws)), users_tags(aws)) == (["HF_TASK"], [{}] * 3)
    assert [record.getMessage() for record in caplog.records] == ["There is no env:MISSPELT to unset"]


def test_the_host_image_stays_only_within_a_family(aws):
    older = "al2-ami-sagemaker-inference-gpu-3-1"
    deploy("an/id", **GPU, ami_version=older)
    found = []
    for instance_type in ("ml.g5.2xlarge", "ml.g6.xlarge", "ml.m5.large"):
        deploy("an/id", **USUAL | {"instance_type": instance_type})
        found.append(aws.live()[1].get("InferenceAmiVersion"))
    assert found == [older, "al2023-ami-sagemaker-inference-gpu-4-1", None]


def test_an_asynchronous_endpoint_keeps_its_places_and_notifications(aws, model):
    output = {
        "S3OutputPath": "s3://theirs/out/",
        "NotificationConfig": {"ErrorTopic": "arn:aws:sns:us-east-1:123456789012:t"},
    }
    queue = {"OutputConfig": output, "ClientConfig": {"MaxConcurrentInvocationsPerInstance": 2}}
    their_endpoint(config={"AsyncInferenceConfig": queue, "DataCaptureConfig": None})
    deploy(model, **USUAL, asynchronous=True)
    assert aws.live()[0]["AsyncInferenceConfig"] == queue | {
        "OutputConfig": output | {"S3FailurePath": "s3://theirs/out/failures/"}
    }
    deploy(model, **USUAL, async_output="s3://new/")
    assert aws.live()[0]["AsyncInferenceConfig"]["OutputConfig"]["S3FailurePath"] == "s3://new/failures/"
    deploy(model, **USUAL)
    assert aws.live()[0]["AsyncInferenceConfig"]["ClientConfig"] == queue["ClientConfig"]


def test_a_serverless_endpoint_keeps_its_provisioned_concurrency_and_can_get_instances(aws, caplog):
    provisioned = {"EndpointConfig": {"ProductionVariants": [{"ServerlessConfig": {"ProvisionedConcurrency": 4}}]}}
    deploy("an/id", **SERVERLESS, override=provisioned, create_alarms=True)
    deploy("an/id", **SERVERLESS, memory=6144)
    assert aws.live()[1]["ServerlessConfig"] == {
        "MemorySizeInMB": 6144,
        "MaxConcurrency": 10,
        "ProvisionedConcurrency": 4,
    }
    deploy("an/id", **USUAL)
    assert (environment(aws), aws.live()[1]["InitialInstanceCount"]) == ({"HF_MODEL_ID": "an/id"}, 1)
    assert "cannot make reviews serverless again" in caplog.text
    watched = {alarm["Dimensions"][1]["Value"] for alarm in aws.state()["alarms"].values()}
    assert watched == {aws.live()[1]["VariantName"]} == {"AllTraffic-instances"}


def test_the_changes_are_printed_before_the_first_is_made(aws, model, capsys):
    their_endpoint()
    printed = []
    aws.before = lambda _: printed or not aws.changes or printed.append(capsys.readouterr().out)
    deploy(model, **GPU, env={"HF_TOKEN": "hf_secret", "A": "b"}, unset=["capture", "env:DATABASE_URL"])
    lines = [line.strip() for line in printed[0].splitlines()]
    assert {
        '~ Model.PrimaryContainer.Image: "old:1" -> "image:1"',
        '+ Model.PrimaryContainer.Environment.A: "b"',
        '+ Model.PrimaryContainer.Environment.HF_TOKEN: "****"',
        '- Model.PrimaryContainer.Environment.DATABASE_URL: "****"',
        '~ EndpointConfig.ProductionVariants.InstanceType: "ml.m5.xlarge" -> "ml.g5.xlarge"',
        '- EndpointConfig.DataCaptureConfig.DestinationS3Uri: "s3://audit/capture"',
        "Variables carried over: HF_TASK",
    } <= set(lines)
    assert not [line for line in lines if "Vpc" in line or "Kms" in line]


def test_a_dry_run_shows_the_changes_and_the_calls_and_no_secret(aws, model, capsys, request_file):
    their_endpoint()
    their_autoscaling()
    deploy(model, **GPU, env={"HF_TOKEN": "hf_secret"}, test_request=request_file, create_alarms=True, dry_run=True)
    printed = capsys.readouterr().out
    assert aws.changes == []
    for words in ('"ml.m5.xlarge" -> "ml.g5.xlarge"', "sagemaker.update_endpoint", "put_scheduled_action", "subnet-1"):
        assert words in printed
    assert "hf_secret" not in printed and "hunter2" not in printed


@pytest.mark.parametrize("missing", ["AWS_ACCESS_KEY_ID", "AWS_DEFAULT_REGION"])
def test_a_dry_run_needs_no_account(model, monkeypatch, capsys, caplog, missing):
    monkeypatch.delenv(missing)
    deploy(model, **USUAL | {"role": "Hosting"}, alarms=["theirs"], dry_run=True)
    assert "sagemaker.create_endpoint " in capsys.readouterr().out and "cannot be read" in caplog.text


VARIANT = {"VariantName": "green", "ModelName": "theirs", "InstanceType": "ml.m5.large", "InitialInstanceCount": 1}


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"config": {"ProductionVariants": [VARIANT, VARIANT | {"VariantName": "blue"}]}}, "several variants"),
        ({"config": {"ShadowProductionVariants": [VARIANT]}}, "several variants"),
        ({"variant": {"InstancePools": [{"InstanceType": "ml.m5.large", "Priority": 1}]}}, "pools"),
        ({"model": {"PrimaryContainer": None, "Containers": [{"Image": "a"}, {"Image": "b"}]}}, "several containers"),
        ({"container": {"ModelPackageName": "package"}}, "a model package"),
        ({"deleted": "models"}, "a model that was deleted"),
        ({"deleted": "configs"}, "a configuration that was deleted"),
    ],
)
def test_an_endpoint_that_we_cannot_represent_is_left_alone(aws, model, parts, words):
    their_endpoint(**{name: part for name, part in parts.items() if name != "deleted"})
    if "deleted" in parts:
        getattr(aws.sagemaker, parts["deleted"]).clear()
    with pytest.raises(AwsError, match=f"has {words}"):
        deploy(model, **USUAL)
    assert aws.changes == []


def test_a_list_of_one_container_is_that_container(aws, model):
    their_endpoint(model={"PrimaryContainer": None, "Containers": [{"Image": "a", "Environment": {"A": "b"}}]})
    deploy(model, **USUAL)
    assert environment(aws) == {"A": "b"} and "Containers" not in aws.live()[2]


def test_a_field_that_boto3_is_too_old_for_is_not_lost_in_silence(caplog):
    body = {
        "EndpointConfigName": "c",
        "Unset": None,
        "ProductionVariants": [{"VariantName": "v", "Shield": {"On": True}}],
    }
    response = AWSResponse("", 200, {}, None)
    response._content = json.dumps(body).encode()
    account = Account()
    account.client("sagemaker").meta.events.register("before-send", lambda **_: response)
    account.find("sagemaker", "describe_endpoint_config", EndpointConfigName="c")
    assert "does not know Shield, so" in caplog.text
