"""Add, update or delete one inference component, in a way that can be taken back."""

import logging
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from sagemaker_hf_inference.aws import api, monitoring
from sagemaker_hf_inference.aws.account import Account, accepted_at
from sagemaker_hf_inference.aws.api import Fields, as_request, given, merged
from sagemaker_hf_inference.aws.endpoints import alarms, components
from sagemaker_hf_inference.aws.endpoints.components import COMPONENT, Component
from sagemaker_hf_inference.aws.endpoints.config import STARTUP_TIMEOUT, timeouts
from sagemaker_hf_inference.aws.endpoints.existing import Existing
from sagemaker_hf_inference.aws.endpoints.hosting import Hosting
from sagemaker_hf_inference.aws.endpoints.scaling import Target
from sagemaker_hf_inference.aws.model import Model, remove_model
from sagemaker_hf_inference.aws.options import EndpointOptions, users_tags
from sagemaker_hf_inference.aws.undo import Undo
from sagemaker_hf_inference.aws.version import OWNER_TAG, Version, change_tags, remove_uploads
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import archive, lora_files, named_adapters

logger = logging.getLogger(__name__)

_NEEDS = "ComputeResourceRequirements"
# SageMaker keeps much of an instance's memory for itself, and refuses a copy that does not fit the rest.
_LEAST = {"MinMemoryRequiredInMb": 1024}
_FOR_AN_ADAPTER = {
    "model",
    "component",
    "adapter_of",
    "revision",
    "bucket",
    "region",
    "dry_run",
    "tags",
    "test_request",
}
_EXPECT_ADAPTERS = "SAGEMAKER_HF_EXPECT_ADAPTERS"


def new_component(options: EndpointOptions, before: Existing, kept: Fields, hosting: Hosting) -> Fields:
    """A model's component, but for the model's name. `kept` is the earlier one, less what is unset."""
    instance, copies = hosting.instance, hosting.copies
    assert copies and before.component is not None
    if options.accelerators and not instance.has_accelerator:
        raise AwsError(f"{instance.type} has no GPU or other accelerator. Leave out --accelerators.")
    least = _LEAST | ({"NumberOfAcceleratorDevicesRequired": 1} if instance.has_accelerator else {})
    needs = given(
        MinMemoryRequiredInMb=options.memory,
        NumberOfCpuCoresRequired=options.cpus,
        NumberOfAcceleratorDevicesRequired=options.accelerators,
    )
    is_new_timeout = not before.component or "startup-timeout" in options.unset
    defaults = {"Specification": {_NEEDS: least} | ({"StartupParameters": STARTUP_TIMEOUT} if is_new_timeout else {})}
    own = {"Specification": given(**{_NEEDS: needs}, StartupParameters=timeouts(options)), "Tags": options.tags}
    fields = merged(defaults, kept, own, {"RuntimeConfig": {"CopyCount": copies.count}})
    is_whole = before.component.name == options.name
    if is_whole and (options.max_instances or 1) > 1 and fields["Specification"][_NEEDS] == _LEAST:
        raise AwsError(
            "SageMaker adds an instance only when a copy of the model does not fit on the others. "
            f"For --max-instances to count, add --cpus with over half of those that {instance.type} has."
        )
    return fields


def warn_of_others_awake(account: Account, endpoint: str, component: str) -> None:
    for name in (one.name for one in components.on_endpoint(account, endpoint) if not one.base):
        if name != component and (Target(account, endpoint, "", name).registration() or {}).get("MinCapacity") != 0:
            logger.warning("%s keeps an instance running until it is deployed with --min-copies 0", name)


