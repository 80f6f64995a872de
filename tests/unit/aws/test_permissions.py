"""The docs' table of permissions is exactly what our calls take. `conftest.py` holds every other test to it too."""

import boto3
import pytest

from sagemaker_hf_inference import AwsError, delete, deploy
from tests.support.accounts import (
    KEY,
    USUAL,
    documented_permissions,
    permissions_for,
    their_autoscaling,
    their_endpoint,
)
from tests.support.fake_aws import ROLE
from tests.support.fake_codebuild import OCI

ROWS = documented_permissions()


def needed(aws):
    actions = permissions_for(aws.calls)
    aws.calls.clear()
    return actions


def test_each_row_has_what_its_feature_needs_and_no_more(new_account, model, cli, request_file):
    aws = new_account()
    boto3.client("iam").create_role(RoleName="Hosting", AssumeRolePolicyDocument="{}")
    aws.sagemaker.failure = "No capacity."
    with pytest.raises(AwsError):
        deploy(model, **USUAL | {"role": "Hosting"})
    deploy(model, **USUAL, tags={"a": "b"})
    deploy(model, **USUAL, unset=["tag:a"])
    delete("reviews")
    assert needed(aws) == (always := ROWS["`deploy` and `delete`"])

    def check(row):
        assert needed(aws) - always == ROWS[row] - always

    deploy(model, **USUAL, create_alarms=True)
    delete("reviews")
    check("Alarms")
    deploy(model, **USUAL, kms_key=KEY)
    delete("reviews")
    check("A KMS key")

    deploy(model, **USUAL, asynchronous=True, test_request=request_file)
    delete("reviews")
    deploy(model, **USUAL)
    aws.sagemaker.resize("reviews", 2)
    aws.sagemaker.answer = (500, "no")
    with pytest.raises(AwsError):
        deploy(model, **USUAL, min_instances=3, test_request=request_file)
    assert cli("invoke", "--endpoint", "reviews", "Good").stdout == "[]"
    check("`--test-request` and `invoke`")

    deploy(model, **USUAL, asynchronous=True, min_instances=0)
    deploy(model, **USUAL, min_instances=1, max_instances=2)
    delete("reviews")
    their_endpoint(config={"KmsKeyId": None})
    their_autoscaling()
    deploy(model, **USUAL | {"instance_type": "ml.c5.large"})
    check("Autoscaling")

    deploy("an/id", **(other := USUAL | {"name": "other"}), component="a")
    deploy("an/id", **other)
    deploy(name="other", min_copies=2)
    delete("other")
    check("Inference components")
    deploy("an/id", **other, dry_run=True)
    check("Prices")

    def interrupt_a_build(operation):
        if operation == "BatchGetBuilds":
            raise KeyboardInterrupt

    aws.codebuild.manifest_type = OCI
    cli("build", "--tag", "a=b")
    aws.before = interrupt_a_build
    cli("build")
    check("Building the image")

    def interrupt(operation):
        if aws.operations[-2:] == ["CreateTransformJob", "DescribeTransformJob"]:
            raise KeyboardInterrupt

    boto3.client("s3").create_bucket(Bucket="data")
    boto3.client("s3").put_object(Bucket="data", Key="a.txt", Body=b"a")
    aws.before = interrupt
    cli("transform", model, "s3://data/a.txt", "--output", "s3://data/out", "--role", ROLE, "--image", "image:1",
        "--instance-type", "ml.m5.large")  # fmt: skip
    check("`transform`")

    for name in ("reviews", *aws.sagemaker.jobs):
        assert cli("status", name).stdout and cli("logs", name).stdout
    assert needed(aws) == ROWS["`status` and `logs`"] | ROWS["Prices"]
