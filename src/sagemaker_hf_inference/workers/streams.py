"""A response whose body a worker is still making."""

import asyncio
from collections.abc import AsyncIterator, Callable

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import STREAM_BUFFER_BYTES, Piece, Response, piece_size


class LiveStream:
    """Pieces between a worker and a reader. The worker gets credit for what is read, and pauses when it has none."""

    def __init__(
        self, head: Response, give_credit: Callable[[int], None], stop_worker: Callable[[], None], timeout: float
    ) -> None:
        """A reader who leaves a full buffer untouched for `timeout` seconds is dropped."""
        self.head = head
        self._give_credit, self._stop_worker, self._timeout = give_credit, stop_worker, timeout
        self._pieces: asyncio.Queue[Piece | None] = asyncio.Queue()
        self._unread = self._uncredited = 0
        self._stall_timer: asyncio.TimerHandle | None = None
        self._error: str | None = None
        self._is_open = True

    def put(self, piece: Piece) -> None:
        if self._is_open:
            self._pieces.put_nowait(piece)
            self._unread += piece_size(piece)
            self._update()

    def end(self, error: str | None = None) -> None:
        """No more will come. The reader still gets what has, and then the error."""
        if self._is_open:
            self._is_open, self._error = False, error
            self._pieces.put_nowait(None)
            self._update()

    def close(self, reason: str | None = None) -> None:
        """Stop the worker, as the reader wants no more."""
        if self._is_open:
            self._stop_worker()
        self.end(reason)

    async def aclose(self) -> None:
        self.close()

    async def __aiter__(self) -> AsyncIterator[Piece]:
        while (piece := await self._pieces.get()) is not None:
            self._unread -= piece_size(piece)
            self._uncredited += piece_size(piece)
            self._update()
            yield piece
        if self._error:
            raise InferenceError(self._error, 500)

    def _update(self) -> None:
        """Give credit well before the worker runs out, but not for each piece, and time a buffer that is full."""
        if self._stall_timer:
            self._stall_timer.cancel()
        if self._is_open and self._uncredited and self._unread + self._uncredited >= STREAM_BUFFER_BYTES // 2:
            self._give_credit(self._uncredited)
            self._uncredited = 0
        if self._is_open and self._unread >= STREAM_BUFFER_BYTES:
            loop = asyncio.get_running_loop()
            self._stall_timer = loop.call_later(self._timeout, self.close, "The stream was not read in time.")


Answer = Response | LiveStream
