"""Uvicorn's HTTP connection, with the limits that it lacks: on headers, and on callers that stall."""

import asyncio
import contextlib
import socket
import time
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import error_response
from sagemaker_hf_inference.core.settings import Settings

_CHECKS_PER_STALL = 4
# Left alone, the kernel takes megabytes from us, which hides for minutes whether the caller still reads.
_UNSENT_IN_KERNEL = 2**17


class LimitedConnection(HttpToolsProtocol):
    """A connection with limits. Bodies that a route reads are left to `Uploads`, which refuses in its shape."""

    def __init__(self, settings: Settings, **options: Any) -> None:
        super().__init__(**options)
        self._settings = settings
        self._unparsed = 0  # bytes since the parser last gave anything on: headers, or a chunk's extensions or trailers
        self._headers_began: float | None = None
        self._received_at = self._sent_at = time.monotonic()
        self._unsent = 0
        self._is_in_body = self._is_refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        with contextlib.suppress(OSError, AttributeError):
            raw = transport.get_extra_info("socket")
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_IN_KERNEL)
        self._check_later()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._unparsed, self._received_at = self._unparsed + len(data), time.monotonic()
        super().data_received(data)
        if self._unparsed > self._settings.max_header_bytes:
            self._refuse_headers()

    def on_message_begin(self) -> None:
        self._headers_began = time.monotonic()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        size = len(self.url) + sum(len(name) + len(value) + len(": \r\n") for name, value in self.headers)
        if size > self._settings.max_header_bytes:
            self._refuse_headers()
            raise ValueError("the headers are too large")  # which is how a callback stops the parser
        self._unparsed, self._headers_began, self._is_in_body = 0, None, True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed, self._is_in_body = 0, False
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._sent_at = time.monotonic()
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        self._refuse(InferenceError("The request is not valid HTTP/1.1. If it was HTTPS, use http:// instead."))

    def _check_later(self) -> None:
        self._next_check = self.loop.call_later(self._settings.stall_seconds / _CHECKS_PER_STALL, self._check)

    def _check(self) -> None:
        """Close the connection if its caller has stalled. A worker that streams to it is then set free."""
        self._check_later()
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        if not self._unsent or unsent < self._unsent:
            self._sent_at = now
        self._unsent, overdue = unsent, now - self._settings.stall_seconds
        if self._sent_at < overdue:
            self.transport.abort()
        elif self._is_answering:
            self._headers_began = self._headers_began and now  # of a pipelined request, which we are not yet reading
        elif (self._is_refused or self._is_in_body) and self._received_at < overdue:
            self.transport.close()
        elif self._headers_began and self._headers_began < overdue:
            advice = "Send them again; if the network is slow, raise SAGEMAKER_HF_STALL_SECONDS."
            self._refuse(InferenceError(f"The headers stopped arriving. {advice}", 408))
        elif not self.cycle and self._received_at < now - self.timeout_keep_alive:
            self.transport.close()  # Uvicorn times only connections that have had an answer

    @property
    def _is_answering(self) -> bool:
        return bool(self.cycle and not self.cycle.response_complete)

    def _refuse_headers(self) -> None:
        limit = self._settings.max_header_bytes
        advice = "Send data in the body, or raise SAGEMAKER_HF_MAX_HEADER_BYTES."
        self._refuse(InferenceError(f"The headers are over the limit of {limit} bytes. {advice}", 431))

    def _refuse(self, error: InferenceError) -> None:
        """Answer, then discard what still comes: closing on unread data would reset the connection, answer and all."""
        if self._is_refused or self.transport.is_closing():
            return
        self._is_refused, body = True, error_response(error).body
        if not (self._is_answering and self.cycle.response_started):
            head = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
            head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            self.transport.write(head.encode() + body)
        if self._is_answering:  # which tells the route that its caller has gone
            self.transport.close()
        else:
            self.transport.write_eof()
