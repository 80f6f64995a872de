import boto3
import pytest

from sagemaker_hf_inference import delete, deploy
from tests.support.accounts import USUAL, their_autoscaling, their_endpoint

LARGER = USUAL | {"instance_type": "ml.m5.2xlarge"}
TRACKING, WAKE_ALARM = "TargetTrackingScalingPolicyConfiguration", "sagemaker-hf/reviews/wake"


def scaling(aws):
    """The bounds, and the policies by name."""
    (target,) = aws.state()["scaling"].values()
    return (target["about"]["MinCapacity"], target["about"]["MaxCapacity"]), target["policies"]


@pytest.mark.parametrize("options", [USUAL, LARGER], ids=["same type", "another type"])
def test_it_survives_an_update(aws, model, options):
    their_endpoint()
    their_autoscaling()
    before = aws.state()
    deploy(model, **options)
    after = aws.state()
    assert (after["scaling"], after["alarms"]) == (before["scaling"], before["alarms"])
    assert after["alarms"]["busy"]["AlarmActions"][1] == "the policy busy"
    touched = [operation for operation in aws.changes if "Scal" in operation or "Alarm" in operation]
    assert bool(touched) == (options is LARGER)


def test_it_is_read_once_where_it_is_taken_off(aws, model):
    their_endpoint()
    their_autoscaling()
    deploy(model, **LARGER, dry_run=True)
    assert [aws.operations.count(one) for one in ("DescribeScalingPolicies", "DescribeScheduledActions")] == [1, 1]


def test_an_action_whose_time_has_passed_is_not_put_back_to_run_again(aws, model):
    their_endpoint()
    where = their_autoscaling()
    for name, when in {"past": "at(2020-01-01T00:00:00)", "future": "at(2999-01-01T00:00:00)"}.items():
        boto3.client("application-autoscaling").put_scheduled_action(
            **where,
            ScheduledActionName=name,
            Schedule=when,
            Timezone="Asia/Tokyo",
            ScalableTargetAction={"MinCapacity": 6},
        )
    deploy(model, **LARGER)
    assert list(aws.autoscaling.targets[where["ResourceId"]]["schedules"]) == ["mornings", "future"]


@pytest.mark.parametrize(
    ("flags", "bounds", "policies", "count"),
    [
        ({"max_instances": 9}, (1, 9), ["busy"], 4),
        ({"max_instances": 2}, (1, 2), ["busy"], 2),
        ({"min_instances": 5}, (5, 6), ["busy"], 5),
        ({"min_instances": 7}, (7, 7), ["busy"], 7),
        ({"scaling_target": 3}, (1, 6), ["busy", "sagemaker-hf"], 4),
    ],
)
def test_flags_leave_others_policies_and_schedules(aws, model, flags, bounds, policies, count):
    their_endpoint()
    resource = their_autoscaling()["ResourceId"]
    aws.sagemaker.resize("reviews", 4)
    deploy(model, **USUAL, **flags)
    assert (scaling(aws)[0], list(scaling(aws)[1]), aws.sagemaker.count("reviews")) == (bounds, policies, count)
    assert list(aws.autoscaling.targets[resource]["schedules"]) == ["mornings"]


@pytest.mark.parametrize(
    ("first", "then", "bounds"),
    [({"max_instances": 4}, {"min_instances": 2}, (2, 4)), ({"min_instances": 3}, {"max_instances": 5}, (3, 5))],
)
def test_one_bound_leaves_the_other(aws, first, then, bounds):
    deploy("an/id", **USUAL, **first)
    deploy(name="reviews", **then)
    assert (scaling(aws)[0], list(scaling(aws)[1])) == (bounds, ["sagemaker-hf"])


def test_the_target_stays_until_it_is_unset(aws):
    targets = []
    for flags in (
        {"min_instances": 2, "max_instances": 3, "scaling_target": 20},
        {"max_instances": 5},
        {"unset": ["scaling-target"]},
    ):
        deploy("an/id", **USUAL, **flags)
        targets.append(scaling(aws)[1]["sagemaker-hf"][TRACKING]["TargetValue"])
    assert (targets, scaling(aws)[0]) == ([20, 20, 8], (2, 5))


def test_the_target_goes_to_the_policy_that_has_our_metric(aws):
    deploy("an/id", **USUAL, max_instances=3)
    (target,) = aws.autoscaling.targets.values()
    target["policies"] = {"renamed": target["policies"]["sagemaker-hf"] | {"PolicyName": "renamed"}}
    deploy("an/id", **USUAL, scaling_target=4)
    assert {name: one[TRACKING]["TargetValue"] for name, one in scaling(aws)[1].items()} == {"renamed": 4}


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ({"min_instances": 2, "max_instances": 2}, 2),
        ({"min_instances": 2, "unset": ["autoscaling"]}, 2),
        ({"unset": ["autoscaling"]}, 3),
    ],
)
def test_a_fixed_number_of_instances_ends_it(aws, capsys, flags, count):
    deploy("an/id", **USUAL, max_instances=4)
    aws.sagemaker.resize("reviews", 3)
    deploy("an/id", **USUAL, **flags)
    assert (aws.autoscaling.targets, aws.sagemaker.count("reviews")) == ({}, count)
    assert "- Autoscaling.MaxCapacity: 4" in capsys.readouterr().out


def test_an_asynchronous_endpoint_scales_to_zero_and_wakes(aws):
    for options in (USUAL | {"min_instances": 0, "max_instances": 2}, USUAL, LARGER, LARGER | {"min_instances": 0}):
        deploy("an/id", **options, asynchronous=True)
        (bounds, policies), alarm = scaling(aws), aws.state()["alarms"][WAKE_ALARM]
        assert (bounds, aws.sagemaker.count("reviews")) == ((0, 2), 1)
        assert (
            policies["sagemaker-hf"][TRACKING]["CustomizedMetricSpecification"]["MetricName"]
            == "ApproximateBacklogSizePerInstance"
        )
        assert (
            policies["sagemaker-hf-wake"]["StepScalingPolicyConfiguration"]["StepAdjustments"][0]["ScalingAdjustment"]
            == 1
        )
        assert (alarm["MetricName"], alarm["AlarmActions"]) == (
            "HasBacklogWithoutCapacity",
            ["the policy sagemaker-hf-wake"],
        )
        aws.sagemaker.resize("reviews", 0)
    delete("reviews")
    assert (aws.state()["alarms"], aws.autoscaling.targets) == ({}, {})


def test_zero_alone_means_up_to_one(aws):
    deploy("an/id", **USUAL, asynchronous=True, min_instances=0)
    assert (scaling(aws)[0], len(scaling(aws)[1])) == ((0, 1), 2)


def test_becoming_asynchronous_changes_the_metric(aws):
    deploy("an/id", **USUAL, max_instances=2, scaling_target=3)
    deploy(name="reviews", asynchronous=True)
    (policy,) = scaling(aws)[1].values()
    assert policy[TRACKING].keys() & {"CustomizedMetricSpecification", "PredefinedMetricSpecification"} == {
        "CustomizedMetricSpecification"
    }
    assert policy[TRACKING]["TargetValue"] == 3


def test_unsetting_it_beside_new_bounds_leaves_nothing_of_the_old(aws, model):
    their_endpoint()
    their_autoscaling()
    deploy(model, **USUAL, unset=["autoscaling"], max_instances=3)
    (target,) = aws.autoscaling.targets.values()
    assert (list(target["policies"]), target["schedules"], target["tags"]) == (["sagemaker-hf"], {}, {})
    assert scaling(aws)[0] == (1, 3) and "SuspendedState" not in target["about"]
