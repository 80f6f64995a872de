"""Canaries, alarms and the test request."""

import boto3
import pytest

from sagemaker_hf_inference import AwsError, deploy
from tests.support.accounts import ALARM, USUAL, their_endpoint
from tests.support.fake_aws import error

ERRORS, LATENCY = "sagemaker-hf/reviews/errors", "sagemaker-hf/reviews/latency"
TWO = USUAL | {"min_instances": 2}


def guardrails(aws):
    """The last update's way of shifting traffic, and its alarms."""
    config = aws.last("UpdateEndpoint").get("DeploymentConfig", {})
    shift = config.get("BlueGreenUpdatePolicy", {}).get("TrafficRoutingConfiguration")
    return shift, [one["AlarmName"] for one in config.get("AutoRollbackConfiguration", {}).get("Alarms", [])]


def test_a_canary_and_its_alarms_hold_for_later_updates_until_unset(aws):
    boto3.client("cloudwatch").put_metric_alarm(AlarmName="theirs", **ALARM)
    canary = {"Type": "CANARY", "CanarySize": {"Type": "CAPACITY_PERCENT", "Value": 25}, "WaitIntervalInSeconds": 300}
    deploy("an/id", **TWO)
    for flags in ({"canary": 25, "alarms": ["theirs"], "create_alarms": True}, {}):
        deploy("an/id", **TWO, **flags)
        assert guardrails(aws) == (canary, ["theirs", ERRORS, LATENCY])
    for flags in ({"unset": ["canary", "alarm"]}, {}, {}):
        deploy("an/id", **TWO, **flags)
        assert guardrails(aws) == (None, [])


def test_another_alarm_replaces_the_last_one_but_not_those_that_we_created(aws):
    for name in ("first", "second"):
        boto3.client("cloudwatch").put_metric_alarm(AlarmName=name, **ALARM)
    deploy("an/id", **TWO, alarms=["first"], create_alarms=True)
    deploy(name="reviews", alarms=["second"])
    assert guardrails(aws)[1] == ["second", ERRORS, LATENCY]


@pytest.mark.parametrize("flags", [{"alarms": ["theirs"]}, {"unset": ["canary"]}])
def test_an_alarm_without_a_canary_is_watched_for_a_while(aws, flags):
    boto3.client("cloudwatch").put_metric_alarm(AlarmName="theirs", **ALARM)
    deploy("an/id", **TWO, **({} if "alarms" in flags else {"canary": 10, "alarms": ["theirs"]}))
    deploy("an/id", **TWO, **flags)
    assert guardrails(aws) == ({"Type": "ALL_AT_ONCE", "WaitIntervalInSeconds": 300}, ["theirs"])
    assert aws.last("UpdateEndpoint")["DeploymentConfig"]["BlueGreenUpdatePolicy"]["TerminationWaitInSeconds"] == 300


def test_a_teams_rolling_updates_carry_over(aws, model):
    rolling = {
        "RollingUpdatePolicy": {"MaximumBatchSize": {"Type": "INSTANCE_COUNT", "Value": 1}, "WaitIntervalInSeconds": 60}
    }
    their_endpoint(endpoint={"DeploymentConfig": rolling})
    deploy(model, **USUAL)
    assert aws.last("UpdateEndpoint")["DeploymentConfig"] == rolling


def test_our_alarms_watch_the_endpoints_variant_and_keep_an_operators_tuning(aws, model):
    their_endpoint()
    deploy(model, **USUAL, create_alarms=True)
    alarms = aws.state()["alarms"]
    assert [(one["MetricName"], one["Threshold"]) for one in alarms.values()] == [
        ("Invocation5XXErrors", 0.01),
        ("ModelLatency", 1e7),
    ]
    assert [one["Value"] for one in alarms[ERRORS]["Dimensions"]] == ["reviews", "blue"]
    boto3.client("cloudwatch").put_metric_alarm(AlarmName=LATENCY, AlarmActions=["arn:aws:sns:::pager"], **ALARM)
    tuned = aws.state()["alarms"]
    deploy(model, **USUAL, create_alarms=True)
    assert aws.state()["alarms"] == tuned
    deploy(model, **USUAL, create_alarms=True, alarm_latency=2)
    assert aws.state()["alarms"][LATENCY] == tuned[LATENCY] | {"Threshold": 2e6}


def test_an_alarm_that_is_firing_stops_an_update_before_it_starts(aws):
    deploy("an/id", **TWO, canary=50, create_alarms=True)
    boto3.client("cloudwatch").set_alarm_state(AlarmName=ERRORS, StateValue="ALARM", StateReason="test")
    aws.calls.clear()
    with pytest.raises(AwsError, match=r"is firing.*--unset alarm"):
        deploy("an/id", **TWO)
    assert aws.changes == []
    deploy("an/id", **TWO, unset=["alarm"])
    assert guardrails(aws)[1] == []


def test_a_composite_alarm_is_watched_shown_and_stops_an_update(aws, cli):
    aws.composite_alarms["health"] = "OK"
    deploy("an/id", **TWO)
    deploy("an/id", **TWO, alarms=["health"])
    assert guardrails(aws)[1] == ["health"]
    aws.composite_alarms["health"] = "ALARM"
    assert "health: ALARM" in cli("status", "reviews").stdout
    with pytest.raises(AwsError, match="'health' is firing"):
        deploy("an/id", **TWO)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("is_update", [False, True])
def test_a_failed_test_request_rolls_back(aws, model, request_file, is_update, asynchronous):
    options = USUAL | {"asynchronous": asynchronous, "test_request": request_file}
    if is_update:
        deploy(model, **options)
        assert len(aws.state()["objects"]) == 1, "the test's own files are gone"
        aws.sagemaker.resize("reviews", 5)
    before, aws.sagemaker.answer = aws.state(), (500, '{"message": "predict_fn raised KeyError."}')
    with pytest.raises(AwsError, match=r"(?s)failed its test request: predict_fn raised KeyError.*loading reviews-"):
        deploy(model, **options)
    assert aws.state() == before
    assert (
        aws.sagemaker.requests[-1].items() >= {"Body": b'{"inputs": "Good"}', "ContentType": "application/json"}.items()
    )


def test_the_way_back_is_direct_and_restores_the_number_of_instances(aws, request_file):
    deploy("an/id", **TWO, canary=50, create_alarms=True)
    aws.sagemaker.resize("reviews", 3)
    before, aws.sagemaker.answer = aws.state(), (400, "no")
    with pytest.raises(AwsError, match="test request"):
        deploy("an/id", **USUAL, min_instances=8, test_request=request_file)
    assert (aws.state(), guardrails(aws)) == (before, (None, []))


def test_the_test_request_waits_for_a_model_of_many_to_load(aws, request_file):
    def loading(operation):
        if operation == "InvokeEndpoint" and aws.operations.count(operation) < 3:
            raise error("ModelNotReadyException")

    aws.before = loading
    deploy("s3://mine/models", **USUAL, multi_model=True, test_request=request_file, target_model="one.tar.gz")
    assert [request["TargetModel"] for request in aws.sagemaker.requests] == ["one.tar.gz"]
