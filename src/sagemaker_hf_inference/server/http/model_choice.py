"""Which of a server's models a call is for: by its path, its TargetModel, its body, or what the route does."""

from collections.abc import Callable
from typing import Any

from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import Request
from starlette.routing import Route

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import Description
from sagemaker_hf_inference.server.http.requests import registry_of
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.protocols.invocations import task_of

TARGET_MODEL = "x-amzn-sagemaker-target-model"


class _ModelName(PathConvertor):
    regex = ".+"  # it may have slashes, as a Hub id does, but is never empty


register_url_convertor("model_name", _ModelName())
BELOW_A_MODEL = "/models/{model:model_name}"


def for_each_model(path: str, endpoint: Callable[..., Any], method: str = "POST") -> list[Route]:
    """A route, and the same below /models/NAME, which a client can then take for a server with that model alone."""
    below = BELOW_A_MODEL + path.removesuffix("/")
    return [Route(one, endpoint, methods=[method]) for one in (path, below)]


def own_path(http: Request) -> str:
    """A call's path, less the /models/NAME that `for_each_model` adds."""
    path, name = http.scope["path"], http.path_params.get("model")
    return path if name is None else path.removeprefix(f"/models/{name}") or "/"


def chosen_model(
    http: Request, in_body: str | None = None, *, suits: Callable[[Description], bool] | None = None
) -> ServedModel:
    """The model that a call names, or else the server's only one, or the only one that `suits` the route.

    A server's only model answers to any name but that in a path, so that clients need not change theirs.
    """
    registry = registry_of(http)
    if (name := http.path_params.get("model")) is not None:
        return registry.named(name if name in registry.models else name.removesuffix("/"))
    name = target_of(http) or in_body
    if name and (name in registry.models or not registry.main_name):
        return registry.named(name)
    if suits and registry.has_started and not registry.main_name:
        suitable = [one for one in registry.models.values() if one.description and suits(one.description)]
        if len(suitable) == 1:
            return suitable[0]
        tasks = [task_of(one.description) for one in registry.models.values()]  # a script's own model may suit it too
        if tasks and all(tasks) and not suitable:
            raise InferenceError(f"No loaded model has a task for this route. Loaded: {registry.listed()}.", 404)
    return registry.main_model()


def target_of(http: Request) -> str | None:
    """The name in boto3's TargetModel. On SageMaker that is an archive's, so the ending may stay."""
    target = http.headers.get(TARGET_MODEL)
    return target if not target or target in registry_of(http).models else target.removesuffix(".tar.gz")


def model_in_path(http: Request) -> ServedModel:
    """The model that the path of Triton, TorchServe or TensorFlow Serving names, if it is at the version there."""
    model, asked = registry_of(http).named(http.path_params["name"]), http.path_params.get("version")
    if asked is not None and not is_same_version(asked, model.version):
        raise InferenceError(f"{model.name} has no version {asked[:20]}. Its version is {model.version}.", 404)
    return model


def is_same_version(one: str, other: str) -> bool:
    """Whether two versions are the same. Protocols write one as 1 or as 1.0."""
    return one.removesuffix(".0") == other.removesuffix(".0")
