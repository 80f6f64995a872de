"""SageMaker's routes for multi-model endpoints. They exist only in that mode, since loading a model runs its code."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.server.http.model_calls import pass_through
from sagemaker_hf_inference.server.http.replies import json_reply
from sagemaker_hf_inference.server.http.requests import read_options, registry_of
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.protocols.fields import whole_number
from sagemaker_hf_inference.unknown_names import warn_of_unknown

_PAGE = 100


async def load(http: Request) -> Response:
    registry, asked = registry_of(http), await read_options(http)
    name, url = asked.get("model_name"), asked.get("url")
    if not (
        isinstance(name, str) and name and name.isprintable() and isinstance(url, str) and url.isprintable() and url
    ):
        raise InferenceError('Send {"model_name": "a name", "url": "the folder of the model"}.')
    warn_of_unknown(asked, ("model_name", "url"), "In POST /models, the field", "Settings come from variables.")
    settings = registry.settings
    path = Path(settings.model_store or Path(settings.base_dir, "models"), url).absolute()
    if not os.path.exists(path):
        raise InferenceError(f"There is no folder or archive at {str(path)[:300]}.", 404)
    await registry.load(name, str(path), replace(settings, workers=settings.workers or 1, model_id=None))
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


async def invoke(http: Request) -> Response:
    return await pass_through(http, registry_of(http).named(http.path_params["name"]))


def _summary(model: ServedModel) -> dict[str, str]:
    return {"modelName": model.name, "modelUrl": model.current.version.source}


ROUTES = [
    Route("/models", load, methods=["POST"]),
    Route("/models", list_models),
    Route("/models/{name:path}/invoke", invoke, methods=["POST"]),
    Route("/models/{name:path}", describe),
    Route("/models/{name:path}", unload, methods=["DELETE"]),
]
