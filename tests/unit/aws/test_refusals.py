"""What AWS would refuse, or what cannot work, is refused before anything is uploaded or changed."""

import json
from pathlib import Path

import boto3
import pytest

from sagemaker_hf_inference import AwsError, deploy
from sagemaker_hf_inference.core.errors import StartupError
from tests.support.accounts import SERVERLESS, USUAL, their_autoscaling, their_endpoint
from tests.support.models import pack

ISOLATED = USUAL | {"network_isolation": True}
VPC = {"subnets": ["subnet-1"], "security_groups": ["sg-1"]}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": "my_model"}, "hyphens"),
        ({"precision": "int4"}, "PRECISION"),
        ({"role": "Absent"}, "no role"),
        ({"serverless": True}, "no instances"),
        (SERVERLESS | {"volume_size": 50}, "no instances"),
        (SERVERLESS | {"model": "s3://mine/model/"}, "S3 prefix"),
        (SERVERLESS | VPC, "VPC"),
        (SERVERLESS | {"network_isolation": True}, "network isolation"),
        (SERVERLESS | {"capture": "s3://audit/"}, "data capture"),
        (SERVERLESS | {"canary": 10, "create_alarms": True}, "no canaries"),
        ({"instance_type": "ml.inf1.xlarge", "canary": 10, "create_alarms": True}, "no canaries"),
        ({"instance_type": "ml.g5.xlarge", "model": "s3://mine/models/", "multi_model": True}, "Triton"),
        ({"instance_type": "ml.g4dn.xlarge", "volume_size": 100}, "fixed size"),
        ({"instance_type": "ml.t2.large", "max_instances": 2}, "burstable"),
        ({"min_instances": -1}, "must be 1 or more"),
        ({"asynchronous": True, "min_instances": 0, "max_instances": 0}, "--max-instances"),
        ({"scaling_target": 4}, "needs autoscaling"),
        ({"startup_timeout": 3601}, "at most 3600"),
        ({"download_timeout": 10}, "min value: 60"),
        ({"volume_size": 513}, "at most 512"),
        ({"subnets": ["subnet-1"]}, "both --subnet and --security-group"),
        (VPC | {"subnets": ["subnet-1,subnet-2"]}, "Subnets is 'subnet-1,subnet-2'"),
        ({"tags": {"team": "a, b"}}, "Tags.Value is 'a, b'"),
        ({"tags": {"aws:mine": "1"}}, "prefix"),
        ({"capture": "audit"}, "s3://"),
        ({"env": {"SAGEMAKER_HF_API_KEY": "hunter2"}}, "Authorization"),
        ({"env": {"A": "é" * 513}}, "1,024 bytes"),
        ({"env": {f"A{number}": "a" * 1000 for number in range(33)}}, "32 KB"),
        ({"env": {f"A{number}": "a" for number in range(101)}}, "101 items"),
        (ISOLATED | {"model": "an/id"}, "cannot be fetched from the Hub"),
        ({"canary": 10}, "needs an alarm"),
        ({"canary": 51, "create_alarms": True}, "1 to 50"),
        ({"alarms": ["absent"]}, "no alarm 'absent'"),
        ({"test_request": "absent.json"}, "--test-request must be a file"),
        ({"test_request": __file__, "model": "s3://mine/models/", "multi_model": True}, "--target-model"),
        ({"unset": ["subnets"]}, "one of: image, vpc"),
        ({"override": "absent.json"}, "--override must be"),
        ({"override": {"KmsKeyId": "key"}}, "Model, EndpointConfig, Endpoint"),
        ({"override": {"EndpointConfig": {"KmsKey": "key"}}}, "Unknown parameter"),
        ({"override": {"EndpointConfig": {"ProductionVariants": [{}, {}]}}}, "one production variant"),
        ({"override": {"Model": {"PrimaryContainer": None}}}, "one PrimaryContainer"),
        ({"override": {"Model": {"ModelName": "mine"}}}, "cannot set ModelName"),
        ({"override": {"Model": {"PrimaryContainer": {"Environment": {"A": 1}}}}}, "quotes around numbers"),
        ({"override": {"Model": {"EnableNetworkIsolation": True}}, "model": "an/id"}, "network isolation"),
    ],
)
def test_a_mistake(aws, model, options, words):
    with pytest.raises((AwsError, StartupError), match=words) as refusal:
        deploy(**{"model": model} | USUAL | options)
    assert aws.changes == [] and "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("endpoint", "options", "words"),
    [
        ({}, SERVERLESS, "cannot make reviews serverless"),
        ({}, {"model": "an/id"}, "network isolation"),
        ({}, {"instance_type": "ml.t2.large"}, "burstable"),
        ({"variant": {"VolumeSizeInGB": 64}}, {"instance_type": "ml.g5.xlarge"}, "--unset volume-size"),
        ({"container": {"Environment": {"SAGEMAKER_HF_API_KEY": "k"}}}, {}, "--unset env:SAGEMAKER_HF_API_KEY"),
        ({"container": {"Environment": {"SAGEMAKER_PROGRAM": "entry.py"}}}, {}, "entry.py is in none"),
    ],
)
def test_what_carries_over_counts_too(aws, model, endpoint, options, words):
    their_endpoint(**endpoint)
    their_autoscaling()
    with pytest.raises((AwsError, StartupError), match=words):
        deploy(**{"model": model} | USUAL | options)
    assert aws.changes == []


