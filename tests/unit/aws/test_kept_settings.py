"""An update changes what it is told to, and nothing else."""

import json

import boto3
import pytest

from sagemaker_hf_inference import AwsError, delete, deploy
from tests.support.accounts import BUCKET, KEY, SERVERLESS, USUAL, their_autoscaling, their_endpoint
from tests.support.fake_aws import NUMBER, place

VARIABLES = "model.PrimaryContainer.Environment"
VARIANT = "config.ProductionVariants"
FLAGS = {"task": "fill-mask", "server": "native", "engine": "onnx", "precision": "int8", "env": {"A": "b"}}
PRODUCTION = {
    "subnets": ["subnet-1"], "security_groups": ["sg-1"], "network_isolation": True, "kms_key": KEY, "tags": {"a": "b"},
    "capture": "s3://audit/", "volume_size": 50, "startup_timeout": 900, "download_timeout": 600, "min_instances": 2,
    "max_instances": 4, "scaling_target": 3, "canary": 25, "create_alarms": True,
}  # fmt: skip


def settings(aws):
    """All of the account, flat, less the name of the version in service."""

    def flat(value, path):
        if not isinstance(value, dict):
            return {path: value}
        return {key: one for name, part in value.items() for key, one in flat(part, f"{path}.{name}").items()}

    config, variant, model = aws.live()
    state, endpoint = aws.state(), aws.sagemaker.endpoints["reviews"]
    tags = [state["tags"][arn] for arn in (model["ModelArn"], config["EndpointConfigArn"], endpoint["EndpointArn"])]
    parts = {
        "model": model,
        "config": config | {"ProductionVariants": variant},
        "guardrails": endpoint.get("LastDeploymentConfig"),
        "tags": [{key: value for key, value in one.items() if ":" not in key} for one in tags],
        **{kind: state[kind] for kind in ("scaling", "alarms", "objects", "buckets")},
    }
    named = ("ModelName", "ModelArn", "EndpointConfigName", "EndpointConfigArn", "CreationTime")
    return {key[1:]: value for key, value in flat(parts, "").items() if not key.endswith(named)}


def changed_by(aws, *model, **options):
    before = settings(aws)
    deploy(*model, name="reviews", **options)
    after = settings(aws)
    return {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}


def environment(aws):
    return aws.live()[2]["PrimaryContainer"]["Environment"]


def as_the_last_release_made_it(aws):
    """It listed every variable that it had set, and made no note of the bucket."""
    tags = aws.sagemaker.tags[aws.live()[2]["ModelArn"]]
    del tags["sagemaker-hf:bucket"]
    tags.pop("sagemaker-hf:chosen-variables", None)
    tags["sagemaker-hf:variables-01"] = ":".join(sorted(environment(aws)))


ENDPOINTS = {
    "a folder": lambda model: deploy(model, **USUAL, **FLAGS, **PRODUCTION),
    "a Hub model and a script": lambda model: deploy("an/id", **USUAL, **FLAGS, revision="v2", code=f"{model}/code"),
    "an S3 prefix": lambda model: deploy("s3://mine/model/", **USUAL | {"instance_type": "ml.g5.xlarge"}),
    "serverless": lambda model: deploy(model, **SERVERLESS, memory=2048, max_concurrency=3),
    "asynchronous": lambda model: deploy(model, **USUAL, asynchronous=True, min_instances=0, max_instances=2),
    "multi-model": lambda model: deploy(f"{model}/..", **USUAL, multi_model=True),
    "theirs": lambda _: (their_endpoint(container={"Mode": "SingleModel"}), their_autoscaling()),
    "theirs, asynchronous": lambda _: their_endpoint(
        config={"AsyncInferenceConfig": {"OutputConfig": {"S3OutputPath": "s3://out/"}}, "DataCaptureConfig": None}
    ),
    "theirs, serverless": lambda _: their_endpoint(
        model={"VpcConfig": None, "EnableNetworkIsolation": None},
        config={"DataCaptureConfig": None},
        variant={"InstanceType": None, "InitialInstanceCount": None,
                 "ServerlessConfig": {"MemorySizeInMB": 1024, "MaxConcurrency": 1}},
    ),
}  # fmt: skip


@pytest.mark.parametrize("endpoint", ENDPOINTS)
def test_an_update_of_the_image_changes_only_the_image(aws, model, endpoint):
    ENDPOINTS[endpoint](model)
    if not endpoint.startswith("theirs"):
        as_the_last_release_made_it(aws)
    for image in ("image:2", "image:3"):
        assert changed_by(aws, image=image) == {"model.PrimaryContainer.Image": image}
    if not endpoint.startswith("theirs"):
        delete("reviews")
        assert {kind for kind, held in aws.state().items() if held} <= {"buckets"}


