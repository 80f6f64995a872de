"""What an endpoint is to run on: its kind, its instances and their autoscaling. Others' scaling policies stay."""

import logging
from dataclasses import replace

from sagemaker_hf_inference.aws.api import VARIANT, Fields, merged
from sagemaker_hf_inference.aws.artifacts import is_multi_model
from sagemaker_hf_inference.aws.endpoints import alarms
from sagemaker_hf_inference.aws.endpoints.existing import Existing
from sagemaker_hf_inference.aws.endpoints.scaling import Scaling, Trigger
from sagemaker_hf_inference.aws.instances import Instance
from sagemaker_hf_inference.aws.options import EndpointOptions, Kind
from sagemaker_hf_inference.core.errors import AwsError

logger = logging.getLogger(__name__)

TRACKING, WAKE = "sagemaker-hf", "sagemaker-hf-wake"  # the names of our policies

_ONE_WAY_KINDS = {Kind.SERVERLESS, Kind.ASYNC}  # an endpoint can only leave the first, and only become the second
_DEFAULT_TARGET = 8.0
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


class Hosting:
    def __init__(self, options: EndpointOptions, before: Existing, kept: dict[str, Fields]) -> None:
        """`kept` has the resources of `before`, less what is unset."""
        self._options = options
        self.earlier_kind, self.kind = _kind_of(before.resources), _new_kind(options, _kind_of(kept))
        self.is_kind_given = any(options.kinds.values())
        self.is_new_kind = not before or self.is_kind_given or self.kind != self.earlier_kind
        self.instance = Instance(options.instance_type or before.variant.get("InstanceType", ""))
        self._check(before)
        self.variant = before.target.variant
        if self.earlier_kind is Kind.SERVERLESS and self.kind is not Kind.SERVERLESS:
            self.variant = f"{self.variant[:50]}-instances"  # SageMaker refuses to convert a variant under one name

        earlier = None if "autoscaling" in options.unset else before.scaling
        bounds = _bounds(options, earlier, before.instances)
        low, high = bounds or (1, before.instances)
        # As many instances as are running, within the bounds, and one at least to try the model.
        self.count = max(1, low, min(before.instances, high))
        self._has_bounds = (options.min_instances, options.max_instances) != (None, None)
        has_others = earlier and (earlier.schedules or earlier.policies.keys() - {TRACKING, WAKE})
        self.scaling = None  # which is a fixed number of instances
        if bounds and (has_others or low < high or not self._has_bounds):
            self.scaling = self._scaling(replace(earlier or Scaling(0, 0), min_instances=low, max_instances=high))
        elif options.scaling_target:
            raise AwsError("--scaling-target needs autoscaling. Give a --max-instances above the number of instances.")

    def _check(self, before: Existing) -> None:
        options, name = self._options, self._options.name
        if self.earlier_kind is Kind.ASYNC and self.kind is not Kind.ASYNC:
            raise AwsError(f"{name} is asynchronous, which SageMaker cannot change. Deploy under another name.")
        if self.kind is Kind.SERVERLESS:
            if "InstanceType" in before.variant:
                raise AwsError(f"SageMaker cannot make {name} serverless from instances. Deploy under another name.")
            sizes = options.min_instances, options.max_instances, options.scaling_target, options.volume_size
            if options.instance_type or {*sizes, options.startup_timeout, options.download_timeout} != {None}:
                raise AwsError(
                    "A serverless endpoint has no instances, volume or timeouts to set. Leave those flags out and size "
                    "it with --memory, or give --instance-type without --serverless."
                )
            return
        if not self.instance.type.startswith("ml."):
            raise AwsError("Give --instance-type, such as ml.c7i.xlarge, or make a new endpoint with --serverless.")
        if options.memory or options.max_concurrency:
            raise AwsError("--memory and --max-concurrency are only for a serverless endpoint. Leave them out.")
        if options.min_instances is not None and options.min_instances < (0 if self.kind is Kind.ASYNC else 1):
            way = "" if self.kind is Kind.MULTI_MODEL else ", or 0 with --async"
            raise AwsError(f"--min-instances must be 1 or more{way}.")
        if before and self.kind != self.earlier_kind and {self.kind, self.earlier_kind} & _ONE_WAY_KINDS:
            one_way = f"SageMaker cannot make {name} {self.earlier_kind.value} again after this update"
            if options.test_request:
                raise AwsError(
                    f"{one_way}, so a failed --test-request could not be rolled back. "
                    "Leave that out, or deploy under another name."
                )
            logger.warning("%s", one_way)

    def _scaling(self, scaling: Scaling) -> Scaling:
        """Add our policies to the autoscaling that is kept, which has the new bounds."""
        options, policies, triggers = self._options, dict(scaling.policies), dict(scaling.triggers)
        is_async, was_async = self.kind is Kind.ASYNC, self.earlier_kind is Kind.ASYNC
        if self.instance.is_burstable:
            raise AwsError(
                f"{self.instance.type} is burstable, and SageMaker cannot scale those. Choose another instance type, "
                "or leave out the flags for scaling and, in an update, add --unset autoscaling."
            )
        metric = _metric(options.name, is_async=is_async)
        if TRACKING in policies and is_async != was_async:
            without_metric = dict.fromkeys([_PREDEFINED_METRIC, _CUSTOM_METRIC])
            policies[TRACKING] = merged(policies[TRACKING], {_CONFIGURATION: without_metric | metric})

        # AWS allows one policy for each metric.
        on_metric = (name for name, one in policies.items() if metric.items() <= one.get(_CONFIGURATION, {}).items())
        name = next(on_metric, TRACKING)
        is_reset = "scaling-target" in options.unset and name in policies
        target = options.scaling_target or (_DEFAULT_TARGET if is_reset else None)
        metrics = {policy: [trigger.alarm.get("MetricName") for trigger in its] for policy, its in triggers.items()}
        waking = {policy for policy in metrics if alarms.WAKE_METRIC in metrics[policy]}
        has_range = self._has_bounds and scaling.min_instances < scaling.max_instances
        if name not in policies and (target or (has_range and policies.keys() <= {WAKE, *waking})):
            tracking = {"TargetValue": _DEFAULT_TARGET, "ScaleOutCooldown": 60, "ScaleInCooldown": 300, **metric}
            policies[name] = {"PolicyName": name, "PolicyType": "TargetTrackingScaling", _CONFIGURATION: tracking}
        if target:
            policies[name] = merged(policies[name], {_CONFIGURATION: {"TargetValue": float(target)}})

        # With no instance, tracking would wait for more requests than its target. A step policy needs only one.
        if scaling.min_instances:
            policies.pop(WAKE, None)
            triggers.pop(WAKE, None)
        elif self._has_bounds and not waking:
            policies[WAKE], triggers[WAKE] = _WAKE_POLICY, [Trigger(alarms.for_waking(options.name), ("AlarmActions",))]
        return replace(scaling, policies=policies, triggers=triggers)


