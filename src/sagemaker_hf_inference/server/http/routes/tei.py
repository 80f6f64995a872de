"""The routes of Text Embeddings Inference."""

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.server.http.model_calls import invoke_all, json_request, reply_from
from sagemaker_hf_inference.server.http.model_choice import chosen_model, for_each_model, own_path
from sagemaker_hf_inference.server.http.requests import body_of
from sagemaker_hf_inference.server.offload import offload
from sagemaker_hf_inference.server.protocols.tei import OPERATIONS, WRONG_MODEL, TokenizeCall


async def operate(http: Request) -> Response:
    operation = OPERATIONS[own_path(http)]
    model = chosen_model(http, suits=operation.suits)
    with model.pinned() as deployment:
        description = deployment.description
        assert description, "a deployment that can answer has loaded"
        if not operation.may_suit(description):
            task = description.task or "its script's own"
            raise InferenceError(
                f"This route needs {operation.needs}. The task of {model.name} is {task}.", WRONG_MODEL
            )
        empty = replace(json_request(http), only_tokenizes=operation.call is TokenizeCall)
        async with body_of(http) as body:
            body, form = await offload(len(body), operation.read, body, description, deployment.settings)
            responses = await invoke_all(http, model, deployment.version, [body], empty)
    return await reply_from(responses, operation.write, form)


ROUTES = [route for path in OPERATIONS for route in for_each_model(path, operate)]