def test_it_takes_one_line_and_says_one_change(aws, model, cli):
    deploy(model, **USUAL, asynchronous=True, task="fill-mask")
    aws.calls.clear()
    for more in (["--dry-run"], []):
        assert aws.changes == []
        printed = cli("deploy", "--name", "reviews", "--image", "image:2", *more).stdout
        changes = [line for line in printed.splitlines() if line.startswith(("  ~", "  +", "  -"))]
        assert changes == ['  ~ Model.PrimaryContainer.Image: "image:1" -> "image:2"']
        assert "s3.upload_file" not in printed and "s3.delete_object" not in printed
    assert "invoke_endpoint_async" in printed


def test_the_whole_command_again_without_its_options_resets_none(aws, model):
    deploy("an/id", **USUAL, **FLAGS, revision="v2", code=f"{model}/code", asynchronous=True)
    again = {key: value for key, value in USUAL.items() if key != "name"} | {"image": "image:2"}
    assert changed_by(aws, "an/id", **again) == {"model.PrimaryContainer.Image": "image:2"}


def test_each_flag_and_each_unset_changes_its_own_part(aws):
    deploy("an/id", **USUAL, **FLAGS, revision="v2")
    role = f"arn:aws:iam::{NUMBER}:role/Other"
    for options, changes in [
        ({"role": role}, {"model.ExecutionRoleArn": role}),
        ({"instance_type": "ml.c5.large"}, {f"{VARIANT}.InstanceType": "ml.c5.large"}),
        ({"min_instances": 3}, {f"{VARIANT}.InitialInstanceCount": 3}),
        ({"env": {"C": "d"}}, {f"{VARIABLES}.C": "d"}),
        ({"revision": "v3"}, {f"{VARIABLES}.HF_MODEL_REVISION": "v3"}),
        ({"unset": ["env:A"]}, {f"{VARIABLES}.A": None}),
        ({"unset": ["revision"]}, {f"{VARIABLES}.HF_MODEL_REVISION": None}),
        ({"unset": ["task"]}, {f"{VARIABLES}.HF_TASK": None}),
        ({"unset": ["server"]}, {f"{VARIABLES}.SAGEMAKER_HF_SERVER": None}),
        ({"unset": ["engine"]}, {f"{VARIABLES}.SAGEMAKER_HF_ENGINE": None}),
        ({"unset": ["precision"]}, {f"{VARIABLES}.SAGEMAKER_HF_PRECISION": None}),
        ({"env": {"SAGEMAKER_HF_TASK": "fill-mask"}}, {f"{VARIABLES}.SAGEMAKER_HF_TASK": "fill-mask"}),
        ({"unset": ["task"]}, {f"{VARIABLES}.SAGEMAKER_HF_TASK": None}),
    ]:
        assert changed_by(aws, **options) == changes


def test_a_serverless_size_stays_until_it_is_unset(aws):
    deploy("an/id", **SERVERLESS, memory=2048, max_concurrency=3)
    size = f"{VARIANT}.ServerlessConfig"
    assert changed_by(aws, memory=1024) == {f"{size}.MemorySizeInMB": 1024}
    assert changed_by(aws, serverless=True, unset=["max-concurrency"]) == {f"{size}.MaxConcurrency": 10}
    assert changed_by(aws, unset=["memory"]) == {f"{size}.MemorySizeInMB": 4096}


@pytest.mark.parametrize(
    ("first", "is_old", "then", "left"),
    [
        (SERVERLESS, False, {"instance_type": "ml.m5.large"}, {}),
        (SERVERLESS, True, {"instance_type": "ml.m5.large", "unset": ["serverless"]}, {}),
        (SERVERLESS | {"server": "native"}, False, {"instance_type": "ml.m5.large"}, {"SAGEMAKER_HF_SERVER": "native"}),
        (SERVERLESS | {"server": "mms"}, True, {"instance_type": "ml.m5.large"}, {"SAGEMAKER_HF_SERVER": "mms"}),
    ],
)
def test_the_variables_of_a_kind_go_with_it_and_the_users_stay(aws, first, is_old, then, left):
    deploy("an/id", **first, env={"A": "b"})
    if is_old:
        as_the_last_release_made_it(aws)
    deploy(name="reviews", image="image:2")
    deploy(name="reviews", **then)
    variant = aws.live()[1]
    assert environment(aws) == {"HF_MODEL_ID": "an/id", "A": "b"} | left
    assert "ServerlessConfig" not in variant and "RoutingConfig" in variant


