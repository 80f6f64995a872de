"""Decide an endpoint's autoscaling from the options and what it has. What others have added stays."""

from dataclasses import replace

from sagemaker_hf_inference.aws.endpoints import alarms
from sagemaker_hf_inference.aws.endpoints.options import Hosting
from sagemaker_hf_inference.aws.endpoints.scaling import Scaling, Trigger
from sagemaker_hf_inference.aws.fields import Fields, merged
from sagemaker_hf_inference.aws.instances import Instance
from sagemaker_hf_inference.core.errors import AwsError

TRACKING, WAKE = "sagemaker-hf", "sagemaker-hf-wake"  # the names of our policies
DEFAULT_TARGET = 8.0

_CONFIGURATION = "TargetTrackingScalingPolicyConfiguration"
_PREDEFINED_METRIC, _CUSTOM_METRIC = "PredefinedMetricSpecification", "CustomizedMetricSpecification"
_WAKE_POLICY = {
    "PolicyName": WAKE,
    "PolicyType": "StepScaling",
    "StepScalingPolicyConfiguration": {
        "AdjustmentType": "ChangeInCapacity",
        "MetricAggregationType": "Average",
        "Cooldown": 600,  # the alarm goes on firing until the first instance is up
        "StepAdjustments": [{"MetricIntervalLowerBound": 0.0, "ScalingAdjustment": 1}],
    },
}


def with_both_bounds(hosting: Hosting, earlier: Scaling | None, running: int) -> Hosting:
    """Where one bound is given, add the other: the endpoint's own, moved as far as it must be."""
    low, high = hosting.min_instances, hosting.max_instances
    if low is None and high is not None:
        low = min(earlier.min_instances if earlier else max(running, 1), high)
    elif low is not None and high is None:
        high = max(earlier.max_instances if earlier else 0, low) or max(running, 1)
    return replace(hosting, min_instances=low, max_instances=high)


def bounds(hosting: Hosting, earlier: Scaling | None) -> tuple[int, int] | None:
    """The fewest and the most instances, if anything sets them."""
    if hosting.min_instances is not None and hosting.max_instances is not None:
        return hosting.min_instances, hosting.max_instances
    return (earlier.min_instances, earlier.max_instances) if earlier else None


def instance_count(hosting: Hosting, earlier: Scaling | None, running: int) -> int:
    """How many instances to start: as many as are running, within the bounds, and one at least to try the model."""
    low, high = bounds(hosting, earlier) or (1, running)
    return max(1, low, min(running, high))


def is_fixed(hosting: Hosting) -> bool:
    """Whether the options ask for one number of instances."""
    return hosting.has_bounds and hosting.min_instances == hosting.max_instances


def has_wake_policy(scaling: Scaling | None) -> bool:
    return scaling is not None and WAKE in scaling.policies


def plan(
    endpoint: str, hosting: Hosting, earlier: Scaling | None, *, was_asynchronous: bool, resets_target: bool
) -> Scaling | None:
    """The autoscaling that the endpoint is to have, or None for a fixed number of instances."""
    limits = bounds(hosting, earlier)
    has_others = earlier is not None and bool(earlier.schedules or earlier.policies.keys() - {TRACKING, WAKE})
    if not limits or (is_fixed(hosting) and not has_others):
        if hosting.scaling_target:
            raise AwsError("--scaling-target needs autoscaling. Give a --max-instances above the number of instances.")
        return None
    low, high = limits
    if Instance(str(hosting.instance_type)).is_burstable:
        raise AwsError(
            f"{hosting.instance_type} is burstable, and SageMaker cannot scale those. Choose another instance type, "
            "or leave out the flags for scaling and, in an update, add --unset autoscaling."
        )
    if low == 0 and was_asynchronous and not hosting.asynchronous:
        raise AwsError(f"{endpoint} scales to zero, which only an asynchronous endpoint can. Add --min-instances 1.")
    scaling = replace(earlier or Scaling(low, high), min_instances=low, max_instances=high)
    policies = dict(scaling.policies)
    metric = _metric(endpoint, asynchronous=bool(hosting.asynchronous))
    if TRACKING in policies and hosting.asynchronous != was_asynchronous:
        without_metric = dict.fromkeys([_PREDEFINED_METRIC, _CUSTOM_METRIC])
        policies[TRACKING] = merged(policies[TRACKING], {_CONFIGURATION: without_metric | metric})

    # AWS allows one policy for each metric.
    on_metric = (name for name, one in policies.items() if metric.items() <= one.get(_CONFIGURATION, {}).items())
    name = next(on_metric, TRACKING)
    target = hosting.scaling_target or (DEFAULT_TARGET if resets_target and name in policies else None)
    has_own_rules = any(not _wakes(scaling.triggers.get(one, [])) for one in policies.keys() - {WAKE})
    if name not in policies and (target or (hosting.has_bounds and low < high and not has_own_rules)):
        tracking = {"TargetValue": DEFAULT_TARGET, "ScaleOutCooldown": 60, "ScaleInCooldown": 300, **metric}
        policies[name] = {"PolicyName": name, "PolicyType": "TargetTrackingScaling", _CONFIGURATION: tracking}
    if target:
        policies[name] = merged(policies[name], {_CONFIGURATION: {"TargetValue": float(target)}})
    return _with_waking(replace(scaling, policies=policies), endpoint, hosting)


def _metric(endpoint: str, *, asynchronous: bool) -> Fields:
    """Requests in progress on an instance, which unlike a rate needs no knowledge of the model's speed."""
    if not asynchronous:
        concurrency = "SageMakerVariantConcurrentRequestsPerModelHighResolution"
        return {_PREDEFINED_METRIC: {"PredefinedMetricType": concurrency}}
    backlog = {"MetricName": "ApproximateBacklogSizePerInstance", "Namespace": "AWS/SageMaker", "Statistic": "Average"}
    return {_CUSTOM_METRIC: backlog | {"Dimensions": [{"Name": "EndpointName", "Value": endpoint}]}}


def _with_waking(scaling: Scaling, endpoint: str, hosting: Hosting) -> Scaling:
    """Add the step policy that starts the first instance, or remove it if the endpoint never scales to zero.

    With no instance, tracking would wait for more requests than its target. A step policy needs only one.
    """
    if scaling.min_instances:
        others = {name: triggers for name, triggers in scaling.triggers.items() if name != WAKE}
        return replace(scaling, policies=merged(scaling.policies, {WAKE: None}), triggers=others)
    if hosting.min_instances != 0 or any(map(_wakes, scaling.triggers.values())):
        return scaling
    triggers = scaling.triggers | {WAKE: [Trigger(alarms.for_waking(endpoint), ("AlarmActions",))]}
    return replace(scaling, policies=scaling.policies | {WAKE: _WAKE_POLICY}, triggers=triggers)


def _wakes(triggers: list[Trigger]) -> bool:
    return any(trigger.alarm.get("MetricName") == alarms.WAKE_METRIC for trigger in triggers)
