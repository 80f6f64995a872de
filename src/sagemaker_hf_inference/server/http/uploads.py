"""Read request bodies within their limits: each one's size, the time that it may stall, and their sum."""

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass, field

import anyio
from starlette.requests import Request

from sagemaker_hf_inference.codecs import http_body
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings

_PROGRESS_BYTES = 2**14  # fewer count as none, or a byte now and then would hold a place for ever
_IDLE_SECONDS = 1  # after which an upload gives its room to one that is moving
_SMALL_BYTES = 2**16  # such a body takes less memory than its connection, so there is always room for it


@dataclass(eq=False)
class _Upload:
    size: int = 0
    reading: anyio.CancelScope | None = None
    progressed_at: float = field(default_factory=anyio.current_time)


class Uploads:
    """The bodies that the front holds outside the queues, which SAGEMAKER_HF_QUEUE_BYTES bounds too."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._uploads: set[_Upload] = set()
        self._bytes = 0
        self._expanding = asyncio.Semaphore(2)  # each body may swell to the limit

    async def read(self, http: Request, held: ExitStack) -> bytes:
        """The body, expanded. It counts against the limit on all bodies until `held` is closed."""
        encoding = http.headers.get("content-encoding", "identity").strip().lower()
        if encoding not in ("identity", "", *http_body.ENCODINGS):
            raise InferenceError(f"The Content-Encoding {encoding[:30]!r} cannot be read. Use gzip or deflate.", 415)
        Limit.BODY_BYTES.check(int(http.headers.get("content-length", 0)), self._settings)
        self._uploads.add(upload := _Upload())
        held.callback(self._release, upload)
        body = await self._receive(http, upload)
        if encoding in http_body.ENCODINGS:
            body = await self._expand(body)
            self._resize(upload, len(body))
        return body

    async def _receive(self, http: Request, upload: _Upload) -> bytes:
        parts, progress, timeout = [], 0, self._settings.stall_seconds
        with anyio.move_on_after(timeout) as upload.reading:
            async for part in http.stream():
                parts.append(part)
                Limit.BODY_BYTES.check(upload.size + len(part), self._settings)
                self._resize(upload, upload.size + len(part))
                if upload.size >= progress + _PROGRESS_BYTES:
                    progress, upload.progressed_at = upload.size, anyio.current_time()
                    upload.reading.deadline = upload.progressed_at + timeout
        was_dropped, upload.reading = upload.reading.cancelled_caught, None
        if was_dropped:
            room = "" if upload in self._uploads else " and SAGEMAKER_HF_QUEUE_BYTES, as another needed its room"
            advice = f"Send it again; if the network is slow, raise SAGEMAKER_HF_STALL_SECONDS{room}."
            raise InferenceError(f"The body stopped arriving. {advice}", 408)
        return b"".join(parts)

    async def _expand(self, data: bytes) -> bytes:
        settings = self._settings
        # A small body does not wait behind large ones.
        body = http_body.expand(data, _SMALL_BYTES, settings) if len(data) < _SMALL_BYTES else None
        if body is None:
            async with self._expanding:  # zlib releases the GIL, so a thread will do
                body = await asyncio.to_thread(http_body.expand, data, settings.max_request_bytes, settings)
        if body is None or len(body) > settings.max_request_bytes:
            raise Limit.BODY_BYTES.refusal(settings)
        return body

    def _resize(self, upload: _Upload, size: int) -> None:
        if upload not in self._uploads:  # it was dropped, and is about to be told
            return
        self._bytes, upload.size = self._bytes + size - upload.size, size
        room = max(self._settings.queue_bytes, size)
        if size > _SMALL_BYTES and self._bytes > room:
            self._drop_idle(upload)
            if self._bytes > room:
                raise InferenceError("Too much is arriving at once. Try again, or raise SAGEMAKER_HF_QUEUE_BYTES.", 503)

    def _drop_idle(self, moving: _Upload) -> None:
        for other in list(self._uploads - {moving}):
            if other.reading and other.size and anyio.current_time() - other.progressed_at > _IDLE_SECONDS:
                other.reading.cancel()
                self._release(other)

    def _release(self, upload: _Upload) -> None:
        if upload in self._uploads:
            self._uploads.remove(upload)
            self._bytes -= upload.size
