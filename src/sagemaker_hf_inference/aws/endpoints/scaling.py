"""An endpoint's autoscaling, as one value that can be read, changed, taken off and put back."""

import json
import re
import sys
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timezone
from zoneinfo import ZoneInfo

from sagemaker_hf_inference.aws import api
from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.endpoints import alarms
from sagemaker_hf_inference.aws.fields import Fields, given
from sagemaker_hf_inference.aws.undo import Undo

_SERVICE = "application-autoscaling"
_ACTIONS = ("AlarmActions", "OKActions", "InsufficientDataActions")


@dataclass(frozen=True)
class Trigger:
    """An alarm that runs a step policy. AWS takes that action off the alarm when the policy goes."""

    alarm: Fields
    actions: tuple[str, ...]  # those of the alarm's lists that name the policy


@dataclass(frozen=True)
class Scaling:
    min_instances: int
    max_instances: int
    policies: dict[str, Fields] = field(default_factory=dict)
    triggers: dict[str, list[Trigger]] = field(default_factory=dict)  # by policy
    suspended: dict[str, bool] = field(default_factory=dict)
    arn: str | None = field(default=None, compare=False)  # of the scalable target, once it is registered
    # Read only where they are at stake, as that takes more permissions.
    schedules: dict[str, Fields] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Target:
    """A variant as a scalable target of Application Auto Scaling."""

    account: Account
    endpoint: str
    variant: str

    @property
    def _where(self) -> Fields:
        return {
            "ServiceNamespace": "sagemaker",
            "ResourceId": f"endpoint/{self.endpoint}/variant/{self.variant}",
            "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
        }

    def read(self) -> Scaling | None:
        """The autoscaling in force, if any, less its scheduled actions and tags."""
        if not (target := self._registration()):
            return None
        policies, triggers = {}, {}
        for policy in self.account.find_all(_SERVICE, "describe_scaling_policies", "ScalingPolicies", **self._where):
            policies[policy["PolicyName"]] = self._own_fields("PutScalingPolicy", policy)
            if policy["PolicyType"] == "StepScaling":  # a tracking policy brings its own alarms
                triggers[policy["PolicyName"]] = self._triggers_of(policy)
        bounds, suspended = (target["MinCapacity"], target["MaxCapacity"]), target.get("SuspendedState", {})
        return Scaling(*bounds, policies, triggers, suspended, target.get("ScalableTargetARN"))

    def with_schedules_and_tags(self, scaling: Scaling) -> Scaling:
        """Add the rest of what deregistering deletes to what `read` gave."""
        return replace(scaling, schedules=self._schedules(), tags=self._tags(scaling.arn))

    def change(self, undo: Undo, before: Scaling | None, after: Scaling | None) -> None:
        if before == after:
            return
        if before and not after and not self.account.dry_run:
            shown = json.dumps(asdict(before), default=str)
            print(f"Taking the autoscaling off. Should this command be killed, it was: {shown}", file=sys.stderr)
        undo.add(f"put the autoscaling of {self.endpoint} back as it was", lambda: self._apply(self.read(), before))
        self._apply(before, after)

    def remove(self) -> None:
        """Deregister, which deletes the policies and the scheduled actions."""
        if self._registration():
            self.account.remove(_SERVICE, "deregister_scalable_target", **self._where)

    def _apply(self, now: Scaling | None, wanted: Scaling | None) -> None:
        if not wanted:
            self.remove()
            return
        account, where = self.account, self._where
        if not now or (now.min_instances, now.max_instances) != (wanted.min_instances, wanted.max_instances):
            bounds = {"MinCapacity": wanted.min_instances, "MaxCapacity": wanted.max_instances}
            more = {} if now else given(SuspendedState=wanted.suspended, Tags=wanted.tags)
            account.call(_SERVICE, "register_scalable_target", **where, **bounds, **more)
        now = now or Scaling(0, 0)
        for name in now.policies.keys() - wanted.policies.keys():
            account.remove(_SERVICE, "delete_scaling_policy", **where, PolicyName=name)
        for name, policy in wanted.policies.items():
            triggers = wanted.triggers.get(name, [])
            if (policy, triggers) != (now.policies.get(name), now.triggers.get(name, [])):
                arn = account.call_on_new(_SERVICE, "put_scaling_policy", **where, **policy).get("PolicyARN")
                for trigger in triggers:
                    self._connect(trigger, name, arn or f"the ARN of {name}")
        for name, schedule in wanted.schedules.items():
            if name not in now.schedules and not _is_over(schedule):
                account.call_on_new(_SERVICE, "put_scheduled_action", **where, **schedule)

    def _connect(self, trigger: Trigger, policy: str, arn: str) -> None:
        """Make an alarm run the policy, whose ARN is new each time that it is created."""
        name = trigger.alarm["AlarmName"]
        alarm = alarms.definitions(self.account, [name]).get(name, trigger.alarm)
        ending = f"{self._where['ResourceId']}:policyName/{policy}"
        lists = {
            key: [*(one for one in alarm.get(key, []) if not one.endswith(ending)), arn] for key in trigger.actions
        }
        self.account.call("cloudwatch", "put_metric_alarm", **alarm | lists)

    def _registration(self) -> Fields | None:
        where = self._where
        where["ResourceIds"] = [where.pop("ResourceId")]
        return next(self.account.find_all(_SERVICE, "describe_scalable_targets", "ScalableTargets", **where), None)

    def _triggers_of(self, policy: Fields) -> list[Trigger]:
        found = alarms.definitions(self.account, [alarm["AlarmName"] for alarm in policy.get("Alarms", [])])
        return [
            Trigger(alarm, tuple(key for key in _ACTIONS if policy["PolicyARN"] in alarm.get(key, [])))
            for alarm in found.values()
        ]

    def _schedules(self) -> dict[str, Fields]:
        found = self.account.find_all(_SERVICE, "describe_scheduled_actions", "ScheduledActions", **self._where)
        return {one["ScheduledActionName"]: self._own_fields("PutScheduledAction", one) for one in found}

    def _tags(self, arn: str | None) -> dict[str, str]:
        tags = self.account.find(_SERVICE, "list_tags_for_resource", ResourceARN=arn).get("Tags", {}) if arn else {}
        return {key: value for key, value in tags.items() if not key.startswith("aws:")}

    def _own_fields(self, operation: str, description: Fields) -> Fields:
        fields = api.accepted_by(_SERVICE, operation, description)
        return {name: value for name, value in fields.items() if value and name not in self._where}


def _is_over(schedule: Fields) -> bool:
    """Whether a scheduled action will never run again. Put back, it might run at once."""
    end = schedule.get("EndTime")
    if once := re.fullmatch(r"at\((.+)\)", schedule["Schedule"]):
        zone = ZoneInfo(schedule["Timezone"]) if "Timezone" in schedule else timezone.utc
        end = datetime.fromisoformat(once[1]).replace(tzinfo=zone)
    return end is not None and end < datetime.now(timezone.utc)
