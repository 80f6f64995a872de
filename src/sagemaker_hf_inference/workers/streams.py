"""A response whose body a worker is still making."""

import asyncio
from collections.abc import AsyncIterator, Callable

from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.messages import Response

_BUFFERED_CHUNKS = 256


class LiveStream:
    def __init__(self, head: Response, stop_worker: Callable[[], None]) -> None:
        self.head = head
        self._stop_worker = stop_worker
        self._chunks: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._has_room = asyncio.Event()
        self._error: str | None = None
        self._is_open = True

    async def put(self, chunk: bytes, patience: float) -> None:
        """Waits for a slow caller, which slows the worker in turn; one that reads nothing at all is dropped."""
        if self._is_open and self._chunks.qsize() >= _BUFFERED_CHUNKS:
            self._has_room.clear()
            try:
                await asyncio.wait_for(self._has_room.wait(), patience)
            except asyncio.TimeoutError:
                self.close("The stream was not read in time.")
        if self._is_open:
            self._chunks.put_nowait(chunk)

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

    async def whole(self, check_size: Callable[[int], None]) -> Response:
        body = bytearray()
        async for chunk in self:
            body += chunk
            check_size(len(body))
        self.head.body = bytes(body)
        return self.head

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (chunk := await self._chunks.get()) is not None:
            self._has_room.set()
            yield chunk
        if self._error:
            raise InferenceError(self._error, 500)


Answer = Response | LiveStream
