"""The bytes of a file that a JSON text stands for. Never a path, and a URL only on a host that was listed."""

import base64
import binascii
import re
import time
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.settings import Settings

_FETCH_SECONDS = 30
_DATA_URI = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_SHORTEST_FILE = 24  # bytes; a short word or path can be valid base64 by chance
_STANDARD_ALPHABET = str.maketrans("-_", "+/", " \t\r\n")


def is_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def file_bytes(text: str, kind: str, budget: Budget) -> bytes:
    if is_url(text):
        return _fetch(text, budget)
    prefix = _DATA_URI.match(text)
    digits = text[prefix.end() if prefix else 0 :].translate(_STANDARD_ALPHABET).rstrip("=")
    try:
        data = base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except (binascii.Error, ValueError):
        data = b""
    if len(data) < _SHORTEST_FILE:
        raise InferenceError(
            f"Inside JSON, the {kind} must be the file's bytes in base64; paths are never opened. "
            f"Or send the file itself as the body, with a Content-Type of {kind}/*."
        )
    return data


def require_listed(url: str, settings: Settings) -> None:
    listed = {host.strip().lower() for host in settings.media_hosts.split(",")} - {""}
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    has_plain_host = "@" not in parts.netloc and "\\" not in parts.netloc
    if not (is_url(url) and has_plain_host and listed & {parts.hostname, parts.netloc.lower()}):
        raise InferenceError(
            "URLs are fetched only from the hosts in SAGEMAKER_HF_MEDIA_HOSTS, also after a redirect. "
            "List this one there, or send the file in base64."
        )


def _fetch(url: str, budget: Budget) -> bytes:
    settings = budget.settings

    class ListedRedirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, *arguments: Any) -> Any:
            require_listed(arguments[-1], settings)
            return super().redirect_request(*arguments)

    require_listed(url, settings)
    data, deadline = bytearray(), time.monotonic() + _FETCH_SECONDS
    try:
        with urllib.request.build_opener(ListedRedirects).open(url, timeout=_FETCH_SECONDS) as reply:
            while part := reply.read1(2**16):
                data += part
                budget.spend(Limit.BODY_BYTES, len(part))
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took more than {_FETCH_SECONDS} s")
    except (HTTPException, ValueError) as error:  # their messages would repeat the URL, which may be signed
        raise InferenceError(f"The URL cannot be fetched ({type(error).__name__}). Check it.") from None
    except OSError as error:
        raise InferenceError(f"The URL cannot be fetched ({error}). Check it, or send the file in base64.") from None
    return bytes(data)
