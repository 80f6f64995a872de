"""TorchServe's inference API. Its /ping and its errors are ours already."""

import json
from email import policy
from email.parser import BytesParser
from urllib.parse import unquote_to_bytes

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.media_types import MediaType
from sagemaker_hf_inference.codecs.text import decode_text
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.server.http import read_body, reply_with, request_for, while_connected
from sagemaker_hf_inference.server.protocols.asking import model_in_path

_UNNAMED = ("", media_types.FORM, media_types.BYTES)


async def predict(http: Request) -> Response:
    model, body, header = model_in_path(http), await read_body(http), http.headers.get("content-type", "")
    description = model.pool.description
    if MediaType.parse(header).name == "multipart/form-data":
        body, header = _from_form(body, header)
    if MediaType.parse(header).name in _UNNAMED and description and description.steps["preprocess"] == "default":
        body, header = _recognised(body, header)
    return reply_with(await while_connected(http, model.answer(request_for(http, body, content_type=header))))


def _from_form(body: bytes, header: str) -> tuple[bytes, str]:
    """One field is the body, and several are the fields of `inputs`."""
    form = BytesParser(policy=policy.HTTP).parsebytes(f"Content-Type: {header}\r\n\r\n".encode("latin-1") + body)
    parts = list(form.iter_parts())
    fields = {
        str(part.get_param("name", header="content-disposition")): part.get_payload(decode=True) for part in parts
    }
    contents = {name: data for name, data in fields.items() if isinstance(data, bytes)}
    if not parts or len(contents) != len(parts):
        raise InferenceError("The form cannot be read. Send one field named data, or the body as it is.")
    if len(parts) == 1:
        return contents.popitem()[1], str(parts[0].get("content-type", ""))
    return json.dumps(
        {"inputs": {name: decode_text(data) for name, data in contents.items()}}
    ).encode(), media_types.JSON


def _recognised(body: bytes, header: str) -> tuple[bytes, str]:
    """TorchServe's own examples send files with `curl -T`, which names no type, and texts as `-d data=...`."""
    if MediaType.parse(header).name == media_types.FORM and body.startswith((b"data=", b"body=")):
        body = unquote_to_bytes(body[5:].replace(b"+", b" "))
    try:
        text = decode_text(body)
    except InferenceError:
        return body, media_types.BYTES
    return body, media_types.JSON if text.lstrip().startswith(("{", "[")) else media_types.TEXT


ROUTES = [Route(f"/predictions/{{name}}{version}", predict, methods=["POST", "PUT"]) for version in ("", "/{version}")]
