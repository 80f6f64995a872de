"""Work out all that a deployment will do, check it and describe it, before anything is changed."""

import json
from collections.abc import Iterator

from sagemaker_hf_inference.aws import api, scripts
from sagemaker_hf_inference.aws.account import s3_object
from sagemaker_hf_inference.aws.api import VARIANT, Fields, as_request, given, merged
from sagemaker_hf_inference.aws.artifacts import Source, is_multi_model, uri_in
from sagemaker_hf_inference.aws.endpoints import alarms
from sagemaker_hf_inference.aws.endpoints.config import check_config, new_config
from sagemaker_hf_inference.aws.endpoints.existing import RESOURCES, Existing
from sagemaker_hf_inference.aws.endpoints.hosting import WAKE, Hosting
from sagemaker_hf_inference.aws.endpoints.invocation import SmokeTest
from sagemaker_hf_inference.aws.endpoints.scaling import Scaling, Target
from sagemaker_hf_inference.aws.model import Model, variables_for
from sagemaker_hf_inference.aws.options import EndpointOptions, Kind, overlaid
from sagemaker_hf_inference.aws.version import BUCKET_TAG, CHOSEN_TAG, OWNER_TAG, UNGUARDED_TAG, UPLOAD_TAG, Version
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.core.settings import MIB

# The variables that come and go with a kind of endpoint.
_KIND_VARIABLES = {
    # Every cold start would wait for Java, and a container gets one request at a time.
    Kind.SERVERLESS: {"SAGEMAKER_HF_SERVER": "native", "SAGEMAKER_MODEL_SERVER_WORKERS": "1"},
    Kind.ASYNC: {"MMS_MAX_REQUEST_SIZE": str(1024 * MIB)},
}


