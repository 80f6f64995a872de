"""What an endpoint is to run on: its kind, its instances, and how they or a component's copies scale."""

import logging

from sagemaker_hf_inference.aws.api import VARIANT, Fields
from sagemaker_hf_inference.aws.artifacts import is_multi_model
from sagemaker_hf_inference.aws.endpoints.existing import Existing
from sagemaker_hf_inference.aws.endpoints.policies import Capacity, Load, new_scaling
from sagemaker_hf_inference.aws.images.recipe import kind_for
from sagemaker_hf_inference.aws.instances import Instance
from sagemaker_hf_inference.aws.options import EndpointOptions, Kind
from sagemaker_hf_inference.core.errors import AwsError

logger = logging.getLogger(__name__)

MANAGED = "ManagedInstanceScaling"  # SageMaker's own, which fits the instances to the components' copies

_ONE_WAY_KINDS = {Kind.SERVERLESS, Kind.ASYNC}  # an endpoint can only leave the first, and only become the second
_SERVERLESS_MEMORY = range(1024, 6144 + 1, 1024)
_ONLY_FOR_COMPONENTS = ("component", "min_copies", "max_copies", "cpus", "accelerators")
_NOT_FOR_COMPONENTS = (
    *("serverless", "max_concurrency", "asynchronous", "multi_model"),
    *("capture", "canary", "alarms", "create_alarms"),
)


class Hosting:
    def __init__(self, options: EndpointOptions, before: Existing, kept: dict[str, Fields]) -> None:
        """`kept` has the resources of `before`, less what is unset."""
        self._options, self._before = options, before
        self._check_components() if before.has_components else self._check_no_components()
        self.earlier_kind, self.kind = _kind_of(before.resources), _new_kind(options, _kind_of(kept))
        self.is_kind_given = any(options.kinds.values())
        self.is_new_kind = not before or self.is_kind_given or self.kind != self.earlier_kind
        self.instance = Instance(options.instance_type or before.variant.get("InstanceType", ""))
        self._check_kind()
        self.variant = before.target.variant
        if self.earlier_kind is Kind.SERVERLESS and self.kind is not Kind.SERVERLESS:
            self.variant = f"{self.variant[:50]}-instances"  # SageMaker refuses to convert a variant under one name

        scaling = None if "autoscaling" in options.unset else before.scaling
        bounds = scaling.bounds if scaling else None
        self.copies: Capacity | None = None
        if before.component is None:
            self.instances = Capacity.of(options.min_instances, options.max_instances, bounds, before.instances)
            loads = (
                Load.of_variant(options.name, is_async=one is Kind.ASYNC) for one in (self.kind, self.earlier_kind)
            )
        else:
            name = before.component.name
            self.instances, self.copies = self._for_component(name, before.component.copies, bounds)
            loads = (Load.of_component(options.name, name, one) for one in (self.copies.bounds, bounds))
        self.load, earlier_load = loads
        self.scaling = new_scaling(options, self.copies or self.instances, scaling, self.load, earlier_load)
        if self.scaling and self.instance.is_burstable:
            raise AwsError(
                f"{self.instance.type} is burstable, and SageMaker cannot scale those. Choose another instance type, "
                "or leave out the flags for scaling and, in an update, add --unset autoscaling."
            )

    def _for_component(self, name: str, running: int, bounds: tuple[int, int] | None) -> tuple[Capacity, Capacity]:
        """The instances and the copies. A component with the endpoint's name stands for the whole endpoint."""
        options, before, is_whole = self._options, self._before, name == self._options.name
        is_unset = is_whole and "autoscaling" in options.unset
        managed = None if is_unset else managed_bounds(before.variant)
        instances = Capacity.of(options.min_instances, options.max_instances, managed, before.instances)
        low, high = options.min_copies, options.max_copies
        if low is None and (options.min_instances is not None or not before.component):
            if instances.bounds and not instances.bounds[0]:  # a copy that stayed would keep an instance running
                low = 0
            elif is_whole:
                low = options.min_instances
        if high is None and is_whole and options.max_instances:
            high = max(options.max_instances, low or 1)
        return instances, Capacity.of(low, high, bounds, running)

    def _check_components(self) -> None:
        options, earlier_type = self._options, self._before.variant.get("InstanceType")
        if flags := [flag for name, flag in options.given.items() if name in _NOT_FOR_COMPONENTS]:
            raise AwsError(
                f"{' and '.join(flags)} cannot be used with inference components, which --min-instances 0 also uses "
                "on a real-time endpoint. Leave that out, or deploy a plain endpoint under another name."
            )
        kinds = {kind_for(Instance(one)) for one in (earlier_type, options.instance_type) if one}
        if len(kinds) > 1:
            raise AwsError(
                f"The components' images are for {earlier_type}, and would not suit {options.instance_type}. "
                "Deploy under another name."
            )

    def _check_no_components(self) -> None:
        options = self._options
        if flags := [flag for name, flag in options.given.items() if name in _ONLY_FOR_COMPONENTS]:
            if self._before:
                raise AwsError(
                    f"{options.name} has a model of its own, and so no inference components. "
                    f"Leave out {' and '.join(flags)}, or deploy under another name."
                )
            raise AwsError(f"{flags[0]} is for an inference component. Add --component NAME, or leave it out.")

    def _check_kind(self) -> None:
        options, name, before = self._options, self._options.name, self._before
        if self.earlier_kind is Kind.ASYNC and self.kind is not Kind.ASYNC:
            raise AwsError(f"{name} is asynchronous, which SageMaker cannot change. Deploy under another name.")
        if self.kind is Kind.SERVERLESS:
            if "InstanceType" in before.variant:
                raise AwsError(f"SageMaker cannot make {name} serverless from instances. Deploy under another name.")
            sizes = options.min_instances, options.max_instances, options.scaling_target, options.volume_size
            if options.instance_type or {*sizes, options.startup_timeout, options.download_timeout} != {None}:
                raise AwsError(
                    "A serverless endpoint has no instances, volume or timeouts to set. Leave those flags out and size "
                    "it with --memory, or give --instance-type without --serverless."
                )
            if options.memory not in (None, *_SERVERLESS_MEMORY):
                raise AwsError(f"--memory must be one of {', '.join(map(str, _SERVERLESS_MEMORY))} if serverless.")
            return
        if not self.instance.type.startswith("ml."):
            raise AwsError("Give --instance-type, such as ml.c7i.xlarge, or make a new endpoint with --serverless.")
        if options.max_concurrency or (options.memory and not before.has_components):
            raise AwsError(
                "--max-concurrency is only for a serverless endpoint, and --memory for that or a component. "
                "Leave them out."
            )
        fewest = 0 if self.kind is Kind.ASYNC or before.has_components else 1
        if options.min_instances is not None and options.min_instances < fewest:
            is_too_late = self.kind is Kind.REAL_TIME and options.min_instances == 0
            way = " A real-time endpoint must be made to scale to zero: deploy under another name, or add --async."
            raise AwsError(f"--min-instances must be {fewest} or more.{way if is_too_late else ''}")
        if before and self.kind != self.earlier_kind and {self.kind, self.earlier_kind} & _ONE_WAY_KINDS:
            one_way = f"SageMaker cannot make {name} {self.earlier_kind.value} again after this update"
            if options.test_request:
                raise AwsError(
                    f"{one_way}, so a failed --test-request could not be rolled back. "
                    "Leave that out, or deploy under another name."
                )
            logger.warning("%s", one_way)


