"""POST /, to which Hugging Face's own client sends every task."""

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.decoding import content_type_of
from sagemaker_hf_inference.core import messages
from sagemaker_hf_inference.server.http.model_calls import invoke_all, reply_from
from sagemaker_hf_inference.server.http.model_choice import chosen_model, for_each_model
from sagemaker_hf_inference.server.http.replies import reply_with, while_connected
from sagemaker_hf_inference.server.http.requests import body_of, request_as_sent
from sagemaker_hf_inference.server.http.routes.tgi import stream_tokens
from sagemaker_hf_inference.server.offload import offload
from sagemaker_hf_inference.server.protocols import chat
from sagemaker_hf_inference.server.protocols.inference_endpoints import Form, accept_for, read_call, write_answer
from sagemaker_hf_inference.server.protocols.invocations import require_answer


async def infer(http: Request) -> Response:
    model, form = chosen_model(http), Form(None)
    async with body_of(http) as body:
        with model.pinned() as deployment:
            description, request = deployment.description, request_as_sent(http, body)
            assert description, "a deployment that can answer has loaded"
            request.headers["accept"] = accept_for(request.headers.get("accept", ""), description)
            if content_type_of(request.headers.get("content-type"), body).kind == media_types.JSON:
                body, form = await offload(len(body), read_call, body, request.query, description, deployment.settings)
            if form.stream:
                return await stream_tokens(http, model, deployment.version, body)
            if form.is_for_tgi:
                return await reply_from(await invoke_all(http, model, deployment.version, [body]), write_answer, form)
            answer = await while_connected(http, chat.invoke(model, replace(request, body=body), deployment.version))
    if isinstance(answer, messages.Response):
        require_answer(answer)
        is_json = answer.status == 200 and answer.headers["content-type"] == media_types.JSON
        if is_json and form.is_reshaped(http.headers.get("user-agent", "")):
            return await reply_from([answer], write_answer, form)
    return reply_with(answer)


ROUTES = for_each_model("/", infer)
