"""SageMaker's container contract, but for /ping, which is in `about`."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference.core.settings import MIB
from sagemaker_hf_inference.server.http.model_calls import pass_through
from sagemaker_hf_inference.server.http.model_choice import BELOW_A_MODEL, chosen_model, for_each_model
from sagemaker_hf_inference.server.http.replies import json_reply
from sagemaker_hf_inference.server.http.requests import registry_of

_DEFAULT_PAYLOAD_MB, _MAX_MB_AT_ONCE = 6, 100


async def invocations(http: Request) -> Response:
    return await pass_through(http, chosen_model(http))


async def execution_parameters(http: Request) -> Response:
    """What a batch job should do where its own settings are silent."""
    model = registry_of(http).main_model()
    settings, payload = model.settings, model.settings.payload_megabytes
    if payload is None:
        payload = max(1, min(_DEFAULT_PAYLOAD_MB, settings.max_request_bytes // MIB))
    at_once = settings.concurrent_transforms or max(
        1, min(model.current.pool.sizing.workers, _MAX_MB_AT_ONCE // (payload or 1))
    )
    return json_reply(
        {"MaxConcurrentTransforms": at_once, "BatchStrategy": settings.batch_strategy, "MaxPayloadInMB": payload}
    )


ROUTES = [
    Route("/execution-parameters", execution_parameters),
    *for_each_model("/invocations", invocations),
    Route(f"{BELOW_A_MODEL}/invoke", invocations, methods=["POST"]),
]
