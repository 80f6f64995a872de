"""What the scheduler gives turns to."""

from dataclasses import dataclass

from sagemaker_hf_inference.core.coroutines import Future
from sagemaker_hf_inference.core.messages import STREAM_BUFFER_BYTES, Ended
from sagemaker_hf_inference.handler.exchange import Exchange, Stream
from sagemaker_hf_inference.handler.service import Answering


@dataclass(eq=False)
class Job:
    """Requests that are predicted together."""

    numbers: dict[Exchange, int]  # of those that are still to be answered
    work: Answering
    cost: float = 0
    seconds: float = 0  # that each has had: its share of the job's turns
    wait: Future | None = None  # the latest, once it has waited for a generator
    in_flight: Future | None = None  # while its last batch is on a device


@dataclass(eq=False)
class StreamJob:
    number: int
    stream: Stream
    collected: bytearray | None  # for a request that wants its answer whole
    seconds: float
    credit: int = STREAM_BUFFER_BYTES
    wait: Future | None = None

    def ended(self, error: str | None = None) -> Ended:
        return Ended(self.number, error, self.stream.head.usage)
