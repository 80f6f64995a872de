"""Say what an update changes."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from sagemaker_hf_inference.aws import artifacts, variables
from sagemaker_hf_inference.aws.endpoints import unset
from sagemaker_hf_inference.aws.endpoints.options import Options
from sagemaker_hf_inference.aws.endpoints.plan import Plan
from sagemaker_hf_inference.aws.endpoints.scaling import Scaling
from sagemaker_hf_inference.aws.fields import Fields, given

_VARIABLES = "Model.PrimaryContainer.Environment"


def lines(plan: Plan, options: Options) -> Iterator[str]:
    """A line for each field that is added (+), removed (-) or changed (~), named as `--unset` takes it."""
    name, shown = plan.version.owner, plan.version.account.given_variables
    before = plan.before.resources | {"Autoscaling": _scaling_fields(plan.scaling_before)}
    after = {"Model": plan.model.fields, "EndpointConfig": plan.config, "Endpoint": plan.endpoint}
    found = list(_differences(before, after | {"Autoscaling": _scaling_fields(plan.scaling)}, "", shown))
    yield f"Changes to {name}:" if found else f"The settings of {name} stay the same; its instances are replaced."
    yield from (f"  {line}" for line in found)
    if options.container.code:
        yield f"Script: from {options.container.code}"
    elif unset.CODE in options.unset:
        yield "Script: not carried over"
    elif options.container.model and plan.model.artifacts.uri not in (None, artifacts.uri_in(plan.before.container)):
        yield "Script: the new model's own, if it has one"
    earlier = plan.before.container.get("Environment", {}).items()
    if carried := sorted(dict(earlier & plan.model.container.get("Environment", {}).items()).keys() - shown.keys()):
        yield f"Variables carried over: {', '.join(carried)}"
    if plan.alarms:
        yield f"Alarms: {', '.join(plan.alarms)}"
    if plan.scaling_before and plan.scaling and plan.changes_instance_type:
        yield "Autoscaling is taken off while the instance type changes, and then put back."


def _scaling_fields(scaling: Scaling | None) -> Fields:
    if not scaling:
        return {}
    bounds = {"MinCapacity": scaling.min_instances, "MaxCapacity": scaling.max_instances}
    return bounds | given(Policies=scaling.policies, ScheduledActions=scaling.schedules)


def _differences(before: Fields, after: Fields, path: str, shown: Mapping[str, str]) -> Iterator[str]:
    def text(name: str, value: Any) -> str:
        return json.dumps(variables.shown(name, value, shown) if path == _VARIABLES else value, default=str)

    for name in before | after:
        old, new, here = before.get(name), after.get(name), f"{path}.{name}".lstrip(".")
        if old == new:
            continue
        if isinstance(old, dict | None) and isinstance(new, dict | None):
            yield from _differences(old or {}, new or {}, here, shown)
        elif old is None:
            yield f"+ {here}: {text(name, new)}"
        elif new is None:
            yield f"- {here}: {text(name, old)}"
        else:
            yield f"~ {here}: {text(name, old)} -> {text(name, new)}"
