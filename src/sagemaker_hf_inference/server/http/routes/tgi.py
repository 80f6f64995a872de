"""Text Generation Inference's routes."""

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from sagemaker_hf_inference.server.http.model_calls import invoke_all, json_request, reply_from
from sagemaker_hf_inference.server.http.model_choice import chosen_model, for_each_model, own_path
from sagemaker_hf_inference.server.http.replies import reply_with, while_connected
from sagemaker_hf_inference.server.http.requests import body_of
from sagemaker_hf_inference.server.models.deployment import Version
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.offload import offload
from sagemaker_hf_inference.server.protocols import tgi
from sagemaker_hf_inference.server.protocols.invocations import require_writer


async def generate(http: Request) -> Response:
    model, stream = chosen_model(http, suits=tgi.generates), own_path(http) == "/generate_stream"
    async with body_of(http) as body:
        with model.pinned() as deployment:
            require_writer(deployment.description)
            body = await offload(len(body), tgi.read_call, body, stream, deployment.description, deployment.settings)
            if stream:
                return await stream_tokens(http, model, deployment.version, body)
            responses = await invoke_all(http, model, deployment.version, [body])
    return await reply_from(responses, tgi.write_answer)


async def stream_tokens(http: Request, model: ServedModel, pin: Version, body: bytes) -> Response:
    request = replace(json_request(http), body=body, wants_tokens=True)
    return reply_with(tgi.stream_in(await while_connected(http, model.answer(request, pin))))


ROUTES = [route for path in tgi.PATHS for route in for_each_model(path, generate)]
