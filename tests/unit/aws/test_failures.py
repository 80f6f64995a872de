"""Whatever goes wrong, a deployment is either whole or gone."""

import itertools
import os
import signal
from datetime import timedelta

import boto3
import pytest
from botocore.exceptions import ConnectionClosedError, WaiterError
from moto.logs.models import logs_backends

from sagemaker_hf_inference import AwsError, deploy
from sagemaker_hf_inference.aws.account import MAX_FAILED_POLLS
from tests.support.accounts import KEY, USUAL, their_autoscaling, their_endpoint
from tests.support.fake_aws import NUMBER, error, write_log

GROUP = "/aws/sagemaker/Endpoints/reviews"
EVERYTHING = USUAL | {"create_alarms": True, "canary": 50, "kms_key": KEY, "tags": {"tier": "1"}, "max_instances": 9}


def theirs(aws, model):
    their_endpoint()
    their_autoscaling()
    aws.sagemaker.resize("reviews", 4)


def ours(aws, model):
    deploy(model, **USUAL, asynchronous=True, min_instances=0, max_instances=2, create_alarms=True)


SCENARIOS = {
    "creation": (lambda *_: None, EVERYTHING | {"asynchronous": True, "min_instances": 0}),
    "another instance type": (theirs, EVERYTHING | {"instance_type": "ml.c5.large", "unset": ["tag:team"]}),
    "the same instance type": (ours, EVERYTHING | {"min_instances": 1, "alarm_latency": 3, "scaling_target": 2}),
    "the model kept": (ours, {"model": None, "name": "reviews", "image": "image:2"}),
}


def fail_once(aws, number, when):
    """Deny the product's call of this number, or let it take effect and lose its answer."""

    def fail(operation):
        if len(aws.calls) == number + 1:
            raise error("AccessDeniedException") if when == "before" else ConnectionClosedError(endpoint_url="aws")

    aws.calls.clear()
    setattr(aws, when, fail)


def outcome(aws):
    """The settings in service, less what is named for the version."""
    config, variant, model = aws.live()
    state = aws.state()
    return (
        variant | {"ModelName": 0},
        config.get("KmsKeyId"),
        model.get("VpcConfig"),
        state["scaling"],
        state["tags"][aws.sagemaker.endpoints["reviews"]["EndpointArn"]],
    )


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.slow
def test_a_failure_at_each_call_leaves_the_account_as_it_was(new_account, model, request_file, scenario, caplog):
    prepare, options = SCENARIOS[scenario]
    options = {"model": model} | options | {"test_request": request_file}
    prepare(aws := new_account(), model)
    aws.calls.clear()
    deploy(**options)
    operations, changes, whole = aws.operations, aws.changes, outcome(aws)
    # From the old version's removal on, and for the test request's files, a failure is only a warning.
    is_cleanup = [
        operation.startswith("Delete") and "Scal" not in operation and "Tags" not in operation
        for operation in operations
    ]

    prepare(aws := new_account(), model)
    for (number, operation), when in itertools.product(enumerate(operations), ["before", "after"]):
        # Only the lost reply says where SageMaker puts the answer to an asynchronous request, so that answer stays.
        if when == "after" and (operation not in changes or operation == "InvokeEndpointAsync"):
            continue
        before = aws.state()
        caplog.clear()
        fail_once(aws, number, when)
        try:
            deploy(**options)
        except AwsError:
            assert aws.state() == before, (number, operation, when)
            assert "ERROR" not in caplog.text
            aws.before = aws.after = lambda _: None
        else:
            assert operation not in changes or is_cleanup[number], (number, operation, when)
            assert outcome(aws) == whole, (number, operation, when)
            prepare(aws := new_account(), model)


@pytest.mark.parametrize("is_update", [False, True])
def test_a_failed_start_shows_the_new_instances_log_and_leaves_nothing(aws, model, is_update):
    if is_update:
        theirs(aws, model)
        for stream in logs_backends[NUMBER]["us-east-1"].groups[GROUP].streams.values():
            stream.creation_time -= timedelta(hours=1)
        aws.after = lambda operation: write_log(GROUP, "blue/i-0", "the old instance is well")
    before, aws.sagemaker.failure = aws.state(), "The container did not pass the ping."
    with pytest.raises(AwsError, match=r"(?s)did not pass the ping.*loading reviews-") as failure:
        deploy(model, **USUAL | {"instance_type": "ml.c5.large"})
    assert "old instance" not in str(failure.value)
    assert aws.state() == before


