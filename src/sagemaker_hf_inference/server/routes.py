"""How a protocol declares its routes. The application and the OpenAPI document are both made from these."""

import enum
import importlib
import pkgutil
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.libraries import DISTRIBUTION, own_version
from sagemaker_hf_inference.core.messages import Description, error_response
from sagemaker_hf_inference.core.schemas import Schema
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server import protocols
from sagemaker_hf_inference.server.calls import Call

Handler = Callable[[Call], Awaitable[Any]]  # gives a Reply, the model's Answer, or a value or struct for JSON

MODEL_PREFIX = "/models/{model:model_name}"


class Api(enum.Flag):
    """The groups of routes that a port may serve."""

    SERVING = enum.auto()
    MULTI_MODEL = enum.auto()  # on the serving port, but only in that mode, since loading a model runs its code
    MANAGEMENT = enum.auto()
    METRICS = enum.auto()


class NoRouteError(InferenceError):
    """No route has a call's path and method, which a client must be able to tell from a missing model."""


class ErrorBody(msgspec.Struct):
    """The shape of a protocol's errors."""

    prefix: ClassVar[str | None] = None  # paths below it get this shape even if they have no route

    @classmethod
    def of(cls, error: InferenceError) -> "ErrorBody":
        raise NotImplementedError


class SageMakerError(ErrorBody):
    code: int
    type: str
    message: str

    @classmethod
    def of(cls, error: InferenceError) -> "SageMakerError":
        return msgspec.json.decode(error_response(error).body, type=cls)


class PlainError(ErrorBody):
    error: str

    @classmethod
    def of(cls, error: InferenceError) -> "PlainError":
        return cls(error.message)


@dataclass(eq=False)
class Route:
    """Decorate a handler with this in any module of `protocols`, and it is served, limited, keyed and documented."""

    methods: str  # such as "POST", or "POST PUT"
    paths: str | Sequence[str]  # a {name} and a {version} in them choose the model
    summary: str | None  # with none, the route is left out of the OpenAPI document
    body: Any = None  # the struct that `Call.read` and `Call.options` check. Without a POST, it is the query's
    answer: Any = dict
    errors: type[ErrorBody] = SageMakerError
    per_model: bool = False  # also served below /models/NAME, which a client can take for a server with one model
    suits: Callable[[Description], bool] | None = None  # the models for which it is documented
    api: Api = Api.SERVING
    needs_key: bool = True  # a path that names a model always does, as its refusal lists the others
    body_media_type: str = media_types.JSON
    answer_media_types: Sequence[str] = (media_types.JSON,)
    # What the model itself adds to the route's OpenAPI operation, given the schema of each route's structs.
    describe: Callable[[Description, Mapping[Any, Schema]], dict[str, Any]] | None = None
    handler: Handler = field(init=False)

    def __call__(self, handler: Handler) -> "Route":
        self.handler = handler
        return self

    @property
    def all_paths(self) -> Sequence[str]:
        return [self.paths] if isinstance(self.paths, str) else self.paths


def with_any_version(model: str, action: str = "") -> list[str]:
    """The paths of an action on a model, as Triton and TensorFlow Serving have them."""
    return [model + action, f"{model}/versions/{{version}}{action}"]


def routes_of(api: Api, settings: Settings) -> list[Route]:
    """The routes that the modules in `protocols` declare for a port."""
    if api is Api.SERVING and settings.multi_model:
        api |= Api.MULTI_MODEL
    names = [f"{protocols.__name__}.{module.name}" for module in pkgutil.iter_modules(protocols.__path__)]
    values = (value for name in names for value in vars(importlib.import_module(name)).values())
    return list(dict.fromkeys(value for value in values if isinstance(value, Route) and value.api & api))


def openapi_document(routes: Sequence[Route], models: Mapping[str, Description], settings: Settings) -> dict[str, Any]:
    """`models` are by the prefix of their paths, which is relative to where the document itself is."""
    routes = [route for route in routes if route.summary]
    kinds = list(dict.fromkeys(kind for route in routes for kind in (route.body, route.answer, route.errors)))
    found, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(kinds, found, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        suited = {prefix: model for prefix, model in models.items() if route.suits and route.suits(model)}
        for prefix in suited if route.suits else [""]:
            own = route.describe(suited[prefix], schemas) if route.describe else {}
            for path in (prefix + re.sub(r":\w+}", "}", path) for path in route.all_paths):
                for method in route.methods.lower().split():
                    paths.setdefault(path, {})[method] = _merged(_operation(route, method, path, schemas), own)
    return {
        "openapi": "3.1.0",
        "info": {"title": DISTRIBUTION, "version": own_version()},
        "servers": [{"url": "."}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}] if settings.api_key else [],
    }


def _operation(route: Route, method: str, path: str, schemas: Mapping[Any, Schema]) -> dict[str, Any]:
    names = [part.partition("}")[0] for part in path.split("{")[1:]]
    parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]
    answers = {
        media_type: {"schema": schemas[route.answer]} if media_type == media_types.JSON else {}
        for media_type in route.answer_media_types
    }
    errors = {media_types.JSON: {"schema": schemas[route.errors]}}
    operation: dict[str, Any] = {
        "summary": route.summary,
        "parameters": parameters,
        "responses": {
            "200": {"description": "The answer", "content": answers},
            "default": {"description": "What went wrong, and what to do about it", "content": errors},
        },
    }
    if route.body and method == "post":
        bodies = {route.body_media_type: {"schema": schemas[route.body]}}
        operation["requestBody"] = {"required": True, "content": bodies}
    elif route.body:
        parameters.append({"name": "options", "in": "query", "schema": schemas[route.body]})
    return operation


def _merged(operation: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    return operation | own | {"responses": operation["responses"] | own.get("responses", {})}
