"""Call the front's ASGI application without a socket, and keep what it answers."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message


@dataclass
class Response:
    status_code: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)  # whose names match in any case
    chunks: list[bytes] = field(default_factory=list)  # the body, in the pieces in which it was sent

    @property
    def content(self) -> bytes:
        return b"".join(self.chunks)

    @property
    def text(self) -> str:
        return self.content.decode()

    def json(self) -> Any:
        return json.loads(self.content)

    def events(self) -> list[Any]:
        """The JSON in each server-sent event."""
        data = (line[5:].strip() for line in self.content.splitlines() if line.startswith(b"data:"))
        return [json.loads(one) for one in data if one != b"[DONE]"]

    def __repr__(self) -> str:
        return f"<Response {self.status_code} {self.content[:300]!r}>"


async def call(app: ASGIApp, method: str, target: str, body: bytes, headers: Mapping[str, str]) -> Response:
    """Raises ConnectionError for a stream that breaks off, as a client on a socket would."""
    path, _, query = target.partition("?")
    scope = {"type": "http", "method": method, "path": unquote(path), "query_string": query.encode(), "scheme": "http"}
    unread = [{"type": "http.request", "body": body}]
    response, is_whole = Response(), False

    async def receive() -> Message:
        return unread.pop() if unread else await asyncio.Future()  # this caller never hangs up

    async def send(message: Message) -> None:
        nonlocal is_whole
        if message["type"] == "http.response.start":
            response.status_code, response.headers = message["status"], Headers(raw=message["headers"])
        else:
            response.chunks += filter(None, [message["body"]])
            is_whole = not message.get("more_body")

    await app({**scope, "headers": Headers(headers).raw}, receive, send)
    if not is_whole:
        raise ConnectionError(f"The stream broke off after {len(response.content)} bytes. The log says why.")
    return response
