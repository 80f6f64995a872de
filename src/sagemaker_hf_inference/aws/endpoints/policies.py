"""The autoscaling that instances or copies are to have: their bounds, and our policies. Others' policies stay."""

from dataclasses import dataclass, replace

from sagemaker_hf_inference.aws.api import Fields, merged
from sagemaker_hf_inference.aws.endpoints import alarms
from sagemaker_hf_inference.aws.endpoints.scaling import Scaling, Trigger
from sagemaker_hf_inference.aws.options import EndpointOptions
from sagemaker_hf_inference.core.errors import AwsError

TRACKING, WAKE = "sagemaker-hf", "sagemaker-hf-wake"  # the names of our policies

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


@dataclass(frozen=True)
class Capacity:
    """How many instances, or copies of a component, there are to be."""

    bounds: tuple[int, int] | None  # None where there were none, and none are given
    count: int  # to start with
    is_given: bool

    @classmethod
    def of(cls, low: int | None, high: int | None, earlier: tuple[int, int] | None, running: int) -> "Capacity":
        """A bound that is not given is the earlier one, moved as far as it must be."""
        bounds = earlier
        if low is not None:
            bounds = low, high or max(earlier[1] if earlier else 0, low) or max(running, 1)
        elif high is not None:
            bounds = min(earlier[0] if earlier else max(running, 1), high), high
        fewest, most = bounds or (1, running)
        # As many as are running, within the bounds, and one at least to try the model.
        return cls(bounds, max(1, fewest, min(running, most)), (low, high) != (None, None))


@dataclass(frozen=True)
class Load:
    """What our tracking policy measures and aims for, and the alarm that says that a request found nothing running."""

    metric: Fields
    target: float
    wake_alarm: Fields

    @classmethod
    def of_variant(cls, endpoint: str, *, is_async: bool) -> "Load":
        """Requests in progress on an instance, which unlike a rate needs no knowledge of the model's speed."""
        metric = _predefined("SageMakerVariantConcurrentRequestsPerModelHighResolution")
        if is_async:
            backlog = {"MetricName": "ApproximateBacklogSizePerInstance", "Namespace": "AWS/SageMaker"}
            dimensions = [{"Name": "EndpointName", "Value": endpoint}]
            metric = {_CUSTOM_METRIC: backlog | {"Statistic": "Average", "Dimensions": dimensions}}
        return cls(metric, 8.0, alarms.for_waking(endpoint))

    @classmethod
    def of_component(cls, endpoint: str, component: str, bounds: tuple[int, int] | None) -> "Load":
        """AWS documents scaling to zero only by the requests in a minute."""
        wake = alarms.for_waking(endpoint, component)
        if bounds and not bounds[0]:
            return cls(_predefined("SageMakerInferenceComponentInvocationsPerCopy"), 600.0, wake)
        return cls(_predefined("SageMakerInferenceComponentConcurrentRequestsPerCopyHighResolution"), 8.0, wake)


def _predefined(name: str) -> Fields:
    return {_PREDEFINED_METRIC: {"PredefinedMetricType": name}}


def new_scaling(
    options: EndpointOptions, capacity: Capacity, kept: Scaling | None, load: Load, earlier_load: Load
) -> Scaling | None:
    """The autoscaling that is `kept`, with the new bounds and our policies. None is a fixed number."""
    has_others = kept and (kept.schedules or kept.policies.keys() - {TRACKING, WAKE})
    low, high = capacity.bounds or (1, 1)
    if not (capacity.bounds and (has_others or low < high or not capacity.is_given)):
        if options.scaling_target:
            raise AwsError(
                "--scaling-target needs autoscaling. Give a --max-instances above the number of instances, "
                "or --max-copies for a component."
            )
        return None
    kept = kept or Scaling(low, high)
    policies, triggers = dict(kept.policies), dict(kept.triggers)
    if TRACKING in policies and load.metric != earlier_load.metric:
        change: Fields = dict.fromkeys([_PREDEFINED_METRIC, _CUSTOM_METRIC]) | load.metric
        change |= {"TargetValue": load.target} if load.target != earlier_load.target else {}  # in another unit
        policies[TRACKING] = merged(policies[TRACKING], {_CONFIGURATION: change})

    # AWS allows one policy for each metric.
    on_metric = (name for name, one in policies.items() if load.metric.items() <= one.get(_CONFIGURATION, {}).items())
    name = next(on_metric, TRACKING)
    is_reset = "scaling-target" in options.unset and name in policies
    target = options.scaling_target or (load.target if is_reset else None)
    metrics = {policy: [trigger.alarm.get("MetricName") for trigger in its] for policy, its in triggers.items()}
    waking = {policy for policy in metrics if load.wake_alarm["MetricName"] in metrics[policy]}
    has_range = capacity.is_given and low < high
    if name not in policies and (target or (has_range and policies.keys() <= {WAKE, *waking})):
        tracking = {"TargetValue": load.target, "ScaleOutCooldown": 60, "ScaleInCooldown": 300, **load.metric}
        policies[name] = {"PolicyName": name, "PolicyType": "TargetTrackingScaling", _CONFIGURATION: tracking}
    if target:
        policies[name] = merged(policies[name], {_CONFIGURATION: {"TargetValue": float(target)}})

    # With nothing running, tracking would wait for more requests than its target. A step policy needs only one.
    if low:
        policies.pop(WAKE, None)
        triggers.pop(WAKE, None)
    elif capacity.is_given and not waking:
        policies[WAKE], triggers[WAKE] = _WAKE_POLICY, [Trigger(load.wake_alarm, ("AlarmActions",))]
    return replace(kept, min_capacity=low, max_capacity=high, policies=policies, triggers=triggers)
