import re

import boto3
import pytest

from sagemaker_hf_inference import deploy
from sagemaker_hf_inference.aws import monitoring
from sagemaker_hf_inference.aws.account import Account
from tests.support.accounts import KEY, SERVERLESS, USUAL, their_autoscaling, their_endpoint
from tests.support.fake_aws import ROLE, error, write_log

GROUP = "/aws/sagemaker/Endpoints/reviews"


def facts(result):
    return [tuple(re.split("  +", line, maxsplit=1)) for line in result.stdout.splitlines()]


def test_the_status_of_an_endpoint(aws, cli, model):
    their_endpoint()
    their_autoscaling()
    deploy(model, **USUAL, create_alarms=True)
    aws.calls.clear()
    result = cli("status", "reviews")
    assert {
        ("Status", "InService"),
        ("Instances", "1 x ml.m5.xlarge, 1 wanted"),
        ("Autoscaling", "1 to 6, by busy; suspended"),
        ("Image", "image:1"),
        ("VPC", "sg-1, subnet-1, subnet-2"),
        ("Network isolation", "on"),
        ("KMS key", KEY),
        ("Capture", "s3://audit/capture"),
        ("Alarm", "sagemaker-hf/reviews/errors: OK"),
    } <= set(facts(result))
    assert (result.exit_code, aws.changes, "hunter2" in result.output) == (0, [], False)


def test_a_missing_permission_hides_only_its_part(aws, cli):
    def deny(operation):
        if operation == "DescribeAlarms":
            raise error("AccessDenied")

    deploy("an/id", **SERVERLESS)
    aws.before = deny
    shown = dict(facts(cli("status", "reviews")))
    assert (shown["Model"], shown["Serverless"]) == ("an/id", "4096 MB, 10 requests at once")
    assert shown["Alarm"].startswith("cannot be read")


def test_a_failed_endpoint_says_why_and_exits_with_1(aws, cli):
    aws.sagemaker.failure = "No capacity."
    their_endpoint()
    result = cli("status", "reviews")
    assert (result.exit_code, dict(facts(result))["Last failure"]) == (1, "No capacity.")


@pytest.mark.parametrize("command", ["status", "logs"])
def test_an_unknown_name(aws, cli, command):
    result = cli(command, "absent")
    assert (result.exit_code, "--region" in result.output) == (1, True)


def test_the_log_has_every_instance_and_no_terminal_codes(aws, cli):
    write_log(GROUP, "blue/i-1", "one \x1b[31mred\x1b[0m \x1b]0;title\x07")
    write_log(GROUP, "blue/i-2", "two")
    assert [line.split(" ", 1)[1] for line in cli("logs", "reviews").stdout.splitlines()] == [
        "i-1 one red ]0;title",
        "i-2 two",
    ]


def test_following_gives_each_line_once_through_failed_polls(aws):
    def later(operation):
        polls = aws.operations.count("FilterLogEvents")
        if polls in (3, 4):
            raise error("ThrottlingException")
        if polls in (2, 6):
            write_log(GROUP, f"blue/i-{polls}", f"poll {polls}")

    write_log(GROUP, "blue/i-1", "first")
    aws.before = later
    lines = monitoring.log_lines(Account(), "reviews", None, None, follow=True)
    assert [next(lines).split(" ", 2)[2] for _ in range(3)] == ["first", "poll 2", "poll 6"]


def test_a_batch_job_has_a_status_and_a_log_too(aws, cli):
    boto3.client("s3").create_bucket(Bucket="data")
    boto3.client("s3").put_object(Bucket="data", Key="a.txt", Body=b"a")
    cli("transform", "an/id", "s3://data/a.txt", "--output", "s3://data/out", "--role", ROLE, "--image", "image:1",
        "--instance-type", "ml.m5.large")  # fmt: skip
    (name,) = aws.sagemaker.jobs
    assert dict(facts(cli("status", name))).items() >= {"Status": "Completed", "Output": "s3://data/out"}.items()
    assert f"scoring for {name}" in cli("logs", name).stdout
