"""TorchServe's inference route, whose /ping and errors are ours already, and its management API.

That has a port of its own: whoever reaches it can run any archive in the model store.
"""

import json
import os
from collections.abc import Coroutine
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import msgspec
import psutil

from sagemaker_hf_inference.codecs import http_body, media_types
from sagemaker_hf_inference.codecs.media_types import MediaType
from sagemaker_hf_inference.codecs.text import decode_text
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import Response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import archive
from sagemaker_hf_inference.server.calls import Body, Call, json_response, offload
from sagemaker_hf_inference.server.models.deployer import in_thread
from sagemaker_hf_inference.server.models.registry import is_same_version
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.models.store import MAX_WORKERS, Store
from sagemaker_hf_inference.server.protocols import multi_model
from sagemaker_hf_inference.server.routes import Api, Route, openapi_document, routes_of
from sagemaker_hf_inference.workers.worker import Answer

_UNTYPED = ("", media_types.FORM, media_types.BYTES)
_A_MODEL = ["/models/{name}", "/models/{name}/{version}"]
_DEFAULT_DELAY = 100

_Count = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
_Workers = Annotated[int, msgspec.Meta(ge=0, le=MAX_WORKERS)]

# Each model's max_batch_delay, which is only ever reported: a free worker never waits.
_batch_delays: WeakKeyDictionary[ServedModel, int] = WeakKeyDictionary()


class Register(Body):
    url: str = ""
    model_name: str = ""
    initial_workers: _Workers = 0
    batch_size: Annotated[int, msgspec.Meta(ge=1, le=10**9)] | None = None
    max_batch_delay: _Count | None = None
    response_timeout: _Count = 0
    startup_timeout: _Count = 0
    runtime: str = ""
    handler: str = ""
    synchronous: bool = True

    def __post_init__(self) -> None:
        if self.handler:
            raise InferenceError("The handler is the one in the archive's manifest. Leave the parameter out.")
        if self.runtime.lower() not in ("", "python", "python3"):
            raise InferenceError("The only runtime is python. Leave the parameter out.")


class Scale(msgspec.Struct):
    min_worker: _Workers = 1
    max_worker: _Count | None = None
    synchronous: bool = False

    def __post_init__(self) -> None:
        if self.max_worker is not None and self.max_worker < self.min_worker:
            raise InferenceError(f"max_worker must be at least min_worker, which is {self.min_worker}.")


@Route("POST PUT", ["/predictions/{name}", "/predictions/{name}/{version}"], "Predict, as TorchServe does", answer=Any)
async def predict(call: Call) -> Answer:
    call.choose()
    request, header = call.request(await call.body()), call.headers.get("content-type", "")
    if MediaType.parse(header).name == "multipart/form-data":
        request.body, header = await offload(len(request.body), from_form, request.body, header, call.settings)
    if MediaType.parse(header).name in _UNTYPED and call.description.uses_defaults("preprocess"):
        request.body, header = await offload(len(request.body), recognised, request.body, header)
    request.headers["content-type"] = header
    call.release_body()
    return await call.invoke(request)


def from_form(body: bytes, header: str, settings: Settings) -> tuple[bytes, str]:
    """A form as a body and its type. One field is the body, and several are the fields of `inputs`."""
    fields = http_body.read_multipart(body, MediaType.parse(header), settings)
    if len(fields) == 1:
        only = fields.popitem()[1]
        return only.content, only.content_type
    inputs = {name: decode_text(field.content) for name, field in fields.items()}
    return json.dumps({"inputs": inputs}).encode(), media_types.JSON


def recognised(body: bytes, header: str) -> tuple[bytes, str]:
    """A body with the type that it seems to have. TorchServe's own examples name none, or send `-d data=...`."""
    if MediaType.parse(header).name == media_types.FORM and body.startswith((b"data=", b"body=")):
        body = http_body.read_url_encoded(body[5:])
    try:
        text = decode_text(body)
    except InferenceError:
        return body, media_types.BYTES
    return body, media_types.JSON if text.lstrip().startswith(("{", "[")) else media_types.TEXT


_management = partial(Route, api=Api.MANAGEMENT)


