"""Text Generation Inference's routes. Hugging Face's own client posts to the root."""

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference.server.http.model_calls import invoke_all, json_request, pass_through, reply_from
from sagemaker_hf_inference.server.http.replies import reply_with, while_connected
from sagemaker_hf_inference.server.http.requests import body_of, registry_of
from sagemaker_hf_inference.server.offload import offload
from sagemaker_hf_inference.server.protocols import tgi
from sagemaker_hf_inference.server.protocols.invocations import task_of


async def generate(http: Request) -> Response:
    model, path = registry_of(http).main_model(), http.scope["path"]
    if path == "/" and not tgi.generates(model.current.description):
        return await pass_through(http, model)
    async with body_of(http) as body:
        with model.pinned() as deployment:
            body, stream = await offload(
                len(body), tgi.read_call, body, path, task_of(deployment.description), model.settings
            )
            if stream:
                request = replace(json_request(http), body=body, wants_tokens=True)
                return reply_with(tgi.stream_in(await while_connected(http, model.answer(request, deployment.version))))
            responses = await invoke_all(http, model, deployment.version, [body])
    return await reply_from(responses, tgi.write_answer, path == "/")


ROUTES = [Route(path, generate, methods=["POST"]) for path in tgi.PATHS]
