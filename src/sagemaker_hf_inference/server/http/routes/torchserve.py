"""TorchServe's inference route. Its /ping and its errors are ours already."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference.codecs.media_types import MediaType
from sagemaker_hf_inference.server.http.model_choice import model_in_path
from sagemaker_hf_inference.server.http.replies import reply_with, while_connected
from sagemaker_hf_inference.server.http.requests import body_of, request_as_sent
from sagemaker_hf_inference.server.offload import offload
from sagemaker_hf_inference.server.protocols.torchserve import UNNAMED, from_form, recognised


async def predict(http: Request) -> Response:
    model, header = model_in_path(http), http.headers.get("content-type", "")
    with model.pinned() as deployment:  # the path may name a version, and the body is read for this one's hooks
        is_default = deployment.description and deployment.description.uses_defaults("preprocess")
        async with body_of(http) as body:
            if MediaType.parse(header).name == "multipart/form-data":
                body, header = await offload(len(body), from_form, body, header, model.settings)
            if MediaType.parse(header).name in UNNAMED and is_default:
                body, header = await offload(len(body), recognised, body, header)
        request = request_as_sent(http, body, content_type=header)
        return reply_with(await while_connected(http, model.answer(request, deployment.version)))


ROUTES = [Route(f"/predictions/{{name}}{version}", predict, methods=["POST", "PUT"]) for version in ("", "/{version}")]
