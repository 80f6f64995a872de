"""The routes of TensorFlow Serving's REST API."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference.server.http.model_calls import invoke_all, reply_from
from sagemaker_hf_inference.server.http.model_choice import model_in_path
from sagemaker_hf_inference.server.http.replies import json_reply
from sagemaker_hf_inference.server.http.requests import body_of
from sagemaker_hf_inference.server.http.routes import openai
from sagemaker_hf_inference.server.offload import offload
from sagemaker_hf_inference.server.protocols.tf_serving import SIGNATURE, read_call, write_reply


async def status(http: Request) -> Response:
    """A model's state, with OpenAI's fields too, as their clients ask this same path."""
    model = model_in_path(http)
    state = {
        "state": "AVAILABLE" if model.is_healthy else "LOADING",
        "status": {"error_code": "OK", "error_message": ""},
    }
    return json_reply({"model_version_status": [{"version": model.version, **state}], **openai.model_entry(model)})


async def metadata(http: Request) -> Response:
    model = model_in_path(http)
    tensors = model.description.tensors if model.description else {}
    inputs, outputs = tensors.get("inputs", {"text": 1}), tensors.get("outputs", {"predictions": 1})

    def described(ranks: dict[str, int], dtype: str) -> dict[str, Any]:
        shapes = {
            name: {"dim": [{"size": "-1", "name": ""}] * rank, "unknown_rank": False} for name, rank in ranks.items()
        }
        return {
            name: {"dtype": dtype if tensors else "DT_STRING", "tensor_shape": shapes[name], "name": f"{name}:0"}
            for name in ranks
        }

    signature = {
        "inputs": described(inputs, "DT_INT32"),
        "outputs": described(outputs, "DT_FLOAT"),
        "method_name": "tensorflow/serving/predict",
    }
    spec = {"name": model.name, "signature_name": "", "version": model.version}
    return json_reply({"model_spec": spec, "metadata": {"signature_def": {"signature_def": {SIGNATURE: signature}}}})


async def predict(http: Request) -> Response:
    model = model_in_path(http)
    with model.pinned() as deployment:
        async with body_of(http) as body:
            bodies, layout = await offload(len(body), read_call, body, model.settings)
            return await reply_from(await invoke_all(http, model, deployment.version, bodies), write_reply, layout)


ROUTES = [
    route
    for model in ("/v1/models/{name}/versions/{version}", "/v1/models/{name}")
    for route in (
        Route(f"{model}:predict", predict, methods=["POST"]),
        Route(f"{model}/metadata", metadata),
        Route(model, status),
    )
]
