"""The routes of the Open Inference Protocol, version 2."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference.core.version import DISTRIBUTION, own_version
from sagemaker_hf_inference.server.http.model_calls import invoke_all, reply_from
from sagemaker_hf_inference.server.http.model_choice import model_in_path
from sagemaker_hf_inference.server.http.replies import json_reply
from sagemaker_hf_inference.server.http.requests import body_of, registry_of
from sagemaker_hf_inference.server.models.deployment import Deployment
from sagemaker_hf_inference.server.offload import offload
from sagemaker_hf_inference.server.protocols.fields import whole_number
from sagemaker_hf_inference.server.protocols.invocations import task_of
from sagemaker_hf_inference.server.protocols.open_inference import (
    JSON_LENGTH,
    TEXT,
    ZERO_SHOT,
    Layout,
    read_call,
    write_reply,
)


def _layout(deployment: Deployment) -> Layout:
    return ZERO_SHOT if task_of(deployment.description) == "zero-shot-classification" else TEXT


async def server_metadata(http: Request) -> Response:
    return json_reply({"name": DISTRIBUTION, "version": own_version(), "extensions": ["binary_tensor_data"]})


async def live(http: Request) -> Response:
    return json_reply({"live": True})


async def ready(http: Request) -> Response:
    is_ready = model_in_path(http).is_healthy if http.path_params else registry_of(http).is_healthy
    return json_reply({**http.path_params, "ready": is_ready}, 200 if is_ready else 503)


async def model_metadata(http: Request) -> Response:
    model = model_in_path(http)
    tensors = {
        side: [{"name": name, "datatype": datatype, "shape": shape} for name, datatype, shape in described]
        for side, described in _layout(model.current).items()
    }
    return json_reply({"name": model.name, "versions": [model.version], "platform": DISTRIBUTION, **tensors})


async def model_config(http: Request) -> Response:
    model = model_in_path(http)
    has_batch_axis = _layout(model.current) is ZERO_SHOT
    tensors = {
        side.removesuffix("s"): [
            {"name": name, "data_type": "TYPE_" + datatype.replace("BYTES", "STRING"), "dims": shape[has_batch_axis:]}
            for name, datatype, shape in described
        ]
        for side, described in _layout(model.current).items()
    }
    max_batch_size = model.settings.batch_size if has_batch_axis else 0
    return json_reply(
        {"name": model.name, "platform": DISTRIBUTION, "backend": "python", "max_batch_size": max_batch_size, **tensors}
    )


async def infer(http: Request) -> Response:
    model = model_in_path(http)
    with model.pinned() as deployment:
        head = {"model_name": model.name, "model_version": model.version}
        async with body_of(http) as body:
            has_length = JSON_LENGTH in http.headers
            length = whole_number(http.headers, JSON_LENGTH, 0, highest=len(body)) if has_length else None
            bodies, form = await offload(len(body), read_call, body, length, _layout(deployment), model.settings)
            form.head = head | form.head
            return await reply_from(await invoke_all(http, model, deployment.version, bodies), write_reply, form)


PROBES = ("/v2/health/live", "/v2/health/ready")
ROUTES = [
    Route("/v2", server_metadata),
    Route("/v2/health/live", live),
    Route("/v2/health/ready", ready),
    *(
        Route(f"/v2/models/{{name}}{version}{action}", endpoint, methods=["POST" if endpoint is infer else "GET"])
        for version in ("", "/versions/{version}")
        for action, endpoint in [("/infer", infer), ("", model_metadata), ("/config", model_config), ("/ready", ready)]
    ),
]
