"""One request in the front, from the queue to its answer."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import Request, Usage, error_response
from sagemaker_hf_inference.workers.streams import Answer, LiveStream


@dataclass
class Timing:
    """Where a request's time has gone. It is apart from the ticket so that keeping it keeps no body alive."""

    queued_at: float = field(default_factory=lambda: time.monotonic())
    taken_at: float | None = None  # by a worker
    usage: Usage | None = None


@dataclass(eq=False)
class Ticket:
    request: Request
    pin: object = None  # the version of the model that must answer, if not any
    answer: asyncio.Future[Answer] = field(default_factory=lambda: asyncio.get_running_loop().create_future())
    timing: Timing = field(default_factory=Timing)
    attempts: int = 0
    is_suspect: bool = False  # a worker died while it held this one and others
    stream: LiveStream | None = None
    stop_worker: Callable[[], None] | None = None  # set while a worker holds it

    @property
    def size(self) -> int:
        return len(self.request.body)

    def settle(self, answer: Answer) -> None:
        if not self.answer.done():
            self.answer.set_result(answer)

    def refuse(self, message: str, status: int) -> None:
        """Answer with an error, or end the stream with it if that has begun."""
        if self.stream:
            self.stream.close(message)
        self.settle(error_response(InferenceError(message, status)))

    def cancel(self) -> None:
        """Stop the work, as the caller has gone."""
        self.answer.cancel()
        if self.stream:
            self.stream.close()
        elif self.stop_worker:
            self.stop_worker()


@dataclass
class Loss:
    """A request that a worker will never answer."""

    ticket: Ticket
    had_begun: bool = False
    was_alone: bool = False
    timed_out: bool = False