class ChangeSet:
    """The endpoint `before`, and the `model`, `config`, `endpoint`, `scaling` and `alarms` that it is to have."""

    def __init__(self, version: Version, options: EndpointOptions) -> None:
        self.version, self._options = version, options
        account, name, override = version.account, version.owner, api.read_override(options.override, RESOURCES)
        self.before = before = Existing(account, name)
        kept = before.without(options.unset)
        self._require_essentials(kept["Model"])
        hosting = Hosting(options, before, kept)
        self.scaling, self.target = hosting.scaling, Target(account, name, hosting.variant)
        if not options.bucket and "bucket" not in options.unset:
            version.bucket = self._earlier_bucket()
        self.model = self._new_model(kept, hosting, override["Model"])
        config = new_config(options, before, kept["EndpointConfig"], hosting, self.model)
        self.config = merged(config, override["EndpointConfig"])
        # SageMaker refuses another instance type under autoscaling. Any other update leaves it in place, unless unset.
        is_same_type = before.variant.get("InstanceType") == self.config[VARIANT].get("InstanceType")
        self.scaling_meanwhile = before.scaling if is_same_type and "autoscaling" not in options.unset else None

        self.alarms: dict[str, Fields] = {}  # ours, that must exist
        if options.create_alarms:
            self.alarms = alarms.for_health(account, options, hosting.variant, hosting.kind)
        rules = alarms.deployment_config(options, kept["Endpoint"].pop("DeploymentConfig", {}), self.alarms)
        if hosting.variant != before.target.variant:
            self.alarms = alarms.for_renamed_variant(account, name, hosting.variant, self.alarms)
        own = given(DeploymentConfig=rules) | {"Tags": options.tags}
        self.endpoint = merged(kept["Endpoint"], own, override["Endpoint"])
        self.smoke_test = SmokeTest(version, options, hosting.kind) if options.test_request else None
        self._check()
        woke, wakes = (one is not None and WAKE in one.policies for one in (before.scaling, self.scaling))
        wake = alarms.name_of(name, "wake")
        if wakes and not alarms.definitions(account, [wake]):
            self.alarms[wake] = alarms.for_waking(name)
        self.obsolete_alarms = [wake] if woke and not wakes else []

    @property
    def config_request(self) -> Fields:
        name, tags = self.version.name, {OWNER_TAG: self.version.owner}
        if "LastDeploymentConfig" in self.before.description and "DeploymentConfig" not in self.endpoint:
            tags[UNGUARDED_TAG] = "true"
        return as_request(self.config, EndpointConfigName=name, ProductionVariants={"ModelName": name}, Tags=tags)

    def endpoint_request(self, *, is_update: bool) -> Fields:
        """For CreateEndpoint, or for UpdateEndpoint, which takes no tags."""
        name, tags = self.version.owner, None if is_update else {OWNER_TAG: self.version.owner}
        return as_request(self.endpoint, EndpointName=name, EndpointConfigName=self.version.name, Tags=tags)

    def _require_essentials(self, model: Fields) -> None:
        has = {
            "MODEL": self._options.model or self.before,
            "--role": self._options.role or model.get("ExecutionRoleArn"),
            "--image": self._options.image or model.get("PrimaryContainer", {}).get("Image"),
        }
        if missing := " and ".join(name for name in has if not has[name]):
            if self.before:
                raise AwsError(f"An endpoint cannot do without {missing}.")
            raise AwsError(
                f"There is no endpoint {self.version.owner} in {self.version.account.region} to update. "
                f"Check the name and --region, or give {missing} to create it."
            )

    def _earlier_bucket(self) -> str | None:
        """The last --bucket. Deployed endpoints may lack the tag for it, and then their upload tells."""
        tags = self.before.own_tags
        if BUCKET_TAG in tags or UPLOAD_TAG not in tags:
            return tags.get(BUCKET_TAG) or None
        bucket = s3_object(tags[UPLOAD_TAG])["Bucket"]
        return None if bucket == self.version.default_bucket else bucket

    def _new_model(self, kept: dict[str, Fields], hosting: Hosting, override: Fields) -> Model:
        options, before, is_multi = self._options, self.before, hosting.kind is Kind.MULTI_MODEL
        earlier, chosen = before.container.get("Environment", {}), options.variables
        if not options.model and is_multi != is_multi_model(before.container):
            raise AwsError(f"Give MODEL, as {options.name} is to serve {'many models' if is_multi else 'one'}.")
        if not options.model and "HF_MODEL_REVISION" in chosen and "HF_MODEL_ID" not in earlier | chosen:
            raise AwsError(f"--revision is for a Hub model, and {options.name} serves none. Give a Hub id as MODEL.")

        # Take away the variables that we set for the earlier kind. Those of the new kind fill the gaps.
        ours = _KIND_VARIABLES.get(hosting.earlier_kind, {}) if before.own_tags else {}
        users = before.own_tags.get(CHOSEN_TAG, "").split(":")
        implied = [name for name in ours if earlier.get(name) == ours[name] and name not in users]
        container = merged(kept["Model"].get("PrimaryContainer", {}), {"Environment": dict.fromkeys(implied)})
        of_kind = _KIND_VARIABLES.get(hosting.kind, {})
        defaults = {name: value for name, value in of_kind.items() if hosting.is_kind_given or name in earlier}

        upload = before.own_tags.get(UPLOAD_TAG)
        key = options.kms_key or kept["EndpointConfig"].get("KmsKeyId")
        has_new_key = bool(upload) and key != before.resources["EndpointConfig"].get("KmsKeyId")
        drops_code = "code" in options.unset and not options.code and chosen.keys().isdisjoint(scripts.VARIABLES)
        source = Source(self.version, options, container, upload, has_new_key, is_multi, drops_code)
        variables = variables_for(source)
        model = Model(source, kept["Model"], overlaid(defaults, variables), override)
        model.own_tags[BUCKET_TAG] = self.version.bucket or ""
        model.own_tags |= given(**{CHOSEN_TAG: ":".join(sorted(of_kind.keys() & variables.keys()))})
        return model

    def _check(self) -> None:
        api.check("EndpointConfig", self.config_request)
        api.check("Endpoint", self.endpoint_request(is_update=False))  # also in an update, as this one has the tags
        check_config(self.before, self.config, self.model)
        rules, is_update = self.endpoint.get("DeploymentConfig", {}), bool(self.before)
        alarms.check_deployment_config(self._options, rules, self.config[VARIANT], is_update=is_update)
        alarms.check_alarms(self.version.account, rules, self.alarms, is_update=is_update)

    def lines(self) -> Iterator[str]:
        """A line for each field that is added (+), removed (-) or changed (~), named as `--unset` takes it."""
        name, options, before = self.version.owner, self._options, self.before
        old = before.resources | {"Autoscaling": _scaling_fields(before.scaling)}
        new = {"Model": self.model.fields, "EndpointConfig": self.config, "Endpoint": self.endpoint}
        found = list(self._differences(old, new | {"Autoscaling": _scaling_fields(self.scaling)}, ()))
        yield f"Changes to {name}:" if found else f"The settings of {name} stay the same; its instances are replaced."
        yield from found
        if options.code:
            yield f"Script: from {options.code}"
        elif "code" in options.unset:
            yield "Script: not carried over"
        elif options.model and self.model.artifacts.uri not in (None, uri_in(before.container)):
            yield "Script: the new model's own, if it has one"
        same = before.container.get("Environment", {}).items() & self.model.container.get("Environment", {}).items()
        if carried := sorted(dict(same).keys() - options.variables.keys()):
            yield f"Variables carried over: {', '.join(carried)}"
        if self.alarms:
            yield f"Alarms: {', '.join(self.alarms)}"
        if before.scaling and self.scaling and not self.scaling_meanwhile:
            yield "Autoscaling is off until the update is done."

    def _differences(self, before: Fields, after: Fields, path: tuple[str, ...]) -> Iterator[str]:
        for name in before | after:
            old, new, here = before.get(name), after.get(name), (*path, name)
            if isinstance(old, dict | None) and isinstance(new, dict | None):
                yield from self._differences(old or {}, new or {}, here)
            elif old != new:
                shown = [self.version.account.masked(one, here) for one in (old, new) if one is not None]
                sign = "+" if old is None else "-" if new is None else "~"
                yield f"  {sign} {'.'.join(here)}: {' -> '.join(json.dumps(one, default=str) for one in shown)}"


def _scaling_fields(scaling: Scaling | None) -> Fields:
    if not scaling:
        return {}
    bounds = {"MinCapacity": scaling.min_instances, "MaxCapacity": scaling.max_instances}
    return bounds | given(Policies=scaling.policies, ScheduledActions=scaling.schedules)