@dataclass
class ComponentChange:
    version: Version
    before: Component
    fields: Fields  # as for CreateInferenceComponent
    is_replaced: bool = True  # else only its copies and tags may change
    files: dict[str, Path] | None = None  # of an adapter

    @classmethod
    def of_adapter(cls, version: Version, options: EndpointOptions, before: Existing) -> "ComponentChange":
        adapter, base = before.adapter, before.component
        assert adapter is not None and base
        role = before.resources["Model"]["ExecutionRoleArn"]
        as_it_is = {"role": (role, role.rpartition("/")[2]), "instance_type": (before.variant["InstanceType"],)}
        harmless = _FOR_AN_ADAPTER | {name for name, values in as_it_is.items() if getattr(options, name) in values}
        if flags := [flag for name, flag in options.given.items() if name not in harmless]:
            raise AwsError(
                f"An adapter runs in its base. Give {' and '.join(flags)} to --component {base.name} instead."
            )
        if not options.model:
            raise AwsError(f"Give MODEL: the folder, archive, s3:// URI or Hub id of the adapter {adapter.name}.")
        variables = before.container.get("Environment", {})
        settings = replace(Settings.read(variables), revision=options.revision)
        with lora_files.refusing(adapter.name):
            folder = named_adapters.fetch_adapter(str(options.model), settings, version.scratch)
            lora_files.read_config(folder, settings)
        files = {name: folder / name for name in lora_files.FILES if (folder / name).is_file()}
        tags = version.account.tags_of(adapter.description[f"{COMPONENT}Arn"]) if adapter else None
        container = {"ArtifactUrl": version.uri(f"{version.name}/adapter.tar.gz")}
        fields = {
            "Specification": {"BaseInferenceComponentName": base.name, "Container": container},
            "Tags": (before.resources[COMPONENT]["Tags"] if tags is None else users_tags(tags)) | dict(options.tags),
        }
        return cls(version, adapter, fields, files=files)

    def __post_init__(self) -> None:
        self._account, self._name = self.version.account, self.before.name
        self._started: datetime | None = None
        api.check(COMPONENT, self._request)

    @property
    def _request(self) -> Fields:
        owner = self.version.owner
        return as_request(self.fields, InferenceComponentName=self._name, EndpointName=owner, Tags={OWNER_TAG: owner})

    @property
    def _after(self) -> Component:
        return Component(self._name, self.fields)

    def upload(self, undo: Undo, kms_key: str | None) -> None:
        if self.files:
            archive.write(self.files, file := self.version.scratch / "adapter.tar.gz", self._name)
            self.version.create_bucket_if_needed(undo)
            self.version.upload(undo, file, str(self._after.source), kms_key)

    def apply(self, undo: Undo) -> None:
        account, before, name = self._account, self.before, self._name
        runtime = self.fields.get("RuntimeConfig", {})
        if not before:
            undo.add(f"delete the component {name}", self._delete_if_ours)
            self._call("create_inference_component", **self._request)
        elif self.is_replaced:
            undo.add(f"return the component {name} to {before.source}", self._roll_back)
            rules = before.description.get("LastDeploymentConfig")
            more = given(Specification=self.fields["Specification"], RuntimeConfig=runtime, DeploymentConfig=rules)
            self._call("update_inference_component", **more)
        elif runtime and runtime["CopyCount"] != before.copies:
            undo.add(f"return the component {name} to {before.copies} copies", self._roll_back)
            self._call("update_inference_component_runtime_config", DesiredRuntimeConfig=runtime)
        if before:
            arn = before.description[f"{COMPONENT}Arn"]
            change_tags(account, undo, arn, users_tags(account.tags_of(arn)), self.fields.get("Tags", {}))
        if self._started:
            now = self._settled(before)
            is_done = now.source == self._after.source if self.is_replaced else now.copies == runtime["CopyCount"]
            if now.status != "InService" or not is_done:
                reason = now.description.get("FailureReason", "no reason was given")
                raise self.failure(f"The component {name} did not come up: {reason}")

    def failure(self, message: str) -> AwsError:
        # An adapter is loaded by its base's containers, which may have started long ago.
        base = self._after.base
        group, since = monitoring.COMPONENTS + (base or self._name), None if base else self._started
        return AwsError(f"{message}\n{monitoring.last_lines(self._account, group, '', since)}")

    def remove_old_version(self, successor: Model) -> None:
        if self.before and self.is_replaced:
            _remove_source(self._account, self.version.owner, self.before, successor)

    def _call(self, operation: str, **request: object) -> None:
        reply = self._account.call_on_new("sagemaker", operation, **{f"{COMPONENT}Name": self._name} | request)
        self._started = None if self._account.dry_run else accepted_at(reply)

    def _settled(self, since: Component | None) -> Component:
        """The component once it is idle, and no longer as it was `since`."""

        def is_stale(now: Fields) -> bool:
            return since is not None and now.get("LastModifiedTime") == since.description.get("LastModifiedTime")

        return Component(self._name, self._account.wait(COMPONENT, self._name, is_stale))

    def _delete_if_ours(self) -> None:
        now = self._settled(self.before if self._started else None)
        if now.source == self._after.source:  # else someone was quicker to the name
            _delete(self._account, now)

    def _roll_back(self) -> None:
        before, now = self.before, self._settled(self.before if self._started else None)
        copies = {} if before.base else {"CopyCount": before.copies}
        if now.source != before.source:
            print(f"Returning {self._name} to {before.source}", file=sys.stderr)
            container = {"ArtifactUrl": before.source} if before.base else None
            specification = merged(before.specification, {"Container": None}, {"Container": container})
            self._call("update_inference_component", **given(Specification=specification, RuntimeConfig=copies))
        elif now.copies != before.copies and copies:
            self._call("update_inference_component_runtime_config", DesiredRuntimeConfig=copies)
        else:
            return
        if (back := self._settled(now)).source != before.source or back.status != "InService":
            raise AwsError(back.description.get("FailureReason", "SageMaker gave no reason."))

    def lines(self) -> Iterator[str]:
        if self.files:
            yield f"Adapter: {'new files for' if self.before else 'adds'} {self._name}, on {self._after.base}"