def test_two_models_of_one_name(aws, model, tmp_path):
    pack(Path(model), tmp_path / "model.tar.gz")
    with pytest.raises(AwsError, match=r"both model and model\.tar\.gz"):
        deploy(str(tmp_path), **USUAL, multi_model=True)
    assert aws.changes == []


def test_a_test_request_that_could_not_be_rolled_back(aws, request_file):
    deploy("an/id", **SERVERLESS)
    aws.calls.clear()
    with pytest.raises(AwsError, match="could not be rolled back"):
        deploy("an/id", **USUAL, test_request=request_file)
    assert aws.changes == []


@pytest.mark.parametrize("form", ["folder", "archive", "S3 archive", "S3 prefix"])
@pytest.mark.parametrize(
    ("text", "works"), [("emoji\n", False), ("# none\n", True), ("--no-index\n-f .\nemoji\n", True)]
)
def test_requirements_under_network_isolation(aws, model, tmp_path, form, text, works):
    Path(model, "code/requirements.txt").write_text(text)
    pack(Path(model), packed := tmp_path / "model.tar.gz")
    s3 = boto3.client("s3")
    s3.create_bucket(Bucket="mine")
    s3.put_object(Bucket="mine", Key="model.tar.gz", Body=packed.read_bytes())
    s3.put_object(Bucket="mine", Key="model/code/requirements.txt", Body=text)
    source = {
        "folder": model,
        "archive": packed,
        "S3 archive": "s3://mine/model.tar.gz",
        "S3 prefix": "s3://mine/model/",
    }
    if works:
        deploy(source[form], **ISOLATED)
    else:
        with pytest.raises(AwsError, match=r"pip cannot install the requirements\.txt"):
            deploy(source[form], **ISOLATED)
    assert bool(aws.changes) == works


def test_an_adapter_under_network_isolation_must_bring_its_base(aws, model):
    Path(model, "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "an/id"}))
    with pytest.raises(AwsError, match="base, an/id, cannot be fetched"):
        deploy(model, **ISOLATED)
    assert aws.changes == []


def test_a_hub_model_that_is_built_into_the_image_needs_no_network(aws):
    deploy("an/id", **ISOLATED, env={"HF_HUB_OFFLINE": "1"})
    assert aws.live()[2]["EnableNetworkIsolation"]


def test_an_instance_type_that_boto3_does_not_know_is_a_warning(aws, caplog):
    deploy("an/id", **USUAL | {"instance_type": "ml.m5.xlrge"}, dry_run=True)
    assert "Did you mean 'ml.m5.xlarge'?" in caplog.text
