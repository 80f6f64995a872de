"""Prices, and `bench` and `compare` with an endpoint."""

import json
import re
import time

import boto3
import pytest

from sagemaker_hf_inference import deploy
from tests.support.accounts import SERVERLESS, USUAL
from tests.support.aws_basics import error
from tests.support.captures import as_lines, event


@pytest.mark.parametrize(
    ("options", "planned", "running"),
    [
        (USUAL | {"min_instances": 2}, "$0.500 an hour, $365 a month, for 2 x ml.m5.xlarge", None),
        (USUAL | {"max_instances": 4}, "$0.250 to $1.00 an hour, $182 to $730 a month, for 1 to 4 x", "$0.250 an hour"),
        (USUAL | {"min_instances": 0}, "$0 to $0.250 an hour, $0 to $182 a month", "$0.250 an hour"),
        (SERVERLESS, "$0.288 for an hour of requests, $210 for a month of them. Nothing while idle", None),
        (USUAL | {"instance_type": "ml.c5.large"}, "not known, as AWS's price list could not be read. It has no", None),
    ],
)
def test_a_dry_run_and_status_give_the_price(aws, cli, capsys, options, planned, running):
    deploy("an/id", **options, dry_run=True)
    assert f"Price: {planned}" in capsys.readouterr().out
    deploy("an/id", **options)
    assert re.search(f"Price +{re.escape(running or planned)}", cli("status", "reviews").stdout)


def test_without_the_price_list_all_else_is_shown(aws, cli):
    def deny(operation):
        if operation == "GetProducts":
            raise error("AccessDeniedException")

    deploy("an/id", **USUAL)
    aws.before = deny
    for command, rest in ((["status"], "image:1"), (["bench", "--requests=2", "--endpoint"], "Requests/s")):
        result = cli(*command, "reviews")
        assert result.exit_code == 0 and "price list could not be read" in result.stdout and rest in result.stdout


@pytest.mark.parametrize("options", [USUAL | {"min_instances": 2}, SERVERLESS], ids=["instances", "serverless"])
def test_the_cost_of_a_million_requests_follows_from_the_figures_beside_it(aws, cli, options):
    deploy("an/id", **options)
    aws.sagemaker.container = lambda _: (time.sleep(0.02), (200, "[]"))[1]
    row = cli("bench", "--endpoint", "reviews", "--clients", 1, "--requests", 5).stdout.splitlines()[1].split()
    per_second, cost = float(row[1]), float(row[-1].strip("$"))
    assert cost == pytest.approx(1e6 / per_second * (0.00008 if "serverless" in options else 0.5 / 3600), rel=0.2)


def test_bench_names_a_refusal(aws, cli):
    deploy("an/id", **USUAL)
    aws.sagemaker.answer = (400, '{"message": "Too long."}')
    assert "Too long. (status 400)" in cli("bench", "--endpoint", "reviews").output


def test_captures_in_s3_against_an_endpoint(aws, cli):
    deploy("an/id", **USUAL, component="a")
    aws.sagemaker.container = lambda request: (200, json.dumps(json.loads(request["Body"])["inputs"] * 2))
    events, s3 = [event({"inputs": n}, 2 * n, customAttributes=["a=b"]) for n in range(4)], boto3.client("s3")
    s3.create_bucket(Bucket="audit")
    s3.put_object(Bucket="audit", Key="reviews/AllTraffic/2026/03/02/10/1.jsonl", Body=as_lines(events))
    s3.put_object(Bucket="audit", Key="reviews-2/1.jsonl", Body=as_lines([event({"inputs": 1}, 3)]))
    result = cli("compare", "--endpoint", "reviews", "s3://audit/reviews")
    assert (result.exit_code, "4 of 4 answers agree" in result.stdout) == (0, True)
    assert aws.sagemaker.requests[-1]["CustomAttributes"] == "a=b"
    assert cli("compare", "--endpoint", "reviews", "s3://audit/reviews-2/1.jsonl").exit_code == 1
    assert cli("compare", "--endpoint", "reviews", "s3://audit/", "--against", "reviews").exit_code == 0
    assert "There are no files" in cli("compare", "--endpoint", "reviews", "s3://audit/other").output
