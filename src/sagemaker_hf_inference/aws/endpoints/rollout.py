"""`deploy` and `delete`, for Python and the command line. A deployment that fails is taken back."""

import inspect
import logging
import sys
import tempfile
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import ParamSpec

from sagemaker_hf_inference.aws import monitoring
from sagemaker_hf_inference.aws.account import Account, CallError, accepted_at
from sagemaker_hf_inference.aws.api import VARIANT, Fields
from sagemaker_hf_inference.aws.artifacts import is_multi_model
from sagemaker_hf_inference.aws.endpoints import alarms, components
from sagemaker_hf_inference.aws.endpoints.change_set import ChangeSet
from sagemaker_hf_inference.aws.endpoints.component_changes import delete_components
from sagemaker_hf_inference.aws.endpoints.existing import instance_count, when_idle
from sagemaker_hf_inference.aws.endpoints.hosting import managed_bounds
from sagemaker_hf_inference.aws.endpoints.scaling import Target
from sagemaker_hf_inference.aws.model import Model, remove_model
from sagemaker_hf_inference.aws.options import EndpointOptions
from sagemaker_hf_inference.aws.undo import Undo, undone_on_failure
from sagemaker_hf_inference.aws.version import OWNER_TAG, Version, change_tags, is_ours
from sagemaker_hf_inference.core.errors import AwsError

logger = logging.getLogger(__name__)

_Arguments = ParamSpec("_Arguments")

_KEEP_INSTANCE_COUNT = {
    "RetainAllVariantProperties": True,
    "ExcludeRetainedVariantProperties": [{"VariantPropertyType": "DataCaptureConfig"}],
}