@_management("POST", "/models", "Load a model, or switch a loaded one to another version", Register)
async def register(call: Call) -> Response:
    """A switch keeps the settings that the call leaves out."""
    registry, asked = call.registry, await call.options()
    path = await in_thread(partial(_in_store, asked.url, call.settings))
    about = archive.mar_model(path)
    name, version = str(asked.model_name or about.get("modelName") or path.stem), about.get("modelVersion", "1.0")
    old = registry.models.get(name)
    if old and is_same_version(old.version, version):
        advice = "Give the archive another version, or unregister the model first."
        raise InferenceError(f"Version {version[:20]} of {name[:100]!r} is there already. {advice}", 409)
    registry.require_settled(name)
    settings = old.settings if old else replace(call.settings, batch_size=1)
    # With no workers, a switch would end all answers.
    workers = asked.initial_workers or (old.current.pool.sizing.workers if old else 0)
    settings = replace(
        settings,
        model_id=None,
        workers=workers,
        batch_size=asked.batch_size or settings.batch_size,
        timeout=asked.response_timeout or settings.timeout,
        load_timeout=asked.startup_timeout or settings.load_timeout,
    )

    async def change() -> None:
        model = await (registry.replace if old else registry.load)(name, str(path), settings)
        if asked.max_batch_delay is not None:
            _batch_delays[model] = asked.max_batch_delay

    done = f'Model "{name}" Version: {version} registered with {workers} initial workers'
    hint = "" if workers else ". Use scale workers API to add workers for the model."
    return await _carry_out(call, change(), done + hint, waits=asked.synchronous)


@_management("PUT", _A_MODEL, "Change a model's number of workers", Scale)
async def scale(call: Call) -> Response:
    name, asked = call.find_model().name, await call.options(in_body=False)
    version = f", version: {call.path_params['version']}" if "version" in call.path_params else ""
    done = f"Workers scaled to {asked.min_worker} for model: {name}{version}"
    return await _carry_out(call, call.registry.scale(name, asked.min_worker), done, waits=asked.synchronous)


@_management("GET", _A_MODEL, "Describe a model and its workers", answer=list[dict[str, Any]])
async def describe(call: Call) -> list[dict[str, Any]]:
    is_any_version = call.path_params.get("version") == "all"
    model = call.registry.named(call.path_params["name"]) if is_any_version else call.find_model()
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
        "maxBatchDelay": _batch_delays.get(model, _DEFAULT_DELAY),
        "loadedAtStartup": model.name in call.registry.own_names,
        "workers": workers,
        "jobQueueStatus": {
            "remainingCapacity": max(0, model.settings.queue_size - waiting),
            "pendingRequests": waiting,
        },
    }
    return [description]


@_management("PUT", "/models/{name}/{version}/set-default", "Confirm the version that serves")
async def set_default(call: Call) -> dict[str, Any]:
    name, version = call.find_model().name, call.path_params["version"]
    return {"status": f'Default version successfully updated for model "{name}" to "{version}"'}


@_management("DELETE", _A_MODEL, "Unload a model")
async def unregister(call: Call) -> Any:
    call.find_model()  # which refuses another version
    return await multi_model.unload.handler(call)


@_management("GET", "/openapi.json", None)
async def openapi(call: Call) -> dict[str, Any]:
    return openapi_document(routes_of(Api.MANAGEMENT, call.settings), {}, call.settings)


def _in_store(url: str, settings: Settings) -> Path:
    if not settings.model_store:
        raise InferenceError(
            "Models are registered from the model store. "
            "Start the server with --model-store DIR (SAGEMAKER_HF_MODEL_STORE)."
        )
    if not url.isprintable() or "://" in url or not url or archive.leads_outside(url):
        raise InferenceError("url must be the name of an archive in the model store, such as url=reviews.mar.")
    store = Store.of(settings)
    if not Path(url).parts or not os.path.exists(path := store.locate(url, "url")):
        raise InferenceError(f"The model store has no {url[:100]}.", 404)
    store.require_model_inside(path, replace(settings, model_id=None))
    return path


async def _carry_out(call: Call, work: Coroutine[Any, Any, Any], done: str, *, waits: bool) -> Response:
    if not waits:
        call.registry.in_background(work)
        return json_response({"status": "Processing worker updates..."}, 202)
    await work
    return json_response({"status": done})


def _memory_of(pid: int) -> int:
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0
