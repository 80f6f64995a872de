"""The function handler that MMS calls: behind our front, or as the `default_service_handler` of any MMS."""

import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import urlencode

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.messages import Answered, Ended, Event, Request
from sagemaker_hf_inference.core.settings import Settings, warn_of_unknown_variables
from sagemaker_hf_inference.models.files import gpu_bytes
from sagemaker_hf_inference.models.named_adapters import fetch_with_adapters
from sagemaker_hf_inference.models.requirements import with_packages
from sagemaker_hf_inference.workers import link, process
from sagemaker_hf_inference.workers.loop import WorkerLoop, answer_whole
from sagemaker_hf_inference.workers.sizing import needs_several

Item = dict[str, Any]  # one request, as MMS has parsed it

_TOOLKITS_TIME, _MMS_TIME = "Transform Fn", "PredictionTime"

_handler: Callable[[list[Item], Any], list[bytes]] | None = None


def handle(data: list[Item] | None, context: Any) -> list[bytes] | None:
    """MMS calls this once with no data, to load the model, and then with each batch."""
    global _handler
    _handler = _handler or _load(context)
    return None if data is None else _handler(data, context)


def _load(context: Any) -> Callable[[list[Item], Any], list[bytes]]:
    folder = Path(context.system_properties["model_dir"])
    server = {key: context.system_properties[key] for key in ("server_name", "server_version")}
    if (folder / link.SOCKET_NAME).is_socket():
        # MMS would log the time of a call, which is that of many batches. `_log_metrics` takes its place.
        logging.getLogger("mms.service").setLevel(logging.WARNING)
        return partial(_answer_front, sys.stdout, process.join_front(folder, server))
    assignment = _assignment_from_environment(context, folder)
    return partial(_answer_callers, process.load_service(assignment, server, context.manifest))


def _answer_front(output: TextIO, loop: WorkerLoop, items: list[Item], context: Any) -> list[bytes]:
    """The front's one request to MMS holds a batch of its own. The answers go by the link."""
    loop.service.context.metrics = context.metrics
    submit = link.decode(items[0]["body"])
    assert isinstance(submit, link.Submit)
    loop.run_call(submit, partial(_log_metrics, output, context.metrics))
    return [b""]


def _answer_callers(service: Any, items: list[Item], context: Any) -> list[bytes]:
    """Answer a batch that someone's own MMS has made."""
    service.context.metrics, started = context.metrics, time.perf_counter()
    responses = answer_whole(service, [_request(item, index, context) for index, item in enumerate(items)])
    context.metrics.add_time(_TOOLKITS_TIME, round((time.perf_counter() - started) * 1000, 2))
    for index, response in enumerate(responses):
        # Raising would give one request's error to the whole batch.
        context.set_response_status(response.status, "", index)
        for name, value in response.headers.items():
            context.set_response_header(index, name, value)
    return [response.body for response in responses]


def _assignment_from_environment(context: Any, folder: Path) -> link.Assignment:
    properties = context.system_properties
    settings = Settings.read(os.environ, batch_size=properties["batch_size"] if properties["batch_size"] > 1 else None)
    warn_of_unknown_variables(os.environ)
    scratch = Path(tempfile.gettempdir())
    model = fetch_with_adapters(settings.model_id or str(folder), settings, scratch)
    model = with_packages(model, settings, scratch)
    gpus = _gpus_for(properties["gpu_id"], Path(model.folder), settings)
    return link.Assignment(context.model_name, model, settings, None, settings.threads or 1, gpus)


def _gpus_for(gpu_id: int | None, folder: Path, settings: Settings) -> tuple[str, ...]:
    """The GPU that MMS chose for this worker, or all of them for a model that needs several."""
    if gpu_id is None or not (gpus := hardware.gpus()):
        return ()
    if needs_several(gpu_bytes(folder, settings.precision), gpus):
        return tuple(gpu.name for gpu in gpus)
    return (gpus[gpu_id % len(gpus)].name,)


def _request(item: Item, index: int, context: Any) -> Request:
    """Undo what MMS has done to a request: it may have parsed the body, or split it as a form."""
    given = context.get_all_request_header(index)
    headers = {name.lower(): value for name, value in given.items() if isinstance(value, str)}
    name = next((name for name in ("body", "data") if name in item), next(iter(item)) if len(item) == 1 else None)
    if name is None:
        body = urlencode({key: bytes(value) if isinstance(value, bytearray) else value for key, value in item.items()})
        return Request(context.get_request_id(index), body.encode(), headers)
    value, part_type = item[name], given[name]["content-type"] if isinstance(given.get(name), dict) else ""
    if headers.get("content-type", "").startswith("multipart/"):
        headers["content-type"] = part_type
    if isinstance(value, str) and part_type != media_types.JSON:
        value, headers["content-type"] = value.encode(), media_types.MediaType.parse(part_type).without("charset")
    elif not isinstance(value, bytes | bytearray):
        value = json.dumps(value).encode()
    return Request(context.get_request_id(index), bytes(value), headers)


def _log_metrics(output: TextIO, metrics: Any, events: list[Event]) -> None:
    """Log the time of a step's answers, and what hooks have added. MMS knows these lines by how they begin."""
    usages = [event.response.usage for event in events if isinstance(event, Answered)]
    usages += [event.usage for event in events if isinstance(event, Ended) and event.usage]
    for name in (_TOOLKITS_TIME, _MMS_TIME) if usages else ():
        metrics.add_time(name, round(1000 * max(sum(usage.seconds.values()) for usage in usages), 2))
    if added := metrics.store:
        metrics.store, metrics.cache = [], {}  # first, as an async hook may add more during the write
        output.write("".join(f"[METRICS]{metric}\n" for metric in added))
        output.flush()
