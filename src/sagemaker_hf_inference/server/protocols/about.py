"""The routes on which a server says what it serves and how it is doing, and the page on which to try a model."""

from dataclasses import fields
from importlib import resources
from pathlib import PurePath
from typing import Any

from sagemaker_hf_inference.core.libraries import own_version
from sagemaker_hf_inference.core.messages import EngineUse, ModelFacts, Response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.calls import Call, json_response
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.protocols.openai import OpenAIError
from sagemaker_hf_inference.server.routes import Api, Route, openapi_document, routes_of

_LIMITS = [
    *("timeout", "batch_size", "queue_size", "queue_bytes"),
    *(setting.name for setting in fields(Settings) if setting.name.startswith("max_")),
]
_PAGE_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_PAGE_FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in resources.files("sagemaker_hf_inference.server.http").joinpath("page").iterdir()
    if PurePath(file.name).suffix in _PAGE_TYPES
}
_PAGE_HEADERS = {
    # A browser runs only these files, and reaches only this server.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src blob: data:; "
        "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # so that the files of two releases are never mixed
}


@Route("GET", list(_PAGE_FILES), None, needs_key=False)  # the page holds no data, and asks for the key itself
async def page(call: Call) -> Response:
    file = _PAGE_FILES[call.path]
    content_type = f"{_PAGE_TYPES[PurePath(file.name).suffix]}; charset=utf-8"
    return Response(200, file.read_bytes(), _PAGE_HEADERS | {"content-type": content_type})


@Route("GET", "/health", "Whether requests can be answered; if not, the status is 503", per_model=True, needs_key=False)
async def health(call: Call) -> Response:
    is_healthy = call.find_model().is_healthy if call.path_params else call.registry.is_healthy
    return json_response({"status": "Healthy" if is_healthy else "Unhealthy"}, 200 if is_healthy else 503)


@Route("GET", "/metrics", "Metrics for Prometheus", api=Api.SERVING | Api.METRICS, answer_media_types=["text/plain"])
async def scrape(call: Call) -> Response:
    return call.registry.metrics.render()


@Route("GET", "/v1/models", "List the models, as OpenAI does", errors=OpenAIError)
async def list_models(call: Call) -> dict[str, Any]:
    models = call.registry.models.values()
    adapters = [openai_entry(model, one.name) for model in models for one in model.adapters.all()]
    return {"object": "list", "data": [*map(openai_entry, models), *adapters]}


def openai_entry(model: ServedModel, adapter: str | None = None) -> dict[str, Any]:
    entry = {"id": model.name, "object": "model", "created": model.loaded_at, "owned_by": "sagemaker-hf-inference"}
    return entry | {"id": adapter, "parent": model.name} if adapter else entry


@Route("GET", "/openapi.json", None, per_model=True)
async def openapi(call: Call) -> dict[str, Any]:
    routes = [one for one in routes_of(Api.SERVING, call.settings) if one.per_model or not call.path_params]
    models = {f"/models/{name}": one for name, one in call.registry.models.items()}
    if not _is_about_all(call):
        models = {"": call.find_model()}
    described = {prefix: model.description for prefix, model in models.items() if model.description}
    return openapi_document(routes, described, call.settings)


@Route("GET", "/info", "What is served, and how", per_model=True)
async def info(call: Call) -> dict[str, Any]:
    server = {"version": own_version(), "server": call.settings.server, "models": list(call.registry.models)}
    return server if _is_about_all(call) else _about_model(call.find_model()) | server


def _is_about_all(call: Call) -> bool:
    """Whether a call names no model, on a server that has several, or none."""
    return call.registry.has_started and not (call.registry.main_name or call.path_params or call.target_model)


def _about_model(model: ServedModel) -> dict[str, Any]:
    """Where Text Embeddings Inference has a field, its name is kept. Less is known of a model with no workers."""
    version, sizing, description = model.current.version, model.current.pool.sizing, model.description
    facts = description.facts if description else ModelFacts()
    running = [worker.running for worker in model.current.pool.ready if worker.running]
    engine = _engine_now(facts.engine, [use for one in running for use in one.engines])
    mode = next((one.mode for one in running if one.mode), description and description.mode)
    found = next((one.models for one in running if one.models is not None), description.models if description else [])
    return {
        "name": model.name,
        "model_id": version.source,
        "revision": (model.settings.revision or "main") if version.files.is_from_hub else None,
        "model_sha": version.files.commit,
        "task": description and description.task,
        "engine": engine.name,
        "precision": engine.precision,
        "engine_note": engine.note,
        "script_models": [{"name": one.name, "engines": list(map(str, one.engines))} for one in found],
        "adapters": [one.name for one in model.adapters.all()],
        "script": version.files.script,
        "steps": description and description.steps,
        "batched": mode and mode.batches,
        "mode": mode and mode.sharing.value,
        "mode_reason": mode and mode.reason,
        "workers": sizing.workers,
        "threads": sizing.threads,
        "max_input_length": facts.max_tokens,
        "limits": {name: getattr(model.settings, name) for name in _LIMITS},
    }


def _engine_now(loaded: EngineUse, latest: list[EngineUse]) -> EngineUse:
    """What ran the workers' latest model calls, or else what was loaded. If any fell back to torch, that is told."""
    return max(latest, key=lambda use: (bool(use.name), bool(use.note), use == loaded), default=loaded)