def _kind_of(resources: dict[str, Fields]) -> Kind:
    if "ServerlessConfig" in resources["EndpointConfig"].get(VARIANT, {}):
        return Kind.SERVERLESS
    if "AsyncInferenceConfig" in resources["EndpointConfig"]:
        return Kind.ASYNC
    return Kind.MULTI_MODEL if is_multi_model(resources["Model"].get("PrimaryContainer", {})) else Kind.REAL_TIME


def _new_kind(options: EndpointOptions, kept: Kind) -> Kind:
    is_declined = options.kinds.get(kept) is False or kept.value in options.unset
    if is_declined or (kept is Kind.SERVERLESS and options.instance_type):
        kept = Kind.REAL_TIME
    chosen = next(filter(options.kinds.get, options.kinds), kept)
    if kept not in (chosen, Kind.REAL_TIME):
        ways = {Kind.SERVERLESS: "give --instance-type", Kind.MULTI_MODEL: "give one MODEL and --unset multi-model"}
        way = ways.get(kept, "deploy under another name")
        raise AwsError(f"The endpoint is {kept.value}, and cannot be {chosen.value} too. To change its kind, {way}.")
    return chosen


def _bounds(options: EndpointOptions, earlier: Scaling | None, running: int) -> tuple[int, int] | None:
    """The fewest and the most instances. One that is not given is the endpoint's own, moved as far as it must be."""
    low, high = options.min_instances, options.max_instances
    if low is not None:
        return low, high or max(earlier.max_instances if earlier else 0, low) or max(running, 1)
    if high is not None:
        return min(earlier.min_instances if earlier else max(running, 1), high), high
    return (earlier.min_instances, earlier.max_instances) if earlier else None


def _metric(endpoint: str, *, is_async: bool) -> Fields:
    """Requests in progress on an instance, which unlike a rate needs no knowledge of the model's speed."""
    if not is_async:
        concurrency = "SageMakerVariantConcurrentRequestsPerModelHighResolution"
        return {_PREDEFINED_METRIC: {"PredefinedMetricType": concurrency}}
    backlog = {"MetricName": "ApproximateBacklogSizePerInstance", "Namespace": "AWS/SageMaker", "Statistic": "Average"}
    return {_CUSTOM_METRIC: backlog | {"Dimensions": [{"Name": "EndpointName", "Value": endpoint}]}}
