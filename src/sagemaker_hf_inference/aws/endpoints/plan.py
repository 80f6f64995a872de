"""Work out all that a deployment will do, and check it, before anything is changed."""

import logging
from dataclasses import dataclass, replace

from sagemaker_hf_inference.aws import api, variables, versions
from sagemaker_hf_inference.aws.containers import Model
from sagemaker_hf_inference.aws.endpoints import alarms, config, existing, guardrails, policies, unset
from sagemaker_hf_inference.aws.endpoints import model as models
from sagemaker_hf_inference.aws.endpoints.existing import Existing
from sagemaker_hf_inference.aws.endpoints.options import MULTI_MODEL, Hosting, Options, Safeguards, kinds_of
from sagemaker_hf_inference.aws.endpoints.scaling import Scaling, Target
from sagemaker_hf_inference.aws.endpoints.smoke_test import SmokeTest
from sagemaker_hf_inference.aws.fields import VARIANT, Fields, as_request, given, merged
from sagemaker_hf_inference.aws.uploads import Bucket
from sagemaker_hf_inference.aws.versions import Version
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.models.source import split_s3_uri

logger = logging.getLogger(__name__)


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
        if "LastDeploymentConfig" in self.before.description and "DeploymentConfig" not in self.endpoint:
            tags[versions.UNGUARDED_TAG] = "true"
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
    account, name, safeguards = version.account, version.owner, options.safeguards
    before = existing.read(account, name)
    kept = unset.without(before.resources, options.unset)
    _require_what_cannot_be_kept(version, before, kept["Model"], options)
    if options.hosting.serverless and "InstanceType" in before.variant:
        raise AwsError(f"SageMaker cannot make {name} serverless, as it has instances. Deploy under another name.")
    kept_kinds = kinds_of(kept) - {MULTI_MODEL}.intersection(options.unset)
    hosting = options.hosting.completed(kept_kinds, before.variant.get("InstanceType"))
    if "ServerlessConfig" in before.variant and not hosting.serverless:
        _check_leaving_serverless(name, safeguards)

    bucket = options.bucket or (None if unset.BUCKET in options.unset else _earlier_bucket(version, before))
    version = replace(version, bucket=Bucket(account, bucket))
    model = models.plan(version, before, kept, options, hosting)
    model.own_tags |= given(**{versions.BUCKET_TAG: bucket})

    target = Target(account, name, before.variant.get("VariantName", config.DEFAULT_VARIANT))
    scaling_before = target.read() if "InstanceType" in before.variant else None
    kept_scaling = None if unset.AUTOSCALING in options.unset else scaling_before
    hosting = policies.with_both_bounds(hosting, kept_scaling, before.instances)
    count = policies.instance_count(hosting, kept_scaling, before.instances)
    is_new_kind = not before or bool(options.hosting.kinds) or hosting.kinds != kinds_of(before.resources)
    endpoint_config = config.plan(
        before, kept["EndpointConfig"], hosting, options.controls, model, count, is_new_kind=is_new_kind
    )
    endpoint_config = merged(endpoint_config, options.override["EndpointConfig"])

    own_alarms = {}
    if safeguards.create_alarms:
        latency = safeguards.alarm_latency
        own_alarms = alarms.for_health(account, name, target.variant, latency, asynchronous=bool(hosting.asynchronous))
    earlier = kept["Endpoint"].get("DeploymentConfig", {})
    deployment_config = guardrails.plan(
        name, earlier, safeguards, own_alarms, ends_canary=unset.CANARY in options.unset
    )
    endpoint = merged(kept["Endpoint"], {"DeploymentConfig": None, "Tags": options.controls.tags})
    endpoint = merged(endpoint | given(DeploymentConfig=deployment_config), options.override["Endpoint"])

    test = SmokeTest.plan(version, safeguards, hosting)
    plan = Plan(version, before, model, endpoint_config, endpoint, target, own_alarms, test, scaling_before)
    _check(plan, safeguards)
    _add_scaling(plan, hosting, options)
    return plan


def _require_what_cannot_be_kept(version: Version, before: Existing, model: Fields, options: Options) -> None:
    container = options.container
    has = {
        "MODEL": container.model or before,
        "--role": container.role or model.get("ExecutionRoleArn"),
        "--image": container.image or model.get("PrimaryContainer", {}).get("Image"),
    }
    if missing := " and ".join(name for name in has if not has[name]):
        if before:
            raise AwsError(f"An endpoint cannot do without {missing}.")
        raise AwsError(
            f"There is no endpoint {version.owner} in {version.account.region} to update. "
            f"Check the name and --region, or give {missing} to create it."
        )


def _check_leaving_serverless(name: str, safeguards: Safeguards) -> None:
    if safeguards.test_request:
        raise AwsError(
            f"Once {name} has instances it cannot be made serverless again, so a failed --test-request could not "
            "be rolled back. Leave that out, or deploy under another name."
        )
    logger.warning("Once %s has instances, it cannot be made serverless again", name)


def _earlier_bucket(version: Version, before: Existing) -> str | None:
    """The last --bucket. An earlier release made no record of it, but put its upload there."""
    if not (upload := before.own_tags.get(versions.UPLOAD_TAG)) or variables.recorded(before.own_tags) is not None:
        return before.own_tags.get(versions.BUCKET_TAG)
    return None if upload.startswith(Bucket(version.account, None).uri("")) else split_s3_uri(upload)[0]


def _check(plan: Plan, safeguards: Safeguards) -> None:
    api.check("CreateEndpointConfig", plan.config_request)
    # Also in an update, since this one has the tags.
    api.check("CreateEndpoint", plan.endpoint_request | as_request({"Tags": plan.endpoint["Tags"]}))
    config.check(plan.before, plan.config, plan.model)
    deployment_config = plan.endpoint.get("DeploymentConfig", {})
    guardrails.check(deployment_config, safeguards, plan.config[VARIANT], is_update=bool(plan.before))
    guardrails.check_alarms(plan.version.account, deployment_config, plan.alarms, is_update=bool(plan.before))


def _add_scaling(plan: Plan, hosting: Hosting, options: Options) -> None:
    earlier = plan.scaling_before
    is_unset = unset.AUTOSCALING in options.unset
    may_be_deregistered = plan.changes_instance_type or is_unset or policies.is_fixed(hosting)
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
