"""Work out all that a deployment will do, and check it, before anything is changed."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

from sagemaker_hf_inference.aws import api, containers, versions
from sagemaker_hf_inference.aws.containers import Baseline, Model, Version
from sagemaker_hf_inference.aws.endpoints import alarms, config, existing, guardrails, policies, unset
from sagemaker_hf_inference.aws.endpoints.existing import Existing
from sagemaker_hf_inference.aws.endpoints.options import Hosting, Safeguards
from sagemaker_hf_inference.aws.endpoints.scaling import Scaling, Target
from sagemaker_hf_inference.aws.endpoints.smoke_test import SmokeTest
from sagemaker_hf_inference.aws.fields import VARIANT, Fields, as_request, given, merged
from sagemaker_hf_inference.aws.options import Container, Controls
from sagemaker_hf_inference.errors import AwsError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    container: Container
    controls: Controls
    hosting: Hosting
    safeguards: Safeguards
    override: dict[str, Fields]
    unset: Collection[str]


@dataclass
class Plan:
    version: Version
    before: Existing
    model: Model
    config: Fields
    endpoint: Fields
    target: Target
    alarms: dict[str, Fields]  # ours, that must exist
    smoke_test: SmokeTest | None
    scaling_before: Scaling | None
    scaling: Scaling | None = None

    @property
    def config_request(self) -> Fields:
        name, tags = self.version.name, {versions.OWNER_TAG: self.version.owner}
        return as_request(merged(self.config, {"EndpointConfigName": name, VARIANT: {"ModelName": name}, "Tags": tags}))

    @property
    def endpoint_request(self) -> Fields:
        """For CreateEndpoint, or for UpdateEndpoint, which takes no tags."""
        names = {"EndpointName": self.version.owner, "EndpointConfigName": self.version.name}
        tags = None if self.before else {versions.OWNER_TAG: self.version.owner}
        return as_request(merged(self.endpoint, names | {"Tags": tags}))

    @property
    def changes_instance_type(self) -> bool:
        return self.before.variant.get("InstanceType") != self.config[VARIANT].get("InstanceType")


def make(version: Version, options: Options) -> Plan:
    account, name, hosting, safeguards = version.account, version.owner, options.hosting, options.safeguards
    before = existing.read(account, name)
    _check_change_of_kind(before, options, name)
    kept = unset.without(before.resources, options.unset)

    baseline = Baseline(kept["Model"], before.our_variables, hosting.default_variables)
    model = containers.plan(version, options.container, options.controls, options.override["Model"], baseline)

    target = Target(account, name, before.variant.get("VariantName", config.DEFAULT_VARIANT))
    scaling_before = target.read() if "InstanceType" in before.variant else None
    kept_scaling = None if unset.AUTOSCALING in options.unset else scaling_before
    count = policies.instance_count(hosting, kept_scaling, before.instances)
    endpoint_config = config.plan(kept["EndpointConfig"], hosting, options.controls, model, count)
    endpoint_config = merged(endpoint_config, options.override["EndpointConfig"])

    own_alarms = {}
    if safeguards.create_alarms:
        latency = safeguards.alarm_latency
        own_alarms = alarms.for_health(account, name, target.variant, latency, asynchronous=hosting.asynchronous)
    earlier = kept["Endpoint"].get("DeploymentConfig", {})
    deployment_config = guardrails.plan(earlier, safeguards, own_alarms, ends_canary=unset.CANARY in options.unset)
    endpoint = merged(kept["Endpoint"], {"DeploymentConfig": None, "Tags": options.controls.tags})
    endpoint = merged(endpoint | given(DeploymentConfig=deployment_config), options.override["Endpoint"])

    test = SmokeTest.plan(version, safeguards, hosting)
    plan = Plan(version, before, model, endpoint_config, endpoint, target, own_alarms, test, scaling_before)
    _check(plan, safeguards)
    _add_scaling(plan, options)
    return plan


def _check_change_of_kind(before: Existing, options: Options, name: str) -> None:
    if options.hosting.serverless and "InstanceType" in before.variant:
        raise AwsError(f"SageMaker cannot make {name} serverless, as it has instances. Deploy under another name.")
    if not options.hosting.serverless and "ServerlessConfig" in before.variant:
        if options.safeguards.test_request:
            raise AwsError(
                f"Once {name} has instances it cannot be made serverless again, so a failed --test-request could not "
                "be rolled back. Leave that out, or deploy under another name."
            )
        logger.warning("Once %s has instances, it cannot be made serverless again", name)


def _check(plan: Plan, safeguards: Safeguards) -> None:
    api.check("CreateEndpointConfig", plan.config_request)
    # Also in an update, since this one has the tags.
    api.check("CreateEndpoint", plan.endpoint_request | as_request({"Tags": plan.endpoint["Tags"]}))
    config.check(plan.config, plan.model)
    deployment_config = plan.endpoint.get("DeploymentConfig", {})
    guardrails.check(deployment_config, safeguards, plan.config[VARIANT], is_update=bool(plan.before))
    guardrails.check_alarms(plan.version.account, deployment_config, plan.alarms, is_update=bool(plan.before))


def _add_scaling(plan: Plan, options: Options) -> None:
    hosting, earlier = options.hosting, plan.scaling_before
    is_unset = unset.AUTOSCALING in options.unset
    may_be_deregistered = plan.changes_instance_type or is_unset or policies.is_fixed(hosting, earlier)
    if earlier and may_be_deregistered:
        plan.scaling_before = plan.target.with_schedules_and_tags(earlier)
    plan.scaling = policies.plan(
        plan.version.owner,
        hosting,
        None if is_unset else plan.scaling_before,
        was_asynchronous="AsyncInferenceConfig" in plan.before.resources["EndpointConfig"],
        resets_target=unset.SCALING_TARGET in options.unset,
    )
    if policies.has_wake_policy(plan.scaling):
        wake = alarms.for_waking(plan.version.owner)
        if not alarms.describe(plan.version.account, [wake["AlarmName"]]):
            plan.alarms[wake["AlarmName"]] = wake
