"""TorchServe's management API, on a port of its own: whoever reaches it can run any archive in the model store."""

import os
from collections.abc import Coroutine
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import archive
from sagemaker_hf_inference.models.archive import leads_outside
from sagemaker_hf_inference.server.http.model_choice import is_same_version, model_in_path
from sagemaker_hf_inference.server.http.replies import json_reply
from sagemaker_hf_inference.server.http.requests import read_options, registry_of
from sagemaker_hf_inference.server.http.routes import multi_model
from sagemaker_hf_inference.server.models.requested import MAX_WORKERS, require_known
from sagemaker_hf_inference.server.models.store import Store
from sagemaker_hf_inference.server.offload import in_thread
from sagemaker_hf_inference.server.protocols.fields import whole_number

_TO_REGISTER = (
    "url",
    "model_name",
    "initial_workers",
    "batch_size",
    "max_batch_delay",
    "response_timeout",
    "startup_timeout",
    "runtime",
    "synchronous",
)
_DEFAULT_DELAY = 100


async def register(http: Request) -> Response:
    """Load a model, or switch a loaded one to another version, which keeps what the call leaves out."""
    registry, asked = registry_of(http), {**await read_options(http), **http.query_params}
    if asked.pop("handler", None):
        raise InferenceError("The handler is the one in the archive's manifest. Leave the parameter out.")
    require_known(asked, _TO_REGISTER)
    if str(asked.get("runtime") or "python").lower() not in ("python", "python3"):
        raise InferenceError("The only runtime is python. Leave the parameter out.")
    path = await in_thread(partial(_in_store, asked.get("url"), settings := registry.settings))
    about = archive.mar_model(path)
    name = str(asked.get("model_name") or about.get("modelName") or path.stem)
    version = about.get("modelVersion", "1.0")
    old = registry.models.get(name)
    if old and is_same_version(old.version, version):
        advice = "Give the archive another version, or unregister the model first."
        raise InferenceError(f"Version {version[:20]} of {name[:100]!r} is there already. {advice}", 409)
    registry.require_settled(name)
    settings = old.settings if old else replace(settings, batch_size=1)
    workers = whole_number(asked, "initial_workers", 0, highest=MAX_WORKERS)
    workers = workers or (old.current.pool.sizing.workers if old else 0)  # with none, the switch would end all answers
    settings = replace(
        settings,
        model_id=None,
        workers=workers,
        batch_size=whole_number(asked, "batch_size", settings.batch_size, lowest=1),
        timeout=whole_number(asked, "response_timeout", 0) or settings.timeout,
        load_timeout=whole_number(asked, "startup_timeout", 0) or settings.load_timeout,
    )
    _delays(http)[name] = whole_number(asked, "max_batch_delay", _delays(http).get(name, _DEFAULT_DELAY))
    done = f'Model "{name}" Version: {version} registered with {workers} initial workers'
    hint = "" if workers else ". Use scale workers API to add workers for the model."
    change = registry.replace if old else registry.load
    return await _carry_out(http, change(name, str(path), settings), done + hint, waits=_is_synchronous(asked, True))


async def scale(http: Request) -> Response:
    model, asked = model_in_path(http), dict(http.query_params)
    workers = whole_number(asked, "min_worker", 1, highest=MAX_WORKERS)
    whole_number(asked, "max_worker", workers, lowest=workers)
    version = f", version: {http.path_params['version']}" if "version" in http.path_params else ""
    done = f"Workers scaled to {workers} for model: {model.name}{version}"
    return await _carry_out(
        http, registry_of(http).scale(model.name, workers), done, waits=_is_synchronous(asked, False)
    )


async def describe(http: Request) -> Response:
    is_any_version = http.path_params.get("version") == "all"
    model = registry_of(http).named(http.path_params["name"]) if is_any_version else model_in_path(http)
    workers = [
        {
            "id": str(worker.index),
            "startTime": datetime.fromtimestamp(worker.started, timezone.utc).isoformat(timespec="milliseconds"),
            "status": "READY" if worker.is_ready else "LOADING",
            "memoryUsage": _memory_of(worker.pid),
            "pid": worker.pid,
            "gpu": bool(model.current.pool.sizing.placement.gpus),
        }
        for worker in model.current.pool.workers
    ]
    waiting = len(model.queue)
    description = {
        "modelName": model.name,
        "modelVersion": model.version if "." in model.version else f"{model.version}.0",
        "modelUrl": Path(model.current.version.source).name,
        "runtime": "python",
        **dict.fromkeys(["minWorkers", "maxWorkers"], model.current.pool.sizing.workers),
        "batchSize": model.settings.batch_size,
        "maxBatchDelay": _delays(http).get(model.name, _DEFAULT_DELAY),
        "loadedAtStartup": model.name in registry_of(http).own_names,
        "workers": workers,
        "jobQueueStatus": {
            "remainingCapacity": max(0, model.settings.queue_size - waiting),
            "pendingRequests": waiting,
        },
    }
    return json_reply([description])


async def set_default(http: Request) -> Response:
    """Confirm the version that serves, which registering has made the default already."""
    name, version = model_in_path(http).name, http.path_params["version"]
    return json_reply({"status": f'Default version successfully updated for model "{name}" to "{version}"'})


async def unregister(http: Request) -> Response:
    _delays(http).pop(model_in_path(http).name, None)
    return await multi_model.unload(http)


def _delays(http: Request) -> dict[str, int]:
    """Each model's max_batch_delay, which is only ever reported: a free worker never waits."""
    return http.app.state.batch_delays


def _in_store(url: Any, settings: Settings) -> Path:
    if not settings.model_store:
        raise InferenceError(
            "Models are registered from the model store. "
            "Start the server with --model-store DIR (SAGEMAKER_HF_MODEL_STORE)."
        )
    if not isinstance(url, str) or not url.isprintable() or "://" in url or not url or leads_outside(url):
        raise InferenceError("url must be the name of an archive in the model store, such as url=reviews.mar.")
    store = Store.of(settings)
    if not Path(url).parts or not os.path.exists(path := store.locate(url, "url")):
        raise InferenceError(f"The model store has no {url[:100]}.", 404)
    store.require_model_inside(path, replace(settings, model_id=None))
    return path


def _is_synchronous(asked: dict[str, Any], default: bool) -> bool:
    return str(asked.get("synchronous", default)).lower() == "true"


async def _carry_out(http: Request, work: Coroutine[Any, Any, Any], done: str, *, waits: bool) -> Response:
    if not waits:
        registry_of(http).in_background(work)
        return json_reply({"status": "Processing worker updates..."}, 202)
    await work
    return json_reply({"status": done})


def _memory_of(pid: int) -> int:
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0


ROUTES = [
    Route("/models", register, methods=["POST"]),
    Route("/models", multi_model.list_models),
    Route("/models/{name}/{version}/set-default", set_default, methods=["PUT"]),
    *(
        Route(path, endpoint, methods=[method])
        for path in ("/models/{name}", "/models/{name}/{version}")
        for method, endpoint in [("GET", describe), ("PUT", scale), ("DELETE", unregister)]
    ),
]