def test_with_no_new_log_the_old_one_is_not_shown(aws, model):
    def forget(operation):
        streams = logs_backends[NUMBER]["us-east-1"].groups[GROUP].streams
        streams.pop("blue/i-1", None)
        streams["blue/i-0"].creation_time -= timedelta(hours=1)

    their_endpoint()
    aws.after, aws.sagemaker.failure = forget, "The image was not found."
    with pytest.raises(AwsError, match="No new instance wrote"):
        deploy(model, **USUAL)


@pytest.mark.parametrize("fault", [error("ThrottlingException"), ConnectionClosedError(endpoint_url="aws")])
def test_failed_polls_do_not_undo_a_healthy_deployment(aws, model, fault):
    def fail(operation):
        if operation == "DescribeEndpoint" and "UpdateEndpoint" in aws.operations and next(polls) % 20:
            raise fault

    their_endpoint()
    aws.before, polls = fail, itertools.count(1)
    deploy(model, **USUAL)
    assert aws.live()[2]["PrimaryContainer"]["Image"] == "image:1"


def test_when_contact_is_lost_for_good_the_deployment_is_left_to_go_on(aws, model):
    def expired(operation):
        if "CreateEndpoint" in aws.operations[:-1]:
            raise error("ExpiredTokenException")

    aws.before = expired
    with pytest.raises(AwsError, match=r"(?s)ExpiredToken.*sagemaker-hf status reviews"):
        deploy(model, **USUAL)
    assert (aws.changes[-1], aws.operations[-MAX_FAILED_POLLS - 1]) == ("CreateEndpoint", "CreateEndpoint")


def test_reads_that_lag_behind_are_waited_out(aws, model, request_file):
    def not_yet(operation):
        if operation in ("CreateEndpointConfig", "CreateEndpoint", "UpdateEndpoint") and next(tries) % 3:
            raise error("ValidationException", "Could not find it.")

    aws.before, aws.sagemaker.stale_reads, tries = not_yet, 3, itertools.count(1)
    deploy(model, **USUAL)
    deploy(model, **USUAL | {"image": "image:2"})
    before, aws.sagemaker.answer, aws.before = aws.state(), (500, "no"), lambda _: None
    with pytest.raises(AwsError, match="test request"):
        deploy(model, **USUAL, test_request=request_file)
    assert (aws.state(), aws.live()[2]["PrimaryContainer"]["Image"]) == (before, "image:2")


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_during_an_update_takes_it_back(aws, model, number, raised):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it
    theirs(aws, model)
    before = aws.state()
    aws.after = lambda _: (
        aws.operations[-2:] == ["UpdateEndpoint", "DescribeEndpoint"]
        and aws.changes.count("UpdateEndpoint") == 1
        and os.kill(os.getpid(), number)
    )
    with pytest.raises(raised):
        deploy(model, **USUAL | {"instance_type": "ml.c5.large"})
    assert aws.state() == before


def test_if_the_way_back_fails_what_is_in_service_stays_with_its_autoscaling(aws, model, request_file, caplog):
    def deny(operation):
        if operation == "UpdateEndpoint" and aws.sagemaker.requests:
            raise error("ResourceLimitExceeded")

    theirs(aws, model)
    before, aws.before, aws.sagemaker.answer = aws.state(), deny, (500, "no")
    with pytest.raises(AwsError, match="test request"):
        deploy(model, **USUAL | {"instance_type": "ml.c5.large"}, test_request=request_file)
    assert (len(aws.state()["objects"]), aws.state()["scaling"]) == (1, before["scaling"])
    assert "Could not return reviews to its configuration theirs" in caplog.text


def test_botocores_waiter_would_misjudge_both_a_lagging_read_and_a_failed_poll(aws):
    """Which is why `Account.wait` polls by itself."""
    their_endpoint()
    client, aws.sagemaker.stale_reads = boto3.client("sagemaker"), 1
    waiter = client.get_waiter("endpoint_in_service")
    client.update_endpoint(EndpointName="reviews", EndpointConfigName="theirs")
    waiter.wait(EndpointName="reviews")
    assert aws.sagemaker.endpoints["reviews"]["EndpointStatus"] == "Updating"

    def expired(EndpointName):
        raise error("ExpiredTokenException")

    aws.sagemaker.describe_endpoint = expired
    with pytest.raises(WaiterError):
        waiter.wait(EndpointName="reviews")
