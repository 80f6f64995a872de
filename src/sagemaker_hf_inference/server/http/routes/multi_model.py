"""SageMaker's routes for multi-model endpoints. They exist only in that mode, since loading a model runs its code."""

from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.server.http.replies import json_reply
from sagemaker_hf_inference.server.http.requests import read_options, registry_of
from sagemaker_hf_inference.server.models import specs
from sagemaker_hf_inference.server.models.requested import requested_spec, require_known
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.offload import in_thread
from sagemaker_hf_inference.server.protocols.fields import whole_number

_PAGE = 100


async def load(http: Request) -> Response:
    registry, asked = registry_of(http), {**await read_options(http), **http.query_params}
    require_known(asked, ("model_name", "url", "source", *specs.FIELDS))
    name, source = asked.get("model_name"), asked.get("url") or asked.get("source")
    if not all(isinstance(text, str) and text and text.isprintable() for text in (name, source)):
        raise InferenceError('Send {"model_name": "a name", "url": "the model\'s folder or archive"}.')
    if (asked.get("source") or source) != source:
        raise InferenceError('"source" is another name for "url". Leave one of them out.')
    spec = await in_thread(partial(requested_spec, str(name), str(source), asked, registry.settings))
    await registry.load(spec.name, spec.source, spec.settings)
    return json_reply({"status": "Workers scaled"})


async def list_models(http: Request) -> Response:
    """A page of models. The token is its last name, so that unloading one between pages skips no other."""
    models, limit = registry_of(http).models, min(whole_number(http.query_params, "limit", _PAGE, lowest=1), _PAGE)
    after = http.query_params.get("next_page_token") or http.query_params.get("nextPageToken") or ""
    names = [name for name in sorted(models) if name.encode().hex() > after]
    page: dict[str, Any] = {"models": [_summary(models[name]) for name in names[:limit]]}
    if len(names) > limit:
        page["nextPageToken"] = names[limit - 1].encode().hex()
    return json_reply(page)


async def describe(http: Request) -> Response:
    return json_reply(_summary(registry_of(http).named(http.path_params["name"])))


async def unload(http: Request) -> Response:
    await registry_of(http).unload(name := http.path_params["name"])
    return json_reply({"status": f'Model "{name}" unregistered'})


def _summary(model: ServedModel) -> dict[str, str]:
    return {"modelName": model.name, "modelUrl": model.current.version.source}


ROUTES = [
    Route("/models", load, methods=["POST"]),
    Route("/models", list_models),
    Route("/models/{name:path}", describe),
    Route("/models/{name:path}", unload, methods=["DELETE"]),
]
