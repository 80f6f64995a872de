"""TorchServe's inference API. Its /ping and its errors are ours already."""

import json

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference.codecs import forms, media_types
from sagemaker_hf_inference.codecs.media_types import MediaType
from sagemaker_hf_inference.codecs.text import decode_text
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.server.http.requests import body_of, reply_with, request_for, while_connected
from sagemaker_hf_inference.server.offload import offload
from sagemaker_hf_inference.server.protocols.calls import model_in_path
from sagemaker_hf_inference.settings import Settings

_UNNAMED = ("", media_types.FORM, media_types.BYTES)


async def predict(http: Request) -> Response:
    model, header = model_in_path(http), http.headers.get("content-type", "")
    description = model.pool.description
    async with body_of(http) as body:
        if MediaType.parse(header).name == "multipart/form-data":
            body, header = await offload(len(body), _from_form, body, header, model.settings)
        if MediaType.parse(header).name in _UNNAMED and description and description.steps["preprocess"] == "default":
            body, header = await offload(len(body), _recognised, body, header)
    return reply_with(await while_connected(http, model.answer(request_for(http, body, content_type=header))))


def _from_form(body: bytes, header: str, settings: Settings) -> tuple[bytes, str]:
    """A form as a body and its type. One field is the body, and several are the fields of `inputs`."""
    fields = forms.read_multipart(body, MediaType.parse(header), settings)
    if len(fields) == 1:
        only = fields.popitem()[1]
        return only.content, only.content_type
    inputs = {name: decode_text(field.content) for name, field in fields.items()}
    return json.dumps({"inputs": inputs}).encode(), media_types.JSON


def _recognised(body: bytes, header: str) -> tuple[bytes, str]:
    """TorchServe's own examples send files with `curl -T`, which names no type, and texts as `-d data=...`."""
    if MediaType.parse(header).name == media_types.FORM and body.startswith((b"data=", b"body=")):
        body = forms.read_url_encoded(body[5:])
    try:
        text = decode_text(body)
    except InferenceError:
        return body, media_types.BYTES
    return body, media_types.JSON if text.lstrip().startswith(("{", "[")) else media_types.TEXT


ROUTES = [Route(f"/predictions/{{name}}{version}", predict, methods=["POST", "PUT"]) for version in ("", "/{version}")]