def for_the_base(options: EndpointOptions, before: Existing) -> EndpointOptions:
    """What a base needs before it takes an adapter. Our server lets SageMaker add one only if it is told to."""
    assert before.component
    needs_it = before.own_tags and not Settings.read(before.container.get("Environment", {})).expect_adapters
    env = {_EXPECT_ADAPTERS: "true"} if needs_it else {}
    return EndpointOptions(name=options.name, component=before.component.name, env=env, bucket=options.bucket)


def delete_components(account: Account, endpoint: str, doomed: list[Component]) -> None:
    """Delete components that `deploy` made, with their models, uploads, autoscaling and alarms."""
    for one in doomed:
        if account.tags_of(one.description[f"{COMPONENT}Arn"]).get(OWNER_TAG) != endpoint:
            raise AwsError(
                f"`deploy` did not make the component {one.name}, so nothing was deleted. "
                "To delete it, use `aws sagemaker delete-inference-component`."
            )
    for one in sorted(doomed, key=lambda one: not one.base):
        if not one.base:
            Target(account, endpoint, "", one.name).remove()
            alarms.remove(account, [alarms.wake_name(endpoint, one.name)])
        # Autoscaling may have begun a change since it was read.
        _delete(account, Component(one.name, account.wait(COMPONENT, one.name)))
        _remove_source(account, endpoint, one)


def _delete(account: Account, component: Component) -> None:
    account.remove("sagemaker", "delete_inference_component", InferenceComponentName=component.name)
    if left := account.wait(COMPONENT, component.name, is_stale=bool):
        raise AwsError(f"The component {component.name} is still there. {left.get('FailureReason', 'Try again.')}")


def _remove_source(account: Account, endpoint: str, component: Component, successor: Model | None = None) -> None:
    """Delete the model or the adapter's archive that a component had, if that is ours."""
    if not component.base:
        remove_model(account, endpoint, str(component.source), successor)
    elif re.search(f"/sagemaker-hf/{endpoint}/[^/]+/adapter.tar.gz$", str(component.source)):
        remove_uploads(account, str(component.source))
