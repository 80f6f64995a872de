"""Work out all that a deployment will do, check it and describe it, before anything is changed."""

import json
from collections.abc import Iterator

from sagemaker_hf_inference.aws import api, prices, scripts
from sagemaker_hf_inference.aws.account import s3_object
from sagemaker_hf_inference.aws.api import VARIANT, Fields, as_request, given, merged
from sagemaker_hf_inference.aws.artifacts import Source, is_multi_model, uri_in
from sagemaker_hf_inference.aws.endpoints import alarms, component_changes
from sagemaker_hf_inference.aws.endpoints.component_changes import ComponentChange
from sagemaker_hf_inference.aws.endpoints.components import COMPONENT
from sagemaker_hf_inference.aws.endpoints.config import check_config, new_config
from sagemaker_hf_inference.aws.endpoints.existing import RESOURCES, Existing
from sagemaker_hf_inference.aws.endpoints.hosting import Hosting
from sagemaker_hf_inference.aws.endpoints.image_choice import image_to_build, notes_on_the_server
from sagemaker_hf_inference.aws.endpoints.invocation import SmokeTest
from sagemaker_hf_inference.aws.endpoints.policies import WAKE
from sagemaker_hf_inference.aws.endpoints.scaling import Scaling, Target
from sagemaker_hf_inference.aws.images.image import Image, leaves_the_toolkit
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
    """The endpoint `before`, and the `model`, `config`, `endpoint`, `scaling` and `alarms` that it is to have.

    With inference components, the model and the scaling are those of the first of `components`, and the others stay.
    """

    def __init__(self, version: Version, options: EndpointOptions) -> None:
        account, name, override = version.account, version.owner, api.read_override(options.override, RESOURCES)
        self.version, self._asked, self._options = version, options, options
        self.before = before = Existing(account, options)
        if not options.bucket and "bucket" not in options.unset:
            version.bucket = self._earlier_bucket()
        adapters = [] if before.adapter is None else [ComponentChange.of_adapter(version, options, before)]
        if adapters:
            self._options = options = component_changes.for_the_base(options, before)
        kept = before.without(options.unset)
        self._require_essentials(kept["Model"])
        self.hosting = hosting = Hosting(options, before, kept)
        self.scaling = hosting.scaling
        self.target = before.target if before.has_components else Target(account, name, hosting.variant)
        self.image = None if adapters else self._image(kept["Model"], override["Model"])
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

        self.has_new_model = self.has_new_config = True
        self._component: Fields = {}
        self.components = [*self._model_component(kept[COMPONENT], override[COMPONENT]), *adapters]
        called = self.components[-1].before.name if self.components else None
        self.smoke_test = SmokeTest(version, self._asked, hosting.kind, called) if self._asked.test_request else None
        self._check()
        woke, wakes = (one is not None and WAKE in one.policies for one in (before.scaling, self.scaling))
        wake = hosting.load.wake_alarm["AlarmName"]
        if wakes and not alarms.definitions(account, [wake]):
            self.alarms[wake] = hosting.load.wake_alarm
        self.obsolete_alarms = [wake] if woke and not wakes else []

    def _image(self, model: Fields, override: Fields) -> Image | None:
        """Our image, if the deployment is to have it. Its address is then put in the `model` that is kept."""
        if override.get("PrimaryContainer", {}).get("Image"):
            return None
        container = model.setdefault("PrimaryContainer", {})
        if image := image_to_build(self.version.account, self._options, self.before, container.get("Image")):
            container["Image"] = image.uri
            container.pop("ImageConfig", None)  # which is for another registry than ECR
        return image

    def _model_component(self, kept: Fields, override: Fields) -> list[ComponentChange]:
        """Starting a model or replacing instances disturbs the other components, so neither is done without need."""
        options, before, instances = self._options, self.before, self.hosting.instances
        if before.component is None:
            if override:
                raise AwsError(f"{options.name} has no inference components. Leave {COMPONENT} out of --override.")
            return []
        self._component = merged(component_changes.new_component(options, before, kept, self.hosting), override)

        def differs(resource: str, new: Fields, **ignored: object) -> bool:
            old, new = (merged(one, {"Tags": None}, ignored) for one in (before.resources[resource], new))
            return any(self._differences(old, new, ()))

        is_restarted = options.model or options.image or differs(COMPONENT, self._component, RuntimeConfig=None)
        self.has_new_model = bool(is_restarted or differs("Model", self.model.fields))
        low, high = instances.bounds or (0, before.instances)
        is_resized = not low <= before.instances <= high
        count = {VARIANT: {"InitialInstanceCount": None}}
        self.has_new_config = bool(not before or is_resized or differs("EndpointConfig", self.config, **count))
        if not self.has_new_config:
            self.config = before.resources["EndpointConfig"]
        if options.min_instances == 0 and before:
            component_changes.warn_of_others_awake(self.version.account, options.name, before.component.name)
        names = {"VariantName": self.hosting.variant, "Specification": {"ModelName": self.version.name}}
        return [ComponentChange(self.version, before.component, merged(self._component, names), self.has_new_model)]

    @property
    def config_request(self) -> Fields:
        name, tags = self.version.name, {OWNER_TAG: self.version.owner}
        if "LastDeploymentConfig" in self.before.description and "DeploymentConfig" not in self.endpoint:
            tags[UNGUARDED_TAG] = "true"
        model = {} if self.before.has_components else {"ModelName": name}
        return as_request(self.config, EndpointConfigName=name, ProductionVariants=model, Tags=tags)

    def endpoint_request(self, *, is_update: bool) -> Fields:
        """For CreateEndpoint, or for UpdateEndpoint, which takes no tags."""
        name, tags = self.version.owner, None if is_update else {OWNER_TAG: self.version.owner}
        return as_request(self.endpoint, EndpointName=name, EndpointConfigName=self.version.name, Tags=tags)

    def _require_essentials(self, model: Fields) -> None:
        has = {
            "MODEL": self._options.model or model.get("PrimaryContainer") is not None,
            "--role": self._options.role or model.get("ExecutionRoleArn"),
        }
        if missing := " and ".join(name for name in has if not has[name]):
            if self.before and self.before.component is not None and not self.before.component:
                raise AwsError(
                    f"{self.version.owner} has no component {self.before.component.name} to update. "
                    f"Check the name, or give {missing} to add it."
                )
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
        image = options.image or container.get("Image", "")
        of_kind = _KIND_VARIABLES.get(hosting.kind, {})
        is_new = hosting.is_kind_given or leaves_the_toolkit(before.container.get("Image", ""), image)
        defaults = {name: value for name, value in of_kind.items() if is_new or name in earlier}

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
        new = dict(zip(RESOURCES, [self.model.fields, self.config, self.endpoint, self._component], strict=True))
        found = list(self._differences(old, new | {"Autoscaling": _scaling_fields(self.scaling)}, ()))
        if before.component is not None:
            name = f"{name} and its component {before.component.name}"
        replaced = f"; its {'copies' if before.component else 'instances'} are replaced" if self.has_new_model else ""
        yield f"Changes to {name}:" if found else f"The settings of {name} stay the same{replaced}."
        yield from found
        yield from (line for component in self.components for line in component.lines())
        yield from notes_on_the_server(options, before, self.model.container["Image"], self.config)
        if options.code:
            yield f"Script: from {options.code}"
        elif "code" in options.unset:
            yield "Script: not carried over"
        elif options.model and self.model.artifacts.uri not in (None, uri_in(before.container)):
            yield "Script: the new model's own, if it has one"
        same = before.container.get("Environment", {}).items() & self.model.container.get("Environment", {}).items()
        if self.has_new_model and (carried := sorted(dict(same).keys() - options.variables.keys())):
            yield f"Variables carried over: {', '.join(carried)}"
        if self.alarms:
            yield f"Alarms: {', '.join(self.alarms)}"
        if before.scaling and self.scaling and not self.scaling_meanwhile:
            yield "Autoscaling is off until the update is done."

    @property
    def price(self) -> str:
        """Of the endpoint once it is changed."""
        variant, instances = self.config[VARIANT], self.hosting.instances
        return prices.of_variant(self.version.account, variant, *instances.bounds or (instances.count,) * 2)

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
    bounds = {"MinCapacity": scaling.min_capacity, "MaxCapacity": scaling.max_capacity}
    return bounds | given(Policies=scaling.policies, ScheduledActions=scaling.schedules)
