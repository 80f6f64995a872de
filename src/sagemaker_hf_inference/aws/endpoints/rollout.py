"""Carry out a plan. Whatever fails is taken back."""

import logging
import sys
from collections.abc import Mapping
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from functools import partial

from sagemaker_hf_inference.aws import container_logs
from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.endpoints import alarms, existing, policies
from sagemaker_hf_inference.aws.endpoints.delete import remove_version
from sagemaker_hf_inference.aws.endpoints.plan import Plan
from sagemaker_hf_inference.aws.fields import Fields, as_request
from sagemaker_hf_inference.aws.undo import Undo, undone_on_failure
from sagemaker_hf_inference.core.errors import AwsError

logger = logging.getLogger(__name__)

_KEEP_INSTANCE_COUNT = {
    "RetainAllVariantProperties": True,
    "ExcludeRetainedVariantProperties": [{"VariantPropertyType": "DataCaptureConfig"}],
}


class Rollout:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._before = plan.before.description
        self._account = plan.version.account
        self._name = plan.version.owner
        self._version = plan.version.name
        self._started: datetime | None = None  # once SageMaker has accepted the change, by its clock

    def run(self) -> None:
        plan = self._plan
        with undone_on_failure() as undo:
            self._create_version(undo)
            if self._before:
                self._change_tags(undo)
            # SageMaker refuses another instance type under autoscaling. Any other update leaves it in place.
            meanwhile = None if plan.changes_instance_type else plan.scaling_before
            plan.target.change(undo, plan.scaling_before, meanwhile)
            self._switch(undo)
            if plan.smoke_test and (reason := plan.smoke_test.run()):
                raise self._failure(f"{self._name} failed its test request: {reason}")
            plan.target.change(undo, meanwhile, plan.scaling)
        if self._before:
            self._remove_what_it_replaced()

    def _create_version(self, undo: Undo) -> None:
        plan, account = self._plan, self._account
        alarms.put(account, undo, self._name, plan.alarms, plan.endpoint["Tags"])
        plan.model.create(undo, plan.config.get("KmsKeyId"))
        if plan.smoke_test:
            plan.smoke_test.prepare(undo, plan.config.get("KmsKeyId"))
        delete = partial(account.remove, "sagemaker", "delete_endpoint_config", EndpointConfigName=self._version)
        undo.add_removal(f"the configuration {self._version}", delete)
        account.call_on_new("sagemaker", "create_endpoint_config", **plan.config_request)

    def _change_tags(self, undo: Undo) -> None:
        old, new = self._plan.before.resources["Endpoint"]["Tags"], self._plan.endpoint["Tags"]
        change = partial(_change_tags, self._account, self._before["EndpointArn"])
        if old != new:
            undo.add(f"put back the tags of {self._name}", partial(change, new, old))
            change(old, new)

    def _switch(self, undo: Undo) -> None:
        if self._before:
            undo.add(f"return {self._name} to its configuration {self._before['EndpointConfigName']}", self._roll_back)
        else:
            undo.add(f"delete the endpoint {self._name}", self._delete)
        operation = "update_endpoint" if self._before else "create_endpoint"
        reply = self._account.call_on_new("sagemaker", operation, **self._plan.endpoint_request)
        if self._account.dry_run:
            return
        date = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("date")
        self._started = parsedate_to_datetime(date) if date else datetime.now(timezone.utc).replace(microsecond=0)
        after = self._settled()
        if not _serves(after, self._version):  # a failed update ends InService too, on the configuration that it had
            reason = after.get("FailureReason", "SageMaker gave no reason")
            raise self._failure(f"{self._name} did not come up: {reason}")

    def _settled(self) -> Fields:
        return existing.settled(
            self._account, self._name, lambda now: bool(self._started) and _is_same(now, self._before)
        )

    def _failure(self, message: str) -> AwsError:
        group, prefix = container_logs.endpoint_group(self._name), f"{self._plan.target.variant}/"
        return AwsError(f"{message}\n{container_logs.last_lines(self._account, group, prefix, self._started)}")

    def _delete(self) -> None:
        if self._settled().get("EndpointConfigName") == self._version:  # else someone was quicker to the name
            self._account.call("sagemaker", "delete_endpoint", EndpointName=self._name)

    def _roll_back(self) -> None:
        account, before = self._account, self._plan.before
        old = self._before["EndpointConfigName"]
        failed = self._settled()
        if failed.get("EndpointStatus") == "UpdateRollbackFailed":
            raise AwsError("SageMaker's own rollback failed.")
        if failed.get("EndpointConfigName") != self._version:
            return
        print(f"Returning {self._name} to {old}", file=sys.stderr)
        # The old configuration has the number of instances that it started with, which may be far too few by now.
        is_resized = before.instances != before.variant.get("InitialInstanceCount", 0)
        retained = _KEEP_INSTANCE_COUNT if is_resized else {}
        # With no canary and no alarms: those would slow the way back, or block it as they fire.
        account.call("sagemaker", "update_endpoint", EndpointName=self._name, EndpointConfigName=old, **retained)
        back = existing.settled(account, self._name, partial(_is_same, failed))
        if not _serves(back, old):
            raise AwsError(back.get("FailureReason", "SageMaker gave no reason."))
        if self._before.get("LastDeploymentConfig") not in (None, back.get("LastDeploymentConfig")):
            logger.warning("The rollback reset the canary and alarms of %s. Give them in the next update", self._name)
        if existing.instance_count(back) != before.instances and not self._plan.target.read():
            count = {"VariantName": self._plan.target.variant, "DesiredInstanceCount": before.instances}
            account.call(
                "sagemaker",
                "update_endpoint_weights_and_capacities",
                EndpointName=self._name,
                DesiredWeightsAndCapacities=[count],
            )
            existing.settled(account, self._name, partial(_is_same, back))

    def _remove_what_it_replaced(self) -> None:
        plan = self._plan
        old = self._before["EndpointConfigName"]
        try:
            if policies.has_wake_policy(plan.scaling_before) and not policies.has_wake_policy(plan.scaling):
                alarms.remove(self._account, [alarms.name_of(self._name, "wake")])
            remove_version(self._account, self._name, old, plan.model)
        except AwsError as error:
            logger.warning("The update is done, but the version before it was not removed. %s", error)


def _serves(endpoint: Fields, config: str) -> bool:
    return (endpoint.get("EndpointStatus"), endpoint.get("EndpointConfigName")) == ("InService", config)


def _is_same(one: Fields, other: Fields) -> bool:
    """Whether two descriptions are of the same moment in an endpoint's life."""
    return all(one.get(key) == other.get(key) for key in ("LastModifiedTime", "EndpointConfigName", "FailureReason"))


def _change_tags(account: Account, arn: str, old: Mapping[str, str], new: Mapping[str, str]) -> None:
    if gone := sorted(old.keys() - new.keys()):
        account.call("sagemaker", "delete_tags", ResourceArn=arn, TagKeys=gone)
    if changed := {key: value for key, value in new.items() if old.get(key) != value}:
        account.call("sagemaker", "add_tags", ResourceArn=arn, **as_request({"Tags": changed}))