def test_what_belonged_to_a_hub_model_goes_with_it(aws, model):
    trusted = {"HF_TRUST_REMOTE_CODE": "true"}
    deploy("old/id", **USUAL, revision="v1", task="fill-mask", env=trusted)
    deploy("new/id", name="reviews")
    assert environment(aws) == {"HF_MODEL_ID": "new/id", "HF_TASK": "fill-mask"}
    deploy(name="reviews", revision="v2", env=trusted)
    deploy(model, name="reviews")
    assert environment(aws) == {"HF_TASK": "fill-mask"} | trusted
    deploy("old/id", name="reviews", unset=["code"])
    assert (environment(aws), aws.state()["objects"]) == ({"HF_MODEL_ID": "old/id", "HF_TASK": "fill-mask"}, [])


def test_the_same_archive_again_is_no_other_model(aws):
    deploy("s3://mine/script.tar.gz", **USUAL, env={"HF_MODEL_ID": "an/id"}, revision="v1")
    assert changed_by(aws, "s3://mine/script.tar.gz") == {}


@pytest.mark.parametrize("is_old", [False, True])
def test_uploads_go_on_going_to_the_bucket_that_was_given(aws, model, is_old):
    boto3.client("s3").create_bucket(Bucket="mine")
    deploy(model, **USUAL, bucket="mine")
    if is_old:
        as_the_last_release_made_it(aws)
    buckets = []
    for source, options in [(None, {}), (model, {}), (model, {"unset": ["bucket"]}), (model, {})]:
        deploy(source, name="reviews", **options)
        buckets.append(place(aws.live()[2]["PrimaryContainer"]["ModelDataUrl"])["Bucket"])
    assert (buckets, len(aws.state()["objects"])) == (["mine", "mine", BUCKET, BUCKET], 1)


def test_an_upload_that_stays_gets_a_new_key(aws, model):
    deploy(model, **USUAL)
    files = aws.files()
    for options, key in [({"kms_key": KEY}, KEY), ({"unset": ["kms-key"]}, None)]:
        deploy(name="reviews", **options)
        (upload,) = aws.state()["objects"]
        assert (boto3.client("s3").head_object(Bucket=BUCKET, Key=upload).get("SSEKMSKeyId"), aws.files()) == (
            key,
            files,
        )


def test_an_upload_stays_while_any_field_names_it(aws, model):
    deploy(model, **USUAL)
    (upload,) = aws.state()["objects"]
    source = {"S3Uri": f"s3://{BUCKET}/{upload}", "S3DataType": "S3Object", "CompressionType": "Gzip"}
    draft = {"AdditionalModelDataSources": [{"ChannelName": "draft", "S3DataSource": source}]}
    deploy("an/id", name="reviews", unset=["code"], override={"Model": {"PrimaryContainer": draft}})
    assert aws.state()["objects"] == [upload]


@pytest.mark.parametrize("endpoint", ["a folder", "multi-model"])
def test_a_failed_update_leaves_the_upload_that_it_shared(aws, model, endpoint):
    ENDPOINTS[endpoint](model)
    before, aws.sagemaker.failure = aws.state(), "The image was not found."
    with pytest.raises(AwsError, match="not found"):
        deploy(name="reviews", image="image:2")
    assert aws.state() == before


def test_their_host_image_changes_only_with_the_containers(aws):
    their_endpoint(variant={"InstanceType": "ml.g5.xlarge"})
    assert changed_by(aws, env={"A": "b"}) == {f"{VARIABLES}.A": "b"}
    assert changed_by(aws, image="ours:1").keys() == {"model.PrimaryContainer.Image", f"{VARIANT}.InferenceAmiVersion"}


@pytest.mark.parametrize("one_model", ["folder", "s3://mine/model.tar.gz", "s3://mine/model/", "an/id"])
def test_one_model_is_not_taken_for_many(aws, model, one_model):
    boto3.client("s3").create_bucket(Bucket="mine")
    boto3.client("s3").put_object(Bucket="mine", Key="model/config.json", Body=json.dumps({}))
    deploy("s3://mine/models", **USUAL, multi_model=True)
    source = model if one_model == "folder" else one_model
    with pytest.raises(AwsError, match="--unset multi-model"):
        deploy(source, name="reviews")
    deploy(source, name="reviews", unset=["multi-model"])
    assert "Mode" not in aws.live()[2]["PrimaryContainer"]
