"""What the stand-ins for AWS's services share."""

import time
from datetime import datetime, timezone

import boto3
from botocore.exceptions import ClientError

NUMBER = "123456789012"


def error(code, message="no", **more):
    return ClientError({"Error": {"Code": code, "Message": message}, **more}, "the operation")


def now():
    return datetime.now(timezone.utc)


def place(uri):
    return dict(zip(("Bucket", "Key"), uri.removeprefix("s3://").split("/", 1), strict=True))


def write_log(group, stream, *lines):
    logs = boto3.client("logs")
    if group not in [one["logGroupName"] for one in logs.describe_log_groups(logGroupNamePrefix=group)["logGroups"]]:
        logs.create_log_group(logGroupName=group)
    if not logs.describe_log_streams(logGroupName=group, logStreamNamePrefix=stream)["logStreams"]:
        logs.create_log_stream(logGroupName=group, logStreamName=stream)
    events = [{"timestamp": int(time.time() * 1000), "message": line} for line in lines]
    logs.put_log_events(logGroupName=group, logStreamName=stream, logEvents=events)
