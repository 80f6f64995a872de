"""Where the time of one HTTP call goes: in the queue, and in each step."""

import time
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from sagemaker_hf_inference.workers.worker import Timing

_MAX_REQUESTS = 1000  # the last of a call's; going through all of a huge one would hold up the front


@dataclass
class Phase:
    """The wait in the queue, or a step. Its times are on the monotonic clock."""

    began: float
    ended: float
    seconds: float  # of work, which is less than from beginning to end where other requests had turns


@dataclass
class Trace:
    began: float = field(default_factory=time.monotonic)
    model: str | None = None  # once a request has been queued for one
    _timings: list[Timing] = field(default_factory=list)

    def follow(self, model: str, timings: Sequence[Timing]) -> None:
        """Add the requests that the call has been made into."""
        self.model = model
        self._timings = [*self._timings, *timings][-_MAX_REQUESTS:]

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def phases(self) -> dict[str, Phase]:
        """The phases so far. A call's requests run side by side, so each phase is the longest among them."""
        longest: dict[str, Phase] = {}
        for timing in self._timings:
            for name, phase in _phases_of(timing).items():
                if name not in longest or phase.seconds > longest[name].seconds:
                    longest[name] = phase
        return longest

    def server_timing(self) -> str:
        """The value of the Server-Timing header."""
        seconds = {name: phase.seconds for name, phase in self.phases().items()} | {"total": self.seconds}
        return ", ".join(f"{name};dur={1000 * value:.2f}" for name, value in seconds.items())


def _phases_of(timing: Timing) -> dict[str, Phase]:
    left_queue = timing.taken_at or time.monotonic()
    phases = {"queue": Phase(timing.queued_at, left_queue, left_queue - timing.queued_at)}
    if usage := timing.usage:
        phases |= {step: Phase(*span, usage.seconds[step]) for step, span in usage.spans.items()}
    return phases


current_trace: ContextVar[Trace | None] = ContextVar("current_trace", default=None)
