"""The incumbent's `decoder_encoder`, on our codecs. As there, JSON and CSV are written as `str`."""

import json
import os
from functools import cache, partial
from typing import Any

from sagemaker_hf_inference.codecs import decoding, encoding, json_format, media_types
from sagemaker_hf_inference.codecs.media_types import MediaType
from sagemaker_hf_inference.core.settings import Settings


class _JSONEncoder(json.JSONEncoder):
    def default(self, value: Any) -> Any:
        return json_format.plain(value)


@cache
def _settings() -> Settings:
    """The defaults for formats, as the incumbent has no settings for them, and the server's own limits."""
    own = Settings.read(os.environ)
    return Settings(**{name: value for name, value in vars(own).items() if name.startswith("max_")})


def decode(content: str | bytes, content_type: str = media_types.JSON) -> Any:
    parsed = MediaType.parse(content_type)
    if isinstance(content, str):
        content, parsed = content.encode(), MediaType(parsed.name)
    decoded = decoding.decode(bytes(content), parsed, _settings())
    values = [read() for read in decoded.readers]
    return values if decoded.is_lines else values[0]


def encode(content: Any, accept_type: str = media_types.JSON) -> str | bytes:
    body, content_type = encoding.encode([content], accept_type, decoding.Decoded([]), _settings())
    assert isinstance(body, bytes)
    is_text = MediaType(content_type).kind in (media_types.JSON, media_types.JSON_LINES, media_types.CSV)
    return body.decode() if is_text else body


def encode_json(content: Any, accept_type: str | None = None) -> str | bytes:
    return encode(content, media_types.JSON)


def encode_csv(content: Any, accept_type: str | None = None) -> str | bytes:
    return encode(content, media_types.CSV)


def encode_image(image: Any, accept_type: str = "image/png") -> str | bytes:
    return encode(image, accept_type)


decode_json = partial(decode, content_type=media_types.JSON)
decode_csv = partial(decode, content_type=media_types.CSV)
decode_image = partial(decode, content_type="image/x-image")
decode_audio = partial(decode, content_type="audio/x-audio")