def _with_arguments_of(options_type: Callable[_Arguments, EndpointOptions]) -> Callable[_Arguments, None]:
    """Make `deploy`, whose arguments are the options' fields, also for a type checker and for `help`."""

    def deploy(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> None:
        """Create the endpoint `name`, or update it in place, and wait until it serves. Raises AwsError if it does not.

        The arguments are the flags of `sagemaker-hf deploy`; see docs/endpoints.md.
        An update keeps all that it is not given, the model included, and first prints what it changes.
        """
        options = options_type(*arguments, **keywords)
        with tempfile.TemporaryDirectory() as scratch:
            changes = ChangeSet(Version.of(options, scratch), options)
            if changes.image and changes.image.build_if_missing() and not options.dry_run:
                changes = ChangeSet(Version.of(options, scratch), options)  # the endpoint may have changed meanwhile
            if changes.before:
                print(*changes.lines(), sep="\n", flush=True)
            _Rollout(changes).run()
        if options.dry_run:
            print(f"Price: {changes.price}")
        else:
            print(_next_steps(changes, options.name + (f" --region {options.region}" if options.region else "")))

    deploy.__qualname__, vars(deploy)["__signature__"] = "deploy", inspect.signature(options_type)
    return deploy


deploy = _with_arguments_of(EndpointOptions)


def _next_steps(changes: ChangeSet, which: str) -> str:
    target = " --target-model NAME.tar.gz" if is_multi_model(changes.model.container) else ""
    if changes.components and (component := changes.components[-1].before.name) != changes.version.owner:
        target = f" --component {component}"
    call = f"`sagemaker-hf invoke --endpoint {which}{target} TEXT`"
    if "AsyncInferenceConfig" in changes.config:
        call = "boto3's invoke_endpoint_async"
    end = f" It bills until `sagemaker-hf delete {which}`." if changes.before.is_ours else ""
    return f"{changes.version.owner} is in service. Call it with {call}.{end}"


def delete(name: str, *, component: str | None = None, region: str | None = None) -> None:
    """Delete an endpoint that `deploy` made, with its configuration, models, uploads, autoscaling and alarms.

    With `component`, delete only that one of its inference components.
    """
    account = Account(region)
    if not (endpoint := when_idle(account, name)):
        raise AwsError(f"There is no endpoint {name} in {account.region}. Check the name and --region.")
    if component is not None:
        doomed = components.existing(account, name, component)
        if adapters := [one.name for one in components.on_endpoint(account, name) if one.base == component]:
            raise AwsError(f"{component} has adapters, which need it. First delete those: {', '.join(adapters)}.")
        delete_components(account, name, [doomed])
        return
    if account.tags_of(endpoint["EndpointArn"]).get(OWNER_TAG) != name:
        raise AwsError(f"`deploy` did not make {name}, so it stays. To delete it, use `aws sagemaker delete-endpoint`.")
    delete_components(account, name, components.if_any(account, endpoint))  # which would outlive it
    for variant in endpoint.get(VARIANT, []):
        Target(account, name, variant["VariantName"]).remove()
    account.call("sagemaker", "delete_endpoint", EndpointName=name)
    try:
        alarms.remove(account, alarms.all_names(name))
    except CallError as error:  # with the endpoint gone, a second `delete` could not remove the rest
        logger.warning("Any alarms whose names start with %s stay. %s", alarms.name_of(name, ""), error)
    _remove_version(account, name, endpoint["EndpointConfigName"])


def _remove_version(account: Account, endpoint: str, name: str, successor: Model | None = None) -> None:
    """Delete a configuration of ours, with its model, but nothing that the model's `successor` uses."""
    config = account.describe("EndpointConfig", name)
    if config and is_ours(endpoint, name, account.tags_of(config["EndpointConfigArn"])):
        for model in filter(None, (variant.get("ModelName") for variant in config[VARIANT])):
            remove_model(account, endpoint, model, successor)
        account.call("sagemaker", "delete_endpoint_config", EndpointConfigName=name)


class _Rollout:
    def __init__(self, changes: ChangeSet) -> None:
        self._changes, self._before, self._account = changes, changes.before, changes.version.account
        self._name, self._new = changes.version.owner, changes.version.name
        self._old = changes.before.description.get("EndpointConfigName", "")
        self._started: datetime | None = None  # once SageMaker has accepted the change, by its clock

    def run(self) -> None:
        changes, before = self._changes, self._before
        with undone_on_failure() as undo:
            self._create_version(undo)
            if before:
                old, new = before.resources["Endpoint"]["Tags"], changes.endpoint["Tags"]
                change_tags(self._account, undo, before.description["EndpointArn"], old, new)
            before.target.change(undo, before.scaling, changes.scaling_meanwhile)
            if changes.has_new_config:
                self._switch(undo)
            for component in changes.components:
                component.apply(undo)
            if changes.smoke_test and (reason := changes.smoke_test.run()):
                failure = changes.components[-1].failure if changes.components else self._failure
                raise failure(f"{self._name} failed its test request: {reason}")
            changes.target.change(undo, changes.scaling_meanwhile, changes.scaling)
        try:
            alarms.remove(self._account, changes.obsolete_alarms)
            for component in changes.components:
                component.remove_old_version(changes.model)
            if before and changes.has_new_config:
                _remove_version(self._account, self._name, self._old, changes.model)
        except AwsError as error:
            logger.warning("The update is done, but the version before it was not removed. %s", error)

    def _create_version(self, undo: Undo) -> None:
        changes, account, key = self._changes, self._account, self._changes.config.get("KmsKeyId")
        alarms.put(account, undo, self._name, changes.alarms, changes.endpoint["Tags"])
        if changes.has_new_model:
            changes.model.create(undo, key)
        for component in changes.components:
            component.upload(undo, key)
        if (test := changes.smoke_test) and test.uri:
            changes.version.upload(undo, test.file, test.uri, key)
        if changes.has_new_config:
            delete = partial(account.remove, "sagemaker", "delete_endpoint_config", EndpointConfigName=self._new)
            undo.add_removal(f"the configuration {self._new}", delete)
            account.call_on_new("sagemaker", "create_endpoint_config", **changes.config_request)

    def _switch(self, undo: Undo) -> None:
        if self._before:
            undo.add(f"return {self._name} to its configuration {self._old}", self._roll_back)
        else:
            undo.add(f"delete the endpoint {self._name}", self._delete)
        request = self._changes.endpoint_request(is_update=bool(self._before))
        reply = self._account.call_on_new("sagemaker", f"{'update' if self._before else 'create'}_endpoint", **request)
        if self._account.dry_run:
            return
        self._started = accepted_at(reply)
        after = self._settled()
        if not _serves(after, self._new):  # a failed update ends InService too, on the configuration that it had
            raise self._failure(f"{self._name} did not come up: {after.get('FailureReason', 'no reason was given')}")

    def _settled(self, since: Fields | None = None) -> Fields:
        """The endpoint once it is idle, and no longer as it was `since`, which by default is before our change."""
        stale = since or (self._before.description if self._started else None)
        return self._account.wait("Endpoint", self._name, lambda now: stale is not None and _is_same(now, stale))

    def _failure(self, message: str) -> AwsError:
        group, prefix = monitoring.ENDPOINTS + self._name, f"{self._changes.target.variant}/"
        return AwsError(f"{message}\n{monitoring.last_lines(self._account, group, prefix, self._started)}")

    def _delete(self) -> None:
        if self._settled().get("EndpointConfigName") == self._new:  # else someone was quicker to the name
            self._account.call("sagemaker", "delete_endpoint", EndpointName=self._name)

    def _roll_back(self) -> None:
        before, failed = self._before, self._settled()
        if failed.get("EndpointStatus") == "UpdateRollbackFailed":
            raise AwsError("SageMaker's own rollback failed.")
        if failed.get("EndpointConfigName") != self._new:
            return
        print(f"Returning {self._name} to {self._old}", file=sys.stderr)
        update = partial(self._account.call, "sagemaker", EndpointName=self._name)
        # The old configuration has the number of instances that it started with, which may be far too few by now.
        is_resized = before.instances != before.variant.get("InitialInstanceCount", 0)
        # With no canary and no alarms: those would slow the way back, or block it as they fire.
        update("update_endpoint", EndpointConfigName=self._old, **_KEEP_INSTANCE_COUNT if is_resized else {})
        if not _serves(back := self._settled(failed), self._old):
            raise AwsError(back.get("FailureReason", "SageMaker gave no reason."))
        if before.description.get("LastDeploymentConfig") not in (None, back.get("LastDeploymentConfig")):
            logger.warning("The rollback reset the canary and alarms of %s. Give them in the next update", self._name)
        is_scaled = managed_bounds(before.variant) if before.has_components else before.target.registration()
        if instance_count(back) != before.instances and not is_scaled:
            count = {"VariantName": before.target.variant, "DesiredInstanceCount": before.instances}
            update("update_endpoint_weights_and_capacities", DesiredWeightsAndCapacities=[count])
            self._settled(back)


def _serves(endpoint: Fields, config: str) -> bool:
    return (endpoint.get("EndpointStatus"), endpoint.get("EndpointConfigName")) == ("InService", config)


def _is_same(one: Fields, other: Fields) -> bool:
    """Whether two descriptions are of the same moment in an endpoint's life."""
    return all(one.get(key) == other.get(key) for key in ("LastModifiedTime", "EndpointConfigName", "FailureReason"))
