"""A response whose body a worker is still making."""

import asyncio
from collections.abc import AsyncIterator, Callable

from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.limits import Limit
from sagemaker_hf_inference.messages import Response
from sagemaker_hf_inference.settings import Settings

_BUFFERED_CHUNKS, _BUFFERED_BYTES = 256, 2**22


class LiveStream:
    def __init__(self, head: Response, stop_worker: Callable[[], None]) -> None:
        self.head = head
        self._stop_worker = stop_worker
        self._chunks: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._bytes = 0
        self._has_room = asyncio.Event()
        self._error: str | None = None
        self._is_open = True

    async def put(self, chunk: bytes, timeout: float) -> None:
        """Waits for a slow caller, which slows the worker in turn; one that reads nothing at all is dropped."""
        while self._is_open and (self._chunks.qsize() >= _BUFFERED_CHUNKS or self._bytes >= _BUFFERED_BYTES):
            self._has_room.clear()
            try:
                await asyncio.wait_for(self._has_room.wait(), timeout)
            except asyncio.TimeoutError:
                self.close("The stream was not read in time.")
        if self._is_open:
            self._chunks.put_nowait(chunk)
            self._bytes += len(chunk)

    def end(self, error: str | None = None) -> None:
        if self._is_open:
            self._is_open, self._error = False, error
            self._chunks.put_nowait(None)
            self._has_room.set()

    def close(self, reason: str | None = None) -> None:
        """The caller wants no more."""
        if self._is_open:
            self._stop_worker()
        self.end(reason)

    async def aclose(self) -> None:
        self.close()

    async def whole(self, settings: Settings) -> Response:
        body = bytearray()
        async for chunk in self:
            body += chunk
            Limit.ANSWER_BYTES.check(len(body), settings)
        self.head.body = bytes(body)
        return self.head

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (chunk := await self._chunks.get()) is not None:
            self._bytes -= len(chunk)
            self._has_room.set()
            yield chunk
        if self._error:
            raise InferenceError(self._error, 500)


Answer = Response | LiveStream
