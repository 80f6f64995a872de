"""An endpoint's autoscaling, as one value that can be read, taken off and put back."""

from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference.aws.account import Account

VARIANT = "AllTraffic"

_SERVICE = "application-autoscaling"
_POLICY_FIELDS = (
    "PolicyName",
    "PolicyType",
    "TargetTrackingScalingPolicyConfiguration",
    "StepScalingPolicyConfiguration",
)


@dataclass
class Scaling:
    min_instances: int
    max_instances: int
    policies: list[dict[str, Any]]


def planned(endpoint: str, min_instances: int, max_instances: int, *, asynchronous: bool) -> Scaling:
    """Autoscaling by requests in progress, which unlike a rate needs no knowledge of the model's speed."""
    metric: dict[str, Any] = {
        "PredefinedMetricSpecification": {
            "PredefinedMetricType": "SageMakerVariantConcurrentRequestsPerModelHighResolution"
        }
    }
    if asynchronous:
        backlog = {
            "MetricName": "ApproximateBacklogSizePerInstance",
            "Namespace": "AWS/SageMaker",
            "Statistic": "Average",
        }
        metric = {
            "CustomizedMetricSpecification": backlog | {"Dimensions": [{"Name": "EndpointName", "Value": endpoint}]}
        }
    tracking = {"TargetValue": 8.0, "ScaleOutCooldown": 60, "ScaleInCooldown": 300, **metric}
    return Scaling(
        min_instances,
        max_instances,
        [dict(zip(_POLICY_FIELDS, ["sagemaker-hf", "TargetTrackingScaling", tracking], strict=False))],
    )


def current(account: Account, endpoint: str) -> Scaling | None:
    where = _target(endpoint)
    found = account.find(
        _SERVICE, "describe_scalable_targets", ServiceNamespace="sagemaker", ResourceIds=[where["ResourceId"]]
    )
    if not (targets := found.get("ScalableTargets")):
        return None
    policies = account.find(_SERVICE, "describe_scaling_policies", **where).get("ScalingPolicies", [])
    kept = [{name: policy[name] for name in _POLICY_FIELDS if policy.get(name)} for policy in policies]
    return Scaling(targets[0]["MinCapacity"], targets[0]["MaxCapacity"], kept)


def apply(account: Account, endpoint: str, scaling: Scaling) -> None:
    where = _target(endpoint)
    account.call(
        _SERVICE,
        "register_scalable_target",
        **where,
        MinCapacity=scaling.min_instances,
        MaxCapacity=scaling.max_instances,
    )
    for policy in scaling.policies:
        account.call(_SERVICE, "put_scaling_policy", **where, **policy)


def remove(account: Account, endpoint: str) -> None:
    """Deregister a scalable target, with its policies and their alarms."""
    if current(account, endpoint):
        account.call(_SERVICE, "deregister_scalable_target", **_target(endpoint))


def _target(endpoint: str) -> dict[str, str]:
    return {
        "ServiceNamespace": "sagemaker",
        "ResourceId": f"endpoint/{endpoint}/variant/{VARIANT}",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
    }
