"""Read an endpoint's inference components, and tell which of them a command means."""

from dataclasses import dataclass

from sagemaker_hf_inference.aws.account import BUSY, Account
from sagemaker_hf_inference.aws.api import VARIANT, Fields
from sagemaker_hf_inference.aws.options import EndpointOptions
from sagemaker_hf_inference.core.errors import AwsError

COMPONENT = "InferenceComponent"


@dataclass(frozen=True)
class Component:
    """A model with copies of its own on an endpoint, or an adapter of one. False if it does not exist yet."""

    name: str
    description: Fields

    def __bool__(self) -> bool:
        return bool(self.description)

    @property
    def status(self) -> str:
        return self.description.get("InferenceComponentStatus", "")

    @property
    def specification(self) -> Fields:
        return self.description.get("Specification", {})

    @property
    def base(self) -> str | None:
        return self.specification.get("BaseInferenceComponentName")

    @property
    def source(self) -> str | None:
        """What it serves: a model's name, or an adapter's archive."""
        return self.specification.get("ModelName") or self.specification.get("Container", {}).get("ArtifactUrl")

    @property
    def copies(self) -> int:
        return self.description.get("RuntimeConfig", {}).get("DesiredCopyCount", 0)

    def when_idle(self, account: Account) -> "Component":
        is_busy = self.status in BUSY and not account.dry_run
        return Component(self.name, account.wait(COMPONENT, self.name)) if is_busy else self


def are_used_by(config: Fields) -> bool:
    return any(not variant.get("ModelName") for variant in config.get(VARIANT, []))


def on_endpoint(account: Account, endpoint: str) -> list[Component]:
    listed = account.find_all("sagemaker", "list_inference_components", f"{COMPONENT}s", EndpointNameEquals=endpoint)
    names = sorted(one[f"{COMPONENT}Name"] for one in listed)
    return [one for name in names if (one := Component(name, account.describe(COMPONENT, name)))]


def if_any(account: Account, endpoint: Fields) -> list[Component]:
    """The components of a described endpoint. Where it can have none, this takes no permission for them."""
    name = endpoint.get("EndpointConfigName")
    has_them = name and are_used_by(account.describe("EndpointConfig", name))
    return on_endpoint(account, endpoint["EndpointName"]) if has_them else []


def named(account: Account, endpoint: str, name: str) -> Component:
    component = Component(name, account.describe(COMPONENT, name))
    if component and (other := component.description["EndpointName"]).lower() != endpoint.lower():
        raise AwsError(
            f"The component {name} is on the endpoint {other}, and a region has only one of each name. "
            "Check the endpoint's name, or give --component another."
        )
    return component


def existing(account: Account, endpoint: str, name: str) -> Component:
    if not (component := named(account, endpoint, name)):
        raise AwsError(f"{endpoint} has no component {name}. `sagemaker-hf status {endpoint}` lists those that it has.")
    return component


def the_only_one(account: Account, endpoint: str) -> Component | None:
    """The model that a command means if it names none."""
    models = [one for one in on_endpoint(account, endpoint) if not one.base]
    if len(models) > 1:
        names = ", ".join(one.name for one in models)
        raise AwsError(f"{endpoint} has several inference components. Name one with --component: {names}.")
    return models[0] if models else None


def to_deploy(account: Account, options: EndpointOptions) -> tuple[Component, Component | None]:
    """The component with a model that a deployment is about, and the adapter of it that it adds or updates."""
    endpoint = options.name
    chosen = None if options.component else the_only_one(account, endpoint)
    chosen = (chosen or named(account, endpoint, options.component or endpoint)).when_idle(account)
    if chosen and options.adapter_of not in (None, chosen.base):
        what = f"an adapter of {chosen.base}" if chosen.base else "a model of its own"
        raise AwsError(f"The component {chosen.name} is {what}. Give --component another name, or delete it first.")
    base = options.adapter_of or chosen.base
    model = existing(account, endpoint, base).when_idle(account) if base else chosen
    if model.base:
        raise AwsError(f"{model.name} is an adapter itself. Give --adapter-of {model.base}.")
    for failed in (one for one in (model, chosen) if one.status == "Failed"):
        raise AwsError(
            f"The component {failed.name} has failed, and cannot be updated. "
            f"First run `sagemaker-hf delete {endpoint} --component {failed.name}`."
        )
    return model, chosen if base else None
