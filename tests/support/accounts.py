"""Accounts to deploy into, and the permissions that the docs give for that."""

import re
from datetime import datetime, timezone
from pathlib import Path

import boto3

from tests.support.fake_aws import DIMENSION, NUMBER, ROLE
from tests.support.fake_codebuild import PUSH

USUAL = {"name": "reviews", "role": ROLE, "image": "image:1", "instance_type": "ml.m5.xlarge"}
SERVERLESS = USUAL | {"instance_type": None, "serverless": True}
BUCKET = f"sagemaker-us-east-1-{NUMBER}"
KEY = f"arn:aws:kms:us-east-1:{NUMBER}:key/1234"
VPC = {"SecurityGroupIds": ["sg-1"], "Subnets": ["subnet-1", "subnet-2"]}
CAPTURE = {
    "EnableCapture": True,
    "InitialSamplingPercentage": 20,
    "DestinationS3Uri": "s3://audit/capture",
    "CaptureOptions": [{"CaptureMode": "Input"}],
}
ALARM = {"Namespace": "AWS/SageMaker", "Statistic": "Average", "Period": 60, "EvaluationPeriods": 1, "Threshold": 80.0,
         "ComparisonOperator": "GreaterThanThreshold", "MetricName": "CPUUtilization"}  # fmt: skip


def their_endpoint(model=None, container=None, config=None, variant=None, endpoint=None):
    """An endpoint that another tool made, with all that a production account asks for."""
    client, tags = boto3.client("sagemaker"), [{"Key": "team", "Value": "search"}]
    environment = {"DATABASE_URL": "postgres://me:hunter2@db", "HF_TASK": "zero-shot-classification"}
    container = {"Image": "old:1", "ModelDataUrl": "s3://theirs/m.tar.gz", "Environment": environment} | (
        container or {}
    )
    usual = {"PrimaryContainer": container, "VpcConfig": VPC, "EnableNetworkIsolation": True, "Tags": tags}
    client.create_model(ModelName="theirs", ExecutionRoleArn=ROLE, **without_none(usual | (model or {})))
    usual = {"VariantName": "blue", "ModelName": "theirs", "InstanceType": "ml.m5.xlarge", "InitialInstanceCount": 1}
    variants = [without_none(usual | (variant or {}))]
    usual = {"ProductionVariants": variants, "KmsKeyId": KEY, "DataCaptureConfig": CAPTURE, "Tags": tags}
    client.create_endpoint_config(EndpointConfigName="theirs", **without_none(usual | (config or {})))
    client.create_endpoint(EndpointName="reviews", EndpointConfigName="theirs", Tags=tags, **endpoint or {})
    while client.describe_endpoint(EndpointName="reviews")["EndpointStatus"] == "Creating":
        pass


def their_autoscaling(variant="blue"):
    """Bounds, a suspension, tags, a step policy that an alarm runs, and a schedule."""
    client = boto3.client("application-autoscaling")
    where = {
        "ServiceNamespace": "sagemaker",
        "ResourceId": f"endpoint/reviews/variant/{variant}",
        "ScalableDimension": DIMENSION,
    }
    client.register_scalable_target(
        **where, MinCapacity=1, MaxCapacity=6, SuspendedState={"DynamicScalingInSuspended": True}, Tags={"a": "b"}
    )
    steps = {
        "AdjustmentType": "ChangeInCapacity",
        "StepAdjustments": [{"MetricIntervalLowerBound": 0.0, "ScalingAdjustment": 2}],
    }
    policy = client.put_scaling_policy(
        **where, PolicyName="busy", PolicyType="StepScaling", StepScalingPolicyConfiguration=steps
    )
    actions = [f"arn:aws:sns:us-east-1:{NUMBER}:pager", policy["PolicyARN"]]
    boto3.client("cloudwatch").put_metric_alarm(AlarmName="busy", AlarmActions=actions, **ALARM)
    client.put_scheduled_action(
        **where, ScheduledActionName="mornings", Schedule="cron(0 7 * * ? *)", Timezone="Europe/Paris",
        StartTime=datetime(2020, 1, 1, tzinfo=timezone.utc), ScalableTargetAction={"MinCapacity": 4},
    )  # fmt: skip
    return where


def without_none(fields):
    return {name: value for name, value in fields.items() if value is not None}


def documented_permissions():
    """The IAM actions in each row of the docs' table."""
    page = (Path(__file__).parents[2] / "docs/endpoints.md").read_text()
    rows = {}
    for title, cell in re.findall(r"^\| (.+?) \| (.*`.*) \|$", page.partition("## Permissions")[2], re.MULTILINE):
        rows[title], service = set(), None
        for named, action in re.findall(r"`(?:([a-z0-9-]+):)?([A-Z]\w+)?`", cell):
            service = named or service
            rows[title] |= {f"{service}:{action}"} if action else set()
    return rows


def permissions_for(calls):
    """The IAM actions that calls take, with those that AWS asks for because of what is in a request."""
    renamed = {"HeadBucket": "ListBucket", "ListObjectsV2": "ListBucket", "HeadObject": "GetObject"}
    tagging = {
        "sagemaker": "AddTags",
        "cloudwatch": "TagResource",
        "application-autoscaling": "TagResource",
        "iam": "TagRole",
        "ecr": "TagResource",
    }
    actions = set()
    for service, operation, request in calls:
        actions.add(f"{service.removesuffix('-runtime')}:{renamed.get(operation, operation)}")
        actions |= (
            {f"{service}:{tagging[service]}"}
            if "Tags" in request or (service == "ecr" and "tags" in request)
            else set()
        )
        actions |= {"iam:PassRole"} if {"ExecutionRoleArn", "serviceRole"} & {*request} else set()
        actions |= {f"ecr:{action}" for action in PUSH} if operation == "GetAuthorizationToken" else set()
        actions |= {"kms:GenerateDataKey", "kms:Decrypt"} if "SSEKMSKeyId" in request else set()
        actions |= {"kms:CreateGrant", "kms:DescribeKey"} if "KmsKeyId" in request else set()
        if operation == "RegisterScalableTarget":
            is_variant = request["ScalableDimension"] == DIMENSION
            resizing = "UpdateEndpointWeightsAndCapacities" if is_variant else "UpdateInferenceComponentRuntimeConfig"
            actions |= {"iam:CreateServiceLinkedRole", f"sagemaker:{resizing}"}
            actions |= {f"cloudwatch:{one}" for one in ("PutMetricAlarm", "DescribeAlarms", "DeleteAlarms")}
    return actions - {"sts:GetCallerIdentity"}  # which needs none
