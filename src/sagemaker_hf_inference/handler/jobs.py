"""What the scheduler gives time slices to."""

from dataclasses import dataclass

from sagemaker_hf_inference.core.coroutines import Future
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import STREAM_BUFFER_BYTES, Answered, Ended, Event, error_response
from sagemaker_hf_inference.handler.request import RequestState, Stream
from sagemaker_hf_inference.handler.service import Answering


@dataclass(eq=False)
class Job:
    """Requests that are predicted together."""

    numbers: dict[RequestState, int]  # of those that are still to be answered
    work: Answering
    cost: float = 0
    seconds: float = 0  # of the worker's time that each request has had
    future: Future | None = None  # set once it has waited for a generator or a hook; READY if it need not wait now
    in_flight: Future | None = None  # while its last batch is on a device
    ran_at: float = 0


@dataclass(eq=False)
class StreamJob:
    number: int
    state: RequestState
    stream: Stream
    collected: bytearray | None  # for a request that wants its answer whole
    seconds: float
    future: Future | None
    credit: int = STREAM_BUFFER_BYTES  # the bytes that it may make before its reader has read more
    ran_at: float = 0

    def last_event(self, error: InferenceError | None = None) -> Event:
        head = self.stream.head
        if self.collected is None:
            return Ended(self.number, error.message if error else None, head.usage, error.status if error else 500)
        head.body = bytes(self.collected)
        return Answered(self.number, error_response(error, head.usage) if error else head)


def is_asleep(job: Job | StreamJob) -> bool:
    """Whether it waits for an async hook, so that a time slice would be of no use to it."""
    return bool(job.future and job.future.is_external and not job.future.done())
