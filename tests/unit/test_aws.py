"""Against moto. Where it lacks a call or a failure, `sagemaker` below stands in for the service."""

import contextlib
import io
import tarfile
import time

import boto3
import pytest
from botocore.client import BaseClient
from botocore.exceptions import ClientError
from moto import mock_aws

from sagemaker_hf_inference import AwsError, delete, deploy
from sagemaker_hf_inference.aws import account, batch, scaling
from sagemaker_hf_inference.aws.containers import Container
from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.models.source import fetch
from sagemaker_hf_inference.settings import Settings
from tests.support.models import with_script

ROLE, BUCKET = "arn:aws:iam::123456789012:role/Hosting", "sagemaker-us-east-1-123456789012"
USUAL = {"name": "reviews", "role": ROLE, "image": "image:1", "instance_type": "ml.m5.xlarge"}


class Service:
    """Sees each call on its way to moto."""

    def __init__(self):
        self.calls, self.denied, self.fails, self.config, self.busy = {}, None, False, None, 0

    def handle(self, client, operation, arguments, passed_on):
        self.calls[operation] = arguments
        if operation == self.denied:
            self.denied = None
            raise ClientError({"Error": {"Code": "AccessDeniedException", "Message": "no"}}, operation)
        if operation in ("CreateEndpoint", "UpdateEndpoint"):
            self.busy = 2
            self.config = self.config if self.fails else arguments["EndpointConfigName"]
        assert not (self.busy and operation == "DeleteEndpoint"), "SageMaker refuses this while it is changing"
        reply = {} if operation == "UpdateEndpoint" else passed_on(client, operation, arguments)
        if operation == "DescribeEndpoint":
            self.busy = max(0, self.busy - 1)
            reply["EndpointStatus"] = "Updating" if self.busy else "InService" if self.config else "Failed"
            reply["EndpointConfigName"] = self.config or reply["EndpointConfigName"]
        if self.fails and operation in ("DescribeEndpoint", "DescribeTransformJob"):
            reply |= {"FailureReason": "The container did not pass the ping.", "TransformJobStatus": "Failed"}
        return reply


@pytest.fixture
def sagemaker(monkeypatch):
    service, passed_on = Service(), BaseClient._make_api_call
    monkeypatch.setattr(BaseClient, "_make_api_call", lambda *call: service.handle(*call, passed_on))
    monkeypatch.setattr(account, "POLL_SECONDS", 0)
    with mock_aws():
        yield service


@pytest.fixture
def model(tmp_path):
    return str(with_script(tmp_path / "model", "def load_fn(model_dir): return str.upper"))


def holdings():
    client, s3 = boto3.client("sagemaker"), boto3.resource("s3")
    return {
        "endpoints": [one["EndpointName"] for one in client.list_endpoints()["Endpoints"]],
        "configs": [one["EndpointConfigName"] for one in client.list_endpoint_configs()["EndpointConfigs"]],
        "models": [one["ModelName"] for one in client.list_models()["Models"]],
        "objects": [one.key for bucket in s3.buckets.all() for one in bucket.objects.all()],
        "scaling": scaling.current(account.Account(), "reviews"),
    }


def test_deploy_update_and_delete(sagemaker, model, tmp_path):
    deploy(model, **USUAL, max_instances=3, precision="int8", env={"A": "b"})
    container, first = sagemaker.calls["CreateModel"]["PrimaryContainer"], holdings()
    assert container["Environment"] == {"A": "b", "SAGEMAKER_HF_PRECISION": "int8"}
    assert fetch(container["ModelDataUrl"], Settings(), tmp_path).script.endswith("code/inference.py")
    assert (first["scaling"].min_instances, first["scaling"].max_instances, len(first["scaling"].policies)) == (1, 3, 1)

    deploy(model, **USUAL | {"instance_type": "ml.c5.large"})
    second = holdings()
    assert [len(second[kind]) for kind in ("endpoints", "configs", "models", "objects")] == [1, 1, 1, 1]
    assert (second["configs"], second["scaling"]) == ([sagemaker.config], first["scaling"])
    assert second["objects"] != first["objects"]

    delete("reviews")
    assert not any(holdings().values())


def test_a_failed_deploy_shows_why_and_leaves_nothing(sagemaker, model):
    logs, where = boto3.client("logs"), {"logGroupName": "/aws/sagemaker/Endpoints/reviews"}
    logs.create_log_group(**where)
    logs.create_log_stream(**where, logStreamName="one")
    logs.put_log_events(
        **where, logStreamName="one", logEvents=[{"timestamp": int(time.time() * 1000), "message": "load_fn failed"}]
    )
    sagemaker.fails = True
    with pytest.raises(AwsError, match=r"(?s)did not pass the ping.*load_fn failed"):
        deploy(model, **USUAL)
    assert not any(holdings().values())


