"""An endpoint's autoscaling, as one value that can be read, changed, taken off and put back."""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from zoneinfo import ZoneInfo

from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.api import Fields, accepted_by, given
from sagemaker_hf_inference.aws.endpoints import alarms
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
    min_capacity: int
    max_capacity: int
    policies: dict[str, Fields] = field(default_factory=dict)
    triggers: dict[str, list[Trigger]] = field(default_factory=dict)  # by policy
    suspended: dict[str, bool] = field(default_factory=dict)
    schedules: dict[str, Fields] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)

    @property
    def bounds(self) -> tuple[int, int]:
        return self.min_capacity, self.max_capacity


class Target:
    """A variant's instances, or a component's copies, as a scalable target of Application Auto Scaling."""

    def __init__(self, account: Account, endpoint: str, variant: str, component: str | None = None) -> None:
        self.variant, self._account, self._name = variant, account, component or endpoint
        self._id = f"inference-component/{component}" if component else f"endpoint/{endpoint}/variant/{variant}"
        count = "inference-component:DesiredCopyCount" if component else "variant:DesiredInstanceCount"
        self._kind = {"ServiceNamespace": "sagemaker", "ScalableDimension": f"sagemaker:{count}"}
        self._where = self._kind | {"ResourceId": self._id}

    def registration(self) -> Fields | None:
        which = self._kind | {"ResourceIds": [self._id]}
        return next(self._account.find_all(_SERVICE, "describe_scalable_targets", "ScalableTargets", **which), None)

    def policies(self) -> Iterator[Fields]:
        return self._account.find_all(_SERVICE, "describe_scaling_policies", "ScalingPolicies", **self._where)

    def read(self) -> Scaling | None:
        """All that deregistering would delete."""
        if not (target := self.registration()):
            return None
        account, policies, arn = self._account, list(self.policies()), target.get("ScalableTargetARN")
        schedules = account.find_all(_SERVICE, "describe_scheduled_actions", "ScheduledActions", **self._where)
        tags = account.find(_SERVICE, "list_tags_for_resource", ResourceARN=arn).get("Tags", {}) if arn else {}
        return Scaling(
            target["MinCapacity"],
            target["MaxCapacity"],
            {one["PolicyName"]: self._own_fields("PutScalingPolicy", one) for one in policies},
            # A tracking policy brings its own alarms.
            {one["PolicyName"]: self._triggers_of(one) for one in policies if one["PolicyType"] == "StepScaling"},
            target.get("SuspendedState", {}),
            {one["ScheduledActionName"]: self._own_fields("PutScheduledAction", one) for one in schedules},
            {key: value for key, value in tags.items() if not key.startswith("aws:")},
        )

    def change(self, undo: Undo, before: Scaling | None, after: Scaling | None) -> None:
        if before == after:
            return
        if before and not after and not self._account.dry_run:
            shown = json.dumps(asdict(before), default=str)
            print(f"Taking the autoscaling off. Should this command be killed, it was: {shown}", file=sys.stderr)
        undo.add(f"put the autoscaling of {self._name} back as it was", lambda: self._apply(self.read(), before))
        self._apply(before, after)

    def remove(self) -> None:
        """Deregister, which deletes the policies and the scheduled actions."""
        if self.registration():
            self._account.remove(_SERVICE, "deregister_scalable_target", **self._where)

    def _apply(self, now: Scaling | None, wanted: Scaling | None) -> None:
        if not wanted:
            self.remove()
            return
        account, where = self._account, self._where
        if not now or now.bounds != wanted.bounds:
            bounds = {"MinCapacity": wanted.min_capacity, "MaxCapacity": wanted.max_capacity}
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
        name, ending = trigger.alarm["AlarmName"], f"{self._id}:policyName/{policy}"
        alarm = dict(alarms.definitions(self._account, [name]).get(name, trigger.alarm))
        for key in trigger.actions:
            alarm[key] = [*(one for one in alarm.get(key, []) if not one.endswith(ending)), arn]
        self._account.call("cloudwatch", "put_metric_alarm", **alarm)

    def _triggers_of(self, policy: Fields) -> list[Trigger]:
        found = alarms.definitions(self._account, [alarm["AlarmName"] for alarm in policy.get("Alarms", [])]).values()
        arn = policy["PolicyARN"]
        return [Trigger(alarm, tuple(key for key in _ACTIONS if arn in alarm.get(key, []))) for alarm in found]

    def _own_fields(self, operation: str, description: Fields) -> Fields:
        fields = accepted_by(_SERVICE, operation, description)
        return {name: value for name, value in fields.items() if value and name not in self._where}


def _is_over(schedule: Fields) -> bool:
    """Whether a scheduled action will never run again. Put back, it might run at once."""
    end = schedule.get("EndTime")
    if once := re.fullmatch(r"at\((.+)\)", schedule["Schedule"]):
        zone = ZoneInfo(schedule["Timezone"]) if "Timezone" in schedule else timezone.utc
        end = datetime.fromisoformat(once[1]).replace(tzinfo=zone)
    return end is not None and end < datetime.now(timezone.utc)
