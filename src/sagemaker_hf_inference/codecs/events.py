"""Server-sent events, as Text Generation Inference frames them."""

from collections.abc import Generator, Iterator
from typing import Any

from sagemaker_hf_inference.codecs.json_format import write_json


class EventStream(Iterator[Any]):
    """A prediction that goes out as events whatever the client accepts, as it has asked for a stream."""

    def __init__(self, events: Generator[Any, None, None]) -> None:
        self._events = events
        self.close = events.close

    def __next__(self) -> Any:
        return next(self._events)


def write_events(events: Iterator[Any]) -> Generator[bytes, None, None]:
    try:
        for event in events:
            yield b"data:" + write_json(event) + b"\n\n"
    finally:
        getattr(events, "close", lambda: None)()
