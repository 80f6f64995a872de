"""The forms and untyped bodies that TorchServe's clients send."""

import json

from sagemaker_hf_inference.codecs import http_body, media_types
from sagemaker_hf_inference.codecs.media_types import MediaType
from sagemaker_hf_inference.codecs.text import decode_text
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.settings import Settings

UNNAMED = ("", media_types.FORM, media_types.BYTES)


def from_form(body: bytes, header: str, settings: Settings) -> tuple[bytes, str]:
    """A form as a body and its type. One field is the body, and several are the fields of `inputs`."""
    fields = http_body.read_multipart(body, MediaType.parse(header), settings)
    if len(fields) == 1:
        only = fields.popitem()[1]
        return only.content, only.content_type
    inputs = {name: decode_text(field.content) for name, field in fields.items()}
    return json.dumps({"inputs": inputs}).encode(), media_types.JSON


def recognised(body: bytes, header: str) -> tuple[bytes, str]:
    """A body with the type that it seems to have. TorchServe's own examples name none, or send `-d data=...`."""
    if MediaType.parse(header).name == media_types.FORM and body.startswith((b"data=", b"body=")):
        body = http_body.read_url_encoded(body[5:])
    try:
        text = decode_text(body)
    except InferenceError:
        return body, media_types.BYTES
    return body, media_types.JSON if text.lstrip().startswith(("{", "[")) else media_types.TEXT