@pytest.mark.parametrize("denied", [None, "CreateModel", "CreateEndpointConfig", "UpdateEndpoint", "PutScalingPolicy"])
def test_a_failed_update_leaves_the_endpoint_as_it_was(sagemaker, model, denied):
    deploy(model, **USUAL, max_instances=2)
    before, config = holdings(), sagemaker.config
    sagemaker.denied, sagemaker.fails = denied, denied is None
    with pytest.raises(AwsError):
        deploy(model, **USUAL, max_instances=5)
    assert (holdings(), sagemaker.config) == (before, config)


def test_delete_leaves_what_others_made(sagemaker, model, tmp_path):
    deploy(str(tmp_path), **USUAL, multi_model=True)
    container = sagemaker.calls["CreateModel"]["PrimaryContainer"]
    theirs = container["ModelDataUrl"].removeprefix(f"s3://{BUCKET}/") + "theirs.tar.gz"
    assert (container["Mode"], holdings()["objects"]) == ("MultiModel", [theirs.replace("theirs", "model")])
    boto3.client("s3").put_object(Bucket=BUCKET, Key=theirs, Body=b"")
    boto3.client("sagemaker").create_endpoint(EndpointName="other", EndpointConfigName=sagemaker.config)
    with pytest.raises(AwsError, match="did not make"):
        delete("other")
    delete("reviews")
    assert (holdings()["objects"], holdings()["endpoints"]) == ([theirs], ["other"])


def test_a_serverless_hub_model_with_a_script(sagemaker, model):
    deploy("an/id", **USUAL | {"instance_type": None}, serverless=True, memory=2048, code=f"{model}/code")
    assert sagemaker.calls["CreateModel"]["PrimaryContainer"]["Environment"]["HF_MODEL_ID"] == "an/id"
    assert (
        sagemaker.calls["CreateEndpointConfig"]["ProductionVariants"][0]["ServerlessConfig"]["MemorySizeInMB"] == 2048
    )
    body = boto3.client("s3").get_object(Bucket=BUCKET, Key=holdings()["objects"][0])["Body"].read()
    assert "code/inference.py" in tarfile.open(fileobj=io.BytesIO(body)).getnames()  # noqa: SIM115


def test_an_asynchronous_endpoint(sagemaker):
    deploy("s3://mine/model.tar.gz", **USUAL, async_output="s3://mine/answers/", max_instances=2)
    assert (
        sagemaker.calls["CreateEndpointConfig"]["AsyncInferenceConfig"]["OutputConfig"]["S3OutputPath"]
        == "s3://mine/answers/"
    )
    assert sagemaker.calls["CreateModel"]["PrimaryContainer"]["Environment"]["MMS_MAX_REQUEST_SIZE"] == str(2**30)
    assert "Backlog" in str(holdings()["scaling"].policies)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"name": "my_model"}, "hyphens"),
        ({"serverless": True}, "no instances"),
        ({"precision": "int4"}, "PRECISION"),
        ({"role": "Absent"}, "no role"),
    ],
)
def test_mistakes_are_caught_before_anything_is_made(sagemaker, model, wrong, words):
    with pytest.raises((AwsError, StartupError), match=words):
        deploy(model, **USUAL | wrong)
    assert not any(holdings().values())


def test_a_dry_run_calls_nothing_and_shows_no_token(sagemaker, model, capsys):
    deploy(model, **USUAL, env={"HF_TOKEN": "hf_secret"}, dry_run=True)
    printed = capsys.readouterr().out
    assert (sagemaker.calls, "sagemaker.create_model" in printed, "hf_secret" in printed) == ({}, True, False)


@pytest.mark.parametrize("fails", [False, True])
def test_a_batch_job_leaves_only_its_input(sagemaker, model, fails):
    s3, sagemaker.fails = boto3.client("s3"), fails
    s3.create_bucket(Bucket="data")
    for name in "ab":
        s3.put_object(Bucket="data", Key=f"in/{name}.csv", Body=b"\xef\xbb\xbfid;Text\r\n1;Good\r\n")
    where = {"name": "score", "instance_type": "ml.m5.xlarge", "instances": 3, "content_type": None, "bucket": None}
    with pytest.raises(AwsError, match="did not pass") if fails else contextlib.nullcontext():
        batch.transform(
            account.Account(), Container(model, "image:1", ROLE), "s3://data/in/", "s3://data/out/", **where
        )
    job = sagemaker.calls["CreateTransformJob"]
    assert (job["TransformInput"]["ContentType"], job["TransformResources"]["InstanceCount"]) == ("text/csv", 2)
    assert sagemaker.calls["CreateModel"]["PrimaryContainer"]["Environment"] == {"SAGEMAKER_HF_CSV_HEADER": "id;Text"}
    assert (holdings()["models"], holdings()["objects"]) == ([], ["in/a.csv", "in/b.csv"])