def managed_bounds(variant: Fields) -> tuple[int, int] | None:
    managed = variant.get(MANAGED, {})
    if managed.get("Status") != "ENABLED":
        return None
    return managed.get("MinInstanceCount", 1), managed.get("MaxInstanceCount", variant["InitialInstanceCount"])


def _kind_of(resources: dict[str, Fields]) -> Kind:
    if "ServerlessConfig" in resources["EndpointConfig"].get(VARIANT, {}):
        return Kind.SERVERLESS
    if "AsyncInferenceConfig" in resources["EndpointConfig"]:
        return Kind.ASYNC
    return Kind.MULTI_MODEL if is_multi_model(resources["Model"].get("PrimaryContainer", {})) else Kind.REAL_TIME


def _new_kind(options: EndpointOptions, kept: Kind) -> Kind:
    is_declined = options.kinds.get(kept) is False or kept.value in options.unset
    if is_declined or (kept is Kind.SERVERLESS and options.instance_type):
        kept = Kind.REAL_TIME
    chosen = next(filter(options.kinds.get, options.kinds), kept)
    if kept not in (chosen, Kind.REAL_TIME):
        ways = {Kind.SERVERLESS: "give --instance-type", Kind.MULTI_MODEL: "give one MODEL and --unset multi-model"}
        way = ways.get(kept, "deploy under another name")
        raise AwsError(f"The endpoint is {kept.value}, and cannot be {chosen.value} too. To change its kind, {way}.")
    return chosen
